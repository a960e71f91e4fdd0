"""The Resize ops and their gradients. Coordinates are float32, and round as TensorFlow's do."""

from collections.abc import Callable
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from graphlax import InvalidArgumentError, XlaOpKernelContext, is_known_equal
from graphlax_image.arguments import read_image_input, read_output_size, read_resize_input
from graphlax_image.pixels import COLUMN_AXIS, ROW_AXIS, gather_slices_in_bounds, interpolate_values
from graphlax_image.registry import family
from graphlax_image.sizes import are_static, enumerate_indices, select_array_module
from graphlax_image.taps import Taps, compute_resampling_gradient, resample_images

# TensorFlow reads its cubic weights from a lookup table with this many entries per pixel.
CUBIC_TABLE_SIZE = 1024


@attrs.frozen
class Axis:
    """The mapping from output to input coordinates along one axis."""

    input_size: int
    output_size: int
    align_corners: bool
    half_pixel_centers: bool

    @property
    def array_module(self) -> Any:
        return select_array_module(self.input_size, self.output_size)

    @property
    def coordinate_scale(self) -> Any:
        xp = self.array_module
        # In float64, the quotient rounds correctly even if XLA multiplies by a reciprocal.
        input_size, output_size = (
            xp.asarray(size, np.float32).astype(np.float64)
            for size in (self.input_size, self.output_size)
        )
        trim = self.align_corners & (input_size > 1) & (output_size > 1)
        return ((input_size - trim) / (output_size - trim)).astype(np.float32)

    def scale_coordinates(self, offset: float) -> Any:
        return (enumerate_indices(self.output_size) + offset) * self.coordinate_scale

    def compute_input_coordinates(self) -> Any:
        return (
            self.scale_coordinates(0.5) - 0.5
            if self.half_pixel_centers
            else self.scale_coordinates(0)
        )

    def clamp_indices(self, indices: Any) -> Any:
        xp = self.array_module
        return xp.clip(indices.astype(np.int32), 0, xp.asarray(self.input_size - 1, np.int32))


def build_nearest_taps(axis: Axis) -> Taps:
    xp = axis.array_module
    positions = axis.scale_coordinates(0.5 if axis.half_pixel_centers else 0)[:, None]
    indices = xp.floor(positions)
    if axis.align_corners:
        indices += positions - indices >= 0.5
    return Taps(axis.clamp_indices(indices), xp.ones(indices.shape, np.float32))


def build_linear_taps(axis: Axis) -> Taps:
    xp, positions = axis.array_module, axis.compute_input_coordinates()
    fractions = positions - xp.floor(positions)
    indices = axis.clamp_indices(xp.stack([xp.floor(positions), xp.ceil(positions)], 1))
    return Taps(indices, xp.stack([1 - fractions, fractions], 1))


def build_cubic_taps(axis: Axis) -> Taps:
    """Return the bicubic taps of `axis`.

    With `half_pixel_centers`, `a` is -0.5 and the border is not repeated.
    """
    xp, positions = axis.array_module, axis.compute_input_coordinates()[:, None]
    offsets = np.arange(-1, 3, dtype=np.float64)
    indices = xp.floor(positions) + offsets
    fractions = xp.rint((positions - xp.floor(positions)) * CUBIC_TABLE_SIZE) / CUBIC_TABLE_SIZE
    x = xp.abs(fractions - offsets)
    a = -0.5 if axis.half_pixel_centers else -0.75
    near = ((a + 2) * x - (a + 3)) * x * x + 1
    far = a * (((x - 5) * x + 8) * x - 4)
    weights = xp.where(x <= 1, near, far)
    if axis.half_pixel_centers:
        weights *= indices == axis.clamp_indices(indices)
        weights /= weights.sum(1, keepdims=True)
    return Taps(axis.clamp_indices(indices), weights)


def build_area_taps(axis: Axis) -> Taps:
    xp = axis.array_module
    starts, ends = axis.scale_coordinates(0)[:, None], axis.scale_coordinates(1)[:, None]
    if xp is np:
        tap_count = int((np.ceil(ends) - np.floor(starts)).max())
    else:  # A span covers its whole pixels, and part of one more at each end.
        tap_count = axis.input_size // max_dim(axis.output_size - axis.align_corners, 1) + 2
    indices = xp.floor(starts) + enumerate_indices(tap_count)
    overlaps = xp.minimum(indices + 1, ends) - xp.maximum(indices, starts)
    return Taps(
        axis.clamp_indices(indices), xp.maximum(overlaps, 0) / axis.coordinate_scale, overlaps > 0
    )


@family.kernel("ResizeNearestNeighbor")
def lower_resize_nearest_neighbor(ctx: XlaOpKernelContext) -> jax.Array:
    x, rows, columns = _read_input_and_axes(ctx)
    for dimension, axis in (COLUMN_AXIS, columns), (ROW_AXIS, rows):
        indices = build_nearest_taps(axis).indices[:, 0]
        factor = axis.output_size // axis.input_size
        if _is_repetition(axis, indices, factor):
            x = jnp.repeat(x, factor, dimension)  # A broadcast, whose gradient is a plain sum.
        else:
            x = gather_slices_in_bounds(x, indices, dimension)
    return x


