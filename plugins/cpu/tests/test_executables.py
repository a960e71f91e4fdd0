"""Tests of whole TensorFlow programs that the CPU target compiles and runs."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental.compilation_cache import compilation_cache

import graphlax
import graphlax_cpu
from graphlax.extend import CompileConfig, walk_ops
from graphlax.options import Options
from graphlax.testing import assert_same, normal
from graphlax_cpu import compiler_options
from graphlax_cpu.outlining import eligibility, outlined_call, regions


@pytest.mark.parametrize("reverse", [False, True])
def test_outlined_iterations_match_tensorflow_under_each_transformation(reverse, monkeypatch):
    monkeypatch.setattr(
        eligibility, "needs_nested_region", lambda buffers, max_buffer_count=1: len(buffers) > 1
    )

    def smooth_series(x):
        def update_state(state, row):
            level = 0.7 * state[0] + 0.3 * tf.tanh(row - state[1])
            return level, tf.sin(level - state[0]) + 0.5 * state[1]

        return tf.scan(update_state, x, (x[0], x[1]), reverse=reverse)

    def compute_loss(x):
        return sum((y**2).sum() for y in f(x))

    f, x = graphlax.convert(smooth_series), tf.constant(normal(20, 3))
    with tf.GradientTape() as outer, tf.GradientTape() as inner:
        outer.watch(x)
        inner.watch(x)
        expected = smooth_series(x)
        gradient = inner.gradient(sum(tf.reduce_sum(y**2) for y in expected), x)
        total = tf.reduce_sum(gradient)
    second_gradient, x = outer.gradient(total, x), x.numpy()
    assert_same([f(x), jax.jit(f)(x)], [expected, expected], tolerance=1e-4)
    assert_same(jax.jit(jax.vmap(jax.grad(compute_loss)))(x[None])[0], gradient, tolerance=1e-4)
    compute_second_gradient = jax.jit(jax.grad(lambda x: jax.grad(compute_loss)(x).sum()))
    assert_same(compute_second_gradient(x), second_gradient, tolerance=1e-3)


def test_pooled_buffers_do_not_affect_results():
    weights = tf.constant(normal(64, 64) / 8)

    def compute_states_and_gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            states = tf.scan(lambda h, row: tf.tanh(h @ weights + row), x)
            loss = tf.reduce_mean(states**2)
        return states, tape.gradient(loss, weights)

    f, inputs = (
        graphlax.convert(compute_states_and_gradient),
        [normal(40, 8, 64) * scale for scale in (np.nan, 1, 2)],
    )
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(f, inputs * 3))
    for x, actual in zip(inputs, results[-3:], strict=True):
        assert_same(actual, compute_states_and_gradient(x))


def test_a_direct_call_is_stored_in_the_persistent_cache(tmp_path):
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    original_settings = {name: getattr(jax.config, name) for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        graphlax.convert(tf.math.cumsum)(normal(5))
    finally:
        for name, value in original_settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
    assert list(tmp_path.glob("*cumsum*"))


def test_a_long_op_chain_is_split_into_several_fusions():
    def apply_tanh_chain(x):
        for _ in range(200):
            x = tf.tanh(x) * 1.5 + 0.1
        return x

    f, x = jax.jit(graphlax.convert(apply_tanh_chain)), normal(4)
    assert f.lower(x).compile().as_text().count("kind=kLoop") > 2
    assert_same(f(x), apply_tanh_chain(x))


def test_a_small_loop_stays_outlined_under_vmap():
    weights = tf.constant(normal(16, 16) / 4)

    def run_rnn(x):
        return tf.scan(lambda h, row: tf.tanh(tf.linalg.matvec(weights, h) + row), x)

    f, x = jax.jit(jax.vmap(graphlax.convert(run_rnn))), normal(3, 20, 16)
    assert " dot(" not in f.lower(x).compile().as_text()
    assert_same(f(x), tf.map_fn(run_rnn, x))


def test_a_region_that_fails_to_compile_falls_back_to_no_outlining(monkeypatch, caplog):
    def call_missing_target(function, operands, overwrites):
        types = jax.eval_shape(function, *operands)
        return jax.ffi.ffi_call("no_such_target", types)(*operands)

    def accumulate_rows(x):
        return tf.scan(lambda total, row: tf.sin(total) + row, x)

    monkeypatch.setattr(outlined_call, "call_outlined_function", call_missing_target)
    x = normal(9, 3)
    assert_same(graphlax.convert(accumulate_rows)(x), accumulate_rows(tf.constant(x)).numpy())
    assert "runs without them" in caplog.text


def test_a_rejected_xla_option_is_logged_and_dropped(monkeypatch, caplog):
    monkeypatch.setattr(compiler_options, "choose_options", lambda *_: {"no_option": 1})
    assert graphlax.convert(tf.negative)(np.float32(2)) == -2
    assert "no_option" in caplog.text


def test_the_target_is_disabled_on_an_untested_jax_version(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 99, 0))
    with pytest.warns(UserWarning, match="graphlax-cpu is disabled"):
        assert graphlax_cpu.graphlax_targets() == []


@pytest.mark.parametrize("shape", [(16,), (3, 27)])
@pytest.mark.usefixtures("llvm_optimizations")
def test_vectorized_rows_are_rounded_as_in_tensorflow(shape):
    def run_recurrence(x):
        def update_state(state, row):
            product = state[0] * row
            return product + state[1], product

        return tf.scan(update_state, x, (x[0], x[1]))

    f, x = graphlax.convert(run_recurrence), normal(30, *shape)
    x[20, ..., :3] = np.nan, np.inf, -0.0
    expected = run_recurrence(tf.constant(x))
    for actual in f(x), jax.jit(f)(x), jax.jit(lambda x: jax.jvp(f, [x], [x])[0])(x):
        np.testing.assert_array_equal(actual, expected, strict=True)
    assert "row_vectorization" in f.lower(x).applied_passes


def test_small_program_runs_on_the_calling_thread():
    f, x = graphlax.convert(lambda x: tf.tanh(x) + 1), jax.device_put(normal(2000))
    assert all(f(x).is_ready() for _ in range(50))


@pytest.mark.parametrize(("shape", "region_count"), [((40, 40), 1), ((1600,), 0)])
def test_large_stencil_is_not_split_by_a_region(shape, region_count):
    def diffuse(x):
        for _ in tf.range(9):
            x += 0.2 * (tf.roll(x, 1, -1) + tf.roll(x, -1, -1) - 3 * x)
        return x

    f, x = graphlax.convert(diffuse), normal(*shape)
    assert_same(f(x), tf.function(diffuse)(x))
    program = f.lower(x).subgraphs[0].program
    assert "xla_backend_optimization_level" not in compiler_options.choose_options(program, False)
    ops = list(walk_ops(regions.outline_regions(program, CompileConfig(Options(), "cpu")).ops))
    assert [op.name for op in ops if op.blocks] == ["region"] * region_count + ["loop"]
