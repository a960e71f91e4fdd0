"""Reads the GraphDef of a ConcreteFunction, without TensorFlow."""

from collections.abc import Mapping, Sequence

import attrs

from graphlax.graph import Graph, Node
from graphlax.importers.graph_def.bodies import parse_tensor_name
from graphlax.importers.graph_def.node_defs import NodeDefs
from graphlax.importers.graph_def.variables import ModelBody
from graphlax.model import Variable
from graphlax.op_defs import DType


@attrs.frozen
class TraceInterface:
    """The parts of a ConcreteFunction that its GraphDef does not record, by tensor or node name."""

    inputs: Mapping[str, DType | None]
    # A `Node` value is a captured constant.
    captures: Mapping[str, Variable | Node]
    results: Sequence[str]
    targets: Sequence[str]


def read_trace_graph(
    defs: NodeDefs, interface: TraceInterface
) -> tuple[Graph, tuple[Variable, ...]]:
    """Return the graph, and the variables that are its last arguments."""

    def read_graph() -> tuple[Graph, tuple[Variable, ...]]:
        body = ModelBody(defs)
        for name, dtype in interface.inputs.items():
            body.feed_tensor(parse_tensor_name(name), dtype)
        for name, capture in interface.captures.items():
            if isinstance(capture, Variable):
                body.add_variable(capture, name)
            else:
                body.add_node(capture)
        targets = sorted(interface.targets, key=body.get_position)
        return body.build_graph(map(parse_tensor_name, interface.results), targets), body.variables

    return defs.library.read_model(read_graph)
