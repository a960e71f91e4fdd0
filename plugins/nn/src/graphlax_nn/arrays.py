"""Array helpers for all nn kernels: widening, broadcasting, summation and transposition."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import is_known_equal

Shape = tuple[int, ...]


def are_static(sizes: Iterable[Any]) -> bool:
    """Return whether none of `sizes` is symbolic."""
    return not any(map(jax.export.is_symbolic_dim, sizes))


def is_known_empty(shape: Shape) -> bool:
    """Return whether `shape` has no elements for every input. This adds no guard."""
    return any(is_known_equal(size, 0) for size in shape)


def widen_float_dtype(x: jax.Array) -> jax.Array:
    """Cast a 16-bit float `x` to float32, so that sums and exponentials round only once."""
    return x.astype(np.float32) if has_float_dtype(x) and x.dtype.itemsize < 4 else x


def has_float_dtype(x: jax.Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def broadcast_vector_along_axis(vector: jax.Array, shape: Shape, axis: int = -1) -> jax.Array:
    """Broadcast `vector` to `shape`, mapping its only dimension to `axis`."""
    return lax.broadcast_in_dim(vector, shape, (axis % len(shape),))


def collapse_pixel_axes(x: jax.Array) -> jax.Array:
    """Merge all axes of `x` but the last, unless symbolic spatial sizes would make it a gather."""
    return lax.collapse(x, 0, -1) if are_static(x.shape[1:-1]) else x


def compute_channel_sums(x: jax.Array, axis: int = -1) -> jax.Array:
    """Sum `x` over all axes except `axis`."""
    return lax.reduce_sum(x, [other for other in range(x.ndim) if other != axis % x.ndim])


def sum_arrays(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(lax.add, terms)


def apply_transpose(linear_function: Callable[[jax.Array], Any], shape: Shape, y: Any) -> jax.Array:
    """Apply the transpose of `linear_function`, whose argument has `shape`, to `y`."""
    argument = jax.ShapeDtypeStruct(shape, jax.tree.leaves(y)[0].dtype)
    return jax.linear_transpose(linear_function, argument)(y)[0]
