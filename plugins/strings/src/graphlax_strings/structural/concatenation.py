"""Ops that concatenate, stack, split or unstack tensors along an axis."""

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError
from graphlax_strings.arrays import get_int_input, get_vector_input, require_min_rank
from graphlax_strings.registry import family


@family.host_kernel("Pack", attributes=["axis"])
def stack_tensors(ctx: HostKernelContext) -> np.ndarray:
    return np.stack(ctx.inputs("values"), ctx.attr("axis"))


@family.host_kernel("Unpack", attributes=["axis"])
def unstack_tensor(ctx: HostKernelContext) -> list[np.ndarray]:
    rows, output_count = np.moveaxis(ctx.input("value"), ctx.attr("axis"), 0), ctx.attr("num")
    if len(rows) != output_count:
        raise InvalidArgumentError(
            f"value.shape[{ctx.attr('axis')}] must equal num={output_count}, got {len(rows)}"
        )
    return [rows[index, ...] for index in range(output_count)]


@family.host_kernel("Concat", "ConcatV2")
def concatenate_tensors(ctx: HostKernelContext) -> np.ndarray:
    axis = get_int_input(ctx, "axis" if ctx.has_input("axis") else "concat_dim")
    return np.concatenate(ctx.inputs("values"), axis)


@family.host_kernel("Split")
def split_evenly(ctx: HostKernelContext) -> list[np.ndarray]:
    x = require_min_rank(ctx, "value", 1)
    return np.split(x, ctx.attr("num_split"), get_int_input(ctx, "split_dim"))


@family.host_kernel("SplitV")
def split_by_sizes(ctx: HostKernelContext) -> list[np.ndarray]:
    x, axis = ctx.input("value"), get_int_input(ctx, "split_dim")
    sizes, split_count = get_vector_input(ctx, "size_splits"), ctx.attr("num_split")
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1
    if len(sizes) != split_count or sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise InvalidArgumentError(
            f"size_splits must have num_split={split_count} non-negative elements that sum to "
            f"value.shape[{axis}]={x.shape[axis]} (one may be -1), got {ctx.input('size_splits')}"
        )
    return np.split(x, np.cumsum(sizes[:-1], dtype=np.int64), axis)
