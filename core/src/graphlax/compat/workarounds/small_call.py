"""A call that XLA's CPU backend compiles into one function, and fuses with nothing around it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata


def emit_small_call(
    function: Callable[..., Any], operands: Sequence[Any], is_overwritten: Sequence[bool]
) -> Any:
    """Return `function(*operands)`. Use it only in a lowering rule for the platform "cpu".

    XLA aborts on such a call with an unused operand, and may optimize a use away. So no operand
    is a visible constant, and each one that is not overwritten is returned too, without a copy.
    """

    def call_function_retaining_operands(*operands: Any) -> Any:
        kept = [x for x, is_written in zip(operands, is_overwritten, strict=True) if not is_written]
        return function(*operands), lax.optimization_barrier(kept)

    results = jax.jit(call_function_retaining_operands)(*lax.optimization_barrier(tuple(operands)))
    results = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier(results)[0]
