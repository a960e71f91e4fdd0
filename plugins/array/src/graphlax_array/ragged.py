"""Ops on ragged tensors, which consist of flat values and row splits for each ragged axis."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_array import index_math
from graphlax_array.arguments import read_bounded_size, require_min_rank
from graphlax_array.registry import family

# For each element of a ragged axis: its row index and its column index.
RaggedIndices = tuple[jax.Array, jax.Array]


def compute_row_splits(lengths: jax.Array) -> jax.Array:
    return jnp.pad(lax.cumsum(lengths), (1, 0))


def compute_uniform_splits(shape: tuple[int, ...], dtype: np.dtype) -> list[jax.Array]:
    """Return the row splits of every axis but the first of a dense tensor of `shape`."""
    return [
        lax.iota(dtype, math.prod(shape[:axis]) + 1) * shape[axis] for axis in range(1, len(shape))
    ]


def compute_ragged_indices(splits: jax.Array, element_count: int) -> RaggedIndices:
    rows = lax.cumsum(index_math.count_occurrences(splits[1:], element_count)).astype(splits.dtype)
    return rows, lax.iota(splits.dtype, element_count) - index_math.take_rows(splits, rows)


def _get_partitioned_axis_sizes(nested_splits: Sequence[jax.Array], values: jax.Array) -> list[int]:
    """Return the size of the axis that each vector in `nested_splits` partitions."""
    return [*(splits.shape[0] - 1 for splits in nested_splits[1:]), values.shape[0]]


def require_split_vectors(nested_splits: Sequence[jax.Array], name: str) -> None:
    for splits in nested_splits:
        if splits.ndim != 1 or splits.size == 0:
            raise InvalidArgumentError(
                f"row splits in {name} must be non-empty vectors, got shape {list(splits.shape)}"
            )


def check_nested_splits(
    ctx: XlaOpKernelContext,
    nested_splits: Sequence[jax.Array],
    values: jax.Array,
    name: str,
    *,
    allow_unused: bool = False,
) -> Any:
    """Check that `nested_splits` partition `values`, and return whether they do.

    With `allow_unused`, the splits may start after the first element and end before the last.
    """
    require_split_vectors(nested_splits, name)
    is_valid: Any = True
    for level, (splits, element_count) in enumerate(
        zip(nested_splits, _get_partitioned_axis_sizes(nested_splits, values), strict=False)
    ):
        first, last = splits[0], splits[-1]
        is_sorted = index_math.is_nondecreasing(splits)
        is_in_range = (
            (first >= 0) & (last <= element_count)
            if allow_unused
            else (first == 0) & (last == element_count)
        )
        ctx.check(
            is_sorted,
            f"{name}[{level}] must be non-decreasing, but decreases between its first element "
            f"{{}} and its last element {{}}",
            first,
            last,
        )
        relation = "be within" if allow_unused else "span"
        message = f"{name}[{level}] must {relation} [0, {{}}], got [{{}}, {{}}]"
        ctx.check(is_in_range, message, jnp.asarray(element_count), first, last)
        is_valid = is_valid & is_sorted & is_in_range
    return is_valid


def compute_dense_coordinates(nested_indices: Sequence[RaggedIndices]) -> list[jax.Array]:
    """Return the dense coordinates of the values. `nested_indices` starts at the outermost axis."""
    rows, columns = nested_indices[-1]
    if len(nested_indices) == 1:
        return [rows, columns]
    return [
        *(
            index_math.take_rows(outer, rows)
            for outer in compute_dense_coordinates(nested_indices[:-1])
        ),
        columns,
    ]


def _compute_max_row_length(ragged_indices: RaggedIndices) -> jax.Array:
    return ragged_indices[1].max(initial=-1) + 1


@family.kernel("RaggedGather")
def lower_ragged_gather(ctx: XlaOpKernelContext) -> list[jax.Array]:
    nested_splits = ctx.inputs("params_nested_splits")
    indices, values = ctx.input("indices"), require_min_rank(ctx, "params_dense_values", 1)
    is_valid = check_nested_splits(
        ctx, nested_splits, values, "params_nested_splits", allow_unused=True
    )
    ctx.check_indices(indices, nested_splits[0].shape[0] - 1)
    output_splits = compute_uniform_splits(indices.shape, nested_splits[0].dtype)
    selected_indices = indices.ravel()
    element_counts = _get_partitioned_axis_sizes(nested_splits, values)
    for splits, element_count in zip(nested_splits, element_counts, strict=True):
        starts = index_math.take_rows(splits, selected_indices)
        # The checks run after the sizes are read, so invalid splits must give a usable size.
        lengths = jnp.where(
            is_valid, index_math.take_rows(splits, selected_indices + 1) - starts, 0
        )
        output_splits.append(compute_row_splits(lengths))
        output_count = read_bounded_size(ctx, output_splits[-1][-1], indices.size * element_count)
        rows, columns = compute_ragged_indices(output_splits[-1], output_count)
        selected_indices = index_math.take_rows(starts, rows) + columns
    values = index_math.take_rows(values, selected_indices)
    return [*output_splits[len(output_splits) - ctx.attr("OUTPUT_RAGGED_RANK") :], values]


@family.kernel("RaggedTensorToSparse")
def lower_ragged_to_sparse(ctx: XlaOpKernelContext) -> list[jax.Array]:
    nested_splits = ctx.inputs("rt_nested_splits")
    values = require_min_rank(ctx, "rt_dense_values", 1)
    check_nested_splits(ctx, nested_splits, values, "rt_nested_splits")
    nested_indices = list(
        map(
            compute_ragged_indices,
            nested_splits,
            _get_partitioned_axis_sizes(nested_splits, values),
        )
    )
    outer = [
        lax.broadcast_in_dim(x, values.shape, [0])
        for x in compute_dense_coordinates(nested_indices)
    ]
    inner = [lax.broadcasted_iota(np.int64, values.shape, axis) for axis in range(1, values.ndim)]
    indices = jnp.stack([x.ravel() for x in (*outer, *inner)], axis=1, dtype=np.int64)
    shape = jnp.array(
        [
            nested_splits[0].shape[0] - 1,
            *map(_compute_max_row_length, nested_indices),
            *values.shape[1:],
        ],
        np.int64,
    )
    return [indices, values.ravel(), shape]
