"""The core passes: scan conversion and weight precomputation."""

import jax.numpy as jnp
import numpy as np
import pytest

from graphlax.extend import Builder, Loop, Program, Var
from graphlax.passes.weight_precomputation import split_weight_computation
from graphlax.testing import LoopCase, normal
from graphlax.testing.loop_cases import TRIP_COUNT, read_row, write_row


@pytest.mark.parametrize(
    "index", [lambda t: t, lambda t: t + 3, lambda t: 2 * t + 1, lambda t: 20 - t]
)
def test_affine_reads_become_scan_inputs(index):
    case = LoopCase(lambda t, s, x: [s[0] / 2 + read_row(x, index(t))], [normal(3)], normal(25, 3))
    assert "dynamic_slice" not in case.run_passes("scan_inputs").body_op_names


def test_out_of_bounds_read_remains_a_dynamic_slice():
    case = LoopCase(
        lambda t, s, x: [s[0] / 2 + read_row(x, t + 1)], [normal(3)], normal(TRIP_COUNT, 3)
    )
    assert "dynamic_slice" in case.run_passes("scan_inputs").body_op_names


@pytest.mark.parametrize("index", [lambda t: t, lambda t: t + 2, lambda t: 13 - t])
def test_write_only_buffer_becomes_a_scan_output(index):
    def run_body(t, state):
        return [jnp.sin(state[0]), write_row(state[1], index(t), state[0])]

    (loop,) = LoopCase(run_body, [normal(3), normal(15, 3)]).run_passes("scan_outputs").loops
    assert (len(loop.carries), len(loop.scan_outputs)) == (1, 1)


def test_buffer_read_by_later_iterations_remains_a_carry():
    def run_body(t, state):
        return [write_row(state[0], t + 1, read_row(state[0], t) * 0.5)]

    case = LoopCase(run_body, [normal(13, 2)]).run_passes(
        "read_forwarding", "scan_outputs", "scan_inputs"
    )
    assert not case.loops[0].scan_outputs


def test_updating_each_element_once_needs_no_carry():
    def run_body(t, state, x):
        return [write_row(state[0], t, read_row(state[0], t) + read_row(x, t))]

    case = LoopCase(run_body, [normal(TRIP_COUNT, 2)], normal(TRIP_COUNT, 2) * 2)
    assert not case.run_passes("read_forwarding", "scan_outputs", "scan_inputs").loops[0].carries


def test_descending_reads_produce_a_reverse_scan():
    def run_body(t, state, x):
        return [state[0] / 2 + read_row(x, TRIP_COUNT - 1 - t)]

    case = LoopCase(run_body, [normal(2)], normal(TRIP_COUNT, 2)).run_passes(
        "scan_direction", "scan_outputs", "scan_inputs"
    )
    assert case.loops[0].reverse
    assert [type(op) for op in case.program.ops if getattr(op, "name", "") != "reshape"] == [Loop]


def test_weight_only_ops_move_to_the_prologue():
    builder, x, w = Builder(False), Var((2, 3), np.dtype("f")), Var((4, 3), np.dtype("f"))
    result = builder.emit_call(lambda x, w: x @ jnp.exp(w).reshape(3, 4), x, w)
    prologue, main = split_weight_computation(Program([x, w], builder.ops, [result]), [w])
    assert [op.name for op in prologue.ops] == ["exp"]
    assert [op.name for op in main.ops] == ["reshape", "dot_general"]
