"""Passes the values that a gradient rule captures to it, through calls, conditionals and loops."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs

from graphlax.control_flow import is_conditional, is_loop
from graphlax.graph import Graph, Node, Tensor, list_functions, map_functions
from graphlax.importers.graph_def.nodes import make_argument_node
from graphlax.model import Variable
from graphlax.op_defs import CALLS, DType

if TYPE_CHECKING:
    from graphlax.importers.graph_def.bodies import Body


@attrs.frozen
class Capture:
    """A variable, or a tensor of an enclosing function, which may have several names."""

    variable: Variable | None = None
    functions: frozenset[str] = frozenset()
    tensor: Tensor = attrs.field(default=Tensor(""))
    dtype: DType | None = None

    @property
    def name(self) -> str:
        """The name of the arguments that pass it. The colon avoids collisions with node names."""
        if self.variable:
            return f":{self.variable.name}"
        return f":{min(self.functions)}/{self.tensor}"


class UnreachableCaptureError(Exception):
    """Raised if `capture` cannot be passed to the gradient rule that needs it."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture


def is_forwarding_node(node: Node) -> bool:
    """Return whether the last inputs of `node` are the last arguments of each of its functions."""
    return node.op in CALLS or node.op == "_CustomGradient" or is_loop(node) or is_conditional(node)


def forward_captures(node: Node, body: Body) -> Node:
    """Append the captures of the functions of `node` to its inputs and to their arguments."""
    captures: dict[str, Capture] = {}
    for function in list_functions(node):
        captures |= body.library.captures.get(function, {})
    if not captures:
        return node
    if not is_forwarding_node(node):
        raise UnreachableCaptureError(next(iter(captures.values())))

    node = map_functions(node, lambda function: _append_arguments(function, captures))
    attributes = dict(node.attrs)
    assert node.definition is not None
    dtypes_attr = node.definition.inputs[-1].type_list_attr
    assert dtypes_attr is not None
    attributes[dtypes_attr] += tuple(capture.dtype for capture in captures.values())
    if is_loop(node):  # The captures become loop variables, which the body must return.
        results = (*attributes["body"].results, *map(Tensor, captures))
        attributes["body"] = attrs.evolve(attributes["body"], results=results)
        if attributes.get("output_shapes"):
            attributes["output_shapes"] += (None,) * len(captures)
    inputs = tuple(body.resolve_capture(capture, node.name) for capture in captures.values())
    return attrs.evolve(node, inputs=node.inputs + inputs, attrs=attributes)


def _append_arguments(function: Graph, captures: Mapping[str, Capture]) -> Graph:
    arguments = tuple(make_argument_node(name, capture.dtype) for name, capture in captures.items())
    return attrs.evolve(
        function,
        arguments=(*function.arguments, *captures),
        nodes=(*arguments, *(node for node in function.nodes if node.name not in captures)),
    )
