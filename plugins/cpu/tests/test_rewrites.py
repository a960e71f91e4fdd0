"""Tests of the rewrites into forms that are faster on a CPU."""

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from graphlax.extend import (
    Check,
    Failure,
    Loop,
    Program,
    ScanOperand,
    UninitializedBuffer,
    Var,
    get_weight_axis,
)
from graphlax.testing import LoopCase, normal
from graphlax.testing.loop_cases import TRIP_COUNT, read_row, write_row
from graphlax_cpu import cost_model
from graphlax_cpu.rewrites import unrolling
from graphlax_cpu.scratch_buffers import extract_scratch_buffers
from graphlax_cpu.target import CpuTarget


def test_weights_are_transposed_before_the_loop():
    case = LoopCase(lambda t, s, w: [jnp.tanh(s[0] @ w.T)], [normal(4, 6)], normal(6, 6) / 3)
    assert "transpose" not in case.run_passes("weight_layouts").body_op_names
    assert case.program.ops[0].name == "transpose"


def test_slices_are_accessed_in_place():
    def run_step(t, state, x):
        h = state[0] / 2 + lax.dynamic_index_in_dim(
            x, t + 1, 1, False, allow_negative_indices=False
        )
        return [
            h,
            lax.dynamic_update_index_in_dim(state[1], h, t + 2, 1, allow_negative_indices=False),
        ]

    case = LoopCase(run_step, [normal(2, 3), normal(2, 15, 3)], normal(2, 14, 3)).run_passes(
        "scan_outputs", "scan_inputs"
    )
    assert len(case.program.ops) > 1
    case.run_passes("in_place_slices")
    assert [type(op) for op in case.check_results().program.ops] == [Loop]


def test_a_strip_mined_loop_writes_directly_into_the_output_array():
    def run_step(t, state, x, w):
        h = jnp.tanh(read_row(x, t) @ w + state[0])
        return [h, write_row(state[1], t, h)]

    state = [normal(100), normal(40, 100)]
    case = LoopCase(run_step, state, normal(40, 4), normal(4, 100), count=40, memory_budget=5000)
    case.run_passes("scan_outputs", "scan_inputs", "loop_fission")
    case.run_passes("in_place_slices")
    outer, inner = case.check_results().loops
    assert [carry.current.size for carry in inner.carries] == [100, 40 * 100]
    assert isinstance(outer.carries[1].initial, UninitializedBuffer)


@pytest.mark.parametrize(("max_bytes", "expected_count"), [(0, 0), (2**20, 1)])
def test_only_buffers_that_are_not_results_are_pooled(max_bytes, expected_count):
    def run_step(t, state):
        h = jnp.cos(state[0])
        return [h, write_row(state[1], t, h), write_row(state[2], t, -h)]

    case = LoopCase(
        run_step, [normal(2000), normal(TRIP_COUNT, 2000), normal(TRIP_COUNT, 2000)]
    ).run_passes("scan_outputs", "scan_inputs")
    program = case.run_passes("in_place_slices").program
    internal_buffer = program.results[1]
    program, pooled = extract_scratch_buffers(
        attrs.evolve(program, results=program.results[2:]), max_bytes
    )
    assert (len(pooled), program.results[:-1]) == (
        expected_count,
        [internal_buffer] * expected_count,
    )


def test_matvec_weights_are_padded_to_a_multiple_of_the_lane_count():
    case = LoopCase(lambda t, s, w: [jnp.tanh(w @ s[0])], [normal(40)], normal(40, 40) / 7)
    case.run_passes("matmul_orientation", "weight_layouts")
    (matmul,) = (op for op in case.loops[0].body if op.name == "dot_general")
    assert (matmul.operands[1].shape, get_weight_axis(matmul)) == ((40, 48), 0)


@pytest.mark.parametrize(
    "spec", ["ij,jk->ik", "ji,kj->ik", "bij,bjk->bik", "bij,bkj->bik", "ij,ij->i", "ijk,kjl->il"]
)
def test_small_matmuls_are_expanded_and_keep_their_gradient(spec):
    def run_step(t, state, w):
        return [jnp.sin(jnp.einsum(spec, state[0], w) / 3 + state[0] / 2)]

    shape = (3,) * len(spec.split(",")[0])
    case = LoopCase(run_step, [normal(*shape)], normal(*shape), count=3, is_differentiable=True)
    assert "dot_general" not in case.run_passes("small_matmuls").body_op_names
    case.check_gradient()


