"""Padding rules for primitives with custom derivatives.

A derivative is traced with symbolic shapes when JAX requests it, and then padded like the primal.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from graphlax import linear_maps
from graphlax.dimensions.scope import KernelTraceLog, record_comparisons
from graphlax.errors import DynamicShapeError
from graphlax.ir.ops import Apply
from graphlax.linear_maps import is_inexact, is_zero
from graphlax.padding.function_padder import FunctionPadder
from graphlax.padding.rules.rule_table import register_function_rule


def _call_derivative(
    padder: FunctionPadder, op: Apply, function: Callable[..., Any], types: Any, operands: Any
) -> Any:
    """Apply `padder.call_function` after lowering has ended, when no guard can be emitted."""
    log, location = KernelTraceLog(), f"the derivative of {op}"

    def call_recorded_function(*args: Any) -> Any:
        try:
            with record_comparisons(log):
                return function(*args)
        finally:
            log.retract_scope_guards()

    try:
        results = padder.call_function(call_recorded_function, types, operands)
    except NotImplementedError as error:
        raise DynamicShapeError(f"{location} requires static shapes: {error}") from error
    for guard in (*log.guards, *log.scope_guards):
        if not padder.bucket.proves_guard(guard):
            raise DynamicShapeError(f"{location} assumes {guard} of a size that depends on values")
    return results


def _select_nonzero_types(types: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    return [None if is_zero(x) else type_ for type_, x in zip(types, tangents, strict=True)]


def _keep_inexact_tangents(primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    return [dx if is_inexact(x) else None for x, dx in zip(primals, tangents, strict=True)]


def _bind_op(op: Apply, *operands: Any) -> list[Any]:
    return list(op.instruction.bind_operands(operands))


def _call_primal(
    padder: FunctionPadder, op: Apply, symbol_values: Sequence[Any], operands: Sequence[Any]
) -> list[Any]:
    return padder.replace_symbol_values(symbol_values).call_jaxpr(op.params["call_jaxpr"], operands)


@register_function_rule("custom_jvp_call")
def lower_custom_jvp_call(padder: FunctionPadder, op: Apply, *operands: Any) -> Any:
    padder, symbol_values = padder.replace_symbol_values(()), padder.symbol_values
    function = jax.custom_jvp(lambda *args: _call_primal(padder, op, *args))

    def compute_symbolic_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        outputs, output_tangents = linear_maps.compute_sparse_jvp(
            functools.partial(_bind_op, op), primals, tangents
        )
        return outputs, _keep_inexact_tangents(outputs, output_tangents)

    def compute_jvp(primals: Any, tangents: Any) -> Any:
        nonzero_tangents = [None if is_zero(x) else x for x in tangents[1]]
        outputs, output_tangents = _call_derivative(
            padder.replace_symbol_values(primals[0]),
            op,
            compute_symbolic_jvp,
            (op.operands, _select_nonzero_types(op.operands, nonzero_tangents)),
            (primals[1], nonzero_tangents),
        )
        return outputs, [
            np.zeros(x.shape, jax.dtypes.float0) if dx is None else dx
            for x, dx in zip(outputs, output_tangents, strict=True)
        ]

    function.defjvp(compute_jvp, symbolic_zeros=True)
    return function(symbol_values, operands)


@register_function_rule("custom_vjp_call")
def lower_custom_vjp_call(padder: FunctionPadder, op: Apply, *operands: Any) -> Any:
    """The residuals are the operands, from which the backward pass repeats the forward pass."""
    padder, symbol_values = padder.replace_symbol_values(()), padder.symbol_values
    function = jax.custom_vjp(lambda *args: _call_primal(padder, op, *args))
    constant_count = op.params["num_consts"]

    def compute_symbolic_vjp(primals: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        def call_op(*inputs: Any) -> list[Any]:
            outputs = _bind_op(op, *primals[:constant_count], *inputs)
            return _keep_inexact_tangents(outputs, outputs)

        gradients = jax.vjp(call_op, *primals[constant_count:])[1](cotangents)
        return tuple(_keep_inexact_tangents(primals, (None,) * constant_count + gradients))

    def compute_vjp(primals: Any, cotangents: Sequence[Any]) -> Any:
        return None, _call_derivative(
            padder.replace_symbol_values(primals[0]),
            op,
            compute_symbolic_vjp,
            (op.operands, _keep_inexact_tangents(op.outputs, op.outputs)),
            (primals[1], _keep_inexact_tangents(op.outputs, cotangents)),
        )

    function.defvjp(lambda *primals: (function(*primals), primals), compute_vjp)
    return function(symbol_values, operands)


@register_function_rule(linear_maps.PRIMITIVE_NAME)
def lower_linear_map(padder: FunctionPadder, op: Apply, *operands: Any) -> Any:
    padder, symbol_values = padder.replace_symbol_values(()), padder.symbol_values
    maps, symbol_count = op.params["maps"], len(symbol_values)
    residual_types = maps.split_arguments(op.operands)[0]

    def pad_map(function: linear_maps.Map, types: linear_maps.Types) -> linear_maps.Map:
        return lambda residuals, tangents: _call_derivative(
            padder.replace_symbol_values(residuals[:symbol_count]),
            op,
            function,
            (residual_types, _select_nonzero_types(types, tangents)),
            (residuals[symbol_count:], tangents),
        )

    residuals, tangents = maps.split_arguments(operands)
    output_types = tuple(
        jax.ShapeDtypeStruct(padder.bucket.compute_capacity(x.shape), x.dtype) for x in op.outputs
    )
    return linear_maps.linear_map(
        pad_map(maps.forward, maps.inputs),
        pad_map(maps.backward, maps.outputs),
        [*symbol_values, *residuals],
        tangents,
        output_types,
        maps.may_have_effects,
    )
