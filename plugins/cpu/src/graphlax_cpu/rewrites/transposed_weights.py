"""Computes `x @ weights` as `(weights.T @ x.T).T` if `x` has few rows.

XLA's libraries copy the right operand of a matmul into a blocked layout in each call, and read the
left operand in place. With few rows, copying the weights takes longer than the multiplications.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.extend import (
    MIN_LIBRARY_MATMUL_DIMENSION,
    Apply,
    Builder,
    CompileConfig,
    Loop,
    Op,
    Program,
    Var,
    count_multiplications,
    estimate_trip_count,
    find_invariant_matmuls,
    find_precomputable_ops,
    get_contracted_axes,
    get_matmul_dimensions,
    replace_ops,
)
from graphlax_cpu.conditions import is_partition
from graphlax_cpu.outlining import outlined_call
from graphlax_cpu.rewrites.matmul import MIN_TRIP_COUNT, is_static_real_matmul
from graphlax_cpu.rewrites.op_replacement import replace_program_ops
from graphlax_cpu.rewrites.simd import LANE_COUNT

# Smaller weights stay in a core's cache, where copying them is fast.
MIN_WEIGHT_ELEMENTS = 2**18
# The weights must have this many times as many elements as `x` and the result together.
MIN_SIZE_RATIO = 2
# The rows of `x` become SIMD lanes. If some lanes are idle, the weights must be this much larger.
PARTIAL_VECTOR_FACTOR = 4

_CONTRACT_LAST_AXES = (((1,), (1,)), ((), ()))


def transpose_precomputed_weights(program: Program, config: CompileConfig) -> Program:
    """Rewrite the top-level matmuls whose transposed weights can be cached between calls."""
    weights = set(config.invariant_parameters)
    weights.update(x for op in find_precomputable_ops(program, weights) for x in op.outputs)
    matmuls = {
        op
        for op in filter(_should_transpose, _find_matmuls(program))
        if [x in weights or x.value is not None for x in op.operands] == [False, True]
    }
    # Eigen may run the matmuls, and has no vector code for a result with very few columns.
    may_use_eigen = is_partition(config) or not _has_most_multiplications(matmuls, program)
    min_rows = MIN_LIBRARY_MATMUL_DIMENSION if may_use_eigen else 0
    return replace_program_ops(
        program, config, lambda b, op: _swap_operands(b, b, op, min_rows) if op in matmuls else None
    )


def transpose_loop_weights(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Rewrite the matmuls of `loop` whose weights can be transposed before it."""
    # In a partition, tiles of the weights are faster, since they stay on one thread.
    if is_partition(config) or estimate_trip_count(loop) < MIN_TRIP_COUNT:
        return None
    before, captures = config.make_builder(), set(loop.captures)
    candidates = filter(_should_transpose, find_invariant_matmuls(loop, 1))
    matmuls = {op for op in candidates if op.operands[1] in captures}
    replaced = replace_ops(loop, config, matmuls, functools.partial(_swap_operands, before))
    return replaced and [*before.ops, *replaced]


def _swap_operands(weight_builder: Builder, b: Builder, op: Apply, min_rows: int = 0) -> Var:
    x = b.emit_call(_flatten_to_matrix, op.operands[0], get_contracted_axes(op, 0))
    if (padding := min_rows - x.shape[0]) > 0:
        x = b.emit_call(jnp.pad, x, ((0, padding), (0, 0)))
    weights = weight_builder.emit_call(
        _flatten_to_matrix, op.operands[1], get_contracted_axes(op, 1)
    )
    columns = b.build_dot(op, weights, x, _CONTRACT_LAST_AXES)
    # Within a fusion, the transpose would keep LLVM from vectorizing the other ops.
    rows = b.emit_call(outlined_call.call_unfused_function, _ravel_columns, columns)
    return b.emit_reshape(b.emit_slice(rows, 0, 0, op.output.size), op.output.shape)


def is_dominated_by_transposed_matmuls(program: Program) -> bool:
    """Return whether transposed matmuls have most multiplications of the top-level ones."""

    def is_transposed(op: Apply) -> bool:
        batch_size, rows, depth, columns = get_matmul_dimensions(op)
        has_layout = op.params["dimension_numbers"] == _CONTRACT_LAST_AXES
        return has_layout and _has_large_weights(batch_size, columns, depth, rows)

    return _has_most_multiplications(list(filter(is_transposed, _find_matmuls(program))), program)


def _find_matmuls(program: Program) -> list[Apply]:
    return [op for op in program.ops if isinstance(op, Apply) and is_static_real_matmul(op)]


def _should_transpose(op: Apply) -> bool:
    is_float32 = is_static_real_matmul(op) and op.output.dtype == np.float32
    return is_float32 and _has_large_weights(*get_matmul_dimensions(op))


def _has_large_weights(batch_size: int, rows: int, depth: int, columns: int) -> bool:
    """XLA generates its own code for a single row, which reads the weights in place."""
    has_partial_vector = rows > LANE_COUNT and rows % LANE_COUNT != 0
    min_size = max(
        MIN_WEIGHT_ELEMENTS * (PARTIAL_VECTOR_FACTOR if has_partial_vector else 1),
        MIN_SIZE_RATIO * rows * (depth + columns),
    )
    return batch_size == 1 and rows > 1 and depth * columns >= min_size


def _has_most_multiplications(matmuls: Collection[Apply], program: Program) -> bool:
    total = sum(map(count_multiplications, _find_matmuls(program)))
    return 2 * sum(map(count_multiplications, matmuls)) > total


def _ravel_columns(x: Any) -> Any:
    """The result is flat, since XLA would transpose a matrix only by changing its layout."""
    return x.T.ravel()


def _flatten_to_matrix(x: Any, column_axes: tuple[int, ...]) -> Any:
    """Return `x` as a matrix whose columns are `column_axes`, and whose rows are its other axes."""
    row_rank = x.ndim - len(column_axes)
    last_axes = tuple(range(row_rank, x.ndim))
    moved = jnp.moveaxis(x, column_axes, last_axes)
    matrix = lax.collapse(lax.collapse(moved, row_rank), 0, row_rank)
    # The barrier keeps the simplifiers from merging a transpose into the matmul.
    return matrix if column_axes == last_axes else lax.optimization_barrier(matrix)
