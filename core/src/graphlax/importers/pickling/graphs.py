"""The stored form of a model as its `Graph`s, so that restoring it needs no importer."""

from collections.abc import Sequence
from typing import Any

from graphlax import limits
from graphlax.graph import Graph, Node, Tensor
from graphlax.importers.pickling.encoding import decode_value, encode_value
from graphlax.model import TensorSpec

State = dict[str, Any]


def encode_graph_model(
    name: str, graph: Graph, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> State:
    """Return the stored form of a model. Each of its graphs follows the functions that it uses."""
    indices: dict[Graph, int] = {}
    graphs: list[State] = []

    def encode_attribute(value: Any) -> Any:
        if isinstance(value, Graph):
            return "function", encode_graph(value)
        if isinstance(value, tuple):
            return "items", list(map(encode_attribute, value))
        return "value", encode_value(value)

    def encode_node(node: Node) -> State:
        return {
            "name": node.name,
            "op": node.op,
            "inputs": list(map(tuple, node.inputs)),
            "attrs": {key: encode_attribute(value) for key, value in node.attrs.items()},
            "control_inputs": tuple(node.control_inputs),
            "definition": encode_value(node.custom_definition),
        }

    def encode_graph(function: Graph) -> int:
        if function not in indices:
            state = {
                "name": function.name,
                "arguments": function.arguments,
                "nodes": list(map(encode_node, function.nodes)),
                "results": list(map(tuple, function.results)),
                "targets": function.targets,
            }
            indices[function] = len(graphs)
            graphs.append(state)
        return indices[function]

    encode_graph(graph)
    specs = [[TensorSpec(x.name, x.dtype, x.shape) for x in side] for side in (inputs, outputs)]
    return {"kind": "graphs", "name": name, "graphs": graphs, "specs": encode_value(specs)}


def decode_graph_model(state: State) -> tuple[Graph, list[TensorSpec], list[TensorSpec]]:
    """Return the graph, and the specs of its inputs and outputs."""
    graphs: list[Graph] = []

    def decode_attribute(encoded: tuple[str, Any]) -> Any:
        tag, value = encoded
        if tag == "function":
            return graphs[value]
        return tuple(map(decode_attribute, value)) if tag == "items" else decode_value(value)

    def decode_node(stored: State) -> Node:
        inputs = tuple(map(Tensor._make, stored["inputs"]))
        values = {key: decode_attribute(value) for key, value in stored["attrs"].items()}
        definition = decode_value(stored["definition"])
        return Node(
            stored["name"], stored["op"], inputs, values, stored["control_inputs"], definition
        )

    for stored in state["graphs"]:
        nodes = tuple(map(decode_node, stored["nodes"]))
        results = tuple(map(Tensor._make, stored["results"]))
        graphs.append(Graph(stored["name"], stored["arguments"], nodes, results, stored["targets"]))
    inputs, outputs = decode_value(state["specs"])
    limits.increase_recursion_limit(min(len(graphs), limits.MAX_FUNCTION_DEPTH))
    return graphs[-1], inputs, outputs
