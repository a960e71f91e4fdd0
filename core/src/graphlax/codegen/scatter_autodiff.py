"""Scatters whose derivatives access only the scattered windows.

JAX's rules for an overwrite and an extremum traverse the whole array. Its transpose of a sum
reads the cotangent in a way that makes XLA copy it before the next in-place write.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from graphlax import indexing
from graphlax.compat.workarounds.ordered_read import read_in_order
from graphlax.ir import indexed_access, primitives
from graphlax.ir.indexed_access import WindowLayout
from graphlax.ir.ops import Apply
from graphlax.linear_maps import (
    compute_sparse_jvp,
    get_abstract_types,
    instantiate_zeros,
    is_inexact,
    linear_map,
)

_SUMS = primitives.parse_names("scatter-add scatter-sub")
_EXTREMA = primitives.parse_names("scatter-min scatter-max")


def has_sparse_derivative(op: Apply, is_in_loop: bool) -> bool:
    if op.name not in {"scatter", *_SUMS, *_EXTREMA} or not is_inexact(op.output):
        return False
    if op.name in _SUMS:
        return is_in_loop and indexed_access.is_sparse_access(op, _SUMS)
    # JAX's rule for an overwrite also computes the primal result by a sum, which loses a -0.0.
    is_profitable = op.name == "scatter" or indexed_access.is_sparse_access(op, _EXTREMA)
    return is_profitable and _is_row_scatter(op)


def _is_row_scatter(op: Apply) -> bool:
    """Return whether `op` indexes leading axes, so that its windows are equal or disjoint."""
    array, indices, updates = op.operands
    *batch_shape, depth = indices.shape
    axes, window_axes = tuple(range(depth)), tuple(range(len(batch_shape), len(updates.shape)))
    return (
        op.params["dimension_numbers"] == lax.ScatterDimensionNumbers(window_axes, axes, axes)
        and updates.shape == (*batch_shape, *array.shape[depth:])
        and op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        and indices.dtype.kind == "i"
        and indices.size > 0
    )


def bind_scatter(op: Apply, operands: Sequence[Any]) -> Any:
    """Return the result of `op`, for which `has_sparse_derivative` must be true."""
    scatter = jax.custom_jvp(lambda *arrays: op.instruction.bind_operands(arrays)[0])

    @functools.partial(scatter.defjvp, symbolic_zeros=True)
    def compute_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (array, indices, updates), (array_tangent, _, update_tangent) = primals, tangents
        targets = indices
        with jax.enable_x64(True):
            if op.name not in _SUMS:
                last_positions = indexing.find_last_occurrences(indices, array.shape)
                is_last = last_positions == indexing.enumerate_coordinates(indices)
                targets = jnp.where(is_last[..., None], indices, -1)
            if op.name in _EXTREMA:
                [array_tangent] = instantiate_zeros([array_tangent], [array])
                array, rows = _read_windows(op, array, indices)
                array_tangent, row_tangents = _read_windows(op, array_tangent, indices)
                _, update_tangent = compute_sparse_jvp(
                    functools.partial(_combine_rows, op, last_positions),
                    [rows, updates],
                    [row_tangents, update_tangent],
                )
            types = get_abstract_types([array, updates])
            [tangent] = linear_map(
                functools.partial(_write_tangents, op, types),
                functools.partial(_read_cotangents, op),
                [targets],
                [array_tangent, update_tangent],
                types[:1],
            )
            return scatter(array, indices, updates), tangent

    return scatter(*operands)


def _read_windows(op: Apply, array: Any, indices: Any) -> tuple[Any, Any]:
    read = functools.partial(WindowLayout.from_op(op).read_window, mode=op.params["mode"])
    return read_in_order(read, array, indices)


def _combine_rows(op: Apply, last_positions: Any, rows: Any, updates: Any) -> Any:
    """Apply the extremum `op` to `rows`, which are the windows that it reads, and not the array."""
    shape = math.prod(last_positions.shape), *rows.shape[last_positions.ndim :]
    targets = rows.reshape(shape).at[last_positions]
    combine = targets.min if op.name == "scatter-min" else targets.max
    return combine(updates, wrap_negative_indices=False).reshape(rows.shape)


def _write_tangents(
    op: Apply, types: Sequence[Any], residuals: Sequence[Any], tangents: Sequence[Any]
) -> list[Any]:
    (array, updates), [indices] = instantiate_zeros(tangents, types), residuals
    if op.name in _SUMS:
        return list(op.instruction.bind_operands([array, indices, updates]))
    return [WindowLayout.from_op(op).write_window(array, indices, updates, op.params["mode"])]


def _read_cotangents(op: Apply, residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    array, updates = _read_windows(op, *cotangents, *residuals)
    if op.name in _SUMS:
        return [array, lax.neg(updates) if op.name == "scatter-sub" else updates]
    types = get_abstract_types([array, updates])
    return [*_write_tangents(op, types, residuals, [array, None]), updates]
