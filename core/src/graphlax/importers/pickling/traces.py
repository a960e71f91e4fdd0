"""Serializes a converted function's trace: its GraphDef, interface and signature."""

from collections.abc import Mapping
from typing import Any

import attrs

from graphlax.graph import Node, Tensor
from graphlax.importers.dict_order import flatten_in_order
from graphlax.importers.graph_def.bodies import Body
from graphlax.importers.graph_def.captures import Capture
from graphlax.importers.graph_def.gradients import GradientRule
from graphlax.importers.graph_def.library import Library, get_function_defs, get_gradient_names
from graphlax.importers.graph_def.node_defs import NodeDefs
from graphlax.importers.graph_def.trace_graph import TraceInterface, read_trace_graph
from graphlax.importers.overloads import Overload
from graphlax.importers.pickling.encoding import decode_value, encode_value
from graphlax.importers.saved_model.protos import parse_binary_message
from graphlax.importers.signatures import Signature
from graphlax.model import Model, Variable
from graphlax.op_defs import OpDef


@attrs.frozen(eq=False)
class TraceArchive:
    """The data needed to import a trace again without TensorFlow."""

    graph_def: bytes
    interface: TraceInterface
    # Keyed by the names of the function and of the node that has a custom gradient.
    rules: Mapping[tuple[str, str], GradientRule]
    definitions: Mapping[str, OpDef]
    # The variable name of each table that a node creates, by the result of `get_table_name`.
    tables: Mapping[str, str]


def encode_trace(archive: TraceArchive, model: Model, signature: Signature) -> dict[str, Any]:
    """Return the serialized state of the trace `model`.

    `signature` must contain the same spec objects as `model.inputs`, in any order.
    """
    interface = archive.interface
    input_names = dict(zip(map(id, model.inputs), interface.inputs, strict=True))
    return {
        "graph_def": archive.graph_def,
        "op_definitions": encode_value(archive.definitions),
        "signature": encode_value(signature),
        "inputs": [input_names[id(spec)] for spec in signature.specs],
        "outputs": encode_value(model.structure.unflatten(model.outputs)),
        "results": list(interface.results),
        "targets": list(interface.targets),
        "captures": {name: _encode_capture(x) for name, x in interface.captures.items()},
        "tables": dict(archive.tables),
        "gradient_rules": {
            key: (
                rule.function,
                rule.differentiated_indices,
                list(map(_encode_capture, rule.captures)),
            )
            for key, rule in archive.rules.items()
        },
    }


def _encode_capture(capture: Capture | Variable | Node) -> dict[str, Any]:
    if isinstance(capture, Node):
        return {"constant": encode_value(capture)}
    if isinstance(capture, Variable):
        return {"variable": capture.name}
    if capture.variable:
        return _encode_capture(capture.variable)
    return {"functions": sorted(capture.functions), "tensor": tuple(capture.tensor)}


def decode_trace(state: dict[str, Any], name: str, variables: Mapping[str, Variable]) -> Overload:
    """Rebuild a trace of the function `name` from `state`, with captures bound to `variables`."""

    def decode_capture(stored: dict[str, Any]) -> Any:
        if "constant" in stored:
            return decode_value(stored["constant"])
        if "variable" in stored:
            return variables[stored["variable"]]
        return Capture(functions=frozenset(stored["functions"]), tensor=Tensor(*stored["tensor"]))

    def find_rule(_: str, node: Node, body: Body) -> GradientRule | None:
        if (stored := state["gradient_rules"].get((body.name, node.name))) is None:
            return None
        function, differentiated_indices, encoded = stored
        decoded = map(decode_capture, encoded)
        captures = tuple(Capture(variable=x) if isinstance(x, Variable) else x for x in decoded)
        return GradientRule(function, differentiated_indices, captures)

    graph_def, signature = (
        parse_binary_message(state["graph_def"], "GraphDef"),
        decode_value(state["signature"]),
    )
    definitions, gradients = decode_value(state["op_definitions"]), get_gradient_names(graph_def)
    library = Library(
        get_function_defs(graph_def),
        definitions,
        lambda _: None,
        find_rule,
        gradients,
        lambda table_name, *_: variables[state["tables"][table_name]],
    )
    interface = TraceInterface(
        {key: spec.dtype for key, spec in zip(state["inputs"], signature.specs, strict=True)},
        {key: decode_capture(stored) for key, stored in state["captures"].items()},
        state["results"],
        state["targets"],
    )
    graph, used_variables = read_trace_graph(NodeDefs(name, graph_def.node, library), interface)
    outputs, structure = flatten_in_order(decode_value(state["outputs"]))
    model = Model(graph, signature.specs, used_variables, tuple(outputs), structure)
    return Overload(signature, model)
