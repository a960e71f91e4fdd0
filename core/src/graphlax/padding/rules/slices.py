"""Padding rules for primitives that read or write a rectangular part of an array."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from graphlax.dimensions.dimension import has_dimensions
from graphlax.ir.ops import Apply
from graphlax.ir.values import Shape
from graphlax.padding.bucket import Bucket, find_dynamic_axes, resize_buffer
from graphlax.padding.rules.rule_table import bind_padded_operands, register_rule, require_support


def _convert_index(index: Any) -> Any:
    return np.int32(index) if isinstance(index, int) else index


def _read_block(x: Any, starts: Sequence[Any], shape: Shape) -> Any:
    indices = list(map(_convert_index, starts))
    return lax.dynamic_slice(x, indices, shape, allow_negative_indices=False)


def _write_block(x: Any, block: Any, starts: Sequence[Any]) -> Any:
    indices = list(map(_convert_index, starts))
    return lax.dynamic_update_slice(x, block, indices, allow_negative_indices=False)


def _extend_buffer(x: Any, max_starts: Sequence[int], shape: Shape) -> Any:
    """Pad `x` to contain the slice, since XLA would clamp the start of one that exceeds it."""
    return resize_buffer(x, tuple(map(max, x.shape, map(operator.add, max_starts, shape))))


def read_slice(bucket: Bucket, x: Any, starts: Sequence[Any], shape: Shape) -> Any:
    """Return the block of the static `shape` at `starts`, which are integers or dimensions."""
    x = _extend_buffer(x, bucket.compute_capacity(tuple(starts)), shape)
    return _read_block(x, bucket.compute_size(tuple(starts)), shape)


def _locate_block(
    bucket: Bucket, starts: Sequence[Any], shape: Shape, window: Shape
) -> tuple[list[Any], list[Any]]:
    """Clamp the `starts` of a `window` in an array of `shape`, as the unpadded primitive would.

    At its capacity, the window may extend past the array's buffer. So return the start of a block
    of that capacity within the buffer, and the offset of the window within the block.
    """
    block_starts: list[Any] = []
    offsets: list[Any] = []
    for start, size, width in zip(starts, shape, window, strict=True):
        slack = bucket.specialize_sizes(size - width)
        if not has_dimensions(slack) and not slack:
            block_starts.append(0)
            offsets.append(0)
            continue
        start = lax.convert_element_type(start, np.promote_types(start.dtype, np.int32))
        max_start = lax.convert_element_type(bucket.compute_size(slack), start.dtype)
        start = lax.max(lax.min(start, max_start), np.zeros((), start.dtype)).astype(np.int32)
        max_block_start = max(bucket.compute_capacity(size) - bucket.compute_capacity(width), 0)
        is_padded = has_dimensions(width)
        block_starts.append(lax.min(start, np.int32(max_block_start)) if is_padded else start)
        offsets.append(start - block_starts[-1] if is_padded else 0)
    return block_starts, offsets


def _get_max_offsets(offsets: Sequence[Any], shape: Shape) -> list[int]:
    return [0 if isinstance(x, int) else size for x, size in zip(offsets, shape, strict=True)]


@register_rule("dynamic_slice")
def lower_dynamic_slice(bucket: Bucket, op: Apply, x: Any, *starts: Any) -> Any:
    capacities = bucket.compute_capacity(op.output.shape)
    block_starts, offsets = _locate_block(bucket, starts, op.operands[0].shape, op.output.shape)
    block = _read_block(_extend_buffer(x, [0] * x.ndim, capacities), block_starts, capacities)
    block = _extend_buffer(block, _get_max_offsets(offsets, capacities), capacities)
    return _read_block(block, offsets, capacities)


@register_rule("dynamic_update_slice")
def lower_dynamic_update_slice(bucket: Bucket, op: Apply, x: Any, update: Any, *starts: Any) -> Any:
    shape, window = (var.shape for var in op.operands[:2])
    block_starts, offsets = _locate_block(bucket, starts, shape, window)
    x = _extend_buffer(x, [0] * x.ndim, update.shape)
    if partial_axes := [axis for axis, offset in enumerate(offsets) if not isinstance(offset, int)]:
        block = _extend_buffer(
            _read_block(x, block_starts, update.shape),
            _get_max_offsets(offsets, update.shape),
            update.shape,
        )
        is_valid = bucket.make_validity_mask(window, partial_axes)
        merged = lax.select(is_valid, update, _read_block(block, offsets, update.shape))
        update = resize_buffer(_write_block(block, merged, offsets), update.shape)
    return _write_block(x, update, block_starts)


@register_rule("slice")
def lower_slice(bucket: Bucket, op: Apply, x: Any) -> Any:
    strides = op.params["strides"] or [1] * x.ndim
    require_support(not has_dimensions(strides), op, "static strides", strides)
    capacities = bucket.compute_capacity(op.output.shape)
    extents = tuple(
        max((size - 1) * stride + 1, 0) for size, stride in zip(capacities, strides, strict=True)
    )
    unstrided = read_slice(bucket, x, op.params["start_indices"], extents)
    if math.prod(strides) == 1:
        return unstrided
    return lax.slice(unstrided, [0] * x.ndim, extents, strides)


@register_rule("pad")
def lower_pad(bucket: Bucket, op: Apply, x: Any, fill_value: Any) -> Any:
    """Fill the padding. For a low width that varies, shift the array at run time."""
    lows, highs, gaps = zip(*op.params["padding_config"], strict=True)
    require_support(not has_dimensions(gaps), op, "static interior widths", gaps)
    filled_axes = [i for i, high in enumerate(highs) if bucket.compute_bounds(high)[1] > 0]
    x = bucket.mask_padding(x, op.operands[0].shape, filled_axes, fill_value)
    capacities = bucket.compute_capacity(op.output.shape)
    if has_dimensions(lows) and all(bucket.compute_bounds(low)[0] >= 0 for low in lows):
        # XLA would fuse a dynamic slice, with the arithmetic of its starts, into each user's loop.
        x = lax.pad(x, fill_value, [(0, 0, gap) for gap in gaps])
        shape = tuple(
            map(max, capacities, map(operator.add, bucket.compute_capacity(lows), x.shape))
        )
        return _write_block(lax.broadcast(fill_value, shape), x, bucket.compute_size(lows))
    max_lows = [bucket.compute_bounds(low)[1] for low in lows]
    excesses = tuple(map(operator.sub, max_lows, lows))
    extents = map(operator.add, bucket.compute_capacity(excesses), capacities)
    config = [
        (low, extent - low - size - max(size - 1, 0) * gap, gap)
        for low, extent, size, gap in zip(max_lows, extents, x.shape, gaps, strict=True)
    ]
    return read_slice(bucket, lax.pad(x, fill_value, config), excesses, capacities)


@register_rule("concatenate")
def lower_concatenate(bucket: Bucket, op: Apply, *parts: Any) -> Any:
    axis = op.params["dimension"]
    lengths = [var.shape[axis] for var in op.operands]
    if not has_dimensions(lengths[:-1]):
        return bind_padded_operands(bucket, op, *parts)
    # Each part overwrites the padding of the one before.
    result = parts[0]
    for count, part in enumerate(parts[1:], 1):
        starts = tuple(sum(lengths[:count]) if i == axis else 0 for i in range(part.ndim))
        result = _extend_buffer(result, bucket.compute_capacity(starts), part.shape)
        result = _write_block(result, part, bucket.compute_size(starts))
    return result


@register_rule("rev")
def lower_rev(bucket: Bucket, op: Apply, x: Any) -> Any:
    shape, axes = op.output.shape, op.params["dimensions"]
    dynamic_axes = find_dynamic_axes(shape, axes)
    gaps = [x.shape[i] - shape[i] if i in dynamic_axes else 0 for i in range(x.ndim)]
    return read_slice(bucket, lax.rev(x, axes), gaps, x.shape)
