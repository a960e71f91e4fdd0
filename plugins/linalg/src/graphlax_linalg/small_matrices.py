"""Elimination on small matrices, as a loop over their columns.

On the CPU, a LAPACK call costs about a microsecond and prevents XLA from compiling the enclosing
loop as one kernel. These loops avoid both costs. Unrolled forms run no faster, and compile far
slower. XLA compiles a loop as one kernel only if it accesses few bytes, so each step is a single
expression.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax_linalg.matrices import compute_adjoint, get_diagonal

Step = Callable[[jax.Array, jax.Array], tuple[jax.Array, Any]]


def solve_system_by_gauss_jordan(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the solution of `a @ x = b`, and the pivots."""
    size = a.shape[-1]

    def eliminate_column(m: jax.Array, k: jax.Array) -> tuple[jax.Array, None]:
        row, column = _make_index_grid(m)
        swapped, pivot_row, multipliers, _ = _apply_partial_pivoting(m, k)
        swapped = jnp.where(column > k, swapped - multipliers * pivot_row, swapped)
        return jnp.where(row == k, pivot_row, swapped), None

    reduced, _ = _scan_columns(eliminate_column, jnp.concatenate([a, b], -1), size)
    pivots = get_diagonal(reduced[..., :size])
    return reduced[..., size:] / pivots[..., None], pivots


def compute_lu_factors(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return L and U packed into one matrix, and the row index of each pivot."""

    def eliminate_column(m: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
        row, column = _make_index_grid(m)
        swapped, pivot_row, multipliers, pivot_index = _apply_partial_pivoting(m, k)
        updated = jnp.where(column == k, multipliers, swapped - multipliers * pivot_row)
        swapped = jnp.where((row > k) & (column >= k), updated, swapped)
        return jnp.where(row == k, pivot_row, swapped), pivot_index

    factors, pivot_indices = _scan_columns(eliminate_column, a, a.shape[-1])
    return factors, jnp.moveaxis(pivot_indices, 0, -1)


def compute_cholesky_factor(a: jax.Array) -> jax.Array:
    """Return the Cholesky factor of `a`'s lower triangle, or all NaN if not positive definite."""

    def eliminate_column(m: jax.Array, k: jax.Array) -> tuple[jax.Array, None]:
        row, column = _make_index_grid(m)
        entries = _get_column(m, k)
        pivot = _get_row(entries, k).real
        root = lax.sqrt(pivot)
        factor_column = jnp.where(row > k, entries / root, jnp.where(row == k, root, 0))
        trailing_update = m - entries / pivot * compute_adjoint(entries)
        m = jnp.where(column > k, trailing_update, jnp.where(column == k, factor_column, m))
        return jnp.where((pivot <= 0) & (row >= column), np.nan, m), None

    return _scan_columns(eliminate_column, a, a.shape[-1])[0]


def solve_triangular_system(a: jax.Array, b: jax.Array, lower: bool) -> jax.Array:
    """Solve `a @ x = b` by substitution, reading the lower triangle if `lower`, else the upper."""
    size = a.shape[-1]

    def eliminate_column(x: jax.Array, step: jax.Array) -> tuple[jax.Array, None]:
        row, _ = _make_index_grid(x)
        k = step if lower else size - 1 - step
        entries = _get_column(a, k)
        solved = _get_row(x, k) / _get_row(entries, k)
        is_unsolved = row > k if lower else row < k
        return jnp.where(is_unsolved, x - entries * solved, jnp.where(row == k, solved, x)), None

    return _scan_columns(eliminate_column, b, size)[0]


def _apply_partial_pivoting(m: jax.Array, k: jax.Array) -> tuple[jax.Array, ...]:
    """Find the pivot row: the row at index >= `k` with the largest magnitude in column `k`.

    Return `m` with row `k` copied over the pivot row, the pivot row, the multipliers that eliminate
    column `k`, and the index of the pivot row.
    """
    row, _ = _make_index_grid(m)
    entries = _get_column(m, k)
    pivot_index = lax.argmax(
        jnp.where(row >= k, lax.abs(entries), -1)[..., 0], m.ndim - 2, np.int32
    )
    swapped, swapped_entries = (
        jnp.where(row == pivot_index[..., None, None], _get_row(x, k), x) for x in (m, entries)
    )
    pivot = _get_row(entries, pivot_index)
    # A zero pivot has only zeros below it, and must leave the later pivots finite.
    return (
        swapped,
        _get_row(m, pivot_index),
        swapped_entries / jnp.where(pivot == 0, 1, pivot),
        pivot_index,
    )


def _scan_columns(step: Step, m: jax.Array, column_count: int) -> tuple[jax.Array, Any]:
    """Run `m, outputs[k] = step(m, k)` for each `k` in `range(column_count)`."""

    def run_step(state: tuple[jax.Array, jax.Array], _: None) -> tuple[Any, Any]:
        m, output = step(*state)
        return (m, state[1] + 1), output

    (m, _), outputs = lax.scan(run_step, (m, jnp.int32(0)), length=column_count)
    return m, outputs


def _make_index_grid(m: jax.Array) -> tuple[jax.Array, jax.Array]:
    return lax.iota(np.int32, m.shape[-2])[:, None], lax.iota(np.int32, m.shape[-1])


def _get_row(m: jax.Array, k: jax.Array) -> jax.Array:
    """Return row `k` of `m`. `k` is a scalar, or has one index per matrix."""
    if k.ndim:
        return jnp.where(_make_index_grid(m)[0] == k[..., None, None], m, 0).sum(-2, keepdims=True)
    return lax.dynamic_slice_in_dim(m, k, 1, m.ndim - 2, allow_negative_indices=False)


def _get_column(m: jax.Array, k: jax.Array) -> jax.Array:
    return lax.dynamic_slice_in_dim(m, k, 1, m.ndim - 1, allow_negative_indices=False)
