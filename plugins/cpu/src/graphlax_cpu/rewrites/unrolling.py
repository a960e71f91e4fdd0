"""Keeps LLVM from unrolling the loop over a short row, so that it vectorizes that loop.

LLVM fully unrolls a loop of few instructions before its loop vectorizer runs, and XLA disables the
vectorizer for straight-line code. No compiler option changes that for a single program.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from graphlax.extend import is_static
from graphlax_cpu.outlining import eligibility, outlined_call
from graphlax_cpu.rewrites.simd import LANE_COUNT

# LLVM fully unrolls a loop if that results in fewer instructions than this.
UNROLL_THRESHOLD = 300
# The instruction count of a loop body that only copies an element.
MIN_BODY_SIZE = 5
# Up to this trip count, LLVM simulates the iterations, omits the instructions that it can fold,
# and raises the threshold by about this factor.
MAX_SIMULATED_TRIP_COUNT, SIMULATED_THRESHOLD_FACTOR = 10, 1.1


def get_row_length(shape: Sequence[int]) -> int:
    """Return the trip count of the innermost loop over an array of `shape`."""
    return next((size for size in reversed(shape) if size != 1), 1)


def has_short_rows(x: Any) -> bool:
    """Return whether LLVM may unroll the loop over a row of `x`, and could vectorize it instead.

    Below `LANE_COUNT`, it would use slow masked instructions unless the row is one whole vector.
    """
    if not is_static(x.shape) or x.dtype not in ("f4", "f8", "i4"):
        return False
    length = get_row_length(x.shape)
    is_short = length == LANE_COUNT // 2 or LANE_COUNT <= length < UNROLL_THRESHOLD / MIN_BODY_SIZE
    return is_short and 0 < x.size <= eligibility.MAX_OUTLINED_OP_SIZE


def prevent_unrolling(x: Any, step: Any = 0) -> Any:
    """Return `x`, from a fusion whose loop over a row has too many instructions to be unrolled.

    In the body of a loop, `step` must be its index, or XLA hoists the added instructions.
    """
    if not has_short_rows(x):
        return x
    return outlined_call.call_with_reference_derivative(
        lambda x, _: x, _add_dead_instructions, x, lax.convert_element_type(step, np.int32)
    )


def _add_dead_instructions(x: Any, step: Any) -> Any:
    """Return `x` where its column index is not -1, which LLVM proves only after vectorizing."""
    axis = max(axis for axis, size in enumerate(x.shape) if size != 1)
    # LLVM folds these zeros, and XLA does not.
    zeros = lax.shift_right_logical(lax.broadcast(step, x.shape), np.int32(32))
    columns, sentinel = lax.broadcasted_iota(np.int32, x.shape, axis) | zeros, np.int32(-1)
    body_size = UNROLL_THRESHOLD / x.shape[axis]
    if x.shape[axis] <= MAX_SIMULATED_TRIP_COUNT:  # The simulation does not fold this op.
        columns, body_size = lax.population_count(columns), body_size * SIMULATED_THRESHOLD_FACTOR
    for _ in range(math.ceil((body_size - MIN_BODY_SIZE) / 2)):
        columns, sentinel = columns ^ (columns << 1), sentinel ^ (sentinel << 1)  # A bijection.
    return lax.select(columns == sentinel, lax.full_like(x, 0), x)
