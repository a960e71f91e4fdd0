"""Control flow: the values that kernels return for it, and the nodes that the core treats as such.

The core identifies a loop or a conditional by its signature, never by its op name, so a plugin's op
gets pruning and gradient captures too, and a model can be described without its families installed.
An op that has one of these signatures must have the corresponding semantics.
"""

from typing import Any

import attrs

from graphlax.graph import Graph, Node, get_function_attrs
from graphlax.values import STATIC, pytree

LOOP_ATTRS = frozenset({"cond", "body"})
CONDITIONAL_ATTRS = ({"then_branch", "else_branch"}, {"branches"})


@pytree
@attrs.frozen
class Call:
    """A call, `function(*operands)`, which the core compiles if a kernel returns it."""

    function: Graph = attrs.field(metadata=STATIC)
    operands: tuple[Any, ...] = attrs.field(converter=tuple)


@pytree
@attrs.frozen
class Branch:
    """A conditional, `branches[index](*operands)`. `index` is an int32 scalar that is in range."""

    index: Any
    branches: tuple[Graph, ...] = attrs.field(converter=tuple, metadata=STATIC)
    operands: tuple[Any, ...] = attrs.field(converter=tuple)


@pytree
@attrs.frozen
class Loop:
    """A loop, `while condition(*operands): operands = body(*operands)`."""

    condition: Graph = attrs.field(metadata=STATIC)
    body: Graph = attrs.field(metadata=STATIC)
    operands: tuple[Any, ...] = attrs.field(converter=tuple)


ControlFlowOp = Call | Branch | Loop


def is_loop(node: Node) -> bool:
    """Return whether `node` has the signature of a `Loop`.

    Its only function attributes are `cond` and `body`. Its only input and its only output are the
    loop variables, as a `list(T)`.
    """
    match _get_type_list_attrs(node):
        case [str(input_types)], [str(output_types)] if input_types == output_types:
            return get_function_attrs(node).keys() == LOOP_ATTRS
    return False


def is_conditional(node: Node) -> bool:
    """Return whether `node` has the signature of a `Branch`.

    Its only function attributes are `then_branch` and `else_branch`, or the list `branches`. Its
    inputs are a selector and a `list(T)` of operands. Its only output is a `list(T)` of results.
    """
    match _get_type_list_attrs(node):
        case [None, str()], [str()]:
            return get_function_attrs(node).keys() in CONDITIONAL_ATTRS
    return False


def _get_type_list_attrs(node: Node) -> tuple[list[str | None], list[str | None]]:
    """Return the `type_list_attr` of each input argument of `node`, and of each output argument."""
    if (definition := node.definition) is None:
        return [], []
    inputs, outputs = definition.inputs, definition.outputs
    return [x.type_list_attr for x in inputs], [x.type_list_attr for x in outputs]
