"""Converts a ConcreteFunction to a `Graph`."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from graphlax.graph import Graph, Node
from graphlax.importers.graph_def.library import Library, get_function_defs, get_gradient_names
from graphlax.importers.graph_def.node_defs import NodeDefs
from graphlax.importers.graph_def.trace_graph import TraceInterface, read_trace_graph
from graphlax.importers.pickling.traces import TraceArchive
from graphlax.importers.tf_function.captures import read_captured_constant
from graphlax.importers.tf_function.gradients import GradientRuleTracer
from graphlax.importers.tf_function.nests import get_dtype
from graphlax.importers.tf_function.variables import VariableSet
from graphlax.model import Variable
from graphlax.op_defs import OpDef
from graphlax.tables.host_table import HostTable


def read_concrete_function(
    concrete: Any, name: str, variable_set: VariableSet, definitions: Mapping[str, OpDef]
) -> tuple[Graph, tuple[Variable, ...], TraceArchive]:
    """Return the graph of `concrete`, its trailing variable arguments, and its pickle archive."""
    graph_def = concrete.graph.as_graph_def()
    functions = get_function_defs(graph_def)
    forward_functions = set(functions)
    rule_tracer = GradientRuleTracer(concrete.graph, functions, variable_set)
    tables: dict[str, str] = {}

    def resolve_table(table_name: str, node: Node, table: HostTable) -> Variable:
        variable = variable_set.resolve_table(table_name, node, table)
        tables[table_name] = variable.name
        return variable

    library = Library(
        functions,
        definitions,
        op_def_registry.get,
        rule_tracer,
        get_gradient_names(graph_def),
        resolve_table,
    )
    interface = _read_interface(concrete, variable_set)
    graph, variables = read_trace_graph(NodeDefs(name, graph_def.node, library), interface)
    gradient_functions = [x for key, x in functions.items() if key not in forward_functions]
    graph_def.library.function.extend(gradient_functions)
    archive = TraceArchive(
        graph_def.SerializeToString(),
        interface,
        rule_tracer.traced_rules,
        library.get_used_definitions(),
        tables,
    )
    return graph, variables, archive


def _read_interface(concrete: Any, variable_set: VariableSet) -> TraceInterface:
    traced, captured = concrete.graph, concrete.captured_inputs
    explicit_count = len(traced.inputs) - len(captured)
    captures: dict[str, Variable | Node] = {}
    for placeholder, value in zip(traced.inputs[explicit_count:], captured, strict=True):
        variable = (
            variable_set.resolve_handle(value, traced.variables)
            if value.dtype == tf.resource
            else None
        )
        captures[placeholder.op.name] = variable or read_captured_constant(
            placeholder.op.name, value
        )
    return TraceInterface(
        {tensor.name: get_dtype(tensor) for tensor in traced.inputs[:explicit_count]},
        captures,
        [tensor.name for tensor in traced.outputs],
        [op.name for op in traced.control_outputs],
    )
