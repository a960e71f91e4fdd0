"""Tests of LICM, residual elimination, carry splitting, if-conversion and the scan VJP."""

import jax
import jax.numpy as jnp
import numpy as np

from graphlax.extend import optimize_program
from graphlax.testing import normal
from graphlax.testing.loop_cases import TRIP_COUNT, read_row, write_row

from .cases import RNN_CELL, make_case


def test_invariants_are_hoisted_but_not_their_broadcasts():
    def run_body(t, state, w):
        return [state[0] * jnp.broadcast_to(jnp.exp(w), (4, 3))]

    case = make_case(run_body, [normal(4, 3)], normal(3) / 9).run_passes("licm")
    assert case.body_op_names == ["broadcast_in_dim", "mul"]


def test_hoisted_op_has_zero_gradient_if_trip_count_is_zero():
    def run_body(t, state, w):
        return [state[0] + jnp.sqrt(w)]

    case = make_case(
        run_body, [normal(2)], np.zeros(2, "f"), count=np.int64(0), is_differentiable=True
    )
    function = case.run_passes("licm").make_function(case.program)
    state, w, count = case.arguments
    assert "sqrt" not in case.body_op_names
    with jax.enable_x64(True):
        assert jax.grad(lambda w: function(state, w, count)[0].sum())(w).tolist() == [0, 0]


def test_duplicates_invariants_and_induction_variables_are_not_saved():
    def run_body(t, state, w):
        h, *lists = state
        saved = [h, h, w, t.astype(np.int32)]
        return [
            jnp.sin(h),
            *(write_row(x, t, value) for x, value in zip(lists, saved, strict=True)),
        ]

    state = [normal(2), *[np.zeros((TRIP_COUNT, 2), "f")] * 3, np.zeros(TRIP_COUNT, np.int32)]
    case = make_case(run_body, state, normal(2)).run_passes("scan_outputs", "residual_elimination")
    assert len(case.loops[0].scan_outputs) == 1


def test_duplicate_scan_inputs_are_merged():
    def run_body(t, state, x):
        return [state[0] / 2 + read_row(x, t) * read_row(x, t.astype(np.int32))]

    case = make_case(run_body, [normal(2)], normal(TRIP_COUNT, 2))
    assert len(case.run_passes("scan_inputs", "input_deduplication").loops[0].scan_inputs) == 1


def test_concatenated_carry_is_split():
    def run_body(t, state):
        x, y = jnp.unstack(state[0])
        return [state[0] + 0.1 * jnp.stack([y, -jnp.sin(x)])]

    case = make_case(run_body, [normal(2, 4)]).run_passes("carry_splitting")
    assert len(case.loops[0].carries) == 2
    assert not {"slice", "concatenate"} & set(case.body_op_names)


def test_stencil_carry_is_not_split():
    def run_body(t, state):
        (x,) = state
        return [jnp.concatenate([x[:1], (x[2:] + x[:-2]) / 2, x[-1:]])]

    assert len(make_case(run_body, [normal(9)]).run_passes("carry_splitting").loops[0].carries) == 1


def test_small_conditional_becomes_select_without_nan_gradient():
    def run_body(builder, t, state):
        index = builder.emit_convert(builder.emit_call(lambda x: x > 0, state[0]), np.int32)
        branches = [
            (builder.create_nested_builder(), function) for function in (jnp.square, jnp.sqrt)
        ]
        return builder.build_cond(
            index,
            [(branch, [branch.emit_call(function, state[0])]) for branch, function in branches],
        )

    case = make_case(
        run_body, [np.float32(-2)], count=2, is_differentiable=True, takes_builder=True
    )
    assert "select_n" in case.run_passes("if_conversion").body_op_names
    with jax.enable_x64(True):
        assert jax.grad(lambda x: case.make_function(case.program)(x, 2)[0])(np.float32(-2)) == -1


def test_reverse_mode_reduces_weight_gradient_in_epilogue():
    case = make_case(*RNN_CELL, is_differentiable=True)
    case.program = optimize_program(case.original, case.config)

    def make_gradient_function(program, order):
        def compute_loss(*arguments):
            return jnp.sum(case.make_function(program)(*arguments, TRIP_COUNT)[0] ** 2)

        def compute_squared_gradient_norm(*arguments):
            return sum(jnp.sum(x**2) for x in jax.grad(compute_loss, (0, 1, 2))(*arguments))

        return jax.grad([compute_loss, compute_squared_gradient_norm][order], (0, 1, 2))

    with jax.enable_x64(True):
        arguments = case.arguments[:3]
        for order in 0, 1:
            actual, expected = (
                jax.jit(make_gradient_function(p, order))(*arguments)
                for p in (case.program, case.original)
            )
            for actual_item, expected_item in zip(actual, expected, strict=True):
                np.testing.assert_allclose(actual_item, expected_item, rtol=1e-4, atol=1e-4)
        lowered = jax.jit(make_gradient_function(case.program, 0)).lower(*arguments).as_text()
    loops = [line for line in lowered.splitlines() if "stablehlo.while" in line]
    assert len(loops) == 2
    assert all(line.count("16x16xf32>") == 1 for line in loops)  # Weights, but no accumulator.
