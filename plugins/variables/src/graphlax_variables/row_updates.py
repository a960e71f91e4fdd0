"""Sequential updates of indexed rows, for update functions that no XLA scatter implements."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import slicing

# Maps the old rows of each variable and a row of updates to the new rows, elementwise.
RowUpdate = Callable[[Sequence[Array], Array], tuple[Array, ...]]


def update_rows(
    compute_update: RowUpdate, values: Sequence[Array], indices: Array, updates: Array
) -> tuple[Array, ...]:
    """Return `values` after applying `compute_update` to the indexed rows, in order.

        for index, row in zip(indices, updates):
            values[index] = compute_update(values[index], row)

    The caller validates the shapes and the range of the vector `indices`.
    """
    if slicing.is_known_empty(updates.shape + values[0].shape):
        return tuple(values)

    indices, order = lax.sort_key_val(indices, lax.iota(np.int32, indices.size))
    is_repeat = indices == lax.pad(indices, np.array(-1, indices.dtype), [(1, -1, 0)])
    rows = tuple(value.at[indices].get(mode="clip") for value in values)
    updates = updates.at[order].get(mode="promise_in_bounds", unique_indices=True)
    rows = lax.cond(
        is_repeat.any(),
        lambda: _update_rows_sequentially(compute_update, rows, updates, is_repeat),
        lambda: compute_update(rows, updates),
    )
    # Only the last of each group of duplicate indices is written.
    indices = jnp.where(lax.pad(is_repeat, np.False_, [(-1, 1, 0)]), values[0].shape[0], indices)
    pairs = zip(values, rows, strict=True)
    return tuple(value.at[indices].set(new, mode="drop") for value, new in pairs)


def _update_rows_sequentially(
    compute_update: RowUpdate, rows: tuple[Array, ...], updates: Array, is_repeat: Array
) -> tuple[Array, ...]:
    """Apply `compute_update` row by row, to the previous row's result where `is_repeat`."""

    def update_row(previous: tuple[Array, ...], inputs: Any) -> Any:
        stored, update, uses_previous = inputs
        start = jax.tree.map(lambda a, b: lax.select(uses_previous, a, b), previous, stored)
        result = compute_update(start, update)
        return result, result

    result: tuple[Array, ...]
    unused_rows = tuple(jnp.zeros(row.shape[1:], row.dtype) for row in rows)
    _, result = lax.scan(update_row, unused_rows, (rows, updates, is_repeat))
    return result
