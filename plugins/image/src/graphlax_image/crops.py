"""CropAndResize and its gradients."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext, is_known_at_least, is_known_equal
from graphlax_image.arguments import (
    read_image_input,
    read_input_with_shape,
    read_output_size,
    select_option_by_attr,
)
from graphlax_image.pixels import gather_pixels, interpolate_values
from graphlax_image.registry import family
from graphlax_image.sizes import enumerate_indices

# Samples a batch of images at (batch index, row, column) coordinates.
Sampler = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def interpolate_pixels(
    x: jax.Array, batch_index: jax.Array, row: jax.Array, column: jax.Array
) -> jax.Array:
    def interpolate_axis(
        position: jax.Array, read_pixels: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        lower = lax.floor(position)
        return interpolate_values(
            read_pixels(lower), read_pixels(lax.ceil(position)), (position - lower)[..., None]
        )

    return interpolate_axis(
        row,
        lambda r: interpolate_axis(
            column, lambda c: gather_pixels(x, batch_index, r, c).astype(np.float32)
        ),
    )


def interpolate_pixels_with_single_gather(
    x: jax.Array, batch_index: jax.Array, row: jax.Array, column: jax.Array
) -> jax.Array:
    """Compute `interpolate_pixels` with one gather of all four corners.

    Only the transpose of this form is faster.
    """
    rows, columns = (jnp.stack([lax.floor(p), lax.ceil(p)]) for p in (row, column))
    (top_left, top_right), (bottom_left, bottom_right) = gather_pixels(
        x, batch_index, rows[:, None], columns
    )
    row_fraction, column_fraction = ((p - lax.floor(p))[..., None] for p in (row, column))
    return interpolate_values(
        interpolate_values(top_left, top_right, column_fraction),
        interpolate_values(bottom_left, bottom_right, column_fraction),
        row_fraction,
    )


@jax.custom_jvp
def sample_nearest_pixels(
    x: jax.Array, batch_index: jax.Array, row: jax.Array, column: jax.Array
) -> jax.Array:
    return gather_pixels(x, batch_index, lax.round(row), lax.round(column)).astype(np.float32)


@sample_nearest_pixels.defjvp
def _compute_nearest_pixels_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """Differentiate the coordinates as in bilinear sampling, as TensorFlow does."""
    x, batch_index, row, column = primals
    _, tangent = jax.jvp(
        functools.partial(interpolate_pixels, x, batch_index), (row, column), tangents[2:]
    )
    if jnp.issubdtype(x.dtype, jnp.floating):
        tangent += sample_nearest_pixels.fun(tangents[0], batch_index, row, column)
    return sample_nearest_pixels(*primals), tangent


SAMPLERS = {"bilinear": interpolate_pixels, "nearest": sample_nearest_pixels}


@family.kernel("CropAndResize")
def lower_crop_and_resize(ctx: XlaOpKernelContext) -> jax.Array:
    x = read_image_input(ctx, "image")
    boxes, batch_indices = _read_boxes_and_batch_indices(ctx, x.shape[0])
    ctx.check(
        lax.is_finite(boxes), "boxes contains NaN or Inf, but every coordinate must be finite"
    )
    size = read_output_size(ctx, "crop_size")
    extrapolation_value = ctx.attr("extrapolation_value")
    return _crop_and_resize_images(
        x,
        boxes,
        batch_indices,
        size,
        select_option_by_attr(ctx, "method", SAMPLERS),
        extrapolation_value,
    )


@family.kernel("CropAndResizeGradImage")
def lower_crop_and_resize_grad_image(ctx: XlaOpKernelContext) -> jax.Array:
    read_input_with_shape(ctx, "image_size", 4)
    shape = ctx.constant_ints("image_size")
    sampler = select_option_by_attr(
        ctx, "method", SAMPLERS | {"bilinear": interpolate_pixels_with_single_gather}
    )
    if any(size <= 0 for size in shape[1:3]):
        raise InvalidArgumentError(
            f"image_size[1] and image_size[2] must be positive, got image_size={list(shape)}"
        )
    boxes, batch_indices = _read_boxes_and_batch_indices(ctx, shape[0])
    grads = read_input_with_shape(ctx, "grads", boxes.shape[0], None, None, shape[3])
    _, vjp = jax.vjp(
        lambda x: _crop_and_resize_images(x, boxes, batch_indices, grads.shape[1:3], sampler),
        jnp.zeros(shape, np.float32),
    )
    return vjp(grads)[0].astype(ctx.output_dtype())


@family.kernel("CropAndResizeGradBoxes")
def lower_crop_and_resize_grad_boxes(ctx: XlaOpKernelContext) -> jax.Array:
    x = read_image_input(ctx, "image")
    boxes, batch_indices = _read_boxes_and_batch_indices(ctx, x.shape[0])
    grads = read_input_with_shape(ctx, "grads", boxes.shape[0], None, None, x.shape[3])
    _, vjp = jax.vjp(
        lambda boxes: _crop_and_resize_images(
            x, boxes, batch_indices, grads.shape[1:3], interpolate_pixels
        ),
        boxes,
    )
    return vjp(grads)[0]


def _read_boxes_and_batch_indices(
    ctx: XlaOpKernelContext, batch_size: int
) -> tuple[jax.Array, jax.Array]:
    """Return the inputs `boxes` and `box_ind`, the batch index of each box."""
    if is_known_equal((ctx.input("boxes").size, ctx.input("box_ind").size), (0, 0)):
        return jnp.zeros((0, 4), np.float32), jnp.zeros(0, np.int32)
    boxes = read_input_with_shape(ctx, "boxes", None, 4)
    batch_indices = read_input_with_shape(ctx, "box_ind", boxes.shape[0])
    ctx.check(
        (batch_indices >= 0) & (batch_indices < batch_size),
        "box_ind contains an index outside [0, batch size) for image batch size {}",
        jnp.asarray(batch_size),
    )
    return boxes, batch_indices


def _crop_and_resize_images(
    x: jax.Array,
    boxes: jax.Array,
    batch_indices: jax.Array,
    size: tuple[int, ...],
    sampler: Sampler,
    extrapolation_value: float = 0.0,
) -> jax.Array:
    if is_known_equal(x.size * boxes.size, 0):
        return jnp.zeros((boxes.shape[0], *size, x.shape[3]), np.float32)
    top, left, bottom, right = jnp.unstack(boxes[..., None], axis=1)
    last_row, last_column = x.shape[1] - 1, x.shape[2] - 1
    row = _compute_sample_coordinates(top, bottom, size[0], last_row)[:, :, None]
    column = _compute_sample_coordinates(left, right, size[1], last_column)[:, None, :]
    is_inside = (row >= 0) & (row <= last_row) & (column >= 0) & (column <= last_column)
    return jnp.where(
        is_inside[..., None],
        sampler(x, batch_indices[:, None, None], row, column),
        extrapolation_value,
    )


def _compute_sample_coordinates(
    start: jax.Array, end: jax.Array, count: int, last_index: int
) -> jax.Array:
    """Return `count` evenly spaced coordinates from `start * last_index` to `end * last_index`."""
    center = 0.5 * (start + end) * last_index
    if is_known_equal(count, 1):
        return center
    extent = (end - start) * last_index
    step_count = jnp.asarray(count - 1, np.float32)
    step = extent / jnp.maximum(step_count, 1)
    coordinates = start * last_index + step * enumerate_indices(count)
    if is_known_at_least(count, 2):
        return coordinates
    return jnp.where(step_count == 0, center, coordinates)
