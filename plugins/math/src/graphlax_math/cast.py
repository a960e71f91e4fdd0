"""Conversion between dtypes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import XlaOpKernelContext
from graphlax_math.arrays import (
    is_complex,
    is_float,
    make_scalar,
    select_elements,
    widen_low_precision_float,
)
from graphlax_math.elementwise import attach_tangent_rules
from graphlax_math.registry import family

# TensorFlow narrows blocks of this many elements with vector instructions, which saturate. The
# remaining elements wrap.
VECTOR_SIZE = 32


def compute_vectorized_element_mask(x: Array) -> Array:
    """Return a mask that broadcasts to `x.shape`: whether an element is in a whole block."""
    if isinstance(x.size, int) and (x.size < VECTOR_SIZE or x.size % VECTOR_SIZE == 0):
        return jnp.asarray(x.size >= VECTOR_SIZE)
    flat_index = jnp.zeros(x.shape, np.int64)
    for axis, length in enumerate(x.shape):
        flat_index = flat_index * length + lax.broadcasted_iota(np.int64, x.shape, axis)
    return flat_index < jnp.asarray(x.size) // VECTOR_SIZE * VECTOR_SIZE


def cast_float_to_integer(x: Array, dtype: np.dtype[Any]) -> Array:
    """Cast `x` to `dtype` as TensorFlow does on x86. C++ leaves NaN and overflow undefined."""
    x, limits = widen_low_precision_float(x), jnp.iinfo(dtype)
    if limits.bits < 32:
        wide = cast_float_to_integer(x, np.dtype(np.int32))
        is_saturated = compute_vectorized_element_mask(x)
        return lax.select(is_saturated, jnp.clip(wide, limits.min, limits.max), wide).astype(dtype)
    if dtype.kind == "u":
        wrapped = cast_float_to_integer(x, np.dtype(np.int64)).astype(dtype)
        return select_elements(
            (x >= 0) & (x < make_scalar(2.0**limits.bits, x)), x.astype(dtype), wrapped
        )
    return select_elements(
        x < make_scalar(2.0 ** (limits.bits - 1), x), x.astype(dtype), limits.min
    )


def truncate_mantissa(x: Array, dtype: np.dtype[Any]) -> Array:
    """Clear the low mantissa bits of `x` that `dtype` cannot represent."""
    if is_complex(x):
        return lax.complex(
            truncate_mantissa(lax.real(x), dtype), truncate_mantissa(lax.imag(x), dtype)
        )
    excess_bit_count = jnp.finfo(x.dtype).nmant - jnp.finfo(dtype).nmant
    # TensorFlow rounds from float64 to bfloat16 even if `Truncate` is set.
    if excess_bit_count <= 0 or (x.dtype, dtype) == (np.float64, jnp.bfloat16):
        return x

    def clear_low_bits(x: Array) -> Array:
        bits = lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))
        return select_elements(
            x != x, x, lax.bitcast_convert_type(bits & -(1 << excess_bit_count), x.dtype)
        )

    return attach_tangent_rules(clear_low_bits, lambda dx, *_: dx)(x)


@family.kernel("Cast")
def lower_cast(ctx: XlaOpKernelContext) -> Array:
    x, dtype = ctx.input("x"), ctx.attr("DstT")
    if is_complex(x) and dtype.kind != "c":
        x = lax.real(x)
    if ctx.attr("Truncate") and all(jnp.issubdtype(side, np.inexact) for side in (x.dtype, dtype)):
        x = truncate_mantissa(x, dtype)
    if is_float(x) and dtype.kind in "iu":
        return cast_float_to_integer(x, dtype)
    return lax.convert_element_type(x, dtype)