def _is_repetition(axis: Axis, indices: Any, factor: int) -> bool:
    """Return whether `indices` is known to repeat each input index `factor` times."""
    if isinstance(indices, np.ndarray):
        return np.array_equal(indices, np.arange(axis.input_size).repeat(factor))
    # Only the reciprocal of a power of 2 scales the coordinates of every size without rounding.
    return (
        are_static(factor)
        and factor.bit_count() == 1
        and is_known_equal(axis.output_size, factor * axis.input_size)
        and not axis.align_corners
    )


@family.kernel("ResizeBilinear")
def lower_resize_bilinear(ctx: XlaOpKernelContext) -> jax.Array:
    x, rows, columns = _read_input_and_axes(ctx)
    # TensorFlow copies an image whose size is unchanged. Interpolation would turn inf into NaN.
    size_changes = [axis.output_size - axis.input_size for axis in (rows, columns)]
    if is_known_equal(size_changes, [0, 0]):
        return x.astype(np.float32)
    can_be_copy = not any(are_static(change) and change for change in size_changes)

    def gather_neighbors(images: jax.Array, taps: Taps, dimension: int) -> list[jax.Array]:
        return [gather_slices_in_bounds(images, indices, dimension) for indices in taps.indices.T]

    def interpolate_neighbors(pair: list[jax.Array], taps: Taps, dimension: int) -> jax.Array:
        lower, upper = (neighbor.astype(np.float32) for neighbor in pair)
        fractions = taps.weights[:, 1].reshape(
            lower.shape[dimension], *[1] * (x.ndim - dimension - 1)
        )
        result = interpolate_values(lower, upper, fractions)
        if can_be_copy:
            return lax.select(jnp.array(size_changes, np.int32).any(), result, lower)
        return result

    row_taps, column_taps = build_linear_taps(rows), build_linear_taps(columns)

    def resize_columns(images: jax.Array) -> jax.Array:
        pair = gather_neighbors(images, column_taps, COLUMN_AXIS)
        return interpolate_neighbors(pair, column_taps, COLUMN_AXIS)

    if _is_likely_to_skip_rows(rows):
        pair = list(map(resize_columns, gather_neighbors(x, row_taps, ROW_AXIS)))
    else:
        pair = gather_neighbors(resize_columns(x), row_taps, ROW_AXIS)
    return interpolate_neighbors(pair, row_taps, ROW_AXIS)


def _is_likely_to_skip_rows(rows: Axis) -> bool:
    """An image of varying size that is resized to a fixed one is usually reduced."""
    if are_static(rows.input_size, rows.output_size):
        return rows.input_size > 2 * rows.output_size
    return are_static(rows.output_size)


@family.kernel("ResizeBicubic")
def lower_resize_bicubic(ctx: XlaOpKernelContext) -> jax.Array:
    x, rows, columns = _read_input_and_axes(ctx)
    return resample_images(x.astype(np.float32), build_cubic_taps(rows), build_cubic_taps(columns))


@family.kernel("ResizeArea")
def lower_resize_area(ctx: XlaOpKernelContext) -> jax.Array:
    x, rows, columns = _read_input_and_axes(ctx)
    return resample_images(x.astype(np.float32), build_area_taps(rows), build_area_taps(columns))


@family.kernel("ResizeNearestNeighborGrad")
def lower_resize_nearest_neighbor_grad(ctx: XlaOpKernelContext) -> jax.Array:
    return _compute_resize_gradient(ctx, build_nearest_taps, read_output_size(ctx, "size"))


@family.kernel("ResizeBilinearGrad", "ResizeBicubicGrad")
def lower_resize_interpolation_grad(ctx: XlaOpKernelContext) -> jax.Array:
    build_taps = build_linear_taps if ctx.op == "ResizeBilinearGrad" else build_cubic_taps
    original = read_image_input(ctx, "original_image")
    return _compute_resize_gradient(ctx, build_taps, original.shape[1:3]).astype(original.dtype)


def _read_input_and_axes(ctx: XlaOpKernelContext) -> tuple[jax.Array, Axis, Axis]:
    x = read_resize_input(ctx)
    rows, columns = _build_axes(ctx, x.shape[1:3], read_output_size(ctx, "size"))
    return x, rows, columns


def _compute_resize_gradient(
    ctx: XlaOpKernelContext, build_taps: Callable[[Axis], Taps], size: tuple[int, ...]
) -> jax.Array:
    grads = ctx.input("grads", rank=4)
    axes = _build_axes(ctx, size, grads.shape[1:3])
    if ctx.op == "ResizeNearestNeighborGrad" and (
        0 in grads.shape[1:3] or is_known_equal(grads.size, 0)
    ):
        return jnp.zeros((grads.shape[0], *size, grads.shape[3]), grads.dtype)
    grads = read_image_input(ctx, "grads")
    return compute_resampling_gradient(grads, list(map(build_taps, axes)), size)


def _build_axes(
    ctx: XlaOpKernelContext, input_sizes: tuple[int, ...], output_sizes: tuple[int, ...]
) -> list[Axis]:
    align_corners = ctx.attr("align_corners")
    half_pixel_centers = ctx.has_attr("half_pixel_centers") and ctx.attr("half_pixel_centers")
    if align_corners and half_pixel_centers:
        raise InvalidArgumentError(
            "align_corners must be False if half_pixel_centers=True, got align_corners=True"
        )
    return [
        Axis(input_length, output_length, align_corners, half_pixel_centers)
        for input_length, output_length in zip(input_sizes, output_sizes, strict=True)
    ]
