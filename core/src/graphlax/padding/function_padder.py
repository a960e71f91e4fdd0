"""`FunctionPadder`: pads the functions that a primitive contains, such as the body of a loop."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp

from graphlax.dimensions.polynomial import Symbol
from graphlax.ir import from_jaxpr
from graphlax.ir.builder import Builder, ValueMap
from graphlax.ir.ops import Apply, Op
from graphlax.ir.sizes import SIZE_DTYPE
from graphlax.ir.values import Var, collapse_broadcast
from graphlax.padding.bucket import Bucket, resize_buffer


@attrs.frozen
class FunctionPadder:
    """Calls functions of symbolic shapes on padded arrays, in the current JAX trace.

    Attributes:
        bucket: The capacities of the enclosing program.
        is_differentiable: Whether JAX may differentiate the enclosing program.
        create_builder: Returns an empty builder whose `copy_ops` pads to `bucket`.
        symbols: The symbols that the functions may use.
        symbol_values: A tracer for each of `symbols`. A nested jaxpr cannot contain `dim_as_value`,
            so it captures these.
    """

    bucket: Bucket
    is_differentiable: bool
    create_builder: Callable[[], Builder]
    symbols: Sequence[Symbol]
    symbol_values: Sequence[Any]

    def replace_symbol_values(self, symbol_values: Sequence[Any]) -> "FunctionPadder":
        return attrs.evolve(self, symbol_values=symbol_values)

    def call_jaxpr(self, closed_jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
        """Return the results of `closed_jaxpr`. They and `operands` are at their capacities."""
        parameters = [Var(aval.shape, aval.dtype) for aval in closed_jaxpr.in_avals]
        return self._call_trace(from_jaxpr.convert_jaxpr(closed_jaxpr), parameters, operands)

    def call_function(self, function: Callable[..., Any], types: Any, operands: Any) -> Any:
        """Return `function(*operands)`, traced for the shapes of `types`, a matching pytree."""
        variables = jax.tree.map(lambda x: Var(x.shape, x.dtype), types)
        # `trace_call` does not cache a closure, so it keeps no reference to the dimensions.
        traced, parameters, structure = from_jaxpr.trace_call(lambda x: function(*x), [variables])
        return structure.unflatten(self._call_trace(traced, parameters, jax.tree.leaves(operands)))

    def _call_trace(
        self, traced: from_jaxpr.TracedFunction, parameters: Sequence[Var], operands: Sequence[Any]
    ) -> list[Any]:
        symbolic_builder, padding_builder = Builder(self.is_differentiable), self.create_builder()
        values: dict[Var, Any] = {}
        for symbol, value in zip(self.symbols, self.symbol_values, strict=True):
            bounds = self.bucket.compute_bounds(self.bucket.scope.make_size({(symbol,): 1}))
            size = Var((), SIZE_DTYPE, bounds)
            symbolic_builder.set_symbol_value(symbol, size)
            padding_builder.set_symbol_value(symbol, size)
            values[size] = value
        value_map = ValueMap()
        for parameter, operand in zip(parameters, operands, strict=True):
            capacities = self.bucket.compute_capacity(parameter.shape)
            value_map[parameter] = Var(capacities, parameter.dtype)
            values[value_map[parameter]] = resize_buffer(operand, capacities)
        results = symbolic_builder.splice_trace(traced, parameters)
        padded_results = padding_builder.copy_ops(symbolic_builder.ops, value_map).map_values(
            results
        )
        return _evaluate_ops(padding_builder.ops, values, padded_results)


def _evaluate_ops(ops: Sequence[Op], values: dict[Var, Any], results: Sequence[Var]) -> list[Any]:
    """Bind the primitives of `ops`. The enclosing block has already emitted their guards."""

    def get_value(var: Var) -> Any:
        if var.value is None:
            return values[var]
        return jnp.broadcast_to(collapse_broadcast(var.value), var.shape)

    with jax.enable_x64(True):
        for op in ops:
            if isinstance(op, Apply):
                outputs = op.instruction.bind_operands(list(map(get_value, op.operands)))
                values.update(zip(op.outputs, outputs, strict=True))
        return list(map(get_value, results))
