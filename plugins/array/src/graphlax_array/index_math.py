"""Arithmetic on indices and coordinates, without bounds checks."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from graphlax import is_known_equal


def take_rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Return the rows of `x` at `indices`, without a bounds check."""
    if is_known_equal(x.shape[0], 0):
        return lax.full((*indices.shape, *x.shape[1:]), 0, x.dtype)
    return x.at[indices.astype(np.int32)].get(mode="clip", wrap_negative_indices=False)


def count_occurrences(indices: jax.Array, size: int) -> jax.Array:
    """Return how many times each integer in [0, `size`) occurs in `indices`."""
    return jnp.zeros(size, np.int32).at[indices].add(1, wrap_negative_indices=False)


def invert_permutation(permutation: jax.Array) -> jax.Array:
    positions = lax.iota(permutation.dtype, permutation.shape[0])
    return jnp.zeros_like(positions).at[permutation].set(positions, wrap_negative_indices=False)


def argsort_keys(*keys: jax.Array) -> jax.Array:
    """Return the stable permutation that sorts `keys` lexicographically, first key first."""
    return lax.sort([*keys, lax.iota(np.int32, keys[0].shape[0])], num_keys=len(keys))[-1]


def pair_adjacent_rows(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return `x[:-1]` and `x[1:]`, whose row counts are identical also if they are symbolic."""
    row_count = x.shape[0]
    pair_count = max_dim(row_count - 1, 0)
    return lax.slice_in_dim(x, 0, pair_count), lax.slice_in_dim(
        x, row_count - pair_count, row_count
    )


def compute_differences(x: jax.Array) -> jax.Array:
    previous_rows, next_rows = pair_adjacent_rows(x)
    return next_rows - previous_rows


def is_nondecreasing(x: jax.Array) -> jax.Array:
    return lax.le(*pair_adjacent_rows(x)).all()


def shift_rows(x: jax.Array) -> jax.Array:
    """Return the row before each row of `x`, and zeros for the first."""
    return lax.pad(x, np.zeros((), x.dtype), [(1, -1, 0), *[(0, 0, 0)] * (x.ndim - 1)])


def compute_run_offsets(labels: jax.Array) -> jax.Array:
    """Return the offset of each of `labels` within its run of equal consecutive values."""
    positions = lax.iota(np.int32, labels.shape[0])
    return positions - lax.cummax(jnp.where(labels != shift_rows(labels), positions, 0))


def ravel_indices(indices: jax.Array, sizes: jax.Array) -> jax.Array:
    """Return the row-major flat index of each row of coordinates in `indices`."""
    suffix_products = lax.cumprod(sizes, reverse=True)
    return (indices * jnp.append(suffix_products, 1)[1:]).sum(1, dtype=indices.dtype)


def is_product_representable(sizes: jax.Array) -> jax.Array:
    """Return whether the product of the positive `sizes` is representable in their dtype."""
    products = lax.cumprod(sizes)
    return (
        products[:-1] <= lax.div(lax.full_like(sizes, np.iinfo(sizes.dtype).max), sizes)[1:]
    ).all()


def unravel_indices(flat_indices: jax.Array, sizes: jax.Array) -> jax.Array:
    """Return the coordinates of the row-major `flat_indices`, along a new last axis.

    The first coordinate never wraps around.
    """
    suffix_products = lax.cumprod(sizes, reverse=True)
    flat_indices, suffix_products, sizes = jnp.broadcast_arrays(
        flat_indices[..., None], suffix_products, sizes
    )
    is_first = lax.iota(np.int32, flat_indices.shape[-1]) == 0
    return lax.div(
        jnp.where(is_first, flat_indices, lax.rem(flat_indices, suffix_products)),
        lax.div(suffix_products, sizes),
    )
