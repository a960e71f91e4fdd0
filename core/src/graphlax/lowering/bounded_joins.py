"""Passes an array whose shape varies through a loop carry or a branch result.

Between blocks it is a `BoundedArray`. Within a block it is an array with symbolic dimensions.
"""

import math
from collections.abc import Collection
from typing import Any

import jax

from graphlax.dimensions.dimension import find_data_dependent_symbols
from graphlax.ir.builder import Builder
from graphlax.ir.sizes import emit_resize
from graphlax.ir.values import Var, count_elements
from graphlax.lowering import capacities
from graphlax.lowering.shape_environment import DataDependentShape, InsertionPoint, ShapeEnvironment
from graphlax.padding.bounded_array import BoundedArray

MAX_CAPACITY_ELEMENTS = 2**22


def is_bounded(value: Any) -> bool:
    return isinstance(value, BoundedArray)


def _convert_to_bounded_array(array: BoundedArray | Var) -> BoundedArray:
    return BoundedArray(array, [None] * len(array.shape)) if isinstance(array, Var) else array


def find_varying_axes(a: Any, b: Any) -> list[int]:
    """Return the axes that need padding for `a` and `b` to have one type, if padding can do so."""
    if not isinstance(a, Var | BoundedArray) or not isinstance(b, Var | BoundedArray):
        return []
    a, b = map(_convert_to_bounded_array, (a, b))
    if len(a.sizes) != len(b.sizes) or a.data.dtype != b.data.dtype:
        return []
    axes = enumerate(zip(a.sizes, b.sizes, a.data.shape, b.data.shape, strict=True))
    return [axis for axis, (size, other_size, m, n) in axes if size or other_size or m != n]


def pad_array(
    shape_env: ShapeEnvironment,
    insertion_point: InsertionPoint,
    array: Var,
    axes: Collection[int],
    carry: BoundedArray | Var | None = None,
) -> BoundedArray:
    """Return `array` padded along `axes`. As the next value of `carry`, it grows like a list."""
    builder, shape = insertion_point.builder, list(array.shape)
    sizes: list[Any] = [
        builder.emit_size(size) if i in axes else None for i, size in enumerate(shape)
    ]
    for axis in axes:
        if carry or find_data_dependent_symbols(shape[axis]):
            current = _convert_to_bounded_array(carry).data.shape[axis] if carry else 0
            shape[axis] = capacities.choose_capacity(
                shape_env, insertion_point.append_label(axis), sizes[axis], current, is_join=True
            )
    return BoundedArray(_resize_to_capacity(builder, array, shape), sizes)


def widen_array(builder: Builder, array: BoundedArray | Var, other: BoundedArray) -> BoundedArray:
    """Return `array` with a type that can also represent `other`."""
    array, axes = _convert_to_bounded_array(array), find_varying_axes(array, other)
    shape, sizes = list(array.data.shape), list(array.sizes)
    for axis in axes:
        sizes[axis] = sizes[axis] or builder.emit_size(shape[axis])
        shape[axis] = jax.core.max_dim(shape[axis], other.data.shape[axis])
    return BoundedArray(_resize_to_capacity(builder, array.data, shape), sizes)


def _resize_to_capacity(builder: Builder, array: Var, shape: list[Any]) -> Var:
    padded_count = math.prod(size for size in shape if isinstance(size, int))
    # For example, the join of [1, n] and [n, 1].
    if padded_count > max(count_elements(array.shape), MAX_CAPACITY_ELEMENTS):
        raise DataDependentShape(
            f"padded shape {shape} exceeds MAX_CAPACITY_ELEMENTS={MAX_CAPACITY_ELEMENTS:,}"
        )
    return emit_resize(builder, array, shape)


def unpad_arrays(
    shape_env: ShapeEnvironment, insertion_point: InsertionPoint, values: list[Any]
) -> list[Any]:
    """Return `values` with each `BoundedArray` as an array with symbolic dimensions."""

    def unpad_array(index: int, array: BoundedArray) -> Var:
        shape = [
            shape_env.define_size(insertion_point.append_label((index, axis)), size, capacity)
            if size
            else capacity
            for axis, (size, capacity) in enumerate(zip(array.sizes, array.data.shape, strict=True))
        ]
        return emit_resize(insertion_point.builder, array.data, shape, is_truncation=True)

    return [unpad_array(i, x) if is_bounded(x) else x for i, x in enumerate(values)]
