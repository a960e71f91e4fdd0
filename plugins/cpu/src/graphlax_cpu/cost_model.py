"""Estimates the execution time of ops on a CPU, in microseconds."""

from collections.abc import Iterable

from graphlax.extend import (
    Apply,
    Loop,
    Op,
    Program,
    count_multiplications,
    estimate_trip_count,
    primitives,
)
from graphlax_cpu.outlining import eligibility
from graphlax_cpu.rewrites import matmul, single_thread_matmul
from graphlax_cpu.rewrites.simd import LANE_COUNT

# The throughput of one core, per microsecond.
MULTIPLICATIONS_PER_US = 120_000
CACHE_BYTES_PER_US = 100_000
MEMORY_BYTES_PER_US = 60_000
ARITHMETIC_OPS_PER_US = 20_000
TRANSCENDENTAL_OPS_PER_US = 6_000
SCALAR_OPS_PER_US = 2_000
# A convolution that copies its patches with scalar code takes this many times as long.
SCALAR_PATCH_SLOWDOWN = 3
# The overhead of a library call, including the exit from the loop's outlined region.
LIBRARY_CALL_OVERHEAD_US = 0.5
# The overhead of waking the other cores for a matmul and waiting for the slowest.
FORK_JOIN_OVERHEAD_US = 10

# XLA parallelizes a matmul with at least this many multiplications.
MIN_PARALLEL_MULTIPLICATIONS = 2**23
# Larger weights exceed the cache of a core, so each partition would read them from memory.
MAX_CACHED_WEIGHT_BYTES = 2**20
# A loop body with this many ops compiles for seconds. Its matmuls dominate if they take this many
# times as long as its other ops would, even with a dispatch for each.
MIN_DOMINATED_OP_COUNT, MIN_DOMINANCE_RATIO = 256, 4


def estimate_microseconds(ops: Iterable[Op], core_count: int) -> float:
    return sum(_estimate_op_microseconds(op, core_count) for op in ops)


def find_expensive_loops(program: Program) -> list[Loop]:
    """Return the top-level loops of `program` that take at least 10% of its total loop time."""
    times = {op: _estimate_op_microseconds(op, 1) for op in program.ops if isinstance(op, Loop)}
    return [loop for loop, time in times.items() if 10 * time >= sum(times.values())]


def is_dominated_by_matmuls(loop: Loop) -> bool:
    """Return whether `loop` has many small ops whose speed does not matter, as a decoder has."""
    if len(loop.body) < MIN_DOMINATED_OP_COUNT:
        return False
    matmul_time = estimate_microseconds((op for op in loop.body if op.name == "dot_general"), 1)
    other_time = estimate_microseconds(loop.body, 1) - matmul_time
    overhead = LIBRARY_CALL_OVERHEAD_US * len(loop.body)
    return matmul_time >= MIN_DOMINANCE_RATIO * (other_time + overhead)


def is_memory_bound(op: Op, partition_count: int) -> bool:
    """Return whether `op` is a matmul that mostly waits for its weights in each partition."""
    if not isinstance(op, Apply) or op.name != "dot_general":
        return False
    arithmetic_time = count_multiplications(op) / partition_count / MULTIPLICATIONS_PER_US
    return _estimate_weight_read_microseconds(op) > arithmetic_time


def _estimate_weight_read_microseconds(op: Apply) -> float:
    byte_count = op.operands[1].nbytes
    return byte_count / MEMORY_BYTES_PER_US if byte_count > MAX_CACHED_WEIGHT_BYTES else 0


def _has_scalar_patches(op: Apply) -> bool:
    """Return whether `op` is a convolution whose input features are not whole vectors.

    In a filter gradient they are the batch, which a partition may make too small.
    """
    if op.name != "conv_general_dilated":
        return False
    feature_count = op.operands[0].shape[op.params["dimension_numbers"].lhs_spec[1]]
    return isinstance(feature_count, int) and feature_count % (LANE_COUNT // 2) != 0


def _estimate_op_microseconds(op: Op, core_count: int) -> float:
    if not isinstance(op, Apply):
        block_time = max(
            (estimate_microseconds(block, core_count) for block in op.blocks), default=0
        )
        return block_time * (_estimate_iteration_count(op) if isinstance(op, Loop) else 1)
    if op.name in primitives.VIEWS or op.name == "slice":
        return 0
    if op.name in primitives.CONTRACTIONS:
        multiplication_count, max_operand_bytes = (
            count_multiplications(op),
            max(x.nbytes for x in op.operands),
        )
        is_parallel = (
            multiplication_count >= MIN_PARALLEL_MULTIPLICATIONS
            or max_operand_bytes > single_thread_matmul.MAX_SINGLE_THREAD_WEIGHT_BYTES
        )
        time = max(
            multiplication_count / MULTIPLICATIONS_PER_US, max_operand_bytes / CACHE_BYTES_PER_US
        )
        time *= SCALAR_PATCH_SLOWDOWN if _has_scalar_patches(op) else 1
        time += _estimate_weight_read_microseconds(op)
        time = min(time, time / core_count + FORK_JOIN_OVERHEAD_US) if is_parallel else time
        is_inline = op.name == "dot_general" and (
            eligibility.can_outline(op) or matmul.is_small_matmul(op)
        )
        return time if is_inline else time + LIBRARY_CALL_OVERHEAD_US
    accessed = op.operands[1] if op.name == "dynamic_update_slice" else op.output
    accessed = op.operands[0] if op.name in primitives.REDUCTIONS else accessed
    time = max(accessed.size, LANE_COUNT) / _get_throughput(op.name)
    # A parallelized op scales sublinearly: it waits for memory and for the slowest core.
    return time if accessed.size <= eligibility.MAX_OUTLINED_OP_SIZE else time / core_count**0.5


def _estimate_iteration_count(loop: Loop) -> float:
    """Estimate the iteration count of `loop`.

    A strip-mined loop with a dynamic trip count has fewer iterations than the original loop.
    """
    quotient = loop.limit.get_producer("div")
    tile_size = quotient.operands[1].bounds[0] if quotient else 1
    return estimate_trip_count(loop) / max(tile_size, 1)


def _get_throughput(name: str) -> int:
    if name in primitives.TRANSCENDENTAL | primitives.REDUCTIONS:
        return TRANSCENDENTAL_OPS_PER_US
    is_simple = name in primitives.ARITHMETIC | primitives.DATA_MOVEMENT | primitives.DYNAMIC_SLICES
    return ARITHMETIC_OPS_PER_US if is_simple else SCALAR_OPS_PER_US
