"""Resolves the `lengths` input of the ops that split a tensor into elements."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from graphlax.context import XlaOpKernelContext
from graphlax.dimensions.dimension import Dimension
from graphlax.dimensions.scope import is_known_equal
from graphlax.errors import InvalidArgumentError
from graphlax.values import is_tensor


class SliceLengths(NamedTuple):
    slice_count: int
    # The length of each slice, or only one length if all are equal.
    sizes: Sequence[int]


def resolve_slice_lengths(ctx: XlaOpKernelContext, value: Any, lengths: Any) -> SliceLengths:
    """Validate and return the `lengths` into which axis 0 of `value` is split.

    Call it before any other query of `ctx`, since it may specialize the number of slices.
    """
    lengths = lengths if is_tensor(lengths) else np.asarray(lengths)
    if lengths.ndim != 1 or not value.ndim:
        raise InvalidArgumentError(
            "lengths must have rank 1 and value rank >= 1, "
            f"got shapes {list(lengths.shape)} and {list(value.shape)}"
        )
    total = value.shape[0]
    if (size := _find_common_length(ctx, lengths, total)) is not None:
        return SliceLengths(lengths.size, [size])
    sizes = ctx.constant(lengths).tolist()
    if any(size < 0 for size in sizes) or sum(sizes) != total:
        raise InvalidArgumentError(
            f"lengths must be non-negative and sum to value.shape[0]={total}, got {sizes}"
        )
    return SliceLengths(len(sizes), sizes[:1] if len(set(sizes)) == 1 else sizes)


def _find_common_length(ctx: XlaOpKernelContext, lengths: Any, total: int) -> int | None:
    """Return the length of every slice, if it follows from the shapes or from a constant."""
    if is_known_equal(count := lengths.size, 0):
        return None
    first = ctx.try_constant(lengths[0])
    size = total // count if first is None else first.item()
    is_exact = is_known_equal(size * count, total) if first is None else size * count == total
    are_equal = (lengths == jnp.asarray(size, lengths.dtype)).all()
    # Reading each length would fix a number of slices that varies.
    if is_exact and isinstance(count, Dimension) and count.bounds[0] < count.bounds[1]:
        return size if ctx.constant(are_equal, speculate=True) else None
    return size if ctx.try_constant(are_equal) and is_exact else None
