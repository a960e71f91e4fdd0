"""Computations on image sizes, which may be symbolic."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphlax import is_known_equal


def are_static(*sizes: int) -> bool:
    return not any(map(jax.export.is_symbolic_dim, sizes))


def select_array_module(*sizes: int) -> Any:
    """Return NumPy, which computes at compile time, or `jax.numpy` if a size is symbolic."""
    return np if are_static(*sizes) else jnp


def enumerate_indices(size: int, dtype: Any = np.float32) -> Any:
    """Return the vector 0, 1, ..., `size` - 1."""
    return np.arange(size, dtype=dtype) if are_static(size) else jax.lax.iota(dtype, size)


def can_broadcast_size(size: int, target: int) -> bool:
    """Return whether `size` is 1 or `target`, with no guard if either is known."""
    return is_known_equal(size, 1) or size in (target, 1)
