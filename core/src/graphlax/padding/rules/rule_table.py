"""The table of padding rules, and what all of them use."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from graphlax.ir.ops import Apply
from graphlax.padding.bucket import Bucket

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
# These take a `FunctionPadder` instead of a `Bucket`, and an op whose sizes are not specialized.
FUNCTION_RULES: dict[str, Rule] = {}


def register_rule(*names: str, table: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    def register_function(function: Rule) -> Rule:
        table.update(dict.fromkeys(names, function))
        return function

    return register_function


def register_function_rule(*names: str) -> Callable[[Rule], Rule]:
    """Return a decorator for a rule that pads a body, or a decomposition into other primitives."""
    return register_rule(*names, table=FUNCTION_RULES)


def require_support(is_supported: Any, op: Apply, requirement: str, actual: Any) -> None:
    if not is_supported:
        raise NotImplementedError(
            f"primitive {op.name!r} on padded arrays requires {requirement}, got {actual}"
        )


def bind_padded_operands(
    bucket: Bucket, op: Apply, *operands: Any, **changes: Any
) -> Sequence[Any]:
    """Apply the primitive of `op` to `operands`, with capacities and `changes` as parameters."""
    params = {name: bucket.compute_capacity(value) for name, value in op.params.items()} | changes
    return attrs.evolve(op.instruction, parameters=tuple(params.items())).bind_operands(operands)
