"""ExtractGlimpse: one window from each image, filled with noise outside the image bounds."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext, is_known_equal
from graphlax_image.arguments import read_input_with_shape, select_option_by_attr
from graphlax_image.pixels import gather_pixels
from graphlax_image.registry import family
from graphlax_image.sizes import enumerate_indices

MAX_OFFSET = 2**30


@family.kernel("ExtractGlimpse", "ExtractGlimpseV2")
def lower_extract_glimpse(ctx: XlaOpKernelContext) -> jax.Array:
    x, generate_noise = ctx.input("input", rank=4), _select_noise_generator(ctx)
    read_input_with_shape(ctx, "size", 2)
    height, width = ctx.constant_ints("size")
    if height < 0 or width < 0:
        raise InvalidArgumentError(f"size must be non-negative, got {[height, width]}")
    corners = _compute_glimpse_corners(ctx, x, jnp.array([height, width], np.float32))
    # Noise takes its statistics from the image, and those of an empty one are NaN.
    if 0 in x.shape[1:] or is_known_equal(x.shape[0], 0):
        value = 0 if ctx.attr("noise") == "zero" else np.nan
        return jnp.full((x.shape[0], height, width, x.shape[3]), value, x.dtype)
    row = corners[:, 0, None, None] + enumerate_indices(height, np.int32)[:, None]
    column = corners[:, 1, None, None] + enumerate_indices(width, np.int32)
    is_inside = (row >= 0) & (row < x.shape[1]) & (column >= 0) & (column < x.shape[2])
    glimpses = gather_pixels(x, lax.iota(np.int32, x.shape[0])[:, None, None], row, column)
    return jnp.where(is_inside[..., None], glimpses, generate_noise(ctx, x, glimpses.shape))


def _compute_glimpse_corners(
    ctx: XlaOpKernelContext, x: jax.Array, window_size: jax.Array
) -> jax.Array:
    """Return the top-left corner of each glimpse.

    `offsets` locates the center, except in V2 unless both `normalized` and `centered` are set.
    """
    offsets = read_input_with_shape(ctx, "offsets", x.shape[0], 2)
    extent = jnp.array(x.shape[1:3], np.float32)
    is_normalized, is_centered = ctx.attr("normalized"), ctx.attr("centered")
    is_center_offset = ctx.op == "ExtractGlimpse" or (is_normalized and is_centered)
    if is_normalized:
        offsets = offsets * extent
    if is_centered:
        offsets = (offsets / 2 if is_center_offset else offsets) + extent / 2
    corners = offsets - window_size / 2 if is_center_offset else offsets
    # Map a NaN or overflowing offset to a position outside the image.
    return jnp.where(lax.abs(corners) < MAX_OFFSET, corners, -MAX_OFFSET).astype(np.int32)


def _generate_uniform_noise(
    ctx: XlaOpKernelContext, x: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    low = x.min((1, 2, 3), keepdims=True)
    high = x.max((1, 2, 3), keepdims=True)
    return jax.random.uniform(ctx.random_key(), shape, x.dtype, low, high)


def _generate_gaussian_noise(
    ctx: XlaOpKernelContext, x: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    mean, stddev, low, high = (
        statistic(x, (1, 2), keepdims=True) for statistic in (jnp.mean, jnp.std, jnp.min, jnp.max)
    )
    return jnp.clip(mean + stddev * jax.random.normal(ctx.random_key(), shape, x.dtype), low, high)


NOISE_GENERATORS = {
    "uniform": _generate_uniform_noise,
    "gaussian": _generate_gaussian_noise,
    "zero": lambda *_: 0,
}


def _select_noise_generator(ctx: XlaOpKernelContext) -> Callable[..., jax.Array]:
    name, is_uniform = ctx.attr("noise"), ctx.attr("uniform_noise")
    if not name:
        return _generate_uniform_noise if is_uniform else _generate_gaussian_noise
    if is_uniform and name != "uniform":
        raise InvalidArgumentError(
            f"uniform_noise=True requires noise='uniform' or noise='', got noise={name!r}"
        )
    return select_option_by_attr(ctx, "noise", NOISE_GENERATORS)
