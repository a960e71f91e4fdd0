"""The part of a TF1 init op that determines the values of the variables and tables in use."""

import collections
import functools
from collections.abc import Collection, Hashable, Iterable

import attrs

from graphlax.graph import Graph, list_functions
from graphlax.importers.graph_def import tables
from graphlax.importers.graph_def.bodies import REQUIRED_FEED_OPS, Body, parse_tensor_name
from graphlax.importers.graph_def.tensors import read_dtype
from graphlax.importers.graph_def.toposort import MERGE_OPS, compute_closure
from graphlax.importers.graph_def.variable_writes import find_variable_writers
from graphlax.importers.graph_def.variables import VARIABLE_OPS, ModelBody
from graphlax.importers.saved_model.model_file import ModelFile
from graphlax.importers.saved_model.node_index import NodeIndex
from graphlax.op_defs import Opaque

# A TF1 loop or conditional is well-formed only if complete, so it needs its Merge and Exit nodes.
CONTROL_FLOW_STARTS = ("Switch", "RefSwitch", "Enter", "RefEnter")
CONTROL_FLOW_ENDS = (*MERGE_OPS, "Exit", "RefExit")


def read_init_op(file: ModelFile, body: ModelBody, keys: Collection[Hashable]) -> Graph | None:
    """Return a graph with the init op's effects on the variables `keys`, or None if it has none."""
    index = NodeIndex(file.top_level_body.protos)
    roots = _list_init_roots(file, index)
    analysis = _InitAnalysis(file, index, index.find_ancestors(roots))
    writers = [name for key in keys for name in analysis.list_writers(key)]
    if not writers:
        return None
    required = set(compute_closure(writers, analysis.list_dependencies))

    def find_nearest_required_nodes(names: Iterable[str]) -> tuple[str, ...]:
        reached = compute_closure(
            names, lambda x: () if x in required else index.list_predecessors(x)
        )
        return tuple(sorted(required.intersection(reached), key=body.get_position))

    for name in sorted(required, key=body.get_position):
        node = body.get_node(name)
        if not required.issuperset(node.control_inputs):
            body.add_node(
                attrs.evolve(node, control_inputs=find_nearest_required_nodes(node.control_inputs))
            )
    return body.build_graph([], find_nearest_required_nodes(roots))


def _list_init_roots(file: ModelFile, index: NodeIndex) -> list[str]:
    """Return the init op, and the initializer of each local variable that it does not use.

    A graph without an init op has the initializers of its static tables instead.
    """
    roots = [file.savers.init_op] if file.savers.init_op else _list_table_initializers(index)
    for variable, initializer in file.savers.read_collection("local_variables").items():
        ancestors = index.find_ancestors([initializer])
        needs_feed = any(index.protos[name].op in REQUIRED_FEED_OPS for name in ancestors)
        if ancestors and not needs_feed and variable not in file.savers.init_nodes:
            roots.append(parse_tensor_name(initializer).node)
    return roots


def _list_table_initializers(index: NodeIndex) -> list[str]:
    """Return the nodes that initialize a static table, except those that require a feed."""

    def is_initializer(name: str) -> bool:
        op = index.protos[name].op
        if not op.startswith("InitializeTable") and op not in tables.TABLE_IMPORT_OPS:
            return False
        handles = index.list_data_inputs(name)[:1]
        ops = {index.protos[ancestor].op for ancestor in index.find_ancestors([name])}
        is_static = any(index.protos[x].op in tables.STATIC_TABLE_OPS for x in handles)
        return is_static and ops.isdisjoint(REQUIRED_FEED_OPS)

    return list(filter(is_initializer, index.protos))


def _has_tables_in_functions(file: ModelFile) -> bool:
    nodes = (node for function in file.library.functions.values() for node in function.node_def)
    return any(node.op in tables.PERSISTENT_TABLE_OPS for node in nodes)


class _InitAnalysis:
    """The dependencies among `names`, which are the nodes that initialization would run."""

    def __init__(self, file: ModelFile, index: NodeIndex, names: Collection[str]) -> None:
        self._index, self._body = index, Body(file.node_defs)
        self._ops = {name: index.protos[name].op for name in names}
        self._consumers = collections.defaultdict(list)
        self._keys: dict[str, Hashable] = {}
        self._handles = collections.defaultdict(list)
        for name, op in self._ops.items():
            for producer in index.list_data_inputs(name):
                self._consumers[producer].append(name)
            if op in VARIABLE_OPS:
                self._keys[name] = file.weights.get_node_key(self._body.get_unconnected_node(name))
            elif op in tables.PERSISTENT_TABLE_OPS:
                self._keys[name] = tables.get_table_name(self._body.get_unconnected_node(name))
        for name, key in self._keys.items():
            self._handles[key].append(name)
        # The keys of the tables that the functions of each node create.
        self._captured_keys: dict[str, list[str]] = collections.defaultdict(list)
        if _has_tables_in_functions(file):
            for name in self._ops:
                self._add_captured_tables(name)

    def _add_captured_tables(self, name: str) -> None:
        for function in list_functions(self._body.get_unconnected_node(name)):
            for handle, capture in self._body.library.captures.get(function, {}).items():
                if capture.variable and capture.variable.is_table:
                    self._captured_keys[name].append(capture.variable.name)
                    self._consumers[handle].append(name)
                    if handle not in (handles := self._handles[capture.variable.name]):
                        handles.append(handle)

    def list_writers(self, key: Hashable) -> list[str]:
        return [
            writer
            for handle in self._handles[key]
            for writer in find_variable_writers(
                handle, lambda x: map(self._body.get_node, self._consumers[x])
            )
        ]

    def list_dependencies(self, name: str) -> list[str]:
        """Return the nodes that must run if the node `name` does."""
        if name in self._keys:
            return self.list_writers(self._keys[name])
        predecessors = self._index.list_predecessors(name)
        return [
            *self._index.list_data_inputs(name),
            *(x for key in self._captured_keys.get(name, ()) for x in self.list_writers(key)),
            *(other for other in predecessors if other not in self._table_and_asset_dependents),
            *(self._merge_and_exit_nodes if self._ops[name] in CONTROL_FLOW_STARTS else ()),
        ]

    @functools.cached_property
    def _merge_and_exit_nodes(self) -> list[str]:
        return [name for name, op in self._ops.items() if op in CONTROL_FLOW_ENDS]

    @functools.cached_property
    def _table_and_asset_dependents(self) -> set[str]:
        """A control dependency on one of these affects only the order, so it need not run."""
        sources = [name for name in self._ops if self._is_table_or_asset(name)]
        return set(compute_closure(sources, self._consumers.__getitem__))

    def _is_table_or_asset(self, name: str) -> bool:
        proto = self._index.protos[name]
        if proto.op in VARIABLE_OPS:
            return "dtype" in proto.attr and read_dtype(proto.attr["dtype"].type) is Opaque.STRING
        return "HashTable" in proto.op or name in self._captured_keys
