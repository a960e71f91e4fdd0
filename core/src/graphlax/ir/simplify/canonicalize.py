"""Rewrites equivalent ops to one canonical form, which is all that other rules must match."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jax import lax

from graphlax.ir import from_jaxpr
from graphlax.ir.ops import Apply
from graphlax.ir.simplify.rule_table import register_rule
from graphlax.ir.values import Shape, Var

if TYPE_CHECKING:
    from graphlax.ir.builder import Builder


def _drop_unit_dimensions(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


@register_rule("squeeze", "broadcast_in_dim", "transpose", is_dynamic=True)
def rewrite_op_as_reshape(builder: "Builder", op: Apply) -> Var | None:
    x = op.operands[0]
    order = [axis for axis in op.params.get("permutation", ()) if x.shape[axis] != 1]
    if _drop_unit_dimensions(x.shape) != _drop_unit_dimensions(op.output.shape) or order != sorted(
        order
    ):
        return None
    return builder.emit_reshape(x, op.output.shape)


@register_rule("stack", is_dynamic=True)
def rewrite_stack_as_concatenate(builder: "Builder", op: Apply) -> Var:
    axis, shape = op.params["axis"], op.operands[0].shape
    return builder.emit_concatenate(
        [builder.emit_reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in op.operands], axis
    )


@register_rule("split", "unstack", is_dynamic=True)
def rewrite_split_as_slices(builder: "Builder", op: Apply) -> list[Var]:
    sizes = op.params.get("sizes") or [1] * len(op.outputs)
    spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
    parts = (builder.emit_slice(op.operands[0], op.params["axis"], *span) for span in spans)
    return [
        builder.emit_reshape(part, output.shape)
        for part, output in zip(parts, op.outputs, strict=True)
    ]


@register_rule("add_any", is_dynamic=True)
def rewrite_add_any_as_add(builder: "Builder", op: Apply) -> Var | None:
    return builder.emit_call(lax.add, *op.operands) if op.output.dtype != np.bool_ else None


@register_rule("reshape", is_dynamic=True)
def extract_transpose(builder: "Builder", op: Apply) -> Var | None:
    if op.params["dimensions"] is None:
        return None
    return builder.emit_reshape(
        builder.emit_call(lax.transpose, op.operands[0], op.params["dimensions"]), op.output.shape
    )


@register_rule("optimization_barrier", is_dynamic=True)
def remove_constant_barrier(builder: "Builder", op: Apply) -> Sequence[Var] | None:
    return op.operands if all(x.value is not None for x in op.operands) else None


@register_rule("stop_gradient", "custom_jvp_call", "custom_vjp_call", is_dynamic=True)
def remove_unused_derivative_rule(builder: "Builder", op: Apply) -> Sequence[Var] | None:
    if builder.is_differentiable and any(x.value is None for x in op.operands):
        return None
    if op.name == "stop_gradient":
        return op.operands
    return builder.splice_trace(from_jaxpr.convert_jaxpr(op.params["call_jaxpr"]), op.operands)
