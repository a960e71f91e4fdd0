"""Algebraic rewrites: ops that are identities, or whose result is known at compile time."""

from typing import TYPE_CHECKING

import numpy as np
from jax import lax

from graphlax.ir import range_analysis
from graphlax.ir.ops import Apply
from graphlax.ir.simplify.rule_table import register_rule
from graphlax.ir.values import Var, is_static, make_filled_constant

if TYPE_CHECKING:
    from graphlax.ir.builder import Builder


def _broadcast_operand_to_output(builder: "Builder", op: Apply, x: Var) -> Var:
    """Return the operand `x` of the elementwise `op`, broadcast to the output shape."""
    return builder.emit_call(lax.broadcast_in_dim, x, op.output.shape, tuple(range(len(x.shape))))


@register_rule("integer_pow")
def remove_unit_power(builder: "Builder", op: Apply) -> Var | None:
    return op.operands[0] if op.params["y"] == 1 else None


@register_rule("reduce_precision")
def remove_noop_reduce_precision(builder: "Builder", op: Apply) -> Var | None:
    """Remove a `reduce_precision` that keeps all bits, as `jax.checkpoint` adds them.

    In half precision it stays, because it prevents XLA from skipping a rounding.
    """
    bit_count = op.params["exponent_bits"] + op.params["mantissa_bits"] + 1
    x = op.operands[0]
    is_full_precision = (
        bit_count == 8 * x.dtype.itemsize >= 32
        and op.params["mantissa_bits"] == np.finfo(x.dtype).nmant
    )
    return x if is_full_precision else None


@register_rule(
    "reshape", "slice", "dynamic_slice", "convert_element_type", "copy", "tile", is_dynamic=True
)
def remove_identity_op(builder: "Builder", op: Apply) -> Var | None:
    x = op.operands[0]
    preserves_axis_order = op.params.get("dimensions") is None
    return (
        x
        if preserves_axis_order and (x.shape, x.dtype) == (op.output.shape, op.output.dtype)
        else None
    )


@register_rule("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or")
def replace_unit_reduction(builder: "Builder", op: Apply) -> Var | None:
    x = op.operands[0]
    has_unit_axes = all(x.shape[axis] == 1 for axis in op.params["axes"])
    return builder.emit_reshape(x, op.output.shape) if has_unit_axes else None


@register_rule("add", "sub", "mul", "div", "and", "or")
def remove_identity_operand(builder: "Builder", op: Apply) -> Var | None:
    x, y = op.operands
    is_logical = op.name in ("and", "or")
    if (is_logical and x.dtype != np.bool_) or x.dtype != op.output.dtype:
        return None
    identity = int(op.name in ("mul", "div", "and"))
    for operand, other in [(x, y)] if op.name in ("sub", "div") else [(x, y), (y, x)]:
        if other.is_constant_fill(identity) or (
            is_logical and (operand is other or operand.is_constant_fill(1 - identity))
        ):
            return _broadcast_operand_to_output(builder, op, operand)
    return None


@register_rule("select_n")
def simplify_select(builder: "Builder", op: Apply) -> Var | None:
    selector, *cases = op.operands
    if all(case is cases[0] for case in cases):
        return cases[0]
    converted = selector.get_producer("convert_element_type")
    if converted and len(cases) == 2 and converted.operands[0].dtype == np.bool_:
        return builder.emit_call(lax.select_n, converted.operands[0], *cases)
    is_boolean_select = (
        op.output.dtype == selector.dtype == np.bool_ and selector.shape == op.output.shape
    )
    if is_boolean_select and (cases[0] is selector or cases[0].is_constant_fill(0)):
        return builder.emit_call(lax.bitwise_and, selector, cases[1])
    return next(
        (case for index, case in enumerate(cases) if selector.is_constant_fill(index)), None
    )


@register_rule("lt", "le", "gt", "ge", "eq", "ne", "max", "min")
def fold_comparison(builder: "Builder", op: Apply) -> Var | None:
    x, y = op.operands
    if not x.is_integer or not is_static(op.output.shape):
        return None
    low, high = range_analysis.get_difference_bounds(x, y)
    if op.name in ("max", "min"):
        if low < 0 < high:
            return None
        return _broadcast_operand_to_output(
            builder, op, x if (low >= 0) == (op.name == "max") else y
        )
    true_signs = {"lt": {-1}, "le": {-1, 0}, "gt": {1}, "ge": {0, 1}, "eq": {0}, "ne": {-1, 1}}
    signs = range(int(np.sign(low)), int(np.sign(high)) + 1)
    outcomes = {sign in true_signs[op.name] for sign in signs}
    return (
        make_filled_constant(op.output.shape, outcomes.pop(), np.bool_)
        if len(outcomes) == 1
        else None
    )
