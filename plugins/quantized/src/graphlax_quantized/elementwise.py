"""Sums, products and activations of quantized tensors."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_quantized.arguments import (
    QINT8,
    QINT32,
    QUINT8,
    read_quantized_input,
    require_output_dtype,
)
from graphlax_quantized.ranges import (
    QuantizedTensor,
    Range,
    compute_product_range,
    saturate_levels,
)
from graphlax_quantized.registry import family

# The range of a sum is that of its operands times 2 to this power.
ADD_HEADROOM_BITS = 14
BIAS_ADD_HEADROOM_BITS = 17


def _read_broadcast_operands(ctx: XlaOpKernelContext) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Return `x` and `y`. TensorFlow broadcasts only one of them, and only along leading axes."""

    def is_shape_suffix(shape: tuple[int, ...], full_shape: tuple[int, ...]) -> bool:
        sizes = list(itertools.dropwhile(lambda size: size == 1, shape))
        return not sizes or list(full_shape[-len(sizes) :]) == sizes

    require_output_dtype(ctx, QINT32)
    x, y = (read_quantized_input(ctx, name, requires_positive_width=True) for name in "xy")
    x_shape, y_shape = x.levels.shape, y.levels.shape
    if not (is_shape_suffix(y_shape, x_shape) or is_shape_suffix(x_shape, y_shape)):
        raise InvalidArgumentError(
            "x and y must have equal shapes, or one must broadcast along the leading axes of the "
            f"other, got shapes {list(x_shape)} and {list(y_shape)}"
        )
    sizes = x.levels.size, y.levels.size
    if 0 in sizes and sizes[0] != sizes[1] and 1 not in sizes:
        raise InvalidArgumentError(
            f"x and y must be non-empty to broadcast, got shapes {[*x_shape]} and {[*y_shape]}"
        )
    return x, y


def _extrapolate_levels(x: QuantizedTensor, target: Range) -> Array:
    """Return the int32 levels of `x` in `target`, extrapolated from those of levels 0 and 1."""
    values = x.range.dequantize_in_float64(jnp.arange(2, dtype=QUINT8))
    origin, next_level = target.quantize_unclamped(values, QINT32)
    step = (next_level - origin).astype(np.int32).astype(np.int64)
    return saturate_levels(origin + x.levels.astype(np.int64) * step, QINT32)


@family.kernel("QuantizedAdd")
def lower_quantized_add(ctx: XlaOpKernelContext) -> list[Array]:
    """TensorFlow converts the first operand that has one element without extrapolation."""
    x, y = _read_broadcast_operands(ctx)
    low, high = jnp.minimum(x.range.low, y.range.low), jnp.maximum(x.range.high, y.range.high)
    limit = jnp.maximum(abs(low), abs(high)) * 2**ADD_HEADROOM_BITS
    target = Range(-limit, limit)
    if x.levels.size == 1:
        x, y = y, x
    is_scalar = y.levels.size == 1
    addend = (
        y.requantize_in_float64(target, QINT32) if is_scalar else _extrapolate_levels(y, target)
    )
    return [_extrapolate_levels(x, target) + addend, *target]


@family.kernel("QuantizedMul")
def lower_quantized_mul(ctx: XlaOpKernelContext) -> list[Array]:
    x, y = _read_broadcast_operands(ctx)
    x_offsets, y_offsets = (z.levels.astype(np.int32) - z.zero_point for z in (x, y))
    return [x_offsets * y_offsets, *compute_product_range(x, y)]


@family.kernel("QuantizedBiasAdd")
def lower_quantized_bias_add(ctx: XlaOpKernelContext) -> list[Array]:
    require_output_dtype(ctx, QINT32)
    x = read_quantized_input(ctx, "input", dtypes=[QUINT8, QINT8])
    bias = read_quantized_input(ctx, "bias", dtypes=[x.levels.dtype], rank=1)
    shape, (bias_count,) = x.levels.shape, bias.levels.shape
    if len(shape) < 2 or shape[-1] != bias_count or bias_count == 0:
        raise InvalidArgumentError(
            "input must have rank >= 2, and bias must have its non-zero last dimension, got "
            f"shapes {list(shape)} and {[bias_count]}"
        )
    magnitudes = (jnp.maximum(z.range.high, -z.range.low) for z in (x, bias))
    limit = jnp.maximum(*magnitudes) * 2**BIAS_ADD_HEADROOM_BITS
    target = Range(-limit, limit)
    offsets = bias.requantize_in_float32(target, QINT32) + target.quantize_in_float64(0, QINT32)
    return [x.requantize_in_float32(target, QINT32) + offsets, *target]


@family.kernel("QuantizedRelu", "QuantizedRelu6", "QuantizedReluX")
def lower_quantized_relu(ctx: XlaOpKernelContext) -> list[Array]:
    levels, value_range = read_quantized_input(ctx, "features", dtypes=[QUINT8, QINT32])
    require_output_dtype(ctx, levels.dtype)
    levels = jnp.maximum(levels, value_range.quantize_in_float64(0, levels.dtype))
    if ctx.op != "QuantizedRelu":
        max_value = 6 if ctx.op == "QuantizedRelu6" else ctx.input("max_value", rank=0)
        levels = jnp.minimum(levels, value_range.quantize_in_float64(max_value, levels.dtype))
    return [levels, *value_range]
