"""A StableHLO interpreter that applies one translation rule per operation.

A rule takes an `Op` and its operands, and returns one array or a sequence of them. Constants stay
NumPy arrays until an op computes with them, so that a rule can detect constant operands.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from jax.extend.mlir import ir

from graphlax import UnsupportedOpError
from graphlax_xla.stablehlo.values import convert_attribute, convert_tensor_type

Rule = Callable[..., Any]
Function = Callable[..., list[Any]]


class Interpreter:
    def __init__(self, module: ir.Module, rules: Mapping[str, Rule]) -> None:
        self._functions = ir.SymbolTable(module.operation)
        self._rules = rules

    def get_function(self, name: str) -> Function:
        return self.make_closure(self._functions[name].regions[0], ChainMap())

    def make_closure(self, region: ir.Region, outer_scope: ChainMap[ir.Value, Any]) -> Function:
        (block,) = region.blocks
        *body, terminator = (view.operation for view in block.operations)

        def run_region(*arguments: Any) -> list[Any]:
            scope = outer_scope.new_child(dict(zip(block.arguments, arguments, strict=True)))
            for operation in body:
                scope.update(
                    zip(operation.results, self._apply_rule(operation, scope), strict=True)
                )
            return [scope[value] for value in terminator.operands]

        return run_region

    def _apply_rule(self, operation: ir.Operation, scope: ChainMap[ir.Value, Any]) -> Sequence[Any]:
        rule = self._rules.get(operation.name.removeprefix("stablehlo."))
        if rule is None:
            raise UnsupportedOpError(
                "attribute 'module' must contain only supported StableHLO operations, "
                f"got {operation.name!r}"
            )
        results = rule(Op(operation, scope, self), *(scope[value] for value in operation.operands))
        return results if isinstance(results, list | tuple) else [results]


@attrs.frozen
class Op:
    """The operation that a rule translates, with its scope and interpreter."""

    operation: ir.Operation
    scope: ChainMap[ir.Value, Any]
    interpreter: Interpreter

    @property
    def result_types(self) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
        return [convert_tensor_type(result.type) for result in self.operation.results]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.result_types[-1][0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.result_types[-1][1]

    @property
    def regions(self) -> list[Function]:
        return [
            self.interpreter.make_closure(region, self.scope) for region in self.operation.regions
        ]

    def get_attr(self, name: str, default: Any = None) -> Any:
        attributes = self.operation.attributes
        return convert_attribute(attributes[name]) if name in attributes else default
