"""NumPy rules for the `lax` primitives that operate on windows of an array.

A rule returns None for operands that it does not support.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

from graphlax.ir.values import Shape


def evaluate_pad(x: np.ndarray, value: Any, padding_config: Sequence[Shape]) -> np.ndarray:
    if not any(map(any, padding_config)):
        return x
    sizes, target_slices, crop_slices = [], [], []
    for size, (low, high, interior) in zip(x.shape, padding_config, strict=True):
        start, span = max(low, 0), size + max(size - 1, 0) * interior
        sizes.append(start + span + max(high, 0))
        target_slices.append(slice(start, start + span, interior + 1))
        crop_slices.append(slice(start - low, start + span + high))
    result = np.full(sizes, value, x.dtype)
    result[tuple(target_slices)] = x
    return result[tuple(crop_slices)]


def _compute_window_starts(
    shape: Shape, sizes: Shape, indices: np.ndarray, axes: Shape, batching: dict[int, int]
) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Return the clamped start indices for each axis, and a mask of the in-bounds windows."""
    batch = indices.shape[:-1]
    starts, is_in_bounds = [np.zeros(batch, np.intp)] * len(shape), np.ones(batch, bool)
    for column, axis in enumerate(axes):
        requested_starts = indices[..., column].astype(np.intp)
        starts[axis] = np.minimum(np.maximum(requested_starts, 0), shape[axis] - sizes[axis])
        is_in_bounds &= starts[axis] == requested_starts
    for axis, batch_axis in batching.items():
        starts[axis] = np.broadcast_to(np.indices(batch, sparse=True)[batch_axis], batch)
    return tuple(starts), is_in_bounds


def _is_leading_axis_take(
    x: np.ndarray, indices: np.ndarray, sizes: Shape, dimension_numbers: Any
) -> bool:
    """Return whether a gather equals `x.take(indices, 0)`, the common and much faster case."""
    batch_rank = indices.ndim - 1
    return (
        tuple(dimension_numbers.start_index_map)
        == tuple(dimension_numbers.collapsed_slice_dims)
        == (0,)
        and tuple(dimension_numbers.offset_dims)
        == tuple(range(batch_rank, batch_rank + x.ndim - 1))
        and sizes[1:] == x.shape[1:]
        and not dimension_numbers.operand_batching_dims
        and 0 <= indices.min(initial=0) <= indices.max(initial=0) < len(x)
    )


def evaluate_gather(x: np.ndarray, indices: np.ndarray, slice_sizes: Shape, **params: Any) -> Any:
    dimension_numbers = params["dimension_numbers"]
    if not x.size or not x.ndim or indices.dtype == object:
        return None
    if _is_leading_axis_take(x, indices, slice_sizes, dimension_numbers):
        return x.take(indices[..., 0], 0)
    batching = dict(
        zip(
            dimension_numbers.operand_batching_dims,
            dimension_numbers.start_indices_batching_dims,
            strict=True,
        )
    )
    starts, is_in_bounds = _compute_window_starts(
        x.shape, slice_sizes, indices, dimension_numbers.start_index_map, batching
    )
    collapsed_axes = {*dimension_numbers.collapsed_slice_dims, *batching}
    window = tuple(size for axis, size in enumerate(slice_sizes) if axis not in collapsed_axes)
    slices = sliding_window_view(x, slice_sizes)[starts].reshape(is_in_bounds.shape + window)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP and not is_in_bounds.all():
        is_valid = is_in_bounds.reshape(is_in_bounds.shape + (1,) * len(window))
        slices = np.where(is_valid, slices, np.asarray(params["fill_value"], x.dtype))
    return np.moveaxis(slices, range(is_in_bounds.ndim, slices.ndim), dimension_numbers.offset_dims)


def make_scatter_rule(combine: Callable[..., None]) -> Callable[..., Any]:
    """Return a scatter rule. `combine(array, index, updates)` works in place, like `np.add.at`."""

    def evaluate_scatter(
        x: np.ndarray, indices: np.ndarray, updates: np.ndarray, **params: Any
    ) -> Any:
        dimension_numbers = params["dimension_numbers"]
        if not x.ndim or indices.dtype == object:
            return None
        result = x.astype(np.result_type(x, updates))
        if not updates.size:
            return result
        batching = dict(
            zip(
                dimension_numbers.operand_batching_dims,
                dimension_numbers.scatter_indices_batching_dims,
                strict=True,
            )
        )
        batch_rank, collapsed_axes = (
            indices.ndim - 1,
            {*dimension_numbers.inserted_window_dims, *batching},
        )
        slices = np.moveaxis(
            updates, dimension_numbers.update_window_dims, range(batch_rank, updates.ndim)
        )
        window = iter(slices.shape[batch_rank:])
        sizes = tuple(1 if axis in collapsed_axes else next(window) for axis in range(x.ndim))
        starts, is_in_bounds = _compute_window_starts(
            x.shape, sizes, indices, dimension_numbers.scatter_dims_to_operand_dims, batching
        )
        is_in_bounds = is_in_bounds | (params["mode"] == lax.GatherScatterMode.CLIP)
        # NumPy is many times faster with one flat index.
        flat_starts = np.ravel_multi_index([start[is_in_bounds] for start in starts], x.shape)
        offsets = np.ravel_multi_index(tuple(np.indices(sizes)), x.shape).ravel()
        flat = result.ravel()
        combine(flat, (flat_starts[:, None] + offsets).ravel(), slices[is_in_bounds].ravel())
        return flat.reshape(x.shape)

    return evaluate_scatter
