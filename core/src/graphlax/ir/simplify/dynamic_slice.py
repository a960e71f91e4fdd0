"""Rewrites of `dynamic_slice` and `dynamic_update_slice`."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import lax

from graphlax.ir.affine import is_subinterval
from graphlax.ir.dynamic_slices import read_slice
from graphlax.ir.ops import Apply
from graphlax.ir.simplify.rule_table import register_rule
from graphlax.ir.values import (
    Shape,
    Var,
    collapse_broadcast,
    get_dtype_bounds,
    is_static,
    make_constant,
    make_filled_constant,
)

if TYPE_CHECKING:
    from graphlax.ir.builder import Builder


def _get_static_starts(starts: Sequence[Var], shape: Shape, sizes: Shape) -> list[int | None]:
    """Return the clamped start index on each axis, or None where it is not a constant."""
    return [
        0 if n == k else None if i.value is None else min(max(int(i.value), 0), n - k)
        for i, n, k in zip(starts, shape, sizes, strict=True)
    ]


@register_rule("dynamic_slice")
def rewrite_dynamic_slice_as_static(builder: "Builder", op: Apply) -> Var | None:
    """Rewrite a dynamic slice as a static one if each start is constant or on a broadcast axis."""
    x, *indices = op.operands
    if not is_static(x.shape):
        return None
    broadcast_axes: list[Any] = []
    if x.value is not None:
        broadcast_axes = [
            axis for axis, size in enumerate(collapse_broadcast(x.value).shape) if size == 1
        ]
    elif producer := x.get_producer("broadcast_in_dim"):
        sizes = dict(
            zip(producer.params["broadcast_dimensions"], producer.operands[0].shape, strict=True)
        )
        broadcast_axes = [axis for axis in range(len(x.shape)) if sizes.get(axis, 1) == 1]
    known = _get_static_starts(indices, x.shape, op.output.shape)
    starts = tuple(start or 0 for start in known)
    if any(start is None and axis not in broadcast_axes for axis, start in enumerate(known)):
        return None
    return builder.emit_call(
        lax.slice, x, starts, tuple(map(operator.add, starts, op.output.shape))
    )


def _match_arithmetic_progression(x: Var) -> tuple[int, int] | None:
    """Return the first element and the stride of an evenly spaced integer vector, or None."""
    if x.value is not None:
        strides = np.diff(x.value.ravel().astype(np.int64))
        is_evenly_spaced = (strides == strides[:1]).all()
        return (int(x.value.flat[0]), int(strides[:1].sum())) if is_evenly_spaced else None
    op = x.get_producer("iota", "convert_element_type", "reshape", "add", "mul")
    if (
        not op
        or not x.is_integer
        or not all(y.is_integer and y.size in (1, x.size) for y in op.operands)
    ):
        return None
    parts = list(map(_match_arithmetic_progression, op.operands))
    match op.name, parts:
        case "iota", _:
            return (0, 1) if x.shape[op.params["dimension"]] == x.size else None
        case "add", [(x_first, x_stride), (y_first, y_stride)]:
            return x_first + y_first, x_stride + y_stride
        case "mul", [(first, stride), (factor, 0)] | [(factor, 0), (first, stride)]:
            return first * factor, stride * factor
        case "reshape", [progression]:
            return progression
        case "convert_element_type", [(first, stride)]:
            # A progression holds modulo its own dtype, so only one that never wraps can widen.
            ends = first, first + stride * (x.size - 1)
            limits = get_dtype_bounds(op.operands[0].dtype) or (0, 0)
            return (first, stride) if is_subinterval((min(ends), max(ends)), limits) else None
    return None


@register_rule("dynamic_slice")
def compute_progression_element(builder: "Builder", op: Apply) -> Var | None:
    """Replace a read from an arithmetic progression by `first + index * stride`.

    A gradient loop reads its induction variable from such a list, which the forward loop filled.
    """
    x = op.operands[0]
    if x.dtype not in (np.int32, np.int64) or x.shape[:1] != (x.size,) or op.output.size != 1:
        return None
    if (progression := _match_arithmetic_progression(x)) is None:
        return None
    first, stride = (
        make_constant(np.array(n % 2**64, np.uint64).astype(x.dtype)) for n in progression
    )
    ends = (make_constant(end, op.operands[1].dtype) for end in (0, x.size - 1))
    index = builder.emit_call(
        lax.min, builder.emit_call(lax.max, op.operands[1], next(ends)), next(ends)
    )
    offset = builder.emit_call(lax.mul, builder.emit_convert(index, x.dtype), stride)
    return builder.emit_reshape(builder.emit_call(lax.add, first, offset), op.output.shape)


@register_rule("dynamic_slice")
def forward_update_to_slice(builder: "Builder", op: Apply) -> Var | None:
    producer = op.operands[0].get_producer("dynamic_update_slice")
    if not producer or list(producer.operands[2:]) != list(op.operands[1:]):
        return None
    return producer.operands[1] if producer.operands[1].shape == op.output.shape else None


@register_rule("dynamic_update_slice")
def remove_trivial_update(builder: "Builder", op: Apply) -> Var | None:
    x, update = op.operands[:2]
    if update.shape == x.shape:
        return update
    if x.value is None or update.value is None or not update.size:
        return x if not update.size else None
    # A list to which the same constant is pushed repeatedly remains a constant.
    distinct = collapse_broadcast(x.value)
    is_broadcastable = all(
        d == 1 or n == k for d, n, k in zip(distinct.shape, x.shape, update.shape, strict=True)
    )
    is_same = is_broadcastable and make_constant(np.broadcast_to(distinct, update.shape)) is update
    return x if is_same else None


@register_rule("dynamic_update_slice")
def reorder_disjoint_updates(builder: "Builder", op: Apply) -> Var | None:
    """Swap two disjoint updates of a constant buffer, so that the larger one comes first.

    A loop can then fill the constant buffer, and the element that precedes the loop's outputs is
    written in place afterward.
    """
    producer = op.operands[0].get_producer("dynamic_update_slice")
    if not producer or producer.operands[0].value is None or not is_static(op.output.shape):
        return None
    (constant_buffer, small, *first), (_, large, *second) = producer.operands, op.operands
    shape = op.output.shape
    starts = (
        _get_static_starts(first, shape, small.shape),
        _get_static_starts(second, shape, large.shape),
    )
    is_disjoint = any(
        i is not None and j is not None and (i + m <= j or j + n <= i)
        for i, j, m, n in zip(*starts, small.shape, large.shape, strict=True)
    )
    if not is_disjoint or small.size >= large.size:
        return None
    types = [(shape, op.output.dtype)]
    (filled,) = builder.apply_instruction(op.instruction, [constant_buffer, large, *second], types)
    return builder.apply_instruction(op.instruction, [filled, small, *first], types)[0]


@register_rule("dynamic_update_slice")
def rewrite_update_as_pad(builder: "Builder", op: Apply) -> Var | None:
    """Rewrite a static update of zeros that spans the leading axis as a `pad`.

    As pads, the gradients of a layer's gates sum to a concatenation. Updates of a list's elements
    do not, so they are excluded.
    """
    x, update, *indices = op.operands
    if not x.is_constant_fill(0) or not is_static(x.shape) or update.shape[:1] != x.shape[:1]:
        return None
    if x is not make_filled_constant(x.shape, 0, x.dtype):  # It has negative zeros.
        return None
    starts = _get_static_starts(indices, x.shape, update.shape)
    known = zip(starts, x.shape, update.shape, strict=True)
    padding_config = tuple((start, n - k - start, 0) for start, n, k in known if start is not None)
    return (
        builder.emit_call(lax.pad, update, make_constant(0, x.dtype), padding_config)
        if None not in starts
        else None
    )


@register_rule("add")
def rewrite_add_as_update(builder: "Builder", op: Apply) -> Var | None:
    """Rewrite `total + update(zeros, ...)` as an update of `total`.

    The gradient of a slice is zero outside that slice, so the addition needs to touch only the
    slice.
    """
    for total, term in (op.operands, op.operands[::-1]):
        producer = term.get_producer("dynamic_update_slice", "scatter-add")
        if (
            not producer
            or not producer.operands[0].is_constant_fill(0)
            or total.shape != term.shape
        ):
            continue
        operands = [total, *producer.operands[1:]]
        if producer.name == "dynamic_update_slice":
            old_slice = builder.emit_call(
                read_slice, total, producer.operands[2:], producer.operands[1].shape
            )
            operands[1] = builder.emit_call(lax.add, old_slice, producer.operands[1])
        return builder.apply_instruction(
            producer.instruction, operands, [(term.shape, term.dtype)]
        )[0]
    return None
