"""Projective transforms, which rotate, shear and zoom images for data augmentation."""

import functools
from collections.abc import Callable

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext, is_known_equal
from graphlax_image.arguments import read_input_with_shape, read_output_size, select_option_by_attr
from graphlax_image.pixels import gather_pixels
from graphlax_image.registry import family
from graphlax_image.sizes import can_broadcast_size, enumerate_indices

PixelReader = Callable[[jax.Array, jax.Array], jax.Array]


def _clamp_coordinate(position: jax.Array, size: int) -> jax.Array:
    return jnp.clip(position, 0, size - 1)


def _reflect_coordinate(position: jax.Array, size: int) -> jax.Array:
    """Map `position` into [0, size) by reflection: `d c b a | a b c d | d c b a`."""
    phase = lax.rem(position, jnp.asarray(2 * size, np.float32))
    before = jnp.where(phase < -size, phase + 2 * size, -phase - 1)
    after = jnp.where(phase >= size, 2 * size - phase - 1, phase)
    return _clamp_coordinate(jnp.where(position < 0, before, after), size)


def _wrap_coordinate(position: jax.Array, size: int) -> jax.Array:
    """Map `position` into [0, size) by wrapping: `a b c d | a b c d | a b c d`.

    TensorFlow counts periods of `size - 1`, but shifts by multiples of `size`.
    """
    period = jnp.maximum(jnp.asarray(size - 1, np.float32), 1)
    period_count = lax.round((position - lax.rem(position, period)) / period)
    period_count = jnp.where(
        position < 0, period_count - 1, jnp.where(position > size - 1, period_count, 0)
    )
    return _clamp_coordinate(position - size * period_count, size)


def _sample_nearest_pixels(
    read_pixels: PixelReader, row: jax.Array, column: jax.Array
) -> jax.Array:
    return read_pixels(lax.round(row), lax.round(column))


def _interpolate_pixels(read_pixels: PixelReader, row: jax.Array, column: jax.Array) -> jax.Array:
    def interpolate_axis(
        position: jax.Array, read_pixels: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        lower = lax.floor(position)
        lower_weight, upper_weight = (
            (lower + 1 - position)[..., None],
            (position - lower)[..., None],
        )
        return lower_weight * read_pixels(lower) + upper_weight * read_pixels(lower + 1)

    return interpolate_axis(
        row, lambda r: interpolate_axis(column, lambda c: read_pixels(r, c).astype(np.float32))
    )


FILL_MODES = {
    "CONSTANT": lambda position, size: position,
    "NEAREST": _clamp_coordinate,
    "REFLECT": _reflect_coordinate,
    "WRAP": _wrap_coordinate,
}
INTERPOLATIONS = {"NEAREST": _sample_nearest_pixels, "BILINEAR": _interpolate_pixels}


@attrs.frozen
class Warp:
    size: tuple[int, ...]
    interpolate: Callable[[PixelReader, jax.Array, jax.Array], jax.Array]
    map_coordinate: Callable[[jax.Array, int], jax.Array]

    def __call__(self, x: jax.Array, matrices: jax.Array, fill_value: jax.Array) -> jax.Array:
        """Warp `x`. Each of the 3x3 `matrices` maps an output (column, row, 1) to the input's."""
        batch_size, height, width, _ = x.shape
        rows, columns = map(enumerate_indices, self.size)
        projected_x, projected_y, projected_w = (
            a * columns + b * rows[:, None] + c
            for a, b, c in jnp.moveaxis(matrices, 0, -1)[..., None, None]
        )
        batch_index = lax.iota(np.int32, batch_size)[:, None, None]

        def read_pixels(row: jax.Array, column: jax.Array) -> jax.Array:
            is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            return jnp.where(
                is_inside[..., None], gather_pixels(x, batch_index, row, column), fill_value
            )

        pixels = self.interpolate(
            read_pixels,
            self.map_coordinate(projected_y / projected_w, height),
            self.map_coordinate(projected_x / projected_w, width),
        )
        return jnp.where((projected_w == 0)[..., None], fill_value, pixels.astype(x.dtype))


@family.kernel("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def lower_image_projective_transform(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("images", rank=4)
    transforms = read_input_with_shape(ctx, "transforms", None, 8)
    if not can_broadcast_size(transforms.shape[0], x.shape[0]):
        raise InvalidArgumentError(
            f"transforms.shape[0] must be 1 or images.shape[0]={x.shape[0]}, got shape "
            f"{list(transforms.shape)}"
        )
    fill_value = (
        ctx.input("fill_value", rank=0) if ctx.has_input("fill_value") else jnp.zeros((), x.dtype)
    )
    warp = Warp(
        read_output_size(ctx, "output_shape"),
        select_option_by_attr(ctx, "interpolation", INTERPOLATIONS),
        select_option_by_attr(ctx, "fill_mode", FILL_MODES),
    )
    if is_known_equal(x.size, 0):
        return jnp.full((x.shape[0], *warp.size, x.shape[3]), fill_value, x.dtype)
    matrices = jnp.pad(transforms, [(0, 0), (0, 1)], constant_values=1).reshape(-1, 3, 3)
    return _apply_warp(warp, x, lax.stop_gradient(matrices), fill_value.astype(x.dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply_warp(warp: Warp, x: jax.Array, matrices: jax.Array, fill_value: jax.Array) -> jax.Array:
    return warp(x, matrices, fill_value)


@_apply_warp.defjvp
def _compute_warp_jvp(
    warp: Warp, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """Apply TensorFlow's derivative, whose VJP is the inverse warp and not the true adjoint."""
    x, matrices, fill_value = primals
    inverses = jnp.linalg.inv(matrices)
    inverse_warp = attrs.evolve(warp, size=x.shape[1:3])
    warped = _apply_warp(warp, *primals)
    _, apply_transpose = jax.vjp(
        lambda grads: inverse_warp(
            grads, inverses / inverses[:, 2:, 2:], jnp.zeros_like(fill_value)
        ),
        jnp.zeros(warped.shape, warped.dtype),
    )
    return warped, apply_transpose(tangents[0])[0]
