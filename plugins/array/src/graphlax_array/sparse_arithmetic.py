"""Sums, products and reductions of sparse tensors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext, indexing
from graphlax_array import grouping, index_math, masks
from graphlax_array.arguments import (
    check_dense_shape,
    get_sparse_indices,
    get_sparse_input,
    normalize_axis,
    read_constant_shape,
    read_constant_vector,
    require_shape,
)
from graphlax_array.registry import family
from graphlax_array.sparse_merge import find_row_indices_in_sum, merge_indices, take_rows_or_zero

Operator = Callable[[jax.Array, jax.Array], jax.Array]

SPARSE_DENSE_OPS: dict[str, Operator] = {
    "SparseDenseCwiseAdd": lax.add,
    "SparseDenseCwiseDiv": lax.div,
    "SparseDenseCwiseMul": lax.mul,
}
SPARSE_SPARSE_OPS: dict[str, Operator] = {
    "SparseSparseMaximum": lax.max,
    "SparseSparseMinimum": lax.min,
}
REDUCTIONS: dict[str, Callable[..., jax.Array]] = {
    "SparseReduceMax": jax.ops.segment_max,
    "SparseReduceSum": jax.ops.segment_sum,
}


@family.kernel(*SPARSE_DENSE_OPS)
def lower_sparse_dense_op(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower SparseDenseCwise*. Only `dense` is broadcast, and only stored values change."""
    indices, values, shape = get_sparse_input(ctx, "sp_")
    dense = ctx.input("dense")
    if dense.ndim > len(shape):
        raise InvalidArgumentError(
            f"dense must have rank <= len(sp_shape)={len(shape)}, got shape {list(dense.shape)}"
        )
    dense = jnp.array(dense, ndmin=len(shape))
    dense_shape = jnp.array(dense.shape, np.int64)
    is_broadcast = dense_shape == 1
    is_compatible = is_broadcast | (shape == dense_shape)
    ctx.check(
        is_compatible,
        f"dense must be broadcastable to sp_shape={{}}, got shape {list(dense.shape)}",
        shape,
    )
    check_dense_shape(ctx, shape, "sp_shape")
    ctx.check_indices(indices, shape, "sp_indices")
    dense_values = indexing.gather_nd(ctx, dense, jnp.where(is_broadcast, 0, indices))
    if ctx.op == "SparseDenseCwiseDiv":
        ctx.check(
            dense_values != 0,
            "division by zero: dense must be non-zero at every row of sp_indices",
        )
    return SPARSE_DENSE_OPS[ctx.op](values, dense_values)


class AlignedOperands(NamedTuple):
    """The union of the sparse inputs `a` and `b`, padded to the sum of their lengths."""

    indices: jax.Array
    # The values, which are 0 where the operand has no entry.
    a: jax.Array
    b: jax.Array
    is_in_a: jax.Array
    is_in_b: jax.Array


def _align_operands(ctx: XlaOpKernelContext) -> AlignedOperands:
    a_indices, a_values, a_shape = get_sparse_input(ctx, "a_")
    b_indices, b_values, _ = get_sparse_input(ctx, "b_")
    b_shape = require_shape(ctx, "b_shape", a_shape.shape)
    ctx.check(
        a_shape == b_shape,
        "a_shape must equal b_shape, got a_shape={} and b_shape={}",
        a_shape,
        b_shape,
    )
    i, j = merge_indices(ctx, a_indices, b_indices)
    indices = jnp.where(
        (i >= 0)[:, None], index_math.take_rows(a_indices, i), index_math.take_rows(b_indices, j)
    )
    return AlignedOperands(
        indices, take_rows_or_zero(a_values, i), take_rows_or_zero(b_values, j), i >= 0, j >= 0
    )


@family.kernel(*SPARSE_SPARSE_OPS)
def lower_sparse_sparse_op(ctx: XlaOpKernelContext) -> list[jax.Array]:
    indices, a, b, is_in_a, is_in_b = _align_operands(ctx)
    for name in ("a_indices", "b_indices"):
        ctx.check_indices(ctx.input(name), ctx.input("a_shape"), name)
    return masks.truncate_rows_to_true_count(
        ctx, is_in_a | is_in_b, indices, SPARSE_SPARSE_OPS[ctx.op](a, b)
    )


