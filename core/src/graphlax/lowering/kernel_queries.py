"""The compile-time queries of a kernel. Each corresponds to a method of its context."""

from collections.abc import Hashable
from typing import Any

import attrs

from graphlax.graph import Graph
from graphlax.lowering.state_threading import PackedState
from graphlax.values import pytree, static

RANDOM_IN_PURE_FUNCTION = (
    "stateful random op {op!r} is unsupported in a pure function (a gradient rule or a reducer)"
)


@pytree
@attrs.frozen
class TryConstantQuery:
    value: Any


@pytree
@attrs.frozen
class ShapeArithmeticQuery:
    value: Any


@pytree
@attrs.frozen
class ConstantQuery:
    value: Any
    speculated_value: Any
    input_name: str | None = static()


@pytree
@attrs.frozen
class GraphBreakQuery:
    size: Any
    intermediates: Any


@pytree
@attrs.frozen
class LengthQuery:
    value: Any


@pytree
@attrs.frozen
class CapacityQuery:
    required_length: Any
    current_capacity: int = static()


@pytree
@attrs.frozen
class RandomKeyQuery:
    pass


@pytree
@attrs.frozen
class CallQuery:
    operands: PackedState
    function: Graph = static()


# These only inspect the program, so they can be resolved again at any time.
InspectionQuery = TryConstantQuery | ShapeArithmeticQuery
Query = (
    InspectionQuery
    | ConstantQuery
    | GraphBreakQuery
    | LengthQuery
    | CapacityQuery
    | RandomKeyQuery
    | CallQuery
)


@pytree
@attrs.frozen
class StaticResult:
    """A query result that the kernel receives as a static value, not as a traced array."""

    content: Hashable = static()
