"""Rewrites of data-movement ops that cancel or merge."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import lax

from graphlax.ir.ops import Apply
from graphlax.ir.simplify.rule_table import register_rule
from graphlax.ir.values import Shape, Var, collapse_broadcast, is_static, make_constant

if TYPE_CHECKING:
    from graphlax.ir.builder import Builder


@register_rule("reshape", is_dynamic=True)
def merge_reshapes(builder: "Builder", op: Apply) -> Var | None:
    producer = op.operands[0].get_producer("reshape") if op.params["dimensions"] is None else None
    return builder.emit_reshape(producer.operands[0], op.output.shape) if producer else None


@register_rule("transpose", is_dynamic=True)
def merge_transposes(builder: "Builder", op: Apply) -> Var | None:
    if not (producer := op.operands[0].get_producer("transpose")):
        return None
    order = tuple(producer.params["permutation"][axis] for axis in op.params["permutation"])
    return builder.emit_call(lax.transpose, producer.operands[0], order)


@register_rule("rev")
def merge_reversals(builder: "Builder", op: Apply) -> Var | None:
    x, axes = op.operands[0], set(op.params["dimensions"])
    if producer := x.get_producer("rev"):
        x, axes = producer.operands[0], axes ^ set(producer.params["dimensions"])
    axes = {axis for axis in axes if x.shape[axis] != 1}
    if not axes:
        return x
    return builder.emit_call(lax.rev, x, tuple(sorted(axes))) if producer else None


@register_rule("concatenate")
def simplify_concatenate(builder: "Builder", op: Apply) -> Var | None:
    axis = op.params["dimension"]
    parts = [x for x in op.operands if x.shape[axis] != 0] or op.operands[:1]
    if len(parts) < len(op.operands) or len(parts) == 1:
        return builder.emit_concatenate(parts, axis)
    first = parts[0].value
    if (
        first is None
        or not is_static(op.output.shape)
        or collapse_broadcast(first).shape[axis] != 1
    ):
        return None
    collapsed = make_constant(collapse_broadcast(first))
    if all(
        x.value is not None and make_constant(collapse_broadcast(x.value)) is collapsed
        for x in parts
    ):
        return make_constant(np.broadcast_to(collapsed.value, op.output.shape))  # type: ignore[arg-type]
    return None


def _get_slice_range(op: Apply) -> tuple[Shape, Shape] | None:
    """Return the starts and limits of the slice `op`, or None if it is strided or symbolic."""
    starts, limits = op.params["start_indices"], op.params["limit_indices"]
    has_unit_strides = set(op.params["strides"] or [1]) == {1}
    return (starts, limits) if has_unit_strides and is_static(op.operands[0].shape) else None


def _shift_indices(indices: Shape, offsets: Sequence[int]) -> Shape:
    return tuple(index + shift for index, shift in zip(indices, offsets, strict=True))


@register_rule("slice")
def forward_slice_to_source(builder: "Builder", op: Apply) -> Var | None:
    producer = op.operands[0].get_producer("slice", "concatenate")
    if not producer or not (slice_range := _get_slice_range(op)):
        return None
    if producer.name == "slice":
        producer_range = _get_slice_range(producer)
        return producer_range and builder.emit_call(
            lax.slice,
            producer.operands[0],
            *(_shift_indices(e, producer_range[0]) for e in slice_range),
        )
    axis, start = producer.params["dimension"], 0
    for part in producer.operands:
        if start <= slice_range[0][axis] and slice_range[1][axis] <= start + part.shape[axis]:
            shift = [-start * (i == axis) for i in range(len(part.shape))]
            return builder.emit_call(
                lax.slice, part, *(_shift_indices(end, shift) for end in slice_range)
            )
        start += part.shape[axis]
    return None


@register_rule("slice")
def swap_slice_and_broadcast(builder: "Builder", op: Apply) -> Var | None:
    producer = op.operands[0].get_producer("broadcast_in_dim")
    if not producer or not (slice_range := _get_slice_range(op)):
        return None
    x, axes = producer.operands[0], producer.params["broadcast_dimensions"]
    starts, limits = (
        tuple(
            ends[axis] if size > 1 else unit_axis_bound
            for axis, size in zip(axes, x.shape, strict=True)
        )
        for unit_axis_bound, ends in enumerate(slice_range)
    )
    if 0 in op.output.shape:
        return None
    return builder.emit_call(
        lax.broadcast_in_dim, builder.emit_call(lax.slice, x, starts, limits), op.output.shape, axes
    )


@register_rule("add")
def rewrite_padded_sum_as_concatenate(builder: "Builder", op: Apply) -> Var | None:
    """Rewrite a sum of zero-padded, adjacent parts as their concatenation.

    The gradient of adjacent slices has this form.
    """
    terms, parts = list(op.operands), []
    for _ in range(16):
        producer = terms.pop().get_producer("add", "pad")
        if not producer or producer.output.shape != op.output.shape:
            return None
        if producer.name == "add":
            terms += producer.operands
        elif producer.operands[1].is_constant_fill(0):
            parts.append((producer.params["padding_config"], producer.operands[0]))
        else:
            return None
        if not terms:
            return _concatenate_padded_parts(builder, parts, op.output.shape)
    return None


def _concatenate_padded_parts(
    builder: "Builder", parts: list[tuple[Any, Var]], shape: Shape
) -> Var | None:
    axes = {axis for config, _ in parts for axis, edges in enumerate(config) if any(edges)}
    if len(axes) != 1 or not is_static(shape):
        return None
    axis, end = axes.pop(), 0
    parts.sort(key=lambda part: part[0][axis][0])
    for config, part in parts:
        low, high, interior = config[axis]
        if low != end or high < 0 or interior:
            return None
        end += part.shape[axis]
    return (
        builder.emit_concatenate([part for _, part in parts], axis) if end == shape[axis] else None
    )
