"""Searches for the fastest partitioning of a program across CPU cores.

XLA parallelizes a large op, but runs a loop of small ops on one core. In a network, it also
synchronizes the cores after each layer, which a partition of the batch does not need.
"""

import attrs

from graphlax.extend import (
    Check,
    CompileConfig,
    Failure,
    Op,
    Program,
    eliminate_dead_code,
    has_effects,
    map_ops,
    simplify_program,
)
from graphlax_cpu import cost_model
from graphlax_cpu.partitioning import strategies
from graphlax_cpu.partitioning.strategies import Partitioning

PARTITION_COUNTS = (2, 4, 8)
# The overhead of submitting a partition to a thread and collecting its results.
THREAD_DISPATCH_OVERHEAD_US = 40
# Shorter loops, and shorter programs without such loops, are not partitioned.
MIN_LOOP_MICROSECONDS = 4 * THREAD_DISPATCH_OVERHEAD_US
MIN_NETWORK_MICROSECONDS = 10 * THREAD_DISPATCH_OVERHEAD_US
# XLA's cores wait for each other after every op, which the cost of the ops does not include.
NETWORK_PARALLEL_EFFICIENCY = 0.8
# The estimates are approximate, so a partitioning must save at least this fraction of the time.
MIN_SAVING_RATIO = 0.1

# A partition cannot determine which failure is first, so the unpartitioned program reports it.
_UNSPECIFIED_FAILURE = Failure(str, "")


def partition_program(
    program: Program, config: CompileConfig, core_count: int, *, can_shard_batch: bool = True
) -> Partitioning | None:
    """Return the partitioning with the lowest estimated time on `core_count` cores.

    Return None if there is none, or if it saves less than `MIN_SAVING_RATIO` of the time.
    """
    if core_count < 2 or has_effects(*program.ops):
        return None
    loops = cost_model.find_expensive_loops(program)
    if cost_model.estimate_microseconds(loops, core_count) < MIN_LOOP_MICROSECONDS:
        loops = []
    unpartitioned_time = cost_model.estimate_microseconds(program.ops, core_count)
    if not loops and not (can_shard_batch and unpartitioned_time >= MIN_NETWORK_MICROSECONDS):
        return None
    candidates = enumerate_partitionings(program, config, core_count, has_loops=bool(loops))
    efficiency = 1 if loops else NETWORK_PARALLEL_EFFICIENCY
    times = {
        partitioning: _estimate_partitioning_microseconds(partitioning, core_count, efficiency)
        for partitioning in candidates
    }
    best = min(times, key=times.__getitem__, default=None)
    if best and times[best] < unpartitioned_time / efficiency * (1 - MIN_SAVING_RATIO):
        for loop in (
            loop
            for partition in best.partitions
            for loop in cost_model.find_expensive_loops(partition)
        ):
            config.add_remark(
                loop, f"in one of {len(best.partitions)} partitions that run in parallel"
            )
        return best.map_programs(lambda subprogram: simplify_program(subprogram, config))
    reason = (
        f"the estimated saving of the best partitioning is below {MIN_SAVING_RATIO:.0%}"
        if best
        else "no axis or set of loops splits into independent, equal partitions"
    )
    for loop in loops:
        config.add_remark(loop, reason, is_applied=False)
    return None


def enumerate_partitionings(
    program: Program, config: CompileConfig, core_count: int, *, has_loops: bool = True
) -> list[Partitioning]:
    inputs = (x for x in program.parameters if x.shape and x not in config.invariant_parameters)
    batch = max(inputs, key=lambda x: (len(x.shape) > 1, x.size), default=None)
    # With fewer partitions than cores, XLA's own parallelism is at least as fast.
    is_divisible = batch and core_count in PARTITION_COUNTS and batch.shape[0] % core_count == 0
    if not (has_loops or is_divisible):
        return []
    without_messages = eliminate_dead_code(
        attrs.evolve(program, ops=map_ops(program.ops, _remove_message))
    )
    program = simplify_program(without_messages, config)
    if batch and not has_loops:
        return strategies.partition_by_batch(program, core_count, batch)
    strategy_functions = strategies.partition_by_axis, strategies.partition_by_loop
    partition_counts = [count for count in PARTITION_COUNTS if count <= core_count]
    return [
        partitioning
        for count in partition_counts
        for strategy in strategy_functions
        if (partitioning := strategy(program, count))
    ]


def _estimate_partitioning_microseconds(
    partitioning: Partitioning, core_count: int, epilogue_efficiency: float = 1
) -> float:
    partitions, epilogue = partitioning.partitions, partitioning.epilogue
    max_partition_time = max(
        cost_model.estimate_microseconds(partition.ops, 1) for partition in set(partitions)
    )
    transfer_time = (
        sum(var.nbytes for partition in partitions for var in partition.results)
        / cost_model.MEMORY_BYTES_PER_US
    )
    # The backward loops depend on all forward loops, and may then be partitioned again.
    nested = strategies.partition_by_loop(epilogue, len(partitions))
    nested_times = [_estimate_partitioning_microseconds(nested, core_count)] if nested else []
    epilogue_time = min([cost_model.estimate_microseconds(epilogue.ops, core_count), *nested_times])
    return (
        max_partition_time
        + THREAD_DISPATCH_OVERHEAD_US * len(partitions)
        + transfer_time
        + epilogue_time / epilogue_efficiency
    )


def _remove_message(op: Op) -> Op:
    return (
        Check(op.predicate, _UNSPECIFIED_FAILURE, source=op.source) if isinstance(op, Check) else op
    )
