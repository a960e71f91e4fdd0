"""Batch normalization and instance normalization of quantized images."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_quantized.arguments import QINT32, QUINT8, read_quantized_input, require_output_dtype
from graphlax_quantized.ranges import Range, divide_in_dtype
from graphlax_quantized.registry import family

BOUND_TEMPLATE = "{name}_{bound}"
# The output range of batch normalization is [-BATCH_NORM_LIMIT, BATCH_NORM_LIMIT].
BATCH_NORM_LIMIT = 2.0**20
SPATIAL_AXES = (1, 2)


def _read_channel_values(ctx: XlaOpKernelContext, name: str) -> Array:
    levels, value_range = read_quantized_input(ctx, name, BOUND_TEMPLATE, rank=1)
    channel_count = ctx.input_shape("t")[-1]
    if levels.shape != (channel_count,) or channel_count == 0:
        raise InvalidArgumentError(
            f"{name} must be non-empty and have the {channel_count} channels of t, got shape "
            f"{list(levels.shape)}"
        )
    return value_range.dequantize_in_float64(levels)


@family.kernel("QuantizedBatchNormWithGlobalNormalization")
def lower_quantized_batch_norm(ctx: XlaOpKernelContext) -> list[Array]:
    """The product of the levels of `t` and of the scale wraps at 32 bits, as in TensorFlow."""
    require_output_dtype(ctx, QINT32)
    x = read_quantized_input(ctx, "t", BOUND_TEMPLATE, rank=4)
    mean, variance, beta, gamma = (
        _read_channel_values(ctx, name) for name in ("m", "v", "beta", "gamma")
    )
    scale = divide_in_dtype(1, lax.sqrt(variance + ctx.attr("variance_epsilon")), np.float32)
    if ctx.attr("scale_after_normalization"):
        scale *= gamma
    target = Range(jnp.float32(-BATCH_NORM_LIMIT), jnp.float32(BATCH_NORM_LIMIT))
    scale_levels, offset_levels, unit_level = (
        target.quantize_in_float64(value, QINT32) for value in (scale, beta - mean * scale, 1)
    )
    products = x.requantize_in_float64(target, QINT32) * scale_levels
    return [lax.div(products, unit_level) + offset_levels, *target]


def _compute_spatial_mean(x: Array) -> Array:
    total = x.sum(SPATIAL_AXES, keepdims=True)
    return divide_in_dtype(total, x.shape[1] * x.shape[2], np.float32)


def _choose_output_range(ctx: XlaOpKernelContext, y: Array) -> Range:
    low, high = (jnp.float32(ctx.attr(name)) for name in ("given_y_min", "given_y_max"))
    if not ctx.attr("output_range_given"):
        low, high = y.min(initial=np.inf), y.max(initial=-np.inf)
    elif not ctx.attr("given_y_min") < ctx.attr("given_y_max"):
        raise InvalidArgumentError(
            f"given_y_max must exceed given_y_min, got {ctx.attr('given_y_max')} and "
            f"{ctx.attr('given_y_min')}"
        )
    min_width = ctx.attr("min_separation")
    return Range(low, jnp.where(high - low < min_width, low + min_width, high))


@family.kernel("QuantizedInstanceNorm")
def lower_quantized_instance_norm(ctx: XlaOpKernelContext) -> list[Array]:
    x = read_quantized_input(ctx, "x", BOUND_TEMPLATE, rank=4, requires_positive_width=True)
    levels = x.levels.astype(np.float32)
    deviations = x.range.compute_step(QUINT8) * (levels - _compute_spatial_mean(levels))
    variance = _compute_spatial_mean(deviations * deviations)
    y = deviations * lax.rsqrt(variance + ctx.attr("variance_epsilon"))
    target = _choose_output_range(ctx, y)
    return [target.quantize_in_float32(y, QUINT8), *target]
