"""Rewrites the reductions in a loop so that LLVM vectorizes them.

XLA reduces one element at a time. The rewrite combines whole slices elementwise.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from jax import lax

from graphlax.extend import (
    MIN_LIBRARY_REDUCTION_SIZE,
    Apply,
    Builder,
    CompileConfig,
    Loop,
    Op,
    Var,
    is_static,
    replace_ops,
)
from graphlax_cpu.outlining import eligibility, outlined_call
from graphlax_cpu.rewrites.simd import (
    LANE_COUNT,
    MAX_TERM_COUNT,
    MIN_VECTORIZED_ROW_LENGTH,
    Combine,
    reduce_terms_pairwise,
)
from graphlax_cpu.rewrites.unrolling import prevent_unrolling

# XLA's library for large reductions is slow if the last axis is at most this long.
MAX_SHORT_AXIS_LENGTH = 4
# From this row length on, the library is faster, and fuses the adjacent arithmetic.
MIN_LIBRARY_ROW_LENGTH = LANE_COUNT
# Scalar code is fast enough for fewer elements than this.
MIN_OPERAND_SIZE = 8

REDUCTIONS = {
    "reduce_sum": (lax.add, lax.reduce_sum),
    "reduce_max": (lax.max, lax.reduce_max),
    "reduce_min": (lax.min, lax.reduce_min),
}


def reduce_by_slices(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    reductions = {op for op in loop.body if isinstance(op, Apply) and op.name in REDUCTIONS}
    return replace_ops(loop, config, reductions, _rewrite_reduction)


def _rewrite_reduction(b: Builder, op: Apply) -> Var | None:
    x = op.operands[0]
    if (
        not is_static(x.shape)
        or x.size < MIN_OPERAND_SIZE
        or x.dtype.itemsize < 4
        or x.dtype.kind == "c"
    ):
        return None
    axes = [axis for axis in op.params["axes"] if x.shape[axis] > 1]
    length, inner = x.size // op.output.size, math.prod(x.shape[max(axes) + 1 :])
    if math.prod(x.shape[min(axes) :]) != length * inner:
        return None  # The axes are not adjacent.
    if inner == 1 and length >= MIN_LIBRARY_ROW_LENGTH and x.size >= MIN_LIBRARY_REDUCTION_SIZE:
        return None
    is_short_sum = (
        op.name == "reduce_sum" and length < MIN_VECTORIZED_ROW_LENGTH and op.output.size > 1
    )
    if is_short_sum and eligibility.can_outline(op):
        return None  # XLA's form is faster.
    if (
        x.size <= eligibility.MAX_OUTLINED_OP_SIZE
        or (length if inner == 1 else inner) <= MAX_SHORT_AXIS_LENGTH
    ):
        stacked = b.emit_reshape(x, (op.output.size // inner, length, inner))
        return b.emit_reshape(b.emit_call(_reduce_middle_axis, stacked, op.name), op.output.shape)
    return None


def _reduce_middle_axis(x: Any, name: str) -> Any:
    combine, reduce = REDUCTIONS[name]
    implementation = functools.partial(
        outlined_call.call_unfused_function, functools.partial(_reduce_slices, combine)
    )

    def compute_reference_result(x: Any) -> Any:
        # The derivative of max or min compares the result with `x`, so `x` must be computed only
        # once.
        return reduce(x if name == "reduce_sum" else outlined_call.materialize_array(x), [1])

    return outlined_call.call_with_reference_derivative(compute_reference_result, implementation, x)


def _reduce_slices(combine: Combine, x: Any) -> Any:
    outer, length, inner = x.shape
    flat = x.reshape(outer, length * inner)

    def make_slices(width: int) -> list[Any]:
        starts = range(0, length - width + 1, width)
        return [flat[:, start * inner : (start + width) * inner] for start in starts]

    # Choose the rows per slice so that each slice is whole vectors and the term count is bounded.
    unit = LANE_COUNT // math.gcd(LANE_COUNT, inner) if inner < LANE_COUNT // 2 else 1
    width = unit * -(-length // (unit * MAX_TERM_COUNT))
    if width == 1 or length < 2 * width:
        return prevent_unrolling(reduce_terms_pairwise(combine, make_slices(1)))
    partial = outlined_call.materialize_array(
        prevent_unrolling(reduce_terms_pairwise(combine, make_slices(width)))
    ).reshape(outer, width, inner)
    parts = [partial, x[:, length - length % width :]]
    return reduce_terms_pairwise(
        combine, [_reduce_slices(combine, part) for part in parts if part.size]
    )