@family.kernel("SparseAdd")
def lower_sparse_add(ctx: XlaOpKernelContext) -> list[jax.Array]:
    """Lower SparseAdd.

    A sum of two stored values is dropped if it is NaN or its magnitude is below `thresh`.
    """
    indices, a, b, is_in_a, is_in_b = _align_operands(ctx)
    is_at_least_threshold = jnp.abs(a + b) >= require_shape(ctx, "thresh", ())
    is_kept = jnp.where(is_in_a & is_in_b, is_at_least_threshold, is_in_a | is_in_b)
    return [*masks.select_rows(ctx, is_kept, indices, a + b), ctx.input("a_shape")]


@family.kernel("SparseAddGrad")
def lower_sparse_add_grad(ctx: XlaOpKernelContext) -> list[jax.Array]:
    a, b, sum_indices = (get_sparse_indices(ctx, f"{name}_indices") for name in ("a", "b", "sum"))
    if len(ranks := {indices.shape[1] for indices in (a, b, sum_indices)}) != 1:
        raise InvalidArgumentError(
            "a_indices, b_indices and sum_indices must have equal column counts, "
            f"got {sorted(ranks)}"
        )
    gradients = require_shape(ctx, "backprop_val_grad", sum_indices.shape[:1])
    return [
        take_rows_or_zero(gradients, sources)
        for sources in find_row_indices_in_sum(a, b, sum_indices)
    ]


def _reduce_groups(
    ctx: XlaOpKernelContext, reduce_segments: Callable[..., jax.Array]
) -> tuple[Any, ...]:
    """Return the groups of equal unreduced indices, their values, and the mask of kept axes."""
    indices, values, shape = get_sparse_input(ctx, "input_")
    check_dense_shape(ctx, shape, "input_shape")
    axes = {
        normalize_axis(axis, len(shape), "reduction_axes")
        for axis in read_constant_vector(ctx, "reduction_axes")
    }
    is_kept = np.array([axis not in axes for axis in range(len(shape))])
    groups = grouping.group_equal_rows(indices * is_kept)
    return groups, reduce_segments(values, groups.group_ids, values.shape[0]), is_kept


def _drop_reduced_axes(ctx: XlaOpKernelContext, sizes: Any, is_kept: np.ndarray) -> Any:
    return sizes if ctx.attr("keep_dims") else sizes[..., np.flatnonzero(is_kept)]


@family.kernel(*REDUCTIONS)
def lower_reduce_to_dense(ctx: XlaOpKernelContext) -> jax.Array:
    """Reduce the stored values only. An output element without any is zero."""
    groups, values, is_kept = _reduce_groups(ctx, REDUCTIONS[ctx.op])
    shape = np.where(is_kept, np.array(read_constant_shape(ctx, "input_shape"), object), 1)
    size, sizes = math.prod(shape), jnp.array(shape.tolist(), np.int64)
    ctx.check_indices(groups.keys, sizes, "unique input_indices")
    flat_indices = index_math.ravel_indices(groups.keys, sizes)
    flat = (
        jnp.zeros(size, values.dtype).at[jnp.where(groups.is_used, flat_indices, size)].set(values)
    )
    return flat.reshape(_drop_reduced_axes(ctx, shape, is_kept).tolist())


@family.kernel(*(f"{op}Sparse" for op in REDUCTIONS))
def lower_reduce_to_sparse(ctx: XlaOpKernelContext) -> list[jax.Array]:
    groups, values, is_kept = _reduce_groups(ctx, REDUCTIONS[ctx.op.removesuffix("Sparse")])
    entries = masks.truncate_rows_to_true_count(
        ctx, groups.is_used, _drop_reduced_axes(ctx, groups.keys, is_kept), values
    )
    return [
        *entries,
        _drop_reduced_axes(ctx, jnp.where(is_kept, ctx.input("input_shape"), 1), is_kept),
    ]


@family.kernel("SparseSoftmax")
def lower_sparse_softmax(ctx: XlaOpKernelContext) -> jax.Array:
    """Return the softmax of the stored values of each innermost row, in sorted index order."""
    indices, values, shape = get_sparse_input(ctx, "sp_")
    if len(shape) < 2:
        raise InvalidArgumentError(f"sp_shape must have length >= 2, got length {len(shape)}")
    check_dense_shape(ctx, shape, "sp_shape")
    rows = grouping.find_first_occurrences(indices[:, :-1])
    entry_count = values.shape[0]
    row_maxima = jax.ops.segment_max(lax.stop_gradient(values), rows, entry_count)
    weights = lax.exp(values - index_math.take_rows(row_maxima, rows))
    weights /= index_math.take_rows(jax.ops.segment_sum(weights, rows, entry_count), rows)
    return index_math.take_rows(weights, index_math.argsort_keys(*indices.T))
