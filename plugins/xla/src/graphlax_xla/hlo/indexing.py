"""Slices, gathers and scatters. Reads clamp out-of-range indices, and scatters drop them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax_xla.hlo.computations import Computation, match_computation, select_update

SCATTERS: dict[Any, Any] = {
    select_update: lax.scatter,
    lax.add: lax.scatter_add,
    lax.mul: lax.scatter_mul,
    lax.max: lax.scatter_max,
    lax.min: lax.scatter_min,
}


def read_dynamic_slice(
    operand: jax.Array, starts: Sequence[Any], sizes: Sequence[int]
) -> jax.Array:
    return lax.dynamic_slice(operand, starts, sizes, allow_negative_indices=False)


def update_dynamic_slice(operand: jax.Array, update: jax.Array, starts: Sequence[Any]) -> jax.Array:
    return lax.dynamic_update_slice(operand, update, starts, allow_negative_indices=False)


def gather_slices(
    operand: jax.Array, indices: jax.Array, dimension_numbers: Any, sizes: Sequence[int]
) -> jax.Array:
    indices, batching = _move_index_vector_last(
        indices, dimension_numbers.index_vector_dim, dimension_numbers.start_indices_batching_dims
    )
    layout = lax.GatherDimensionNumbers(
        tuple(dimension_numbers.offset_dims),
        tuple(dimension_numbers.collapsed_slice_dims),
        tuple(dimension_numbers.start_index_map),
        tuple(dimension_numbers.operand_batching_dims),
        batching,
    )
    return lax.gather(operand, indices, layout, sizes, mode="clip")


def scatter_updates(
    operand: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    dimension_numbers: Any,
    combine: Computation,
    has_unique_indices: bool = False,
) -> jax.Array:
    indices, batching = _move_index_vector_last(
        indices, dimension_numbers.index_vector_dim, dimension_numbers.scatter_indices_batching_dims
    )
    axes = (
        tuple(dimension_numbers.update_window_dims),
        tuple(dimension_numbers.inserted_window_dims),
        tuple(dimension_numbers.scattered_dims_to_operand_dims),
        tuple(dimension_numbers.input_batching_dims),
        batching,
    )
    layout = lax.ScatterDimensionNumbers(*axes)
    if lax_scatter := SCATTERS.get(match_computation(combine, operand.dtype)):
        return lax_scatter(
            operand, indices, updates, layout, unique_indices=has_unique_indices, mode="drop"
        )

    # A gather of flat indices with the same layout yields the target element of each update.
    unit_axes = {*layout.inserted_window_dims, *layout.operand_batching_dims}
    window = (updates.shape[axis] for axis in layout.update_window_dims)
    sizes = [1 if axis in unit_axes else next(window) for axis in range(operand.ndim)]
    inverse = lax.GatherDimensionNumbers(*axes)
    targets = lax.gather(
        make_flat_indices(operand), indices, inverse, sizes, mode="fill", fill_value=-1
    )
    return combine_updates_at_indices(operand, targets, updates, combine)


def make_flat_indices(operand: jax.Array) -> jax.Array:
    """Return the row-major index of each element of `operand`."""
    return lax.iota(np.int32, operand.size).reshape(operand.shape)


def combine_updates_at_indices(
    operand: jax.Array, targets: jax.Array, updates: jax.Array, combine: Computation
) -> jax.Array:
    """Combine each update into `operand` at its flat index in `targets`. Index -1 is skipped."""
    flat, targets, updates = jnp.ravel(operand), jnp.ravel(targets), jnp.ravel(updates)
    if match_computation(combine, operand.dtype) is lax.add:
        flat = flat.at[targets].add(updates, mode="drop", wrap_negative_indices=False)
        return flat.reshape(operand.shape)

    def apply_update(flat: jax.Array, item: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        target, update = item
        old = read_dynamic_slice(flat, [target], [1]).reshape(())
        new = lax.select(target >= 0, combine(old, update)[0], old)
        return update_dynamic_slice(flat, new[None], [target]), None

    return lax.scan(apply_update, flat, (targets, updates))[0].reshape(operand.shape)


def _move_index_vector_last(
    indices: jax.Array, vector_axis: int, batching: Sequence[int]
) -> tuple[jax.Array, tuple[int, ...]]:
    """Move `vector_axis` of `indices` last, as `lax` requires, and renumber the `batching` axes."""
    if vector_axis == indices.ndim:
        return indices[..., None], tuple(batching)
    moved = jnp.moveaxis(indices, vector_axis, -1)
    return moved, tuple(axis - (axis > vector_axis) for axis in batching)
