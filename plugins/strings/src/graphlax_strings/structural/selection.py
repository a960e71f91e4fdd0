"""Ops that compare strings, or select them by value or by a mask."""

from typing import Any

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError
from graphlax_strings.arrays import (
    check_indices,
    get_vector_input,
    make_filled_array,
    map_elements,
    require_shape,
)
from graphlax_strings.registry import family


@family.host_kernel("Equal", "NotEqual", attributes=["incompatible_shape_error"])
def compare_strings(ctx: HostKernelContext) -> Any:
    x, y = ctx.inputs()
    size_pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
    if not ctx.attr("incompatible_shape_error") and any(1 != a != b != 1 for a, b in size_pairs):
        return np.array(ctx.op == "NotEqual")
    return (np.equal if ctx.op == "Equal" else np.not_equal)(x, y)


@family.host_kernel("Select")
def select_rows(ctx: HostKernelContext) -> np.ndarray:
    """`condition` is a scalar, one boolean for each row, or one for each element."""
    condition, on_true = ctx.input("condition"), ctx.input("t")
    on_false = require_shape(ctx, "e", on_true.shape)
    if condition.shape not in ((), on_true.shape[:1], on_true.shape):
        raise InvalidArgumentError(
            "condition must be a scalar, a vector with one element for each of the rows of t, "
            f"or have t.shape={list(on_true.shape)}, got shape {list(condition.shape)}"
        )
    return np.where(condition.T, on_true.T, on_false.T).T


@family.host_kernel("SelectV2")
def select_elements(ctx: HostKernelContext) -> np.ndarray:
    return np.where(*ctx.inputs())


@family.host_kernel("Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2")
def find_unique_elements(ctx: HostKernelContext) -> list[np.ndarray]:
    """Return the distinct slices along `axis`, in the order of their first occurrence."""
    axes = get_vector_input(ctx, "axis") if ctx.has_input("axis") else []
    if len(axes) > 1:
        raise InvalidArgumentError(f"axis must have at most 1 element, got {axes}")
    x, axis = (ctx.input("x"), axes[0]) if axes else (ctx.input("x", rank=1), 0)
    keys = x.tolist() if x.ndim == 1 == axis + 1 else _convert_slices_to_tuples(x, axis)
    index_by_key = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    dtype = ctx.attr("out_idx")
    indices = np.fromiter(map(index_by_key.__getitem__, keys), dtype, len(keys))
    representatives = np.empty(len(index_by_key), np.int64)
    representatives[indices] = np.arange(len(keys))
    outputs = [x.take(representatives, axis), indices]
    return [*outputs, np.bincount(indices).astype(dtype)] if "Counts" in ctx.op else outputs


def _convert_slices_to_tuples(x: np.ndarray, axis: int) -> list[tuple[bytes, ...]]:
    slices = np.moveaxis(x, axis, 0)
    return [tuple(slices[index, ...].flat) for index in range(len(slices))]


@family.host_kernel("ListDiff")
def subtract_lists(ctx: HostKernelContext) -> list[np.ndarray]:
    x, excluded = ctx.input("x", rank=1), set(ctx.input("y", rank=1).tolist())
    indices = np.flatnonzero(~map_elements(excluded.__contains__, x, bool))
    return [x[indices], indices.astype(ctx.attr("out_idx"))]


@family.host_kernel("DynamicPartition")
def partition_slices(ctx: HostKernelContext) -> list[np.ndarray]:
    data, partition_count = ctx.input("data"), ctx.attr("num_partitions")
    partitions = require_shape(ctx, "partitions", data.shape[: ctx.input("partitions").ndim])
    check_indices(partitions, partition_count, "partitions")
    return [data[partitions == index] for index in range(partition_count)]


@family.host_kernel("DynamicStitch", "ParallelDynamicStitch")
def stitch_slices(ctx: HostKernelContext) -> np.ndarray:
    pairs = list(zip(ctx.inputs("indices"), ctx.inputs("data"), strict=True))
    row_shape = pairs[0][1].shape[pairs[0][0].ndim :]
    row_count = max(int(indices.max(initial=-1)) for indices, _ in pairs) + 1
    merged = make_filled_array((row_count, *row_shape))
    for position, (indices, data) in enumerate(pairs):
        if data.shape != (expected_shape := (*indices.shape, *row_shape)):
            raise InvalidArgumentError(
                f"data[{position}] must have shape {list(expected_shape)}, got {list(data.shape)}"
            )
        check_indices(indices, row_count, f"indices[{position}]")
        merged[indices.ravel()] = data.reshape(indices.size, *row_shape)
    return merged
