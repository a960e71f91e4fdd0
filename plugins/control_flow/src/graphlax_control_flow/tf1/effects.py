"""Classifies how nodes access state, and orders those accesses with control edges."""

import enum
from collections.abc import Iterable, Iterator

import attrs

from graphlax import Graph, Node

# Stateful ops that return the same value twice if no write occurs in between.
READ_OPS = frozenset(
    {"_ReadRef", "ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
    | {f"TensorArray{op}{version}" for op in ("Read", "Size") for version in ("", "V2", "V3")}
)


class Access(enum.IntEnum):
    NONE, READ, WRITE = range(3)


def get_node_access(node: Node) -> Access:
    if functions := _get_control_flow_functions(node):
        inner_nodes = (x for function in functions for x in function.nodes)
        return max(map(get_node_access, inner_nodes), default=Access.NONE)
    if node.op in READ_OPS:
        return Access.READ
    definition = node.definition
    is_stateful = (
        definition is None
        or (definition.is_stateful and node.op != "_Arg")
        or any(argument.is_ref for argument in definition.inputs)
        or node.op.startswith("TensorArray")  # Before V3, the handle is a string.
    )
    return Access.WRITE if is_stateful else Access.NONE


def add_control_edges(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield `nodes`, with each read ordered after the last write, and each write after both."""
    last_write: tuple[str, ...] = ()
    reads: list[str] = []
    for node in nodes:
        match get_node_access(node):
            case Access.READ:
                node = attrs.evolve(node, control_inputs=last_write)
                reads.append(node.name)
            case Access.WRITE:
                node = attrs.evolve(node, control_inputs=(*last_write, *reads))
                last_write, reads = (node.name,), []
        yield node


def _get_control_flow_functions(node: Node) -> tuple[Graph, ...]:
    match node.op:
        case "If":
            return node.attrs["then_branch"], node.attrs["else_branch"]
        case "Case":
            return node.attrs["branches"]
        case "While":
            return node.attrs["cond"], node.attrs["body"]
    return ()