@pytest.mark.parametrize(
    ("shape", "axis", "reduce"),
    [
        ((2, 32), 1, jnp.max),
        ((2, 100), 1, jnp.min),
        ((1100,), 0, jnp.mean),
        ((9, 3), 1, jnp.max),
        ((2, 24, 24), 1, jnp.max),
        ((150, 12), 0, jnp.mean),
        ((2, 7, 30, 3), (1, 2), jnp.mean),
        ((120, 120, 3), 1, jnp.min),
    ],
)
def test_reductions_combine_whole_slices(shape, axis, reduce):
    case = LoopCase(lambda t, s: [s[0] - reduce(s[0], axis, keepdims=True) / 2], [normal(*shape)])
    assert not [
        name for name in case.run_passes("sliced_reductions").body_op_names if "reduce" in name
    ]


def test_the_gradient_of_a_maximum_is_split_evenly_among_ties():
    ties = np.float32([1, 1, 1, *np.zeros(37)])
    case = LoopCase(lambda t, s: [s[0] + s[0].max()], [ties], count=2, is_differentiable=True)
    assert "reduce_max" not in case.run_passes("sliced_reductions").body_op_names
    case.check_gradient()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize("shape", [(8,), (16,), (3, 17), (2, 59, 1), (60,), (0, 16)])
def test_prevent_unrolling_keeps_every_bit(shape, dtype):
    bits = np.random.default_rng(0).bytes(np.dtype(dtype).itemsize * np.prod(shape))
    x = np.frombuffer(bits, dtype).reshape(shape)
    with jax.enable_x64(True):
        assert np.asarray(jax.jit(unrolling.prevent_unrolling)(x)).tobytes() == bits


@pytest.mark.parametrize(
    ("update", "shape", "is_rewritten"),
    [
        (lambda x: x / 3 + 1, (3, 16), True),
        (lambda x: x / 3 + 1, (3, 12), False),
        (lambda x: x / 3 + 1, (3, 64), False),
        (lambda x: jnp.roll(x, 1, 1), (3, 16), False),
        (jnp.tanh, (3, 8), True),
    ],
    ids=["short", "narrow", "long", "concatenated", "transcendental"],
)
def test_only_regular_fusions_on_short_rows_are_kept_rolled(update, shape, is_rewritten):
    case = LoopCase(lambda t, s: [update(s[0])], [normal(*shape)], is_differentiable=True)
    op_names = case.run_passes("row_vectorization").body_op_names
    assert ("custom_jvp_call" in op_names) == is_rewritten
    case.check_gradient()


def test_only_narrow_rows_are_flattened():
    state = [normal(9, 10), normal(9, 8), normal(9, 40)]
    case = LoopCase(lambda t, s: [jnp.tanh(x) for x in s], state)
    body = case.run_passes("row_flattening").loops[0].body
    assert [op.output.shape for op in body if op.name == "tanh"] == [(9, 8), (9, 40)]


@pytest.mark.parametrize("columns", [3, 30])
def test_no_matmul_has_a_transposed_first_operand(columns):
    def run_step(t, state, w):
        return [jnp.sin(w.T @ (w @ state[0]) / 50) + state[0] @ (state[0].T @ state[0]) / 500]

    case = LoopCase(run_step, [normal(70, columns)], normal(90, 70) / 3, count=8).run_passes(
        "matmul_orientation", "small_matmuls", "transposed_operands", "weight_layouts", "licm"
    )
    dots = [op for op in case.loops[0].body if op.name == "dot_general"]
    assert {op.params["dimension_numbers"][0][0] for op in dots} == {(1,)}


def test_the_failing_index_is_computed_only_if_a_check_fails():
    def run_step(b, t, state):
        is_valid = b.emit_call(jnp.less, state[0], 9)
        b.add_check(
            b.emit_reduce_all(is_valid),
            Failure(str, "check failed"),
            [b.emit_call(lax.argmin, is_valid, 0, np.int32)],
        )
        return [b.emit_call(jnp.add, state[0], 1)]

    case = LoopCase(run_step, [np.eye(100, dtype=np.float32)[42]], takes_builder=True)
    assert "argmin" not in case.run_passes("lazy_error_values").body_op_names
    (check,) = (op for op in case.loops[0].body if isinstance(op, Check))
    loop = attrs.evolve(
        case.loops[0],
        scan_outputs=[ScanOperand(x, Var((TRIP_COUNT,), x.dtype)) for x in check.values],
    )
    program = Program(case.program.parameters, [loop], [loop.scan_outputs[0].array])
    [indices] = case.make_function(program)(*case.arguments)
    assert indices[:9].tolist() == [0] * 8 + [42]


