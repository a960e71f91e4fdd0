"""Ops on ragged tensors, which consist of flat values and a row partition for each ragged axis."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError, slicing
from graphlax_strings.arrays import (
    check_indices,
    compute_row_splits,
    concatenate_ranges,
    get_vector_input,
    make_filled_array,
    require_min_rank,
    validate_output_shape,
    validate_row_splits,
)
from graphlax_strings.registry import family


def validate_nested_splits(
    nested_splits: Sequence[np.ndarray], values: np.ndarray, name: str, allow_unused: bool = False
) -> list[np.ndarray]:
    """Raise unless `nested_splits` partition `values`. Return the row lengths of each axis."""
    element_counts = [*(splits.size - 1 for splits in nested_splits[1:]), len(values)]
    return [
        validate_row_splits(splits, count, f"{name}[{level}]", allow_unused=allow_unused)
        for level, (splits, count) in enumerate(zip(nested_splits, element_counts, strict=True))
    ]


def compute_uniform_splits(shape: tuple[int, ...], dtype: Any) -> list[np.ndarray]:
    """Return the row splits of every axis but the first of a dense tensor of `shape`."""
    return [
        np.arange(math.prod(shape[:axis]) + 1, dtype=dtype) * shape[axis]
        for axis in range(1, len(shape))
    ]


def _compute_coordinates(nested_lengths: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the index of each value along each axis.

    An axis may have fewer rows than the enclosing axis has elements, but not more.
    """
    coordinates = [np.arange(len(nested_lengths[0]))]
    for lengths in nested_lengths:
        coordinates = [x[: len(lengths)].repeat(lengths) for x in coordinates]
        coordinates.append(concatenate_ranges(0, lengths))
    return coordinates


@family.host_kernel("RaggedGather")
def gather_ragged_rows(ctx: HostKernelContext) -> list[np.ndarray]:
    nested_splits, indices = ctx.inputs("params_nested_splits"), ctx.input("indices")
    values, dtype = require_min_rank(ctx, "params_dense_values", 1), nested_splits[0].dtype
    nested_lengths = validate_nested_splits(nested_splits, values, "params_nested_splits", True)
    check_indices(indices, len(nested_lengths[0]), "indices")
    output_splits, selected = compute_uniform_splits(indices.shape, dtype), indices.ravel()
    for splits, row_lengths in zip(nested_splits, nested_lengths, strict=True):
        lengths = row_lengths[selected]
        validate_output_shape([lengths.sum(dtype=np.int64)])
        output_splits.append(compute_row_splits(lengths, dtype))
        selected = concatenate_ranges(splits[selected], lengths)
    return [*output_splits[len(output_splits) - ctx.attr("OUTPUT_RAGGED_RANK") :], values[selected]]


@family.host_kernel("RaggedTensorToSparse")
def convert_ragged_to_sparse(ctx: HostKernelContext) -> list[Any]:
    values = require_min_rank(ctx, "rt_dense_values", 1)
    lengths = validate_nested_splits(ctx.inputs("rt_nested_splits"), values, "rt_nested_splits")
    inner_lengths = map(np.diff, compute_uniform_splits(values.shape, np.int64))
    indices = np.stack(_compute_coordinates([*lengths, *inner_lengths]), 1)
    shape = [len(lengths[0]), *(x.max(initial=0) for x in lengths), *values.shape[1:]]
    return [indices, values.ravel(), ctx.make_shape_output(shape)]


def _read_row_lengths(ctx: HostKernelContext) -> list[np.ndarray]:
    """Return the row lengths of each ragged axis, which has either row splits or row ids."""
    kinds, tensors = ctx.attr("row_partition_types"), ctx.inputs("row_partition_tensors")
    row_count = tensors[0].size - 1
    if kinds[0] == "FIRST_DIM_SIZE":
        row_count, kinds, tensors = tensors[0].item(), kinds[1:], tensors[1:]
        validate_output_shape([row_count])
    elif kinds[0] != "ROW_SPLITS":
        kinds = ()
    if len(kinds) != len(tensors) or not kinds or not {*kinds} <= {"ROW_SPLITS", "VALUE_ROWIDS"}:
        raise InvalidArgumentError(
            "row_partition_types must start with 'ROW_SPLITS' or 'FIRST_DIM_SIZE', and have a "
            f"'ROW_SPLITS' or 'VALUE_ROWIDS' for each axis, got {ctx.attr('row_partition_types')}"
        )
    nested_lengths = []
    for kind, tensor in zip(kinds, map(np.ravel, tensors), strict=True):
        name = f"row_partition_tensors ({kind})"
        if kind == "ROW_SPLITS":
            lengths = validate_row_splits(tensor, tensor[-1] if tensor.size else 0, name)
            if len(lengths) > row_count:
                raise InvalidArgumentError(
                    f"{name} must have at most {row_count} rows, got {len(lengths)}"
                )
            row_count = tensor[-1]
        else:
            check_indices(tensor, row_count, name)
            if (tensor[1:] < tensor[:-1]).any():
                raise InvalidArgumentError(f"{name} must be non-decreasing, got {tensor}")
            lengths, row_count = np.bincount(tensor, minlength=row_count), len(tensor)
        validate_output_shape([row_count])
        nested_lengths.append(lengths)
    return nested_lengths


@family.host_kernel("RaggedTensorToTensor", attributes=["row_partition_types"])
def convert_ragged_to_dense(ctx: HostKernelContext) -> np.ndarray:
    """A size of -1 in `shape` is the minimum that contains the values. Others pad or truncate."""
    values, default = require_min_rank(ctx, "values", 1), ctx.input("default_value")
    nested_lengths, inner_shape = _read_row_lengths(ctx), values.shape[1:]
    min_sizes = [len(nested_lengths[0]), *(x.max(initial=0) for x in nested_lengths)]
    shape = min_shape = [*min_sizes, *inner_shape]
    if ctx.input_shape("shape"):
        requested = get_vector_input(ctx, "shape")
        shape = [b if a == -1 else a for a, b in zip(requested, min_shape, strict=False)]
        if len(requested) != len(min_shape) or tuple(shape[len(min_sizes) :]) != inner_shape:
            raise InvalidArgumentError(
                f"shape must have length {len(min_shape)} and end in values.shape[1:]="
                f"{list(inner_shape)} (-1 matches any size), got {requested}"
            )
    if not slicing.is_broadcastable(default.shape, inner_shape):
        raise InvalidArgumentError(
            f"default_value must be broadcastable to values.shape[1:]={list(inner_shape)}, got "
            f"shape {list(default.shape)}"
        )
    dense = make_filled_array(shape, default)
    if not dense.size:
        return dense
    if (value_count := nested_lengths[-1].sum()) > len(values):
        raise InvalidArgumentError(
            f"values.shape[0] must be >= the {value_count} elements in row_partition_tensors, got "
            f"{len(values)}"
        )
    coordinates, values = _compute_coordinates(nested_lengths), values[:value_count]
    if any(size < min_size for size, min_size in zip(shape, min_sizes, strict=False)):
        is_kept = np.all([x < size for x, size in zip(coordinates, shape, strict=False)], 0)
        coordinates, values = [x[is_kept] for x in coordinates], values[is_kept]
    dense[*coordinates] = values
    return dense
