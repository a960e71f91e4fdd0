"""Binds the primitive of one `Apply` op, with its workaround and its derivative rule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from graphlax.codegen import derivative_rules, scatter_autodiff, slice_autodiff
from graphlax.compat.workarounds import complex_autodiff, guarded_ops
from graphlax.compat.workarounds.cpu_lowerings import FIRST_START_INDEX
from graphlax.ir import from_jaxpr, primitives
from graphlax.ir.ops import Apply

# A kernel's own control flow and derivative rules, whose bodies are jaxprs and not IR blocks.
_OPS_WITH_BODIES = primitives.parse_names("scan while cond custom_jvp_call")


def bind_op(
    op: Apply,
    operands: Sequence[Any],
    guard_body: Callable[[Any], Any],
    *,
    is_differentiable: bool,
    is_in_loop: bool,
    is_plain: bool,
) -> Sequence[Any]:
    """Return the outputs of `op` for the JAX values `operands`.

    `guard_body` adds the numeric barriers to a jaxpr parameter of `op`. The flags are those of
    the calling `Emitter`.
    """
    index_itemsize = _choose_guarded_index_itemsize(op) if is_in_loop else guarded_ops.NO_STARTS
    if is_differentiable and is_in_loop and slice_autodiff.is_slice_of_large_array(op):
        bind_slice = functools.partial(slice_autodiff.bind_slice, op)
        return [guarded_ops.call_guarded_function(bind_slice, index_itemsize, operands)]
    if is_differentiable and scatter_autodiff.has_sparse_derivative(op, is_in_loop):
        bind_scatter = functools.partial(scatter_autodiff.bind_scatter, op)
        return [guarded_ops.call_guarded_function(bind_scatter, index_itemsize, operands)]
    if is_differentiable and complex_autodiff.needs_x64_transpose(op):
        return [complex_autodiff.bind_complex_op(op, *operands)]
    instruction = op.instruction
    if op.name in _OPS_WITH_BODIES and not (is_plain or instruction.is_relaxed):
        instruction = from_jaxpr.map_jaxpr_parameters(instruction, guard_body)

    def bind_instruction(arrays: Sequence[Any]) -> Sequence[Any]:
        if is_plain:
            return instruction.bind_operands(arrays)
        return guarded_ops.bind_guarded_op(instruction, arrays, index_itemsize)

    if is_differentiable and derivative_rules.has_derivative_rule(op):
        return [derivative_rules.bind_op_with_derivative_rule(op, bind_instruction, operands)]
    return bind_instruction(operands)


def _choose_guarded_index_itemsize(op: Apply) -> int:
    """Return the guard level for `op`. A start that was converted to 64 bits needs a guard too."""
    starts = op.operands[FIRST_START_INDEX[op.name] :] if op.name in FIRST_START_INDEX else ()
    is_widened = any(start.get_producer("convert_element_type") for start in starts)
    return guarded_ops.ALL_STARTS if is_widened else guarded_ops.NARROW_STARTS
