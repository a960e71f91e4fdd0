"""The strategies that split a program into parallel partitions and an epilogue."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence

import attrs

from graphlax.extend import (
    MAX_CHECKED_SCAN_LENGTH,
    STEP_DTYPE,
    Block,
    Builder,
    Loop,
    Op,
    Program,
    ValueMap,
    Var,
    eliminate_dead_code,
    find_dependents,
    find_free_vars,
    has_checks,
    walk_ops,
)
from graphlax_cpu.cost_model import find_expensive_loops, is_memory_bound
from graphlax_cpu.partitioning.partitioner import NotPartitionable, Partitioner
from graphlax_cpu.partitioning.sharding_rules import Partial, Sharding


@attrs.frozen(eq=False)
class Partitioning:
    # Each takes its index, and then the program's parameters. They may all be the same object.
    partitions: Sequence[Program]
    # Takes the program's parameters, and then the results of each partition in order.
    epilogue: Program

    def map_programs(self, transform: Callable[[Program], Program]) -> "Partitioning":
        partitions = {
            partition: transform(partition) for partition in dict.fromkeys(self.partitions)
        }
        return Partitioning(
            [partitions[partition] for partition in self.partitions], transform(self.epilogue)
        )


def partition_by_axis(program: Program, partition_count: int) -> Partitioning | None:
    """Shard the carries or iterations of the expensive loops into `partition_count` partitions."""
    return _propagate_shardings(program, partition_count, find_expensive_loops(program), None)


def partition_by_batch(program: Program, partition_count: int, batch: Var) -> list[Partitioning]:
    """Shard axis 0 of the parameter `batch`, and the ops that follow it.

    A second candidate leaves the memory-bound matmuls, such as a classifier, to the epilogue, so
    that their weights are read only once.
    """
    matmuls = frozenset(op for op in program.ops if is_memory_bound(op, partition_count))
    candidates = (
        _propagate_shardings(program, partition_count, (), batch, excluded_ops)
        for excluded_ops in dict.fromkeys([frozenset(), matmuls])
    )
    return list(filter(None, candidates))


def _propagate_shardings(
    program: Program,
    partition_count: int,
    expensive_loops: Sequence[Loop],
    batch: Var | None,
    excluded_ops: Container[Op] = (),
) -> Partitioning | None:
    partitioner = Partitioner(partition_count, Var((), STEP_DTYPE, (0, partition_count - 1)))
    if batch:
        partitioner.shard_parameter(batch)
    epilogue: list[Op] = []
    epilogue_values: set[Var] = set()
    for op in program.ops:
        if (
            op in excluded_ops
            or not epilogue_values.isdisjoint(op.operands)
            or not _try_add_op(partitioner, op, op in expensive_loops)
        ):
            epilogue_values.update(op.outputs)
            epilogue.append(op)
        elif op.outputs and partitioner.shardings.keys().isdisjoint([*op.operands, *op.outputs]):
            epilogue.append(op)  # It is replicated, so each program that uses it computes it.
    if not partitioner.shardings:
        return None
    shardings = {
        var: partitioner.shardings.get(var) for var in _find_epilogue_inputs(epilogue, program)
    }
    results = list(map(partitioner.get_shard, shardings, shardings.values()))
    partition = Program([partitioner.index, *program.parameters], partitioner.ops, results)
    return _build_partitioning(
        program, [partition] * partition_count, [shardings] * partition_count, epilogue
    )


def _try_add_op(partitioner: Partitioner, op: Op, is_expensive: bool) -> bool:
    """Add `op` to `partitioner` and return whether it could be partitioned.

    Sharding starts at an expensive loop.
    """
    attempts = [functools.partial(partitioner.add_op, op)]
    if (
        is_expensive
        and isinstance(op, Loop)
        and partitioner.shardings.keys().isdisjoint(op.operands)
    ):
        largest_carries = sorted(op.carries, key=lambda carry: -carry.current.size)[:1]
        seeds = [
            (carry, axis) for carry in largest_carries for axis in range(len(carry.current.shape))
        ]
        starts = [
            functools.partial(partitioner.add_loop, op, {carry: axis}) for carry, axis in seeds
        ]
        attempts = [functools.partial(partitioner.partition_iterations, op), *starts, *attempts]
    for attempt in attempts:
        with contextlib.suppress(NotPartitionable):
            attempt()
            return True
    return False


def partition_by_loop(program: Program, partition_count: int) -> Partitioning | None:
    """Distribute the independent expensive loops among `partition_count` partitions.

    Each partition also computes the ops that depend only on its loops.
    """
    expensive_loops = find_expensive_loops(program)
    dependents = find_dependents(
        program.ops, [var for loop in expensive_loops for var in loop.outputs]
    )
    independent_loops = [loop for loop in expensive_loops if dependents.isdisjoint(loop.operands)]
    if len(independent_loops) < partition_count:
        return None
    loop_outputs = [
        [var for loop in independent_loops[i::partition_count] for var in loop.outputs]
        for i in range(partition_count)
    ]
    reachable_sets = [find_dependents(program.ops, outputs) for outputs in loop_outputs]
    owners = {
        op: {
            i
            for i, members in enumerate(reachable_sets)
            if not members.isdisjoint([*op.operands, *op.outputs])
        }
        for op in program.ops
    }
    epilogue = [
        op for op, members in owners.items() if len(members) > 1 or (not members and op.outputs)
    ]
    epilogue_inputs, parameters = (
        _find_epilogue_inputs(epilogue, program),
        [Var((), STEP_DTYPE), *program.parameters],
    )
    results = [[var for var in epilogue_inputs if var in reachable] for reachable in reachable_sets]
    partitions = [
        Program(parameters, [op for op, members in owners.items() if members <= {i}], results[i])
        for i in range(partition_count)
    ]
    return _build_partitioning(program, partitions, list(map(dict.fromkeys, results)), epilogue)


def _find_epilogue_inputs(epilogue: Sequence[Op], program: Program) -> list[Var]:
    """Return the values that the partitions must pass to `epilogue`."""
    used = find_free_vars(
        eliminate_dead_code(attrs.evolve(program, ops=epilogue)).ops, program.results
    )
    return [var for var in used if var.value is None and var not in program.parameters]


def _build_partitioning(
    program: Program,
    partitions: Sequence[Program],
    shardings: Sequence[Mapping[Var, Sharding | None]],
    epilogue: Sequence[Op],
) -> Partitioning | None:
    """Combine `partitions` with a program that merges their results and runs the ops `epilogue`.

    `shardings` maps, for each partition, the values of `program` that it returns to their
    shardings.
    """
    if has_checks(*program.ops) and any(map(_must_stop_on_failure, walk_ops(program.ops))):
        return None
    partition_results = [[var.clone_var() for var in partition.results] for partition in partitions]
    shards: dict[tuple[Var, Sharding | None], list[Var]] = defaultdict(list)
    for result_shardings, arrays in zip(shardings, partition_results, strict=True):
        for key, array in zip(result_shardings.items(), arrays, strict=True):
            shards[key].append(array)
    b = Builder(is_differentiable=False)
    value_map = ValueMap(
        (var, _merge_shards(b, arrays, sharding)) for (var, sharding), arrays in shards.items()
    )
    live_ops = eliminate_dead_code(attrs.evolve(program, ops=epilogue)).ops
    results = b.inline_block(Block(live_ops, program.results), value_map)
    parameters = [*program.parameters, *itertools.chain(*partition_results)]
    return Partitioning(partitions, Program(parameters, b.ops, results)).map_programs(
        eliminate_dead_code
    )


def _must_stop_on_failure(op: Op) -> bool:
    """Return whether `op` is a loop that relies on a failed check to terminate it.

    A partition is not notified of another's failure, and would continue such a loop.
    """
    return isinstance(op, Loop) and (
        op.predicate_index is not None or op.limit.bounds[1] > MAX_CHECKED_SCAN_LENGTH
    )


def _merge_shards(b: Builder, arrays: Sequence[Var], sharding: Sharding | None) -> Var:
    if isinstance(sharding, Partial):
        return functools.reduce(functools.partial(b.emit_call, sharding.value), arrays)
    return arrays[0] if sharding is None else b.emit_concatenate(arrays, sharding)
