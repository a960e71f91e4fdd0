"""Constructors for the nodes that importers synthesize."""

from collections.abc import Sequence
from typing import Any

from graphlax.graph import Graph, Node, Tensor
from graphlax.op_defs import DType, get_standard_op


def make_argument_node(name: str, dtype: DType | None) -> Node:
    return Node(name, "_Arg", attrs={"T": dtype})


def make_constant_node(name: str, value: Any, dtype: DType | None) -> Node:
    return Node(name, "Const", attrs={"dtype": dtype, "value": value})


def make_call_node(name: str, function: Graph, inputs: Sequence[Tensor] = ()) -> Node:
    nodes = {node.name: node for node in function.nodes}
    results = [(nodes[node].output_dtypes, output) for node, output in function.results]
    definition = get_standard_op("StatefulPartitionedCall")
    assert definition is not None
    attributes = {
        **definition.defaults,
        "f": function,
        "Tin": tuple(nodes[name].attrs["T"] for name in function.arguments),
        "Tout": tuple(dtypes[output] if dtypes else None for dtypes, output in results),
    }
    return Node(name, definition.name, tuple(inputs), attributes)
