"""Helpers for batches of matrices: input validation and basic operations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext, is_known_equal

# Keeps the derivative of eigenvectors and singular vectors finite at repeated values. TensorFlow
# uses the same constant.
RECIPROCAL_EPSILON = 1e-20
# The `static_shape_reason` of the kernels for which only the batch dimensions may be symbolic.
SPECTRUM_REASON = "padding the rows or columns of a matrix would change its spectrum"


def read_matrices(ctx: XlaOpKernelContext, name: str) -> jax.Array:
    x: jax.Array = ctx.input(name)
    if x.ndim < 2:
        raise InvalidArgumentError(f"{name} must have rank >= 2, got shape {list(x.shape)}")
    return x


def read_square_matrices(ctx: XlaOpKernelContext, name: str) -> jax.Array:
    x = read_matrices(ctx, name)
    if x.shape[-2] != x.shape[-1]:
        raise InvalidArgumentError(
            f"{name} must be square in its last two dimensions, got shape {list(x.shape)}"
        )
    return x


def read_rhs(ctx: XlaOpKernelContext, row_count: int) -> jax.Array:
    rhs = read_matrices(ctx, "rhs")
    if rhs.shape[-2] != row_count:
        raise InvalidArgumentError(
            f"rhs must have {row_count} rows, one per equation, got shape {list(rhs.shape)}"
        )
    return rhs


def require_same_batch_shape(**operands: jax.Array) -> None:
    first_shape, *other_shapes = (x.shape[:-2] for x in operands.values())
    if any(shape != first_shape for shape in other_shapes):
        shapes = " and ".join(str(list(x.shape)) for x in operands.values())
        raise InvalidArgumentError(
            f"{' and '.join(operands)} must have equal batch dimensions, got shapes {shapes}"
        )


def broadcast_batch_axes(*operands: jax.Array) -> list[jax.Array]:
    batch_shape = jnp.broadcast_shapes(*(x.shape[:-2] for x in operands))
    return [jnp.broadcast_to(x, batch_shape + x.shape[-2:]) for x in operands]


def is_known_empty(x: jax.Array) -> bool:
    """Return whether `x` is empty in every call. Padded kernels also accept an empty `x`."""
    return is_known_equal(x.size, 0)


def widen_float16_array(x: jax.Array) -> jax.Array:
    """Cast a float16 `x` to float32, since no backend factorizes in half precision."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


def compute_adjoint(x: jax.Array) -> jax.Array:
    return jnp.conj(x).mT


def make_identity_matrices(
    batch_shape: tuple[int, ...], row_count: int, column_count: int, dtype: np.dtype
) -> jax.Array:
    shape = (*batch_shape, row_count, column_count)
    row, column = (
        lax.broadcasted_iota(np.int32, shape, len(batch_shape) + axis) for axis in (0, 1)
    )
    return (row == column).astype(dtype)


def make_identity_matrices_like(x: jax.Array) -> jax.Array:
    return make_identity_matrices(x.shape[:-2], x.shape[-2], x.shape[-1], x.dtype)


def get_diagonal(x: jax.Array) -> jax.Array:
    """Return the diagonals of square matrices `x`, by a strided slice: a gather may not fuse."""
    size = x.shape[-1]
    if not isinstance(size, int):  # A stride must be static.
        return jnp.where(make_identity_matrices((), size, size, np.dtype(bool)), x, 0).sum(-1)
    flat = x.reshape(*x.shape[:-2], size * size)
    return lax.slice_in_dim(flat, 0, size * size, size + 1, axis=-1)


def compute_safe_reciprocal(x: jax.Array) -> jax.Array:
    return x / (x * x + RECIPROCAL_EPSILON)


def compute_pairwise_differences(values: jax.Array) -> jax.Array:
    """Return `values[j] - values[i]` at index `[i, j]`."""
    return values[..., None, :] - values[..., :, None]


def mask_values_with_nan(is_valid: jax.Array, x: jax.Array) -> jax.Array:
    """Return `x`, with NaN in every batch element for which `is_valid` is false."""
    return jnp.where(lax.expand_dims(is_valid, range(is_valid.ndim, x.ndim)), x, np.nan)


def map_batch_axes(function: Callable[..., Any], first: jax.Array, *others: jax.Array) -> Any:
    """Map `function` over the batch axes of `first`, which `others` must also have."""
    for _ in first.shape[:-2]:
        function = jax.vmap(function)
    return function(first, *others)
