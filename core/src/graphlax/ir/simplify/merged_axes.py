"""Sinks a reshape that merges dynamic axes past the ops that use it, so that it may cancel.

Under padding, such a reshape is a gather. Dense layers merge the batch and time axes like that.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from graphlax.dimensions.dimension import Dimension, has_dimensions
from graphlax.ir import primitives
from graphlax.ir.ops import Apply
from graphlax.ir.simplify.rule_table import register_rule
from graphlax.ir.values import Shape, Var

if TYPE_CHECKING:
    from graphlax.ir.builder import Builder


class _MergedAxis(NamedTuple):
    """An axis whose size is the product of `factors`."""

    axis: int
    factors: Shape

    def split_shape(self, shape: Shape) -> Shape:
        is_merged = isinstance(shape[self.axis], Dimension)
        sizes = self.factors if is_merged else (1,) * len(self.factors)
        return *shape[: self.axis], *sizes, *shape[self.axis + 1 :]

    def split_axes(self, axes: Any) -> tuple[int, ...]:
        """Return the axes that correspond to `axes`, once the merged one is split."""
        extra = len(self.factors) - 1
        return tuple(
            index
            for axis in axes
            for index in range(
                axis + extra * (axis > self.axis), axis + 1 + extra * (axis >= self.axis)
            )
        )


def _find_merged_axis(var: Var) -> _MergedAxis | None:
    if not (reshape := var.get_producer("reshape")) or not has_dimensions(var.shape):
        return None
    source = [size for size in reshape.operands[0].shape if size != 1]
    for axis, size in enumerate(var.shape):
        prefix_size = math.prod(var.shape[:axis])
        starts = [i for i in range(len(source)) if math.prod(source[:i]) == prefix_size]
        for start in starts if isinstance(size, Dimension) else ():
            for factors in (source[start:end] for end in range(start + 2, len(source) + 1)):
                if math.prod(factors) is size and has_dimensions(factors[1:]):
                    return _MergedAxis(axis, tuple(factors))
    return None


def _apply_with_parameters(
    builder: "Builder", op: Apply, operands: list[Var], output_shape: Shape, **changes: Any
) -> Var:
    instruction = attrs.evolve(op.instruction, parameters=tuple({**op.params, **changes}.items()))
    return builder.apply_instruction(instruction, operands, [(output_shape, op.output.dtype)])[0]


def _try_split_operand(builder: "Builder", var: Var, merged: _MergedAxis) -> Var | None:
    """Return `var` with the axis of `merged` split, or None if that would need a gather."""
    if not var.shape:
        return var
    shape = merged.split_shape(var.shape)
    if not isinstance(var.shape[merged.axis], Dimension) or _find_merged_axis(var) == merged:
        return builder.emit_reshape(var, shape)
    if not (broadcast := var.get_producer("broadcast_in_dim")):
        return None
    x, axes = broadcast.operands[0], broadcast.params["broadcast_dimensions"]
    if merged.axis in axes:
        if isinstance(x.shape[axes.index(merged.axis)], Dimension):
            return None
        x = builder.emit_reshape(
            x, merged._replace(axis=axes.index(merged.axis)).split_shape(x.shape)
        )
    return _apply_with_parameters(
        builder, broadcast, [x], shape, shape=shape, broadcast_dimensions=merged.split_axes(axes)
    )


@register_rule(*primitives.ELEMENTWISE, is_dynamic=True)
def sink_reshape_past_elementwise_op(builder: "Builder", op: Apply) -> Var | None:
    if not (merged := next(filter(None, map(_find_merged_axis, op.operands)), None)):
        return None
    operands = [y for x in op.operands if (y := _try_split_operand(builder, x, merged))]
    if len(operands) < len(op.operands):
        return None
    result = _apply_with_parameters(builder, op, operands, merged.split_shape(op.output.shape))
    return builder.emit_reshape(result, op.output.shape)


@register_rule("broadcast_in_dim", is_dynamic=True)
def sink_reshape_past_broadcast(builder: "Builder", op: Apply) -> Var | None:
    x, axes = op.operands[0], op.params["broadcast_dimensions"]
    if not (merged := _find_merged_axis(x)):
        return None
    in_output = merged._replace(axis=axes[merged.axis])
    x, shape = (
        builder.emit_reshape(x, merged.split_shape(x.shape)),
        in_output.split_shape(op.output.shape),
    )
    result = _apply_with_parameters(
        builder, op, [x], shape, shape=shape, broadcast_dimensions=in_output.split_axes(axes)
    )
    return builder.emit_reshape(result, op.output.shape)


@register_rule("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or", is_dynamic=True)
def sink_reshape_past_reduction(builder: "Builder", op: Apply) -> Var | None:
    if not (merged := _find_merged_axis(x := op.operands[0])):
        return None
    x, axes = (
        builder.emit_reshape(x, merged.split_shape(x.shape)),
        merged.split_axes(op.params["axes"]),
    )
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return builder.emit_reshape(
        _apply_with_parameters(builder, op, [x], shape, axes=axes), op.output.shape
    )


@register_rule("dot_general", is_dynamic=True)
def sink_reshape_past_matmul(builder: "Builder", op: Apply) -> Var | None:
    (x, y), (contracted, (batch, _)) = op.operands, op.params["dimension_numbers"]
    merged = _find_merged_axis(x)
    if not merged or batch or merged.axis in contracted[0]:
        return None
    x = builder.emit_reshape(x, merged.split_shape(x.shape))
    numbers = (merged.split_axes(contracted[0]), contracted[1]), ((), ())
    return builder.emit_reshape(builder.build_dot(op, x, y, numbers), op.output.shape)
