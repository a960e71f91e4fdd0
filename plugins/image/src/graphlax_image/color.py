"""Colour spaces and colour adjustments. A hue is a fraction of the circle, starting at red."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_image.pixels import interpolate_values
from graphlax_image.registry import family


@family.kernel("RGBToHSV")
def lower_rgb_to_hsv(ctx: XlaOpKernelContext) -> jax.Array:
    hue, low, high = _compute_hue_and_channel_extrema(_read_three_channel_images(ctx, min_rank=1))
    # TensorFlow's gradient skips the hue unless `high > 0`, and `low` unless `low > 0`.
    hue = jnp.where(high > 0, hue, lax.stop_gradient(hue))
    low = jnp.where(low > 0, low, lax.stop_gradient(low))
    return jnp.concatenate([hue, _compute_saturation(low, high), high], -1)


@family.kernel("HSVToRGB")
def lower_hsv_to_rgb(ctx: XlaOpKernelContext) -> jax.Array:
    hue, saturation, value = jnp.split(_read_three_channel_images(ctx, min_rank=1), 3, -1)
    return (1 - saturation + saturation * _convert_hue_to_rgb(hue)) * value


@family.kernel("AdjustHue")
def lower_adjust_hue(ctx: XlaOpKernelContext) -> jax.Array:
    hue, low, high = _compute_hue_and_channel_extrema(_read_three_channel_images(ctx, min_rank=3))
    hue += ctx.input("delta", rank=0).astype(hue.dtype)
    return interpolate_values(low, high, _convert_hue_to_rgb(hue - lax.floor(hue)))


@family.kernel("AdjustSaturation")
def lower_adjust_saturation(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower AdjustSaturation. At fixed hue, `value - channel` is proportional to saturation."""
    rgb = _read_three_channel_images(ctx, min_rank=3)
    _, low, high = _compute_hue_and_channel_extrema(rgb)
    saturation = jnp.clip(
        _compute_saturation(low, high) * ctx.input("scale", rank=0).astype(rgb.dtype), 0, 1
    )
    return high - (high - rgb) * _compute_quotient_or_zero(saturation * high, high - low)


@family.kernel("AdjustContrastv2")
def lower_adjust_contrast_v2(ctx: XlaOpKernelContext) -> jax.Array:
    return _adjust_contrast(ctx).astype(ctx.input_dtype("images"))


@family.kernel("AdjustContrast")
def lower_adjust_contrast(ctx: XlaOpKernelContext) -> jax.Array:
    return jnp.clip(
        _adjust_contrast(ctx), ctx.input("min_value", rank=0), ctx.input("max_value", rank=0)
    )


def _adjust_contrast(ctx: XlaOpKernelContext) -> jax.Array:
    x = _read_images(ctx, min_rank=3).astype(np.float32)
    return interpolate_values(
        x.mean((-3, -2), keepdims=True), x, ctx.input("contrast_factor", rank=0)
    )


def _read_images(ctx: XlaOpKernelContext, min_rank: int) -> jax.Array:
    x: jax.Array = ctx.input("images")
    if x.ndim < min_rank:
        raise InvalidArgumentError(
            f"images must have rank >= {min_rank}, got shape {list(x.shape)}"
        )
    return x


def _read_three_channel_images(ctx: XlaOpKernelContext, min_rank: int) -> jax.Array:
    x = _read_images(ctx, min_rank)
    if x.shape[-1] != 3:
        raise InvalidArgumentError(f"images must have 3 channels, got shape {list(x.shape)}")
    return x


def _compute_hue_and_channel_extrema(rgb: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the hue and the min and max channel. Ties break as in TensorFlow's gradient."""
    red, green, blue = jnp.split(rgb, 3, -1)
    # As in TensorFlow, a comparison with NaN selects the later channel.
    high = jnp.where(red >= green, red, green)
    high = jnp.where(high >= blue, high, blue)
    low = jnp.where(red < green, red, green)
    low = jnp.where(low < blue, low, blue)
    is_red, is_green = red == high, green == high
    channel_difference = jnp.where(
        is_red, green - blue, jnp.where(is_green, blue - red, red - green)
    )
    hue_offset = _compute_quotient_or_zero(channel_difference, 6 * (high - low))
    hue = jnp.where(is_red, hue_offset, jnp.where(is_green, hue_offset + 1 / 3, hue_offset + 2 / 3))
    return jnp.where(high > low, jnp.where(hue < 0, hue + 1, hue), 0), low, high


def _compute_saturation(low: jax.Array, high: jax.Array) -> jax.Array:
    return _compute_quotient_or_zero(high - low, high)


def _convert_hue_to_rgb(hue: jax.Array) -> jax.Array:
    """Return RGB at full saturation and value: three trapezoids in `hue`, with red's inverted."""
    centers, slopes, peaks = np.array([[3, 2, 4], [1, -1, -1], [-1, 2, 2]], hue.dtype)
    return jnp.clip(peaks + slopes * lax.abs(6 * hue - centers), 0, 1)


def _compute_quotient_or_zero(x: jax.Array, y: jax.Array) -> jax.Array:
    """Return `x / y`, or 0 where `y` is not positive, with no NaN in the gradient there."""
    return jnp.where(y > 0, x / jnp.where(y > 0, y, 1), 0)
