"""Translate a StableHLO module back into `lax`.

JAX could inline the module unchanged, but could then neither batch nor differentiate it, and would
run any native code that its custom calls reference.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

from graphlax_xla.stablehlo import control, custom_calls, elementwise, structured
from graphlax_xla.stablehlo.interpreter import Interpreter
from graphlax_xla.stablehlo.loading import specialize_module

RULES = elementwise.RULES | structured.RULES | control.RULES | custom_calls.RULES


def call_module(
    serialized: bytes, arguments: Sequence[Any], platform_index: int | None
) -> list[Any]:
    """Run the module's `main`. `platform_index` is None unless it targets several platforms."""
    with mlir.make_ir_context(), ir.Location.unknown():
        module = specialize_module(serialized, arguments, platform_index)
        return Interpreter(module, RULES).get_function("main")(*arguments)
