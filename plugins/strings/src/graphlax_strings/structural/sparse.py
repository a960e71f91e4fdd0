"""Ops that rearrange sparse tensors, which consist of indices, values and a dense shape."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from graphlax import HostKernelContext, InvalidArgumentError
from graphlax_strings.arrays import (
    check_indices,
    get_scalar_input,
    make_filled_array,
    require_shape,
    validate_output_shape,
)
from graphlax_strings.registry import family


class SparseTensor(NamedTuple):
    indices: np.ndarray
    values: np.ndarray
    shape: np.ndarray


def make_sparse_tensor(
    indices: np.ndarray, values: np.ndarray, shape: np.ndarray, name: str
) -> SparseTensor:
    if values.ndim != 1 or shape.ndim != 1 or indices.shape != values.shape + shape.shape:
        raise InvalidArgumentError(
            f"the indices, values and shape of {name} must have shapes [N, rank], [N] and [rank], "
            f"got {list(indices.shape)}, {list(values.shape)} and {list(shape.shape)}"
        )
    if min(shape.tolist(), default=0) < 0:
        raise InvalidArgumentError(f"the shape of {name} must be non-negative, got {shape}")
    return SparseTensor(indices, values, shape)


def get_sparse_input(
    ctx: HostKernelContext, prefix: str = "", shape_name: str = "shape"
) -> SparseTensor:
    indices, values, shape = (ctx.input(prefix + x) for x in ("indices", "values", shape_name))
    return make_sparse_tensor(indices, values, shape, prefix.rstrip("_") or "the sparse input")


def get_sparse_inputs(
    ctx: HostKernelContext, names: tuple[str, str, str] = ("indices", "values", "shapes")
) -> list[SparseTensor]:
    """Return the sparse tensors whose components are in the list inputs `names`."""
    components = enumerate(zip(*map(ctx.inputs, names), strict=True))
    return [
        make_sparse_tensor(indices, values, shape, f"sparse input {position}")
        for position, (indices, values, shape) in components
    ]


def validate_index_order(indices: np.ndarray, name: str) -> None:
    """Raise unless the rows of `indices` strictly increase in row-major order."""
    is_increasing = np.zeros(len(indices[1:]), bool)
    for column in indices.T[::-1]:
        is_increasing = (column[1:] > column[:-1]) | (column[1:] == column[:-1]) & is_increasing
    if not is_increasing.all():
        row = is_increasing.argmin() + 1
        fault = "repeated" if (indices[row] == indices[row - 1]).all() else "out of order"
        raise InvalidArgumentError(
            f"{name}[{row}] = {indices[row].tolist()} is {fault}: the rows must be strictly "
            "increasing in row-major order. Sort them with tf.sparse.reorder."
        )


def _sort_entries(indices: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    order = np.lexsort(indices.T[::-1]) if indices.size else slice(None)
    return [indices[order], values[order]]


@family.host_kernel("SparseToDense", attributes=["validate_indices"])
def convert_sparse_to_dense(ctx: HostKernelContext) -> np.ndarray:
    indices, values = ctx.input("sparse_indices"), ctx.input("sparse_values")
    indices = indices.reshape(-1, 1) if indices.ndim < 2 else indices
    shape = require_shape(ctx, "output_shape", indices.shape[1:])
    if values.ndim:
        require_shape(ctx, "sparse_values", indices.shape[:1])
    dense = make_filled_array(shape.tolist(), ctx.input("default_value", rank=0))
    check_indices(indices, shape, "sparse_indices")
    if ctx.attr("validate_indices"):
        validate_index_order(indices, "sparse_indices")
    strides = np.array(dense.strides, np.int64) // dense.itemsize
    dense.reshape(-1)[indices @ strides] = values
    return dense


@family.host_kernel("SparseReorder")
def reorder_entries(ctx: HostKernelContext) -> list[np.ndarray]:
    indices, values, _ = get_sparse_input(ctx, "input_")
    return _sort_entries(indices, values)


@family.host_kernel("SparseConcat", attributes=["concat_dim"])
def concatenate_sparse_tensors(ctx: HostKernelContext) -> list[Any]:
    tensors = get_sparse_inputs(ctx)
    shapes = np.stack([tensor.shape for tensor in tensors])
    axis = normalize_axis_index(ctx.attr("concat_dim"), shapes.shape[1], "concat_dim")
    is_concat_axis = np.arange(shapes.shape[1]) == axis
    if not (is_concat_axis | (shapes == shapes[0])).all():
        raise InvalidArgumentError(
            f"shapes must be equal except at concat_dim={axis}, got {shapes.tolist()}"
        )
    offsets = (shapes.cumsum(0) - shapes) * is_concat_axis
    indices = [tensor.indices + offset for tensor, offset in zip(tensors, offsets, strict=True)]
    entries = _sort_entries(np.concatenate(indices), np.concatenate(ctx.inputs("values")))
    return [*entries, ctx.make_shape_output(offsets[-1] + shapes[-1])]


def _slice_entries(
    ctx: HostKernelContext, tensor: SparseTensor, start: Any, size: Any
) -> list[Any]:
    indices = tensor.indices - start
    is_inside = ((indices >= 0) & (indices < size)).all(1)
    shape = np.maximum(np.minimum(size, tensor.shape - start), 0)
    return [indices[is_inside], tensor.values[is_inside], ctx.make_shape_output(shape)]


@family.host_kernel("SparseSlice")
def slice_sparse_tensor(ctx: HostKernelContext) -> list[Any]:
    tensor = get_sparse_input(ctx)
    start, size = (require_shape(ctx, name, tensor.shape.shape) for name in ("start", "size"))
    if (size < 0).any():
        raise InvalidArgumentError(f"size must be non-negative, got {size}")
    return _slice_entries(ctx, tensor, start, size)


@family.host_kernel("SparseSplit")
def split_sparse_tensor(ctx: HostKernelContext) -> list[Any]:
    """If the axis does not divide evenly, the first parts are longer by 1."""
    tensor, split_count = get_sparse_input(ctx), ctx.attr("num_split")
    shape = tensor.shape
    axis = normalize_axis_index(get_scalar_input(ctx, "split_dim"), len(shape), "split_dim")
    if split_count > shape[axis]:
        raise InvalidArgumentError(
            f"num_split must not exceed shape[{axis}]={shape[axis]}, got {split_count}"
        )
    check_indices(tensor.indices, shape, "indices")
    length, remainder = divmod(shape[axis], split_count)
    boundaries = (part * length + min(part, remainder) for part in range(split_count + 1))
    is_split_axis = np.arange(len(shape)) == axis
    parts = (
        _slice_entries(ctx, tensor, is_split_axis * low, np.where(is_split_axis, high - low, shape))
        for low, high in itertools.pairwise(boundaries)
    )
    return list(itertools.chain(*zip(*parts, strict=True)))


def _fill_empty_rows(
    ctx: HostKernelContext, indices: np.ndarray, values: np.ndarray, row_count: int
) -> list[np.ndarray]:
    """Return the new indices and values, the empty-row mask, and each input value's new index."""
    rows, default = indices[:, 0], ctx.input("default_value", rank=0)
    validate_output_shape([row_count])
    check_indices(rows, row_count, "indices[:, 0]" if ctx.has_input("indices") else "value_rowids")
    is_empty = np.bincount(rows, minlength=row_count) == 0
    empty_rows = np.flatnonzero(is_empty)
    default_indices = np.zeros((len(empty_rows), indices.shape[1]), np.int64)
    default_indices[:, 0] = empty_rows
    indices = np.concatenate([indices, default_indices])
    values = np.concatenate([values, default.repeat(len(empty_rows))])
    order = indices[:, 0].argsort(kind="stable")
    destinations = np.empty(len(order), np.int64)
    destinations[order] = np.arange(len(order))
    return [indices.take(order, 0), values[order], is_empty, destinations[: len(rows)]]


@family.host_kernel("SparseFillEmptyRows")
def fill_empty_sparse_rows(ctx: HostKernelContext) -> list[np.ndarray]:
    indices, values, shape = get_sparse_input(ctx, shape_name="dense_shape")
    return _fill_empty_rows(ctx, indices, values, shape[0])


@family.host_kernel("RaggedFillEmptyRows")
def fill_empty_ragged_rows(ctx: HostKernelContext) -> list[np.ndarray]:
    rows, row_count = ctx.input("value_rowids", rank=1), get_scalar_input(ctx, "nrows")
    values = require_shape(ctx, "values", rows.shape)
    indices, *other_outputs = _fill_empty_rows(ctx, rows[:, None], values, row_count)
    return [indices[:, 0], *other_outputs]
