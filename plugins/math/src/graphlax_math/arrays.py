"""Dtype predicates and small array operations that all math kernels use."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def is_integer(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, np.integer)


def is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, np.floating)


def is_complex(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, np.complexfloating)


def is_low_precision_float(x: Array) -> bool:
    return is_float(x) and x.dtype.itemsize < 4


def is_empty(x: Array) -> Array:
    """Return whether `x` has no elements, as a scalar array: a symbolic size needs no guard."""
    return lax.eq(jnp.asarray(x.size, np.int64), np.int64(0))


def make_scalar(value: Any, like: Array) -> Any:
    return np.array(value, like.dtype)


def conjugate_complex_array(x: Array) -> Array:
    return lax.conj(x) if is_complex(x) else x


def widen_low_precision_float(x: Array) -> Array:
    """Convert a half-precision `x` to float32, the precision of sums and long formulas."""
    return x.astype(np.float32) if is_low_precision_float(x) else x


def select_elements(condition: Array, on_true: Any, on_false: Any) -> Array:
    """Apply `lax.select` with broadcasting. `on_true` or `on_false` may be a Python number."""
    dtype = getattr(on_true, "dtype", None) or on_false.dtype
    operands = [x if hasattr(x, "dtype") else np.array(x, dtype) for x in (on_true, on_false)]
    shape = lax.broadcast_shapes(condition.shape, *(x.shape for x in operands))
    mask = jnp.broadcast_to(condition, shape) if condition.ndim else condition
    return lax.select(mask, *(jnp.broadcast_to(x, shape) for x in operands))
