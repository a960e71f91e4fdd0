"""Padding rules for `gather` and `scatter`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.dimensions.dimension import has_dimensions
from graphlax.ir.ops import Apply
from graphlax.ir.values import Shape
from graphlax.padding.bucket import Bucket, find_dynamic_axes, resize_buffer
from graphlax.padding.rules.rule_table import bind_padded_operands, register_rule, require_support

Mode = lax.GatherScatterMode

_NO_INDEX_GUARANTEES = {"indices_are_sorted": False, "unique_indices": False}


def _handle_out_of_bounds_indices(
    bucket: Bucket, op: Apply, indices: Any, axes: Sequence[int], window: Shape
) -> Any:
    """Clamp or invalidate the `indices` that exceed the run-time size, according to `op`'s mode."""
    shape = op.operands[0].shape
    if not find_dynamic_axes(shape, axes) and not find_dynamic_axes(window, axes):
        return indices
    if indices.dtype == np.uint64:
        indices = lax.min(indices, np.uint64(2**62)).astype(np.int64)
    indices = indices.astype(np.promote_types(indices.dtype, np.int32))
    max_starts = jnp.array([bucket.compute_size(shape[i] - window[i]) for i in axes], indices.dtype)
    mode = op.params["mode"]
    if mode == Mode.CLIP or (mode == Mode.PROMISE_IN_BOUNDS and op.name == "gather"):
        return jnp.clip(indices, 0, jnp.maximum(max_starts, 0))
    return jnp.where(indices > max_starts, -1, indices)


@register_rule("gather")
def lower_gather(bucket: Bucket, op: Apply, x: Any, indices: Any) -> Any:
    axes, window = op.params["dimension_numbers"].start_index_map, op.params["slice_sizes"]
    indices = _handle_out_of_bounds_indices(bucket, op, indices, axes, window)
    # The capacity of a window must fit behind its last start.
    extents = [
        max(capacity, bucket.compute_capacity(size - width) + bucket.compute_capacity(width))
        for capacity, size, width in zip(x.shape, op.operands[0].shape, window, strict=True)
    ]
    padded_axes = find_dynamic_axes(window)
    x = resize_buffer(
        x, tuple(extents[i] if i in padded_axes else x.shape[i] for i in range(x.ndim))
    )
    return bind_padded_operands(bucket, op, x, indices, **_NO_INDEX_GUARANTEES)


@register_rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def lower_scatter(bucket: Bucket, op: Apply, x: Any, indices: Any, updates: Any) -> Any:
    numbers = op.params["dimension_numbers"]
    shape, indices_shape, updates_shape = (var.shape for var in op.operands)
    widths = (updates_shape[axis] for axis in numbers.update_window_dims)
    collapsed_axes = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    window = tuple(1 if axis in collapsed_axes else next(widths) for axis in range(x.ndim))
    require_support(
        all(window[axis] == shape[axis] for axis in find_dynamic_axes(window)),
        op,
        f"each dynamic window dimension of updates to equal that of operand.shape={shape}",
        window,
    )
    depth = indices_shape[-1]
    require_support(not has_dimensions(depth) and depth, op, "indices.shape[-1] > 0", depth)
    axes = numbers.scatter_dims_to_operand_dims
    if op.params["mode"] == Mode.CLIP:
        max_starts = [bucket.compute_size(shape[axis] - window[axis]) for axis in axes]
        indices = jnp.clip(indices, 0, jnp.array(max_starts, np.int32))
    indices = indices.astype(np.int32 if np.can_cast(indices.dtype, np.int32) else np.int64)
    indices = _handle_out_of_bounds_indices(bucket, op, indices, axes, window)
    indices = bucket.mask_padding(indices, indices_shape, range(len(indices_shape)), -1)
    return bind_padded_operands(
        bucket, op, x, indices, updates, mode=Mode.FILL_OR_DROP, **_NO_INDEX_GUARANTEES
    )
