"""RaggedTensorToTensor, which takes row splits or row ids for each ragged axis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext, is_known_equal, slicing
from graphlax_array import index_math
from graphlax_array.arguments import read_constant_vector, require_min_rank
from graphlax_array.ragged import (
    RaggedIndices,
    compute_dense_coordinates,
    compute_ragged_indices,
    require_split_vectors,
)
from graphlax_array.registry import family


class RowPartition(NamedTuple):
    """The row splits or the row ids of one ragged axis."""

    tensor: jax.Array
    is_splits: bool

    def count_elements(self) -> Any:
        return self.tensor[-1] if self.is_splits else self.tensor.shape[0]

    def compute_max_row_length(self) -> jax.Array:
        if self.is_splits:
            return index_math.compute_differences(self.tensor).max(initial=0)
        return index_math.compute_run_offsets(self.tensor).max(initial=-1) + 1

    def check_partition(self, ctx: XlaOpKernelContext, row_count: Any) -> None:
        """Check that the partition is sorted, and refers to at most `row_count` rows."""
        tensor, kind = self.tensor, "ROW_SPLITS" if self.is_splits else "VALUE_ROWIDS"
        ctx.check(
            index_math.is_nondecreasing(tensor),
            f"the {kind} tensor of shape {list(tensor.shape)} in row_partition_tensors must be "
            "non-decreasing",
        )
        if self.is_splits:
            ctx.check(
                tensor[0] == 0,
                "ROW_SPLITS in row_partition_tensors must start at 0, got {}",
                tensor[0],
            )
            split_row_count = jnp.asarray(tensor.shape[0] - 1)
            message = "ROW_SPLITS in row_partition_tensors must have at most {1} rows, got {0}"
            ctx.check(split_row_count <= row_count, message, split_row_count, row_count)
        else:
            ctx.check_indices(tensor, row_count, "row_partition_tensors (VALUE_ROWIDS)")


def _read_partitions(ctx: XlaOpKernelContext) -> tuple[jax.Array, list[RowPartition]]:
    """Return the number of rows, and the partition of each ragged axis."""
    kinds, tensors = ctx.attr("row_partition_types"), ctx.inputs("row_partition_tensors")
    if kinds[0] == "FIRST_DIM_SIZE" and tensors[0].size == 1:
        row_count, kinds, tensors = tensors[0].reshape(()), kinds[1:], tensors[1:]
    elif kinds[0] == "ROW_SPLITS":
        row_count = jnp.asarray(tensors[0].size - 1)
    else:
        raise InvalidArgumentError(
            "row_partition_types[0] must be 'ROW_SPLITS', or 'FIRST_DIM_SIZE' with a scalar "
            f"tensor, got {kinds[0]!r} with shape {list(tensors[0].shape)}"
        )
    if len(kinds) != len(tensors) or not kinds or not {*kinds} <= {"ROW_SPLITS", "VALUE_ROWIDS"}:
        raise InvalidArgumentError(
            "row_partition_types must have one 'ROW_SPLITS' or 'VALUE_ROWIDS' for each of the "
            f"{len(tensors)} ragged dimensions in row_partition_tensors (at least 1), got "
            f"{list(kinds)}"
        )
    pairs = zip(tensors, kinds, strict=True)
    partitions = [RowPartition(tensor.ravel(), kind == "ROW_SPLITS") for tensor, kind in pairs]
    require_split_vectors(
        [tensor for tensor, is_splits in partitions if is_splits], "row_partition_tensors"
    )
    return row_count, partitions


def _compute_nested_indices(
    ctx: XlaOpKernelContext, partitions: Sequence[RowPartition], value_count: int
) -> list[RaggedIndices]:
    """Return the indices for each ragged axis. An element past the last split has column -1."""
    nested_indices: list[RaggedIndices] = []
    # The element count of the current axis. Row ids do not determine that of the enclosing axis.
    element_count: int | None = value_count
    for tensor, is_splits in reversed(partitions):
        if is_splits:
            element_count = (
                ctx.constant(jnp.maximum(tensor[-1], 0)).item()
                if element_count is None
                else element_count
            )
            rows, columns = compute_ragged_indices(tensor, element_count)
            nested_indices.append((rows, jnp.where(rows < tensor.shape[0] - 1, columns, -1)))
        else:
            nested_indices.append((tensor, index_math.compute_run_offsets(tensor)))
        element_count = tensor.shape[0] - 1 if is_splits else None
    return nested_indices[::-1]


def _broadcast_default_value(
    ctx: XlaOpKernelContext, outer_shape: Sequence[int], inner_shape: tuple[int, ...]
) -> jax.Array:
    default = ctx.input("default_value")
    if not slicing.is_broadcastable(default.shape, inner_shape):
        raise InvalidArgumentError(
            f"default_value must be broadcastable to values.shape[1:]={list(inner_shape)}, got "
            f"shape {list(default.shape)}"
        )
    if any(size < 0 for size in outer_shape):
        raise InvalidArgumentError(
            f"shape[:{len(outer_shape)}] must be non-negative or -1, got {list(outer_shape)}"
        )
    return jnp.broadcast_to(default, (*outer_shape, *inner_shape))


@family.kernel("RaggedTensorToTensor")
def lower_ragged_to_dense(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower RaggedTensorToTensor.

    A size of -1 in `shape` means the minimum that contains the values. Other sizes pad or truncate.
    """
    values = require_min_rank(ctx, "values", 1)
    row_count, partitions = _read_partitions(ctx)
    min_sizes = [row_count, *(partition.compute_max_row_length() for partition in partitions)]
    # This bounds the size for padding. The checks below reject a longer row.
    min_sizes[-1] = jnp.clip(min_sizes[-1], 0, values.shape[0] + 1)
    rank = len(min_sizes) + values.ndim - 1
    shape = read_constant_vector(ctx, "shape") if ctx.input_shape("shape") else (-1,) * rank
    inner_sizes = zip(shape[len(min_sizes) :], values.shape[1:], strict=False)
    if len(shape) != rank or any(size not in (-1, actual) for size, actual in inner_sizes):
        raise InvalidArgumentError(
            f"shape must have length {rank} and end in values.shape[1:]={list(values.shape[1:])} "
            f"(-1 matches any size), got {list(shape)}"
        )
    outer_shape = [
        ctx.constant(min_size).item() if size == -1 else size
        for size, min_size in zip(shape, min_sizes, strict=False)
    ]
    dense = _broadcast_default_value(ctx, outer_shape, values.shape[1:])
    if slicing.is_known_empty(dense.shape):
        return dense
    element_count = row_count
    for partition in partitions:
        partition.check_partition(ctx, element_count)
        element_count = jnp.asarray(partition.count_elements())
    value_count = values.shape[0]
    message = "values.shape[0] must be >= the {} elements in row_partition_tensors, got {}"
    ctx.check(element_count <= value_count, message, element_count, jnp.asarray(value_count))
    coordinates = compute_dense_coordinates(_compute_nested_indices(ctx, partitions, value_count))
    # Values that no row id refers to are unused.
    if not is_known_equal(used_count := coordinates[0].shape[0], value_count):
        values = index_math.take_rows(values, lax.iota(np.int32, used_count))
    indices = tuple(axis.astype(np.int32) for axis in coordinates)
    return dense.at[indices].set(values, wrap_negative_indices=False)
