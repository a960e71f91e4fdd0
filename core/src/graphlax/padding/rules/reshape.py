"""The padding rule for `reshape`."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import lax

from graphlax.dimensions.dimension import has_dimensions
from graphlax.ir.ops import Apply
from graphlax.ir.values import Shape
from graphlax.padding.bucket import Bucket, resize_buffer
from graphlax.padding.function_padder import FunctionPadder
from graphlax.padding.rules.rule_table import register_function_rule, register_rule


@register_rule("reshape")
def lower_reshape(bucket: Bucket, op: Apply, x: Any) -> Any:
    """Reshape each group of axes that has the same number of elements before and after."""
    old_shape, new_shape = (
        tuple(size for size in var.shape if size != 1) for var in (op.operands[0], op.output)
    )
    x, axis = x.reshape(bucket.compute_capacity(old_shape)), 0
    for old, new in _group_axes(old_shape, new_shape):
        before, after = x.shape[:axis], x.shape[axis + len(old) :]
        capacities = bucket.compute_capacity(new)
        x = x.reshape(*before, math.prod(x.shape[axis : axis + len(old)]), *after)
        if x.shape[axis] and has_dimensions([old[1:], new[1:]]):  # Padding separates the elements.
            x = _gather_elements(bucket, x, axis, old, new)
        x = resize_buffer(x, (*before, math.prod(capacities), *after))
        x, axis = x.reshape(*before, *capacities, *after), axis + len(new)
    return x.reshape(bucket.compute_capacity(op.output.shape))


@register_function_rule("tile")
def lower_tile(padder: FunctionPadder, op: Apply, x: Any) -> Any:
    def tile_array(x: Any) -> Any:
        shape = list(itertools.chain(*zip(op.params["reps"], x.shape, strict=True)))
        return lax.broadcast_in_dim(x, shape, range(1, len(shape), 2)).reshape(op.output.shape)

    return padder.call_function(tile_array, op.operands, [x])


def _group_axes(old: Shape, new: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Yield the shortest runs of axes of `old` and `new` that have equal products."""
    old_products, new_products = (list(itertools.accumulate(x, operator.mul)) for x in (old, new))
    old_start = new_start = 0
    for old_end, product in enumerate(old_products[:-1], 1):
        if product in new_products[new_start:-1]:
            new_end = new_products.index(product, new_start) + 1
            yield old[old_start:old_end], new[new_start:new_end]
            old_start, new_start = old_end, new_end
    yield old[old_start:], new[new_start:]


def _gather_elements(bucket: Bucket, x: Any, axis: int, old: Shape, new: Shape) -> Any:
    """Rearrange `axis`, a flattened buffer for the shape `old`, to one for the shape `new`."""
    capacities = bucket.compute_capacity(new)
    flat_index = lax.full(capacities, 0, np.int32)
    for i, size in enumerate(bucket.compute_size(new)):
        flat_index = flat_index * size + lax.broadcasted_iota(np.int32, capacities, i)
    source, stride = lax.full(capacities, 0, np.int32), 1
    for size in old[:0:-1]:
        divisor = lax.max(
            lax.convert_element_type(bucket.compute_size(size), np.int32), np.int32(1)
        )
        quotient = lax.div(flat_index, divisor)
        source += (flat_index - quotient * divisor) * np.int32(stride)
        flat_index, stride = quotient, stride * bucket.compute_capacity(size)
    source = (source + flat_index * np.int32(stride)).ravel()
    return x.at[(slice(None),) * axis + (source,)].get(mode="clip", wrap_negative_indices=False)
