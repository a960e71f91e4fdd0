"""Passes and targets from plugins: their order, switches, verification and reports."""

import logging
import pickle

import attrs
import jax
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

import graphlax
from graphlax import extend, plugin_loading
from graphlax.passes.program_pass import order_passes
from graphlax.testing import assert_same, normal


@tf.function
def accumulate_sines(x):
    return tf.scan(lambda total, row: tf.sin(total + row, name="wave"), x, tf.zeros(3))


def make_sine_replacement_pass(replace):
    def rewrite_loop(loop, config):
        sines = [op for op in loop.body if op.name == "sin"]
        if sines:
            config.add_remark(loop, "replaced a sine")
        return extend.replace_ops(loop, config, sines, replace)

    return extend.make_loop_pass("cosines", "loops", rewrite_loop, after="scan_inputs")


COSINE_PASS = make_sine_replacement_pass(
    lambda builder, op: builder.emit_call(lax.cos, *op.operands)
)
X = normal(5, 3)


def test_a_pass_changes_a_loop_and_is_reported(caplog):
    caplog.set_level(logging.DEBUG, "graphlax")
    f = graphlax.convert(accumulate_sines, passes=[COSINE_PASS])
    lowered = f.lower(X)
    assert extend.Remark("cosines", "replaced a sine") in lowered.remarks
    assert {"cosines", "scan_inputs"} <= lowered.applied_passes
    assert "cosines: replaced a sine" in f.explain(X)
    assert "pass cosines took" in caplog.text and "Compiling" not in caplog.text
    assert_same(f(X), tf.scan(lambda total, row: tf.cos(total + row), X, tf.zeros(3)))
    assert "Compiling accumulate_sines in direct mode" in caplog.text


@pytest.mark.parametrize("options", [{"disabled_passes": ["cosines"]}, {"optimize": False}])
def test_a_disabled_pass_does_not_run(options):
    f = graphlax.convert(accumulate_sines, passes=[COSINE_PASS], **options)
    assert_same(f(X), accumulate_sines(X))


def test_an_unknown_pass_name_is_rejected():
    with pytest.raises(graphlax.InvalidArgumentError, match="did you mean 'scan_inputs'"):
        graphlax.convert(accumulate_sines, disabled_passes="scan_input")


def drop_loop_body(program, config):
    def drop_body(op):
        return attrs.evolve(op, body=[]) if isinstance(op, extend.Loop) else op

    return attrs.evolve(program, ops=extend.map_ops(program.ops, drop_body))


INVALID_PASSES = {
    "not in scope": drop_loop_body,
    "redefines": lambda program, config: attrs.evolve(program, ops=[*program.ops] * 2),
    "program.results": lambda program, config: attrs.evolve(program, results=[]),
    "must be a Program": lambda program, config: None,
    "the replacement": make_sine_replacement_pass(
        lambda builder, op: builder.emit_convert(op.operands[0], np.int32)
    ).run,
}


@pytest.mark.parametrize("message", INVALID_PASSES)
def test_invalid_ir_error_names_the_pass(message):
    invalid_pass = extend.ProgramPass("faulty", "loops", INVALID_PASSES[message])
    with pytest.raises(graphlax.PluginError, match=f"'faulty' produced invalid IR: .*{message}"):
        graphlax.convert(accumulate_sines, passes=[invalid_pass])(X)


def make_pass(name, phase="loops", **constraints):
    return extend.ProgramPass(name, phase, lambda program, config: program, **constraints)


def test_passes_run_by_phase_and_declared_order():
    first = [make_pass("a"), make_pass("b"), make_pass("c"), make_pass("early", "canonicalize")]
    second = [make_pass("x", before="a"), make_pass("y", after=["a", "not_installed"])]
    for pass_lists in [first, second], [second, first]:
        assert [x.name for x in order_passes(pass_lists)] == ["early", "x", "a", "y", "b", "c"]
    with pytest.raises(graphlax.PluginError, match="cycle"):
        order_passes([first, [make_pass("z", after="c", before="a")]])


def test_a_target_adds_passes_and_wraps_executables(monkeypatch):
    calls = []

    class CountingTarget(extend.Target):
        platform, passes = "tpu", (COSINE_PASS,)

        def build_executable(self, program, config, jit_program):
            executable = jit_program(program, config)
            return lambda *arguments: calls.append(config.name) or executable(*arguments)

    monkeypatch.setattr(plugin_loading, "collect_extensions", lambda group: [CountingTarget()])
    assert_same(graphlax.convert(accumulate_sines)(X), accumulate_sines(X))
    assert not calls
    assert_same(graphlax.convert(accumulate_sines, backend="tpu")(X)[0], np.cos(X[0]))
    assert calls == ["accumulate_sines"]


def test_the_printed_ir_shows_the_loop_and_the_node_names():
    lowered = graphlax.convert(accumulate_sines, optimize=False).lower(X)
    (loop,) = lowered.loops
    assert (loop.kind, loop.max_trip_count, loop.carry_types) == ("scan", 5, ("float32[3]",))
    lines = str(lowered).splitlines()
    assert lines[0].startswith("program(") and "float32[5,3]" in lines[0]
    assert any("= loop(" in line and line.endswith("# scan/while") for line in lines)
    assert any("= sin(" in line and line.endswith("# scan/while/wave") for line in lines)


def test_node_names_appear_in_the_compiled_hlo():
    hlo = jax.jit(graphlax.convert(accumulate_sines)).lower(X).compile().as_text()
    assert "scan/while/wave/sin" in hlo


def test_lowering_does_not_run_a_model_without_graph_breaks():
    f, indices = graphlax.convert(lambda i: tf.gather(X, i)), np.int32([99])
    assert [subgraph.check_count for subgraph in f.lower(indices).subgraphs] == [1]
    with pytest.raises(graphlax.InvalidArgumentError, match="99"):
        f(indices)


def keep_loop(loop, config):
    return None


def test_a_function_with_a_loop_pass_can_be_pickled():
    f = graphlax.convert(
        accumulate_sines, passes=[extend.make_loop_pass("none", "loops", keep_loop)]
    )
    assert_same(pickle.loads(pickle.dumps(f.trace(X)))(X), accumulate_sines(X))


def test_rewriting_a_program_with_a_region_names_the_pass():
    def simplify_program_in_region(program, config):
        region = extend.Region(program.ops, program.results, lambda run, _, arrays: run(*arrays))
        return extend.simplify_program(attrs.evolve(program, ops=[region]), config)

    faulty = extend.ProgramPass("faulty", "codegen", simplify_program_in_region)
    with pytest.raises(graphlax.PluginError, match=r"'faulty'.*got Region"):
        graphlax.convert(tf.sin, passes=[faulty])(X)


def test_an_exception_in_a_pass_names_the_pass():
    faulty = extend.make_loop_pass("faulty", "loops", lambda loop, config: loop)
    with pytest.raises(graphlax.PluginError, match="'faulty' raised TypeError"):
        graphlax.convert(accumulate_sines, passes=[faulty])(X)
    with pytest.raises(graphlax.PluginError, match="got 'loop'"):
        extend.make_loop_pass("faulty", "loop", keep_loop)


def test_the_program_that_computes_a_size_is_reported():
    converted = graphlax.convert(lambda x: tf.unique(x)[0] * 2, optimize=False)
    lowered = converted.lower(np.int32([1, 1, 5]))
    assert [x.graph_break is None for x in lowered.subgraphs] == [True, False]
    assert "(Unique)" in lowered.graph_breaks[0]