@pytest.mark.parametrize(
    ("rows", "is_partition", "expected"),
    [(20, False, [300]), (20, True, [192, 108]), (2, False, [192, 108])],
)
def test_large_weights_are_tiled_in_a_partition_or_a_memory_bound_matmul(
    rows, is_partition, expected
):
    weights = normal(300, 300) / 30
    case = LoopCase(lambda t, s, w: [jnp.tanh(s[0] @ w)], [normal(rows, 300)], weights)
    case.config = attrs.evolve(case.config, target=CpuTarget(is_partition))
    body = case.run_passes("weight_tiling").loops[0].body
    widths = [op.output.shape[1] for op in body if op.name == "dot_general"]
    assert widths == expected


@pytest.mark.parametrize(
    ("depth", "trip_counts"), [(4, [4, 25]), (200, [100])], ids=["single-threaded", "multithreaded"]
)
def test_a_single_threaded_loop_is_tiled_to_fit_the_core_cache(depth, trip_counts):
    def run_step(t, state, x, w):
        return [jnp.tanh(read_row(x, t) @ w + state[0])]

    arrays = normal(100, depth), normal(depth, 1100) / depth
    case = LoopCase(run_step, [normal(1100)], *arrays, count=100).run_passes(
        "scan_outputs", "scan_inputs", "loop_fission"
    )
    assert [loop.trip_count for loop in case.loops] == trip_counts


def test_a_map_that_only_reduces_small_arrays_stays_a_loop():
    def run_step(t, state, x):
        return [write_row(state[0], t, (read_row(x, t)[:, None] * read_row(x, t)[:8]).max(1))]

    case = LoopCase(run_step, [normal(TRIP_COUNT, 40)], normal(TRIP_COUNT, 40))
    assert case.run_passes("scan_outputs", "scan_inputs", "loop_fission").loops


def test_a_check_on_wide_rows_stays_in_the_loop():
    def run_step(b, t, state, x):
        value = b.emit_call(lambda x, t: read_row(x, t) + jnp.arange(500.0, dtype="f4"), x, t)
        b.add_check(
            b.emit_reduce_all(b.emit_call(jnp.isfinite, value)), Failure(str, "check failed")
        )
        return [b.emit_call(lambda h, value: h / 2 + value, state[0], value)]

    case = LoopCase(run_step, [normal(500)], normal(TRIP_COUNT), takes_builder=True).run_passes(
        "scan_inputs", "loop_fission"
    )
    assert Check in map(type, case.loops[0].body)


@pytest.mark.parametrize(("width", "is_rewritten"), [(16, True), (1024, False)])
def test_small_ops_are_not_rewritten_where_matmuls_dominate(width, is_rewritten, monkeypatch):
    monkeypatch.setattr(cost_model, "MIN_DOMINATED_OP_COUNT", 2)
    weights = normal(width, width) / width
    case = LoopCase(lambda t, s, w: [jnp.tanh(s[0] @ w)], [normal(1, width)], weights)
    assert ("dot_general" not in case.run_passes("small_matmuls").body_op_names) == is_rewritten


@pytest.mark.parametrize("reduce", [jnp.sum, jnp.max, jnp.min])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_reduction_over_pairs_never_stores_them(reduce, axis):
    size = 8 if reduce is jnp.min else 10  # Rows of 10 are padded.

    def run_step(t, state, w):
        pairs = jnp.square(jnp.broadcast_to(state[0][:, :, None], (size,) * 3) - w)
        margins = jnp.where(pairs[:, 3:4] > pairs[:, 4:5], pairs[:, 3:4], -1)[:, 0]
        return [state[0] / 2, state[1] + reduce(pairs, axis) + margins]

    weights = normal(size, size)
    weights[1, 2] = np.nan if reduce is jnp.max else np.inf
    case = LoopCase(run_step, [normal(size, size)] * 2, weights).run_passes("pairwise_ops")
    assert max(op.output.size for op in case.loops[0].body) <= size * 16
