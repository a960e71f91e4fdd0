"""FusedBatchNorm, the deprecated BatchNormWithGlobalNormalization, and their gradients."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import XlaOpKernelContext, is_known_at_least
from graphlax_nn.arrays import compute_channel_sums, is_known_empty, widen_float_dtype
from graphlax_nn.layout import Layout
from graphlax_nn.registry import family
from graphlax_nn.validation import check_argument, require_shape


def read_batch_norm_layout(ctx: XlaOpKernelContext) -> Layout:
    shape = ctx.input_shape("x")
    check_argument(len(shape) in (4, 5), f"x must have rank 4 or 5, got shape {list(shape)}")
    return Layout.from_node(ctx, len(shape))


def read_channel_vectors(ctx: XlaOpKernelContext, x: jax.Array, *names: str) -> list[jax.Array]:
    return [widen_float_dtype(require_shape(ctx.input(name), x.shape[-1:], name)) for name in names]


def count_pixels(x: jax.Array) -> jax.Array:
    return jnp.asarray(math.prod(x.shape[:-1]), x.dtype)


def select_if_empty(x: jax.Array, fill_value: float, vector: jax.Array) -> jax.Array:
    """Return `vector`, filled with `fill_value` if `x` has no pixels at run time."""
    if is_known_at_least(math.prod(x.shape[:-1]), 1):
        return vector
    return jnp.where(count_pixels(x) == 0, fill_value, vector)


@family.kernel("FusedBatchNorm", "FusedBatchNormV2")
def lower_fused_batch_norm(ctx: XlaOpKernelContext) -> list[jax.Array]:
    """Return `y`, the running mean and variance, and the mean and variance used to normalize."""
    layout = read_batch_norm_layout(ctx)
    x = widen_float_dtype(layout.read_input(ctx, "x"))
    scale, offset = read_channel_vectors(ctx, x, "scale", "offset")
    factor, epsilon = ctx.attr("exponential_avg_factor"), ctx.attr("epsilon")
    if ctx.attr("is_training"):
        sample_count = count_pixels(x)
        mean = compute_channel_sums(x) / sample_count
        variance = compute_channel_sums(lax.square(x - mean)) / sample_count
        running_stats = [mean, variance * (sample_count / jnp.maximum(sample_count - 1, 1))]
        if factor != 1:
            pairs = zip(
                read_channel_vectors(ctx, x, "mean", "variance"), running_stats, strict=True
            )
            running_stats = [(1 - factor) * old + factor * new for old, new in pairs]
    else:
        mean, variance = running_stats = lax.stop_gradient(
            read_channel_vectors(ctx, x, "mean", "variance")
        )
    if is_known_empty(x.shape):
        running_stats = [jnp.full_like(scale, np.nan)] * 2
        return [ctx.input("x"), *running_stats, *running_stats]
    y = (x - mean) * (scale * lax.rsqrt(variance + epsilon)) + offset
    # TensorFlow propagates the gradient only through `y`.
    statistics = lax.stop_gradient([*running_stats, mean, variance])
    statistics = [select_if_empty(x, np.nan, statistic) for statistic in statistics]
    return [layout.restore_data_format(y).astype(ctx.input_dtype("x")), *statistics]


@family.kernel("FusedBatchNormV3")
def lower_fused_batch_norm_v3(ctx: XlaOpKernelContext) -> list[jax.Array]:
    """Lower FusedBatchNormV3. Its last output, the cuDNN workspace, is a scalar zero."""
    return [*lower_fused_batch_norm(ctx), jnp.zeros((), ctx.attr("U"))]


@family.kernel("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def lower_fused_batch_norm_grad(ctx: XlaOpKernelContext) -> list[jax.Array]:
    layout = read_batch_norm_layout(ctx)
    x = widen_float_dtype(layout.read_input(ctx, "x"))
    g = widen_float_dtype(
        require_shape(layout.read_input(ctx, "y_backprop"), x.shape, "y_backprop")
    )
    scale, mean, variance = read_channel_vectors(
        ctx, x, "scale", "reserve_space_1", "reserve_space_2"
    )
    inverse_stddev = lax.rsqrt(variance + ctx.attr("epsilon"))
    d_offset = compute_channel_sums(g)
    # The statistics of an empty batch are NaN.
    d_scale = select_if_empty(x, 0, compute_channel_sums(g * (x - mean)) * inverse_stddev)
    if ctx.attr("is_training"):
        sample_count = count_pixels(x)
        g = g - d_offset / sample_count - (x - mean) * (inverse_stddev * d_scale / sample_count)
    dx = layout.restore_data_format(g * (scale * inverse_stddev)).astype(ctx.input_dtype("x"))
    unused = jnp.zeros(0, scale.dtype)
    return [dx, d_scale, d_offset, unused, unused]


@family.kernel("BatchNormWithGlobalNormalization")
def lower_global_batch_norm(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("t", rank=4)
    mean, variance, offset, scale = read_channel_vectors(ctx, x, "m", "v", "beta", "gamma")
    inverse_stddev = lax.rsqrt(variance + ctx.attr("variance_epsilon"))
    gain = inverse_stddev * scale if ctx.attr("scale_after_normalization") else inverse_stddev
    return ((x - mean) * gain + offset).astype(x.dtype)


@family.kernel("BatchNormWithGlobalNormalizationGrad")
def lower_global_batch_norm_grad(ctx: XlaOpKernelContext) -> list[jax.Array]:
    x = ctx.input("t", rank=4)
    g = widen_float_dtype(require_shape(ctx.input("backprop"), x.shape, "backprop"))
    mean, variance, scale = read_channel_vectors(ctx, x, "m", "v", "gamma")
    inverse_stddev = lax.rsqrt(variance + ctx.attr("variance_epsilon"))
    is_scaled = ctx.attr("scale_after_normalization")
    gain = inverse_stddev * scale if is_scaled else inverse_stddev
    d_offset, d_gain = compute_channel_sums(g), compute_channel_sums(g * (x - mean))
    d_variance = -0.5 * d_gain * gain * lax.square(inverse_stddev)
    d_scale = d_gain * inverse_stddev if is_scaled else jnp.zeros_like(scale)
    return [d.astype(x.dtype) for d in (g * gain, -d_offset * gain, d_variance, d_offset, d_scale)]
