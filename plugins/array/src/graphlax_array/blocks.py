"""Ops that move spatial blocks or patches into the batch or depth dimension."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import max_dim

from graphlax import InvalidArgumentError, UnsupportedOpError, XlaOpKernelContext, specialize_size
from graphlax_array.arguments import (
    get_optional_attr,
    read_constant_axis_pairs,
    read_constant_vector,
    replace_item,
    require_min_rank,
)
from graphlax_array.padding import apply_zero_padding
from graphlax_array.registry import family


def _compute_exact_quotient(size: int, divisor: int, name: str, divisor_name: str) -> int:
    if size % divisor != 0:
        raise InvalidArgumentError(
            f"{name} must be divisible by {divisor_name}={divisor}, got {size}"
        )
    return size // divisor


def _interleave_sequences(*sequences: Sequence[int]) -> list[int]:
    return [item for items in zip(*sequences, strict=True) for item in items]


def _read_block_shape(ctx: XlaOpKernelContext) -> tuple[int, ...]:
    if ctx.has_attr("block_size"):
        ctx.input("input", rank=4)
        return (ctx.attr("block_size"),) * 2
    block_shape = tuple(map(specialize_size, read_constant_vector(ctx, "block_shape")))
    if any(size < 1 for size in block_shape):
        raise InvalidArgumentError(f"block_shape must be positive, got {list(block_shape)}")
    require_min_rank(ctx, "input", len(block_shape) + 1)
    return block_shape


@family.kernel("SpaceToBatch", "SpaceToBatchND")
def lower_space_to_batch(ctx: XlaOpKernelContext) -> jax.Array:
    x, block_shape = ctx.input("input"), _read_block_shape(ctx)
    spatial_rank = len(block_shape)
    batch_size = x.shape[0]
    inner_shape = x.shape[len(block_shape) + 1 :]
    x = apply_zero_padding(
        x,
        [
            (0, 0),
            *read_constant_axis_pairs(ctx, "paddings", spatial_rank),
            *[(0, 0)] * len(inner_shape),
        ],
    )
    grid_shape = [
        _compute_exact_quotient(
            x.shape[1 + i],
            size,
            f"input.shape[{1 + i}] + sum(paddings[{i}])",
            "block_size" if ctx.has_attr("block_size") else f"block_shape[{i}]",
        )
        for i, size in enumerate(block_shape)
    ]
    x = x.reshape(batch_size, *_interleave_sequences(grid_shape, block_shape), *inner_shape)
    x = jnp.moveaxis(x, range(2, 2 * spatial_rank + 1, 2), range(spatial_rank))
    return x.reshape(batch_size * math.prod(block_shape), *grid_shape, *inner_shape)


@family.kernel("BatchToSpace", "BatchToSpaceND")
def lower_batch_to_space(ctx: XlaOpKernelContext) -> jax.Array:
    x, block_shape = ctx.input("input"), _read_block_shape(ctx)
    spatial_rank = len(block_shape)
    batch_size = _compute_exact_quotient(
        x.shape[0],
        math.prod(block_shape),
        "input.shape[0]",
        "block_size**2" if ctx.has_attr("block_size") else "prod(block_shape)",
    )
    grid_shape, inner_shape = x.shape[1 : spatial_rank + 1], x.shape[spatial_rank + 1 :]
    x = jnp.moveaxis(
        x.reshape(*block_shape, batch_size, *grid_shape, *inner_shape),
        range(spatial_rank),
        range(2, 2 * spatial_rank + 1, 2),
    )
    x = x.reshape(
        batch_size,
        *(block_count * size for block_count, size in zip(grid_shape, block_shape, strict=True)),
        *inner_shape,
    )
    for axis, (before, after) in enumerate(
        read_constant_axis_pairs(ctx, "crops", spatial_rank), start=1
    ):
        if before + after > x.shape[axis]:
            raise InvalidArgumentError(
                f"sum(crops[{axis - 1}]) must not exceed the uncropped size {x.shape[axis]} of "
                f"axis {axis}, got crops[{axis - 1}]=[{before}, {after}]"
            )
        x = lax.slice_in_dim(x, before, x.shape[axis] - after, axis=axis)
    return x


def _get_depth_axis(ctx: XlaOpKernelContext) -> int:
    if (data_format := ctx.attr("data_format")) not in ("NHWC", "NCHW"):
        raise UnsupportedOpError(f"data_format must be 'NHWC' or 'NCHW', got {data_format!r}")
    return data_format.index("C")


@family.kernel("SpaceToDepth")
def lower_space_to_depth(ctx: XlaOpKernelContext) -> jax.Array:
    x = jnp.moveaxis(ctx.input("input", rank=4), _get_depth_axis(ctx), 3)
    batch, height, width, depth = x.shape
    block_size = ctx.attr("block_size")
    height, width = (
        _compute_exact_quotient(height, block_size, "input height", "block_size"),
        _compute_exact_quotient(width, block_size, "input width", "block_size"),
    )
    x = x.reshape(batch, height, block_size, width, block_size, depth).swapaxes(2, 3)
    return jnp.moveaxis(lax.collapse(x, 3), 3, _get_depth_axis(ctx))


@family.kernel("DepthToSpace")
def lower_depth_to_space(ctx: XlaOpKernelContext) -> jax.Array:
    x = jnp.moveaxis(ctx.input("input", rank=4), _get_depth_axis(ctx), 3)
    batch, height, width, depth = x.shape
    block_size = ctx.attr("block_size")
    depth = _compute_exact_quotient(depth, block_size * block_size, "input depth", "block_size**2")
    x = x.reshape(batch, height, width, block_size, block_size, depth).swapaxes(2, 3)
    x = x.reshape(batch, height * block_size, width * block_size, depth)
    return jnp.moveaxis(x, 3, _get_depth_axis(ctx))


def _unfold_axis(
    x: jax.Array, axis: int, size: int, stride: int, rate: int, padding: str
) -> jax.Array:
    """Replace `axis` of `x` by two axes: the window index, and the offset within the window."""
    extent = (size - 1) * rate + 1
    paddings = [(0, 0)] * x.ndim
    (paddings[axis],) = lax.padtype_to_pads([x.shape[axis]], [extent], [stride], padding)
    x = apply_zero_padding(x, paddings)
    max_start = x.shape[axis] - extent
    if max_start <= -2 * stride:  # TensorFlow's division rounds toward zero.
        raise InvalidArgumentError(
            f"ksizes[{axis}]={size} at dilation rate {rate} gives a patch extent of {extent}, "
            f"which exceeds the input size {x.shape[axis]} of axis {axis}"
        )
    window_count = max_dim(max_start // stride + 1, 0)
    if window_count == 0 or (size, rate) == (stride, 1):
        tiles = lax.slice_in_dim(x, 0, window_count * size, axis=axis)
        return tiles.reshape(replace_item(x.shape, axis, window_count, size))
    slice_length = (window_count - 1) * stride + 1
    taps = [
        lax.slice_in_dim(x, tap, tap + slice_length, stride, axis) for tap in range(0, extent, rate)
    ]
    return jnp.stack(taps, axis + 1)


@family.kernel("ExtractImagePatches", "ExtractVolumePatches")
def lower_extract_patches(ctx: XlaOpKernelContext) -> jax.Array:
    name, spatial_rank = ("images", 2) if ctx.has_input("images") else ("input", 3)
    x = ctx.input(name, rank=spatial_rank + 2)
    window_attrs = {
        "ksizes": ctx.attr("ksizes"),
        "strides": ctx.attr("strides"),
        "rates": get_optional_attr(ctx, "rates", (1,) * x.ndim),
    }
    for attr_name, values in window_attrs.items():
        if len(values) != x.ndim or min(values) < 1:
            raise InvalidArgumentError(
                f"{attr_name} must have {x.ndim} positive values, got {list(values)}"
            )
    for attr_name, values in window_attrs.items():
        if (values[0], values[-1]) != (1, 1):
            raise UnsupportedOpError(
                f"{attr_name} must be 1 in the batch and depth dimensions, got {list(values)}"
            )
    for axis in range(spatial_rank, 0, -1):
        size, stride, rate = (values[axis] for values in window_attrs.values())
        x = _unfold_axis(x, axis, size, stride, rate, ctx.attr("padding"))
    return lax.collapse(
        jnp.moveaxis(x, range(1, 2 * spatial_rank, 2), range(1, spatial_rank + 1)), spatial_rank + 1
    )
