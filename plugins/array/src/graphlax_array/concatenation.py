"""Ops that concatenate, stack, split or unstack tensors along an axis."""

from collections.abc import Sequence

import jax
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_array.arguments import (
    normalize_axis,
    read_constant_int,
    read_constant_scalar,
    read_constant_vector,
    replace_item,
)
from graphlax_array.registry import family
from graphlax_array.shapes import validate_concat_axis


@family.kernel("Pack")
def lower_pack(ctx: XlaOpKernelContext) -> jax.Array:
    values = ctx.inputs("values")
    shape = values[0].shape
    axis = normalize_axis(ctx.attr("axis"), len(shape) + 1)
    for index, value in enumerate(values):
        if value.shape != shape:
            raise InvalidArgumentError(
                f"values[{index}].shape must match values[0].shape={list(shape)}, got "
                f"{list(value.shape)}"
            )
    return lax.concatenate([lax.expand_dims(value, [axis]) for value in values], axis)


@family.kernel("Unpack")
def lower_unpack(ctx: XlaOpKernelContext) -> list[jax.Array]:
    x, output_count = ctx.input("value"), ctx.attr("num")
    axis = normalize_axis(ctx.attr("axis"), x.ndim)
    if x.shape[axis] != output_count:
        raise InvalidArgumentError(
            f"value.shape[{axis}] must equal num={output_count}, got shape {list(x.shape)}"
        )
    parts = lax.split(x, [1] * output_count, axis) if output_count else []
    return [lax.squeeze(part, [axis]) for part in parts]


@family.kernel("Concat", "ConcatV2")
def lower_concat(ctx: XlaOpKernelContext) -> jax.Array:
    values = ctx.inputs("values")
    axis_name = "axis" if ctx.has_input("axis") else "concat_dim"
    axis = read_constant_int(ctx, axis_name)
    shapes = [value.shape for value in values]
    return lax.concatenate(values, validate_concat_axis(shapes, axis, "values", axis_name))


@family.kernel("Split")
def lower_split(ctx: XlaOpKernelContext) -> Sequence[jax.Array]:
    x, split_count = ctx.input("value"), ctx.attr("num_split")
    axis = normalize_axis(read_constant_scalar(ctx, "split_dim"), x.ndim, "split_dim")
    if x.shape[axis] % split_count != 0:
        raise InvalidArgumentError(
            f"value.shape[{axis}] must be divisible by num_split={split_count}, got shape "
            f"{list(x.shape)}"
        )
    return lax.split(x, [x.shape[axis] // split_count] * split_count, axis)


@family.kernel("SplitV")
def lower_split_v(ctx: XlaOpKernelContext) -> Sequence[jax.Array]:
    x = ctx.input("value")
    size_splits = read_constant_vector(ctx, "size_splits")
    axis = normalize_axis(read_constant_int(ctx, "split_dim"), x.ndim, "split_dim")
    axis_size, split_count = x.shape[axis], ctx.attr("num_split")
    inferred_size = axis_size - sum(size for size in size_splits if size != -1)
    sizes = (
        replace_item(size_splits, size_splits.index(-1), inferred_size)
        if -1 in size_splits
        else size_splits
    )
    if len(sizes) != split_count or sum(sizes) != axis_size or any(size < 0 for size in sizes):
        raise InvalidArgumentError(
            f"size_splits must have num_split={split_count} non-negative elements that sum to "
            f"value.shape[{axis}]={axis_size} (one may be -1), got {list(size_splits)}"
        )
    return lax.split(x, sizes, axis)
