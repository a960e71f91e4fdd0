"""Tests that a partitioned program computes the same results as the original."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from graphlax.codegen.emitter import Emitter
from graphlax.extend import (
    Apply,
    Builder,
    Loop,
    Program,
    Remarks,
    Var,
    make_constant,
    simplify_program,
)
from graphlax.testing import LoopCase, normal
from graphlax.testing.loop_cases import TRIP_COUNT, read_row, write_row
from graphlax_cpu.partitioning import search, strategies
from graphlax_cpu.partitioning.partitioner import NotPartitionable, Partitioner
from graphlax_cpu.partitioning.sharding_rules import Partial, get_sharding_rules


def gather_rows(x, indices):
    numbers = lax.GatherDimensionNumbers(
        (*range(indices.ndim, indices.ndim + x.ndim - 1),), (0,), (0,)
    )
    return lax.gather(x, indices[..., None], numbers, (1, *x.shape[1:]))


X, Y, INDICES = normal(4, 6, 2), normal(4, 2, 6), np.int32([[3, 0], [1, 1], [2, 0], [0, 3]])
# Each case has a function, its arguments and the number of two-way shardings of its last primitive.
PRIMITIVES = {
    "broadcasting-add": (lambda x: x + x[:, :1], [X], 4),
    "reshape-that-merges": (lambda x: x.reshape(24, 2), [X], 3),
    "reshape-that-regroups": (lambda x: x.reshape(6, 1, 8), [X], 2),
    "transpose": (lambda x: x.transpose(2, 0, 1), [X], 4),
    "slice": (lambda x: lax.slice_in_dim(x, 1, 5, axis=1), [X], 3),
    "reverse": (lambda x: x[:, ::-1], [X], 3),
    "pad": (lambda x: lax.pad(x, x[0, 0, 0], [(0, 0, 0), (1, -1, 0), (0, 0, 0)]), [X], 3),
    "concatenate": (lambda x: jnp.concatenate([x, -x], 1), [X], 3),
    "broadcast": (lambda x: lax.broadcast_in_dim(x[:, :1], (2, 4, 6, 2), (1, 2, 3)), [X], 4),
    "dynamic-slice": (lambda x, i: lax.dynamic_slice_in_dim(x, i[1, 0], 2, 1), [X, INDICES], 2),
    "dynamic-update-slice": (lambda x, i: write_row(x, i[1, 0], x[0]), [X, INDICES], 2),
    "sum": (lambda x: x.sum(1), [X], 4),
    "maximum": (lambda x: x.max(1), [X], 2),
    "argmax": (lambda x: lax.argmax(x, 0, np.int32), [X], 2),
    "all": (lambda x: (x > -1).all(1), [X], 4),
    "any": (lambda x: (x > 1).any(1), [X], 4),
    "not": (lambda x: ~(x > 0), [X], 5),
    "barrier": (lax.optimization_barrier, [X], 3),
    "bitcast": (lambda x: lax.bitcast_convert_type(x, np.int32), [X], 3),
    "widening-bitcast": (lambda x: lax.bitcast_convert_type(x, np.int64), [X], 0),
    "cumsum": (lambda x: lax.cumsum(x, 1), [X], 2),
    "sort": (lambda x: lax.sort(x, 1), [X], 2),
    "top-k": (lambda y: lax.top_k(y, 2), [Y], 2),
    "matmul": (jnp.matmul, [X, Y], 4),
    "float16-matmul": (jnp.matmul, [X.astype("f2"), Y.astype("f2")], 3),
    "convolution": (lambda x, y: lax.conv(x, y.transpose(0, 2, 1), [1], "SAME"), [X, Y], 2),
    "pool": (lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3, 1), (1,) * 3, "SAME"), [X], 2),
    "gather": (gather_rows, [X, INDICES], 4),
    "batched-gather": (jax.vmap(gather_rows), [X, INDICES], 3),
    "scatter": (lambda x, i: x[:, 0].at[i].add(x[:, :2]), [X, INDICES], 2),
}


def evaluate_program(program, *arguments):
    def run_program(*values):
        emitter = Emitter(dict(zip(program.parameters, values, strict=True)), False)
        return emitter.emit_ops(program.ops, program.results)

    with jax.enable_x64(True):
        return list(map(np.asarray, jax.jit(run_program)(*arguments)))


@pytest.mark.parametrize("name", PRIMITIVES)
def test_each_sharding_rule_computes_a_shard_of_the_outputs(name):
    function, arguments, expected_count = PRIMITIVES[name]
    b, parameters = Builder(False), [Var(x.shape, x.dtype) for x in arguments]
    op = jax.tree.leaves(b.emit_call(function, *parameters))[0].producer
    expected, rule_count = evaluate_program(Program(parameters, b.ops, op.outputs), *arguments), 0
    for rule in get_sharding_rules(op):
        partitioner = Partitioner(2, Var((), np.dtype(np.int64)))
        try:
            results = partitioner.apply_rule(op, rule)
        except NotPartitionable:
            continue
        program = Program([partitioner.index, *parameters], b.ops + partitioner.ops, results)
        shards = [evaluate_program(program, np.int64(i), *arguments) for i in range(2)]
        for expected_output, *pair in zip(expected, *shards, strict=True):
            is_partial = isinstance(rule.output, Partial)
            merged = rule.output.value(*pair) if is_partial else np.concatenate(pair, rule.output)
            np.testing.assert_allclose(
                merged, expected_output, 1e-5, 1e-6, err_msg=str(rule), strict=True
            )
        rule_count += 1
    assert rule_count == expected_count


def check_partitioning(case, partition_count=2, strategy=strategies.partition_by_axis):
    """Partition `case.program` and check its results. Return the partitioning, or None."""
    if partitioning := strategy(case.program, partition_count):
        partitioning = partitioning.map_programs(
            lambda subprogram: simplify_program(subprogram, case.config)
        )
        indexed_partitions = enumerate(partitioning.partitions)
        partition_results = [
            evaluate_program(partition, np.int64(i), *case.arguments)
            for i, partition in indexed_partitions
        ]
        results = evaluate_program(
            partitioning.epilogue, *case.arguments, *(x for xs in partition_results for x in xs)
        )
        for actual, expected in zip(
            results, evaluate_program(case.original, *case.arguments), strict=True
        ):
            np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5, strict=True)
    return partitioning


def get_carry_shapes(program):
    return [c.current.shape for op in program.ops if isinstance(op, Loop) for c in op.carries]


def run_recurrent_step(t, state, x, w):
    h, states, total = state
    h = jnp.tanh(read_row(x, t) @ w + h @ w)
    return [h, write_row(states, t, h), total + h.T @ read_row(x, t)]


RECURRENT_CASE = (
    run_recurrent_step,
    [normal(12, 5), normal(TRIP_COUNT, 12, 5), normal(5, 5)],
    normal(TRIP_COUNT, 12, 5),
    normal(5, 5) / 3,
)


@pytest.mark.parametrize("partition_count", [2, 3])
@pytest.mark.parametrize(
    "pass_names",
    [[], ["scan_outputs", "scan_inputs"], ["scan_outputs", "scan_inputs", "loop_fission"]],
)
def test_a_partition_computes_a_batch_shard_and_partial_sums(partition_count, pass_names):
    partitioning = check_partitioning(
        LoopCase(*RECURRENT_CASE).run_passes(*pass_names), partition_count
    )
    assert (12 // partition_count, 5) in get_carry_shapes(partitioning.partitions[0])
    assert not get_carry_shapes(partitioning.epilogue)
    matmuls = [
        op for op in partitioning.partitions[0].ops if getattr(op, "name", "") == "dot_general"
    ]
    assert all(op.operands[0].size < TRIP_COUNT * 12 * 5 for op in matmuls)


def test_a_loop_with_a_dynamic_trip_count_is_partitioned():
    assert check_partitioning(LoopCase(*RECURRENT_CASE, count=np.int64(7)))


def test_sharding_propagates_to_a_carry_that_a_sharded_carry_depends_on():
    def run_step(t, state, w):
        h = jnp.tanh(state[1] @ w)
        return [jnp.stack([h, h]), h]

    partitioning = check_partitioning(
        LoopCase(run_step, [normal(2, 4, 3), normal(4, 3)], normal(3, 3)).run_passes(), 4
    )
    assert get_carry_shapes(partitioning.partitions[0]) == [(2, 1, 3), (1, 3)]


def test_branches_are_partitioned():
    def run_step(b, t, state, w):
        first, second = b.create_nested_builder(), b.create_nested_builder()
        branches = (
            (first, [first.emit_call(jnp.matmul, state[0], w)]),
            (second, [second.emit_call(abs, w)]),
        )
        return b.build_cond(b.emit_call(lambda t: (t == 3).astype(np.int32), t), branches)

    assert get_carry_shapes(
        check_partitioning(
            LoopCase(run_step, [normal(4, 4)], normal(4, 4) / 2, takes_builder=True)
        ).partitions[0]
    ) == [(2, 4)]


def test_independent_iterations_are_partitioned():
    def run_step(t, state, x):
        y = jax.nn.softmax(read_row(x, t) * t.astype("f4"))
        return [write_row(state[0], t, y), state[1] + y]

    case = LoopCase(run_step, [normal(TRIP_COUNT, 3), normal(3)], normal(TRIP_COUNT, 3)).run_passes(
        "scan_outputs", "scan_inputs"
    )
    (loop,) = (op for op in check_partitioning(case).partitions[0].ops if isinstance(op, Loop))
    assert loop.trip_count == TRIP_COUNT // 2


@pytest.mark.parametrize(
    "run_step",
    [
        lambda t, s: [jnp.sin(s[0] - s[0].mean())],
        lambda t, s: [jnp.sin(s[0] @ s[0])],
        lambda t, s: [jnp.sin(s[0].T)],
        lambda t, s: [jnp.sin(s[0][::-1, ::-1])],
    ],
)
def test_a_loop_with_dependencies_along_every_axis_is_not_partitioned(run_step):
    assert check_partitioning(LoopCase(run_step, [normal(4, 4)])) is None


def test_independent_loops_run_in_separate_partitions():
    case = LoopCase(*RECURRENT_CASE)
    (h, *_, w, _), b = case.original.parameters, Builder(False)

    def build_recurrence(function, initial_state):
        def build_body(b, t, state, _):
            return [b.emit_call(lambda h, w: function(h @ w), state[0], w)], []

        return b.build_loop(
            make_constant(9, np.int64), [initial_state], build_body, Remarks("repeat")
        ).outputs[0]

    first, second = b.emit_call(lax.exp, build_recurrence(jnp.sin, h)), build_recurrence(jnp.cos, h)
    results = [build_recurrence(jnp.tanh, b.emit_call(lax.sub, first, second)), second]
    case.program = case.original = Program(case.original.parameters, b.ops, results)
    partitioning = check_partitioning(case, strategy=strategies.partition_by_loop)
    assert [
        len(partition.ops) for partition in (*partitioning.partitions, partitioning.epilogue)
    ] == [2, 1, 2]


def test_sharding_propagates_through_a_long_producer_chain():
    b, x = Builder(False), Var((4, 3), np.dtype("f4"))
    partitioner, y = Partitioner(2, Var((), np.dtype(np.int64))), x
    for _ in range(2000):
        y = b.emit_call(lax.sin, y)
    for op in b.ops:
        partitioner.add_op(op)
    shard = partitioner.get_shard(y, 0)
    assert isinstance(last := partitioner.ops[-1], Apply)
    assert (last.name, last.output, shard.shape) == ("sin", shard, (2, 3))


@pytest.mark.parametrize(
    ("batch_size", "trip_count", "core_count", "expected_count"),
    [(32, 100, 2, 2), (32, 100, 1, 0), (2, 9, 2, 0)],
)
def test_a_program_is_partitioned_only_if_the_estimated_time_decreases(
    batch_size, trip_count, core_count, expected_count
):
    state, w = [normal(batch_size, 128)], normal(128, 128) / 12
    case = LoopCase(lambda t, s, w: [jnp.tanh(s[0] @ w)], state, w, count=trip_count)
    partitioning = search.partition_program(case.program, case.config, core_count)
    assert (len(partitioning.partitions) if partitioning else 0) == expected_count
