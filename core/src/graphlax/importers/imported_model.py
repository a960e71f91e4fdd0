"""A model that an importer builds as a `Graph`, and its validation."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import jax.numpy as jnp
import numpy as np

from graphlax import limits
from graphlax.errors import Error, LimitError, ModelFormatError
from graphlax.graph import Graph, Node, Tensor, describe_node, map_functions
from graphlax.host_values import convert_to_string_array
from graphlax.importers.arguments import put_on_device
from graphlax.importers.graph_def import tables
from graphlax.importers.graph_def.nodes import make_argument_node
from graphlax.importers.graph_def.toposort import find_reachable_nodes, sort_nodes_topologically
from graphlax.importers.graph_def.validation import check_edges, check_node
from graphlax.importers.pickling.sources import PicklableSource, make_flat_source
from graphlax.model import TensorSpec, Variable
from graphlax.op_defs import Opaque, OpDef
from graphlax.values import Resource


@attrs.frozen(eq=False)
class ImportedModel:
    """The result of `Importer.load`.

    Attributes:
        graph: Its arguments are one for each of `inputs`, then one resource for each of
            `variables`. Its nodes may be in any order, and may omit attributes that have defaults.
        inputs: The name, dtype and shape of each input.
        outputs: The name, dtype and shape of each result of `graph`.
        variables: The initial value of each variable, by name.
        trainable: The names of the trainable variables. By default, those of inexact dtypes.
    """

    graph: Graph
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    variables: Mapping[str, Any] = attrs.field(factory=dict)
    trainable: Collection[str] | None = None


def convert_imported_model(
    imported: ImportedModel, definitions: Mapping[str, OpDef]
) -> PicklableSource:
    """Validate `imported`, and return its source. `definitions` are those of custom ops."""
    graph = _normalize_graph(imported.graph, definitions, {})
    inputs = _normalize_specs(imported.inputs, "inputs")
    outputs = _normalize_specs(imported.outputs, "outputs")
    variables = [_make_variable(imported, name) for name in imported.variables]
    nodes = {node.name: node for node in graph.nodes}
    actual = [str(nodes[name].attrs["T"]) for name in graph.arguments]
    expected = [str(spec.dtype) for spec in inputs] + [str(Opaque.RESOURCE)] * len(variables)
    if actual != expected:
        raise ModelFormatError(
            f"graph.arguments must have the dtypes {expected} (those of `inputs`, then one "
            f"resource per variable), got {actual}"
        )
    if len(graph.results) != len(outputs):
        raise ModelFormatError(
            f"len(outputs) must equal len(graph.results)={len(graph.results)}, got {len(outputs)}"
        )
    graph, table_variables = _convert_tables_to_arguments(graph)
    return make_flat_source(graph.name, graph, inputs, outputs, [*variables, *table_variables])


def _convert_tables_to_arguments(graph: Graph) -> tuple[Graph, list[Variable]]:
    """Return `graph` with an argument for each table that persists between calls, and those."""
    nodes, variables = {node.name: node for node in graph.nodes}, dict[str, Variable]()
    for node in (x for x in graph.nodes if x.op in tables.PERSISTENT_TABLE_OPS):
        if (name := tables.get_table_name(node)) not in variables:
            producers = [tables.find_producer(x, nodes.__getitem__) for x in node.inputs]
            resource = Resource(tables.create_empty_table(node, producers))
            variables[name] = tables.make_table_variable(name, resource)
        nodes[node.name] = Node(node.name, "Identity", (Tensor(name),), {"T": Opaque.RESOURCE})
    arguments = (make_argument_node(name, Opaque.RESOURCE) for name in variables)
    changes: dict[str, Any] = {
        "arguments": (*graph.arguments, *variables),
        "nodes": (*arguments, *nodes.values()),
    }
    return attrs.evolve(graph, **changes), list(variables.values())


def _normalize_specs(specs: Sequence[TensorSpec], parameter: str) -> list[TensorSpec]:
    """Return `specs` with NumPy dtypes, and tuples as shapes."""
    names = [spec.name for spec in specs]
    if len(set(names)) < len(names):
        raise ModelFormatError(f"names in `{parameter}` must be distinct, got {names}")
    return [
        TensorSpec(
            spec.name,
            spec.dtype if isinstance(spec.dtype, Opaque | None) else np.dtype(spec.dtype),
            None if spec.shape is None else tuple(spec.shape),
        )
        for spec in specs
    ]


def _make_variable(imported: ImportedModel, name: str) -> Variable:
    value = np.array(imported.variables[name])  # A copy, since the device array may alias it.
    if value.dtype.kind in "OSU":
        value = convert_to_string_array(imported.variables[name], name)
        return Variable(TensorSpec(name, Opaque.STRING, value.shape), Resource(value), False)
    if not jnp.issubdtype(value.dtype, jnp.number) and value.dtype != np.bool_:
        raise ModelFormatError(
            f"variables[{name!r}] must be numeric or strings, got dtype {value.dtype}"
        )
    is_inexact = jnp.issubdtype(value.dtype, jnp.inexact)
    is_trainable = is_inexact if imported.trainable is None else name in imported.trainable
    spec = TensorSpec(name, value.dtype, value.shape)
    return Variable(spec, Resource(put_on_device(value)), is_trainable)


def _normalize_graph(
    graph: Graph, definitions: Mapping[str, OpDef], cache: dict[Graph, Graph], depth: int = 0
) -> Graph:
    """Return `graph` and its functions pruned, sorted, validated and with default attributes."""
    if graph in cache:
        return cache[graph]
    if depth > limits.MAX_FUNCTION_DEPTH:
        raise LimitError(
            f"function {graph.name!r} has nesting depth {depth}, which exceeds "
            f"MAX_FUNCTION_DEPTH={limits.MAX_FUNCTION_DEPTH}"
        )
    limits.increase_recursion_limit(depth)
    positions: dict[str, int] = {}
    for position, node in enumerate(graph.nodes):
        if positions.setdefault(node.name, position) != position:
            raise ModelFormatError(
                f"node names in graph {graph.name!r} must be unique, got the duplicate "
                f"{node.name!r}"
            )

    @functools.cache
    def normalize_node(name: str) -> Node:
        if name not in positions:
            raise ModelFormatError(
                f"node name must be defined in graph {graph.name!r}, got {name!r}"
            )
        node = graph.nodes[positions[name]]
        node = map_functions(node, lambda x: _normalize_graph(x, definitions, cache, depth + 1))
        node = attrs.evolve(
            node, custom_definition=definitions.get(node.op, node.custom_definition)
        )
        node = attrs.evolve(
            node,
            inputs=tuple(node.inputs),
            attrs={**(node.definition.defaults if node.definition else {}), **node.attrs},
        )
        try:
            if (node.op == "_Arg") != (name in graph.arguments):
                raise ModelFormatError(
                    f"node {name!r} must have op '_Arg' if and only if it is in "
                    f"graph.arguments={graph.arguments}, got op {node.op!r}"
                )
            if depth and node.op in tables.PERSISTENT_TABLE_OPS:
                raise ModelFormatError(
                    f"table {name!r} must be created in the outermost graph, or by an anonymous op"
                )
            check_node(node)
        except Error as error:
            raise error.set_location(describe_node(name, node.op, graph.name)) from None
        return node

    roots = [*graph.arguments, *(tensor.node for tensor in graph.results), *graph.targets]
    nodes = sort_nodes_topologically(
        find_reachable_nodes(roots, normalize_node), positions.__getitem__
    )
    cache[graph] = Graph(
        graph.name, tuple(graph.arguments), tuple(nodes), tuple(graph.results), tuple(graph.targets)
    )
    check_edges(cache[graph])
    return cache[graph]
