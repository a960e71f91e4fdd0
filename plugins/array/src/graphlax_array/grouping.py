"""Grouping of the equal rows of a matrix, with static result shapes. Indices are int32."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax_array.index_math import argsort_keys, invert_permutation, shift_rows, take_rows

# Up to this many rows, pairwise comparison is faster than the hashing loop.
_MAX_PAIRWISE_ROWS = 128

_SLOTS_PER_ROW = 3

_GOLDEN_RATIO = np.uint32(0x9E3779B1)


def find_first_occurrences(rows: jax.Array) -> jax.Array:
    """Return, for each of `rows`, the index of the first equal row. NaN equals nothing.

    XLA's sort is slow, so this uses a hash table. In each iteration, a slot stores the first
    unresolved row that hashes to it, which resolves all rows equal to that one. A few iterations
    resolve every row.
    """
    rows, row_count = lax.stop_gradient(rows), rows.shape[0]
    row_indices = lax.iota(np.int32, row_count)
    if isinstance(row_count, int) and row_count <= _MAX_PAIRWISE_ROWS:
        is_equal = (rows[:, None] == rows).all(-1)
        return jnp.where(is_equal, row_indices, row_indices[:, None]).min(1, initial=row_count)
    fingerprints = _compute_fingerprints(rows)
    slot_count = _SLOTS_PER_ROW * row_count

    def resolve_rows(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first_indices, salt = state
        is_unresolved = first_indices < 0
        slots = jnp.where(is_unresolved, _compute_slots(fingerprints + salt, slot_count), 0)
        candidates = jnp.where(is_unresolved, row_indices, row_count)
        slot_rows = take_rows(
            jnp.full(slot_count, row_count, np.int32).at[slots].min(candidates), slots
        )
        is_resolved = is_unresolved & (take_rows(rows, slot_rows) == rows).all(1)
        return jnp.where(is_resolved, slot_rows, first_indices), salt + _GOLDEN_RATIO

    initial_state = jnp.where((rows == rows).all(1), -1, row_indices), jnp.uint32(0)
    return lax.while_loop(lambda state: (state[0] < 0).any(), resolve_rows, initial_state)[0]


def find_matching_rows(rows: jax.Array, table: jax.Array) -> jax.Array:
    """Return, for each of `rows`, the index of the first equal row of `table`, or -1."""
    first_indices = find_first_occurrences(lax.concatenate([table, rows], 0))
    first_indices = lax.slice_in_dim(first_indices, table.shape[0], None)
    return jnp.where(first_indices < table.shape[0], first_indices, -1)


class Groups(NamedTuple):
    # The distinct rows in ascending order, padded to the total row count.
    keys: jax.Array
    is_used: jax.Array
    # For each row, its index in `keys`.
    group_ids: jax.Array


def group_equal_rows(rows: jax.Array) -> Groups:
    order = argsort_keys(*rows.T)
    row_indices = lax.iota(np.int32, rows.shape[0])
    sorted_rows = take_rows(rows, order)
    is_new = (sorted_rows != shift_rows(sorted_rows)).any(1) | (row_indices == 0)
    group_ids = lax.cumsum(is_new.astype(np.int32)) - 1
    keys = jnp.zeros_like(rows).at[group_ids].set(sorted_rows, wrap_negative_indices=False)
    return Groups(
        keys,
        row_indices < is_new.sum(dtype=np.int32),
        take_rows(group_ids, invert_permutation(order)),
    )


def _compute_fingerprints(rows: jax.Array) -> jax.Array:
    """Return a uint32 hash of each of `rows`. Equal rows have equal hashes."""
    if jnp.issubdtype(rows.dtype, jnp.floating):
        rows = jnp.where(rows == 0, 0, rows)  # -0.0 equals 0.0, but its bits differ.
    if rows.dtype.itemsize < 4:
        rows = rows.astype(np.float32)
    words = lax.collapse(lax.bitcast_convert_type(rows, np.uint32), 1)
    columns = lax.iota(np.uint32, words.shape[1]) * _GOLDEN_RATIO
    return _mix_bits(words + columns).sum(1, dtype=np.uint32)


def _compute_slots(fingerprints: jax.Array, slot_count: int) -> jax.Array:
    """Map each of the uint32 `fingerprints` to [0, `slot_count`), without a division."""
    products = _mix_bits(fingerprints).astype(np.uint64) * jnp.asarray(slot_count, np.uint64)
    return (products >> 32).astype(np.uint32)


def _mix_bits(words: jax.Array) -> jax.Array:
    for _ in range(2):
        words = (words ^ (words >> 16)) * _GOLDEN_RATIO
    return words
