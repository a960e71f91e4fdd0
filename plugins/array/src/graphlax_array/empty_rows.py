"""Ops that insert a default value into each empty row of a sparse or ragged tensor."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext, indexing
from graphlax_array import index_math, masks
from graphlax_array.arguments import (
    get_sparse_input,
    read_constant_scalar,
    require_shape,
)
from graphlax_array.registry import family


def _merge_default_entries(rows: jax.Array, counts: jax.Array) -> jax.Array:
    """Return the order of the entries and then the defaults, for sorted `rows`, without a sort."""
    is_empty = (counts == 0).astype(np.int32)
    empty_before = lax.cumsum(is_empty) - is_empty
    entries = lax.iota(np.int32, rows.shape[0]) + index_math.take_rows(empty_before, rows)
    entry_count = counts.sum(dtype=np.int32) + is_empty.sum(dtype=np.int32)
    unused = entry_count + lax.iota(np.int32, counts.shape[0]) - empty_before
    defaults = jnp.where(counts == 0, lax.cumsum(counts) + empty_before, unused)
    return index_math.invert_permutation(lax.concatenate([entries, defaults], 0))


def _fill_empty_rows(
    ctx: XlaOpKernelContext, indices: jax.Array, values: jax.Array, row_count: int, name: str
) -> list[jax.Array]:
    """Return the new indices and values, the empty-row mask, and each input value's new index."""
    if row_count < 0:
        raise InvalidArgumentError(f"{name} must be non-negative, got {row_count}")
    rows = indices[:, 0]
    ctx.check_indices(
        rows, row_count, "indices[:, 0]" if ctx.has_input("indices") else "value_rowids"
    )
    counts = index_math.count_occurrences(rows, row_count)
    is_empty, row_indices = counts == 0, lax.iota(np.int64, row_count)
    # Every row gets a default entry. Those of non-empty rows sort to the end, and are sliced off.
    order = lax.cond(
        index_math.is_nondecreasing(rows),
        lambda: _merge_default_entries(rows, counts),
        lambda: index_math.argsort_keys(
            jnp.append(rows, jnp.where(is_empty, row_indices, row_count))
        ),
    )
    default_indices = jnp.pad(row_indices[:, None], [(0, 0), (0, indices.shape[1] - 1)])
    defaults = lax.broadcast(require_shape(ctx, "default_value", ()), [row_count])
    indices = index_math.take_rows(lax.concatenate([indices, default_indices], 0), order)
    values = index_math.take_rows(lax.concatenate([values, defaults], 0), order)
    destinations = lax.slice_in_dim(index_math.invert_permutation(order), 0, rows.shape[0])
    padded_outputs = indices, values, is_empty, destinations.astype(np.int64)
    empty_count, (indices, values, *others) = ctx.cut(
        masks.count_true_elements(is_empty), padded_outputs
    )
    entry_count = rows.shape[0] + empty_count.item()
    return [*(lax.slice_in_dim(x, 0, entry_count) for x in (indices, values)), *others]


@family.kernel("SparseFillEmptyRows")
def lower_sparse_fill_empty_rows(ctx: XlaOpKernelContext) -> list[jax.Array]:
    indices, values, shape = get_sparse_input(ctx, shape_name="dense_shape")
    return _fill_empty_rows(ctx, indices, values, ctx.constant(shape[0]).item(), "dense_shape[0]")


@family.kernel("RaggedFillEmptyRows")
def lower_ragged_fill_empty_rows(ctx: XlaOpKernelContext) -> list[jax.Array]:
    rows = ctx.input("value_rowids", rank=1)
    values = require_shape(ctx, "values", rows.shape)
    indices, *others = _fill_empty_rows(
        ctx, rows[:, None], values, read_constant_scalar(ctx, "nrows"), "nrows"
    )
    return [indices[:, 0], *others]


@family.kernel("SparseFillEmptyRowsGrad", "RaggedFillEmptyRowsGrad")
def lower_fill_empty_rows_grad(ctx: XlaOpKernelContext) -> list[jax.Array]:
    reverse_index_map = ctx.input("reverse_index_map", rank=1)
    gradients = ctx.input("grad_values", rank=1)
    default_gradients = jnp.where(
        index_math.count_occurrences(reverse_index_map, gradients.shape[0]) == 0, gradients, 0
    )
    return [
        indexing.gather(ctx, gradients, reverse_index_map),
        default_gradients.sum(dtype=gradients.dtype),
    ]
