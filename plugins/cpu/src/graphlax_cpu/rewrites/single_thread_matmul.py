"""Keeps the matmuls of an iteration on one core where multithreading would be slower.

In a partition, the other cores are busy. Elsewhere, a small matmul takes less time than waking
them.
"""

from collections.abc import Sequence

from graphlax.extend import (
    Apply,
    Builder,
    CompileConfig,
    Loop,
    Op,
    Var,
    emit_weight_matmul,
    find_weight_matmuls,
    get_weight_axis,
    replace_ops,
)
from graphlax_cpu.conditions import is_partition
from graphlax_cpu.outlining import eligibility
from graphlax_cpu.rewrites.matmul import is_static_real_matmul

# A matmul with at most this many rows is bound by reading its weights.
MEMORY_BOUND_ROW_COUNT = 8
# XLA's library parallelizes a matmul with larger weights or more rows.
MAX_SINGLE_THREAD_WEIGHT_BYTES = 2**18
MAX_SINGLE_THREAD_ROW_COUNT = 64
# The library processes this many columns at a time.
TILE_COLUMN_COUNT = 64
MAX_TILE_COUNT = 16


def tile_weight_columns(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Split each matmul with large weights in `loop` into one matmul per tile of columns."""

    def tile_matmul(b: Builder, op: Apply) -> Var | None:
        (x, weights), axis, columns = op.operands, get_weight_axis(op), op.output.shape[-1]
        tile_count = -(-weights.nbytes // MAX_SINGLE_THREAD_WEIGHT_BYTES)
        width = -(-columns // (tile_count * TILE_COLUMN_COUNT)) * TILE_COLUMN_COUNT
        if (
            width >= columns
            or tile_count > MAX_TILE_COUNT
            or op.output.size > columns * MAX_SINGLE_THREAD_ROW_COUNT
        ):
            return None
        starts = range(0, columns, width)
        tiles = [b.emit_slice(weights, 1 - axis, i, min(i + width, columns)) for i in starts]
        return b.emit_concatenate(
            [emit_weight_matmul(b, op, x, tile, axis) for tile in tiles], len(x.shape) - 1
        )

    candidates = filter(is_static_real_matmul, find_weight_matmuls(loop))
    matmuls = {op for op in candidates if is_partition(config) or _is_memory_bound_matmul(op)}
    return replace_ops(loop, config, matmuls, tile_matmul)


def _is_memory_bound_matmul(op: Apply) -> bool:
    has_few_rows = op.output.size <= op.output.shape[-1] * MEMORY_BOUND_ROW_COUNT
    return (
        has_few_rows
        and op.operands[1].nbytes < 2 * MAX_SINGLE_THREAD_WEIGHT_BYTES
        and not eligibility.can_outline(op)
    )
