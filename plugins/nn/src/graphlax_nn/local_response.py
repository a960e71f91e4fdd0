"""Local response normalisation, across neighbouring channels."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import XlaOpKernelContext, specialize_size
from graphlax_nn.arrays import collapse_pixel_axes, widen_float_dtype
from graphlax_nn.registry import family
from graphlax_nn.validation import check_argument, require_shape
from graphlax_nn.window_reductions import compute_sum_pool
from graphlax_nn.windows import Axis, Window

# Up to this many channels, TensorFlow computes the sums by a matmul with a band matrix.
MAX_BAND_MATRIX_DEPTH = 384


def sum_adjacent_channels(ctx: XlaOpKernelContext, x: jax.Array) -> jax.Array:
    """Sum `x` over the channels within `depth_radius` of each channel."""
    depth, radius = specialize_size(x.shape[-1]), ctx.attr("depth_radius")
    check_argument(radius >= 0, f"depth_radius must be non-negative, got {radius}")
    radius = min(radius, depth)
    rows = collapse_pixel_axes(x)
    channel_axis = Axis(depth, 2 * radius + 1, pad_before=radius, pad_after=radius)
    window = Window([*map(Axis, rows.shape[1:-1]), channel_axis])
    return compute_sum_pool(window, rows[..., None], ctx.backend).reshape(x.shape)


def compute_normalization_base(ctx: XlaOpKernelContext, x: jax.Array) -> jax.Array:
    return ctx.attr("bias") + ctx.attr("alpha") * sum_adjacent_channels(ctx, lax.square(x))


def compute_normalization_scale(ctx: XlaOpKernelContext, norm: jax.Array) -> jax.Array:
    """Return `norm ** -beta`. Unlike `pow`, `exp` and `log` are vectorized on the CPU."""
    beta = ctx.attr("beta")
    return 1 / norm if beta == 1 else lax.exp(-beta * lax.log(norm))


@family.kernel("LRN")
def lower_lrn(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("input", rank=4)
    norm = compute_normalization_base(ctx, widen_float_dtype(x))
    if x.shape[-1] <= MAX_BAND_MATRIX_DEPTH or ctx.attr("beta") not in (0.5, 1):
        # The matrix's zeros turn a non-finite square into NaN in the channels outside its radius.
        is_finite = lax.is_finite(norm)
        norm = jnp.where(is_finite & ~is_finite.all(-1, keepdims=True), np.nan, norm)
    return (x * compute_normalization_scale(ctx, norm)).astype(x.dtype)


@family.kernel("LRNGrad")
def lower_lrn_grad(ctx: XlaOpKernelContext) -> jax.Array:
    shape = ctx.input("input_grads", rank=4).shape
    names = "input_grads", "input_image", "output_image"
    g, x, y = (widen_float_dtype(require_shape(ctx.input(name), shape, name)) for name in names)
    norm = compute_normalization_base(ctx, x)
    norm_gradient = (
        2 * ctx.attr("alpha") * ctx.attr("beta") * sum_adjacent_channels(ctx, g * y / norm)
    )
    return (g * compute_normalization_scale(ctx, norm) - x * norm_gradient).astype(
        ctx.input_dtype("input_grads")
    )
