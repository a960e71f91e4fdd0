"""The ops of `tf.sparse.bincount`, which encode the indices of a lookup as a sparse tensor."""

from typing import Any

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError
from graphlax_lookup.registry import family

COUNT_ATTRIBUTES = ("minlength", "maxlength", "binary_output")


@family.host_kernel("DenseCountSparseOutput", attributes=COUNT_ATTRIBUTES)
def count_dense_values(ctx: HostKernelContext) -> list[Any]:
    shape = ctx.input_shape("values")
    if len(shape) not in (1, 2):
        raise InvalidArgumentError(f"values must have rank 1 or 2, got shape {list(shape)}")
    if len(shape) == 1:
        return _count_values(ctx, np.zeros(shape, np.int64), ())
    if not shape[0]:
        raise InvalidArgumentError(f"values must have at least 1 row, got shape {list(shape)}")
    return _count_values(ctx, np.arange(shape[0]).repeat(shape[1]), shape[:1])


@family.host_kernel("RaggedCountSparseOutput", attributes=COUNT_ATTRIBUTES)
def count_ragged_values(ctx: HostKernelContext) -> list[Any]:
    splits, value_count = ctx.input("splits").ravel(), ctx.input("values").size
    lengths = np.diff(splits)
    if len(splits) < 2 or splits[0] != 0 or splits[-1] != value_count or lengths.min() < 0:
        raise InvalidArgumentError(
            f"splits must have at least 2 elements and increase from 0 to {value_count}, the "
            f"size of values, got {splits}"
        )
    return _count_values(ctx, np.arange(len(lengths)).repeat(lengths), lengths.shape)


@family.host_kernel("SparseCountSparseOutput", attributes=COUNT_ATTRIBUTES)
def count_sparse_values(ctx: HostKernelContext) -> list[Any]:
    indices, values = ctx.input("indices", rank=2), ctx.input("values", rank=1)
    shape = ctx.input("dense_shape", rank=1)
    if not len(shape) or indices.shape != (len(values), len(shape)):
        raise InvalidArgumentError(
            f"indices must have shape {[len(values), len(shape)]} and dense_shape must be "
            f"non-empty, got indices of shape {list(indices.shape)}"
        )
    if len(invalid := indices[((indices < 0) | (indices >= shape)).any(axis=1)]):
        raise InvalidArgumentError(f"indices must be within dense_shape={shape}, got {invalid[0]}")
    if len(shape) == 1:
        return _count_values(ctx, np.zeros(values.shape, np.int64), ())
    return _count_values(ctx, indices[:, 0], (int(shape[0]),))


def _count_values(
    ctx: HostKernelContext, rows: np.ndarray, batch_shape: tuple[int, ...]
) -> list[Any]:
    """Return the sparse tensor of counts. `rows` has the row index of each of the values."""
    values, weights, max_length = ctx.input("values"), ctx.input("weights"), ctx.attr("maxlength")
    if weights.size and weights.shape != values.shape:
        raise InvalidArgumentError(
            f"weights must be empty or have shape {list(values.shape)}, got {list(weights.shape)}"
        )
    if (minimum := values.min(initial=0)) < 0:
        raise InvalidArgumentError(f"values must be non-negative, got {minimum}")
    values = values.ravel()
    order = np.lexsort((values, rows))
    if max_length >= 0:
        order = order[values[order] < max_length]
    coordinates = np.stack([rows[order], values[order]], axis=1)
    is_first = np.diff(coordinates, axis=0, prepend=-1).any(axis=1)
    counts = np.zeros(np.count_nonzero(is_first), weights.dtype)
    if ctx.attr("binary_output"):
        counts += 1
    else:
        addends = weights.ravel()[order] if weights.size else weights.dtype.type(1)
        np.add.at(counts, np.cumsum(is_first) - 1, addends)
    length = max(int(values.max(initial=0)) + 1, ctx.attr("minlength"))
    shape = ctx.make_shape_output((*batch_shape, length if max_length < 0 else max_length))
    return [coordinates[is_first, 1 - len(batch_shape) :], counts, shape]
