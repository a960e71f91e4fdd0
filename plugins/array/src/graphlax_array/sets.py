"""Operations on sets, which are the innermost rows of a dense or sparse tensor."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_array import grouping, index_math, masks
from graphlax_array.arguments import (
    check_dense_shape,
    get_sparse_input,
    read_constant_shape,
    require_min_rank,
)
from graphlax_array.registry import family

# Whether to keep a member, given whether it is in each operand.
SET_OPERATIONS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "a-b": lambda a, b: a & ~b,
    "b-a": lambda a, b: b & ~a,
    "intersection": lambda a, b: a & b,
    "union": lambda a, b: a | b,
}


def _read_set_members(ctx: XlaOpKernelContext, name: str) -> tuple[jax.Array, jax.Array]:
    """Return the members of the set input `name`, and its shape without the last axis.

    Each member is a row that contains the indices of its set, followed by its value.
    """
    if ctx.has_input(name):
        dense = require_min_rank(ctx, name, 2)
        indices = jnp.stack(
            [
                lax.broadcasted_iota(np.int64, dense.shape, axis).ravel()
                for axis in range(dense.ndim)
            ],
            1,
        )
        values = dense.ravel()
        shape = jnp.array(dense.shape, np.int64)
    else:
        indices, values, shape = get_sparse_input(ctx, f"{name}_")
        if len(shape) < 2:
            raise InvalidArgumentError(
                f"{name}_shape must have length >= 2, got length {len(shape)}"
            )
        check_dense_shape(ctx, shape, f"{name}_shape")
        ctx.check_indices(indices[:, :-1], shape[:-1], f"{name}_indices")
        ctx.check(
            indices[:, -1] < shape[-1],
            f"{name}_indices[:, -1] is out of bounds for {name}_shape={{}}: each element must be "
            f"less than {name}_shape[-1]",
            shape,
        )
        if ctx.attr("validate_indices"):
            ctx.check_indices(indices, shape, f"{name}_indices")
            ctx.check(
                index_math.compute_differences(index_math.ravel_indices(indices, shape)) > 0,
                f"a row of {name}_indices is out of order or repeated, but validate_indices=True "
                "requires strictly increasing row-major order",
            )
    return indices.at[:, -1].set(values.astype(np.int64)), shape[:-1]


@family.kernel(
    "DenseToDenseSetOperation",
    "DenseToSparseSetOperation",
    "SparseToSparseSetOperation",
    ignore=["validate_indices"],  # Dense operands have no indices.
)
def lower_set_operation(ctx: XlaOpKernelContext) -> list[jax.Array]:
    """Lower a set operation. The result is sparse, with each set's members in ascending order."""
    a, shape = _read_set_members(ctx, "set1")
    b, other_shape = _read_set_members(ctx, "set2")
    ctx.check(
        shape == other_shape,
        "set1 and set2 must have equal shapes except in the last dimension, got {} and {}",
        shape,
        other_shape,
    )
    if (operation := SET_OPERATIONS.get(ctx.attr("set_operation").lower())) is None:
        raise InvalidArgumentError(
            f"set_operation must be one of {list(SET_OPERATIONS)}, got "
            f"{ctx.attr('set_operation')!r}"
        )
    groups = grouping.group_equal_rows(lax.concatenate([a, b], 0))
    is_in_a, is_in_b = (
        grouping.find_matching_rows(groups.keys, operand) >= 0 for operand in (a, b)
    )
    (members,) = masks.select_rows(ctx, groups.is_used & operation(is_in_a, is_in_b), groups.keys)
    set_indices = index_math.ravel_indices(members[:, :-1], shape)
    columns = index_math.compute_run_offsets(set_indices).astype(np.int64)
    return [
        members.at[:, -1].set(columns),
        members[:, -1].astype(ctx.attr("T")),
        jnp.append(shape, columns.max(initial=-1) + 1),
    ]


@family.kernel("SetSize")
def lower_set_size(ctx: XlaOpKernelContext) -> jax.Array:
    members, shape = _read_set_members(ctx, "set")
    is_first = grouping.find_first_occurrences(members) == lax.iota(np.int32, members.shape[0])
    counts = jnp.zeros(read_constant_shape(ctx, "set_shape")[:-1], np.int32)
    totals = (
        counts.ravel()
        .at[index_math.ravel_indices(members[:, :-1], shape)]
        .add(is_first.astype(np.int32))
    )
    return totals.reshape(counts.shape)
