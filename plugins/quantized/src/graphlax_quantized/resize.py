"""Bilinear resizing of quantized images, in fixed point."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_quantized.arguments import QINT32, QUINT8, read_quantized_input
from graphlax_quantized.ranges import divide_in_dtype, widen_levels
from graphlax_quantized.registry import family

FLOAT32 = np.dtype(np.float32)
# For each dtype of levels: the fixed-point dtype, and its representation of 1.
FIXED_POINT_FORMATS: dict[Any, tuple[Any, int]] = {
    QUINT8: (np.int32, 1 << 7),
    QINT32: (np.int64, 1 << 30),
}


class Neighbors(NamedTuple):
    """For each output index along `axis`: two input indices, and the weight of the second."""

    axis: int
    lower: Array
    upper: Array
    weights: Array

    def gather_pair(self, x: Array) -> tuple[Array, Array, Array]:
        """Return both neighbors in the NHWC array `x`, and `weights` broadcast to their shape."""
        lower, upper = (jnp.take(x, i, self.axis, mode="clip") for i in (self.lower, self.upper))
        return lower, upper, lax.broadcast_in_dim(self.weights, lower.shape, [self.axis])


def _find_neighbors(ctx: XlaOpKernelContext, axis: int, output_size: int) -> Neighbors:
    input_size, indices = ctx.input_shape("images")[axis], lax.iota(np.float32, output_size)
    if ctx.attr("align_corners") and output_size > 1:
        scale = divide_in_dtype(input_size - 1, output_size - 1, np.float32)
    else:
        scale = divide_in_dtype(input_size, output_size, np.float32)
    positions = (indices + 0.5) * scale - 0.5 if ctx.attr("half_pixel_centers") else indices * scale
    last_index = jnp.asarray(input_size - 1, np.int32)
    lower, upper = (
        jnp.clip(x.astype(np.int32), 0, last_index)
        for x in (lax.floor(positions), lax.ceil(positions))
    )
    return Neighbors(axis, lower, upper, positions - lax.floor(positions))


def _interpolate_floats(x: Array, rows: Neighbors, columns: Neighbors) -> Array:
    for neighbors in columns, rows:
        lower, upper, weights = neighbors.gather_pair(x)
        x = lower + (upper - lower) * weights
    return x


def _interpolate_levels(levels: Array, rows: Neighbors, columns: Neighbors) -> Array:
    dtype, unit = FIXED_POINT_FORMATS[levels.dtype]
    left, right, weights = columns.gather_pair(widen_levels(levels, dtype))
    top, bottom, weights = rows.gather_pair(
        left * unit + (right - left) * (weights * unit).astype(dtype)
    )
    total = top + lax.div(bottom - top, dtype(unit)) * (weights * unit).astype(dtype)
    return lax.div(total + unit // 2, dtype(unit)).astype(levels.dtype)


@family.kernel("QuantizedResizeBilinear", ignore=["align_corners", "half_pixel_centers"])
def lower_quantized_resize_bilinear(ctx: XlaOpKernelContext) -> list[Array]:
    images, value_range = read_quantized_input(
        ctx, "images", "{bound}", dtypes=[*FIXED_POINT_FORMATS, FLOAT32], rank=4
    )
    size = ctx.constant_ints("size", rank=1)
    if len(size) != 2 or any(x <= 0 for x in (*size, *images.shape[1:])):
        raise InvalidArgumentError(
            "size must have 2 positive elements, and each image must be non-empty, got "
            f"size={list(size)} and images of shape {list(images.shape)}"
        )
    if size == images.shape[1:3]:
        return [images, *value_range]
    rows, columns = _find_neighbors(ctx, 1, size[0]), _find_neighbors(ctx, 2, size[1])
    interpolate = _interpolate_floats if images.dtype == FLOAT32 else _interpolate_levels
    return [interpolate(images, rows, columns), *value_range]
