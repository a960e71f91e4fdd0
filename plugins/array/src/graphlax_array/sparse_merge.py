"""Alignment of the index matrices of sparse tensors, matching TensorFlow's two-pointer merges.

TensorFlow assumes strictly increasing indices and does not check that. Such indices are aligned in
parallel here. Repeated or unordered ones need the sequential merge to give TensorFlow's result.
A position is an int32 row index, or -1 for none.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import XlaOpKernelContext
from graphlax_array import grouping
from graphlax_array.index_math import pair_adjacent_rows, take_rows


def merge_indices(
    ctx: XlaOpKernelContext, a: jax.Array, b: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the position in `a` and in `b` of each row of their union.

    The results have `len(a) + len(b)` elements, and both are -1 past the end of the union.
    """
    if not ctx.constant(_are_rows_increasing(a) & _are_rows_increasing(b), speculate=True):
        return merge_indices_sequentially(a, b)
    groups = grouping.group_equal_rows(lax.concatenate([a, b], 0))
    absent = lax.full_like(groups.group_ids, -1)
    a_positions, b_positions = (
        absent.at[group_ids].set(lax.iota(np.int32, group_ids.shape[0]))
        for group_ids in lax.split(groups.group_ids, [a.shape[0], b.shape[0]])
    )
    return a_positions, b_positions


def find_row_indices_in_sum(a: jax.Array, b: jax.Array, sum_indices: jax.Array) -> list[jax.Array]:
    """Return the position in `sum_indices` of each row of `a`, and of each row of `b`."""
    return lax.cond(
        _are_rows_increasing(a) & _are_rows_increasing(b) & _are_rows_increasing(sum_indices),
        lambda: [
            grouping.find_matching_rows(a, sum_indices),
            grouping.find_matching_rows(b, sum_indices),
        ],
        lambda: _find_row_indices_sequentially([a, b], sum_indices),
    )


def take_rows_or_zero(values: jax.Array, positions: jax.Array) -> jax.Array:
    return jnp.where(positions >= 0, take_rows(values, positions), 0)


def _is_row_less(a: jax.Array, b: jax.Array) -> jax.Array:
    """Compare `a` and `b` lexicographically along the last axis."""
    is_less = jnp.zeros(a.shape[:-1], bool)
    for axis in reversed(range(a.shape[-1])):
        is_less = jnp.where(a[..., axis] == b[..., axis], is_less, a[..., axis] < b[..., axis])
    return is_less


def _are_rows_increasing(indices: jax.Array) -> jax.Array:
    return _is_row_less(*pair_adjacent_rows(indices)).all()


def merge_indices_sequentially(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Compute `merge_indices` with one loop iteration per row."""

    def advance_cursors(cursors: tuple[jax.Array, jax.Array], _: jax.Array) -> Any:
        i, j = cursors
        has_a, has_b = i < a.shape[0], j < b.shape[0]
        advances_a = has_a & ~(has_b & _is_row_less(take_rows(b, j), take_rows(a, i)))
        advances_b = has_b & ~(has_a & _is_row_less(take_rows(a, i), take_rows(b, j)))
        return (i + advances_a, j + advances_b), (
            jnp.where(advances_a, i, -1),
            jnp.where(advances_b, j, -1),
        )

    start = jnp.int32(0), jnp.int32(0)
    return lax.scan(advance_cursors, start, lax.iota(np.int32, a.shape[0] + b.shape[0]))[1]


def _find_row_indices_sequentially(
    operands: list[jax.Array], sum_indices: jax.Array
) -> list[jax.Array]:
    """Compute `find_row_indices_in_sum` with one loop iteration per row.

    The cursor in `sum_indices` advances unless an operand's current row is less than its row.
    """

    def advance_cursors(state: tuple[jax.Array, list[jax.Array]], _: jax.Array) -> Any:
        k, cursors = state
        row, is_active = take_rows(sum_indices, k), k < sum_indices.shape[0]
        next_cursors, matches, is_behind = [], [], jnp.bool_(False)
        for indices, i in zip(operands, cursors, strict=True):
            has_row = is_active & (i < indices.shape[0])
            is_less = has_row & _is_row_less(take_rows(indices, i), row)
            is_equal = has_row & (take_rows(indices, i) == row).all()
            next_cursors.append(i + (is_less | is_equal))
            matches.append(jnp.where(is_equal, i, -1))
            is_behind |= is_less
        return (k + ~is_behind, next_cursors), (k, matches)

    start = jnp.int32(0), [jnp.int32(0) for _ in operands]
    step_count = sum(indices.shape[0] for indices in (*operands, sum_indices))
    _, (sources, matches) = lax.scan(advance_cursors, start, lax.iota(np.int32, step_count))
    return [
        jnp.full(indices.shape[0], -1, np.int32).at[rows].set(sources, wrap_negative_indices=False)
        for indices, rows in zip(operands, matches, strict=True)
    ]
