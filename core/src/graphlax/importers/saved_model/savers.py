"""Finds the checkpoint keys, variable collections and init op of a TF1 graph.

This works on NodeDefs, since the savers are not part of the compiled graph.
"""

import collections
import functools
from collections.abc import Iterator

import numpy as np

from graphlax.errors import ModelFormatError
from graphlax.importers.graph_def.bodies import Body, parse_tensor_name
from graphlax.importers.graph_def.schemas import Proto
from graphlax.importers.graph_def.tables import TABLE_IMPORT_OPS
from graphlax.importers.saved_model.node_index import NodeIndex
from graphlax.importers.saved_model.protos import parse_binary_message
from graphlax.values import Text

ASSIGN_OPS = ("Assign", "AssignVariableOp", *TABLE_IMPORT_OPS)
# In order of precedence, which is lower than that of INIT_SIGNATURE.
INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
INIT_SIGNATURE = "__saved_model_init_op"


class Savers:
    def __init__(self, meta: Proto, body: Body) -> None:
        self._meta = meta
        self._body = body
        self._index = NodeIndex(body.protos)
        self._collections: dict[str, dict[str, str]] = {}

    def list_checkpoint_entries(self, variable: str) -> Iterator[tuple[str, str]]:
        """Yield the key and slice spec of `variable` in each Saver, the MetaGraph's own first."""
        for assignment in self._list_assignments(variable):
            if entry := self._find_restored_entry(assignment.input[1]):
                yield entry

    def list_table_entries(self, table: str) -> Iterator[list[str]]:
        """Yield the checkpoint keys of the keys and values of the node `table` in each Saver."""
        for assignment in self._list_assignments(table):
            entries = map(self._find_restored_entry, assignment.input[1:3])
            if len(keys := [entry[0] for entry in entries if entry]) == 2:
                yield keys

    def _list_assignments(self, name: str) -> list[Proto]:
        assignments = self._assignments.get(name, [])
        return sorted(assignments, key=lambda node: node.name not in self._restore_nodes)

    def _find_restored_entry(self, reference: str) -> tuple[str, str] | None:
        """Return the key and slice spec of the tensor `reference`, if a Restore op outputs it."""
        name, output = self._index.resolve_identity_chain(reference)
        restore = self._body.protos.get(name)
        if not restore or not restore.op.startswith("Restore"):
            return None
        keys, slice_specs = self._read_string_input(restore, 1), self._read_string_input(restore, 2)
        if output >= len(keys):
            return None
        slice_spec = slice_specs[output] if output < len(slice_specs) else b""
        return keys[output].decode(errors="replace"), slice_spec.decode(errors="replace")

    def read_collection(self, name: str) -> dict[str, str]:
        """Map each variable of the collection `name` to the name of its initializer."""
        if name not in self._collections:
            stored = self._meta.collection_def.get(name)
            raw = stored.bytes_list.value if stored else []
            self._collections[name] = {
                parse_tensor_name(variable.variable_name).node: variable.initializer_name
                for variable in (parse_binary_message(data, "VariableDef") for data in raw)
            }
        return self._collections[name]

    @functools.cached_property
    def init_op(self) -> str | None:
        """The name of the one node that TensorFlow runs after restoring the checkpoint."""
        signature = self._meta.signature_def.get(INIT_SIGNATURE)
        candidates = [[info.name for info in signature.outputs.values()] if signature else []]
        stored = filter(None, map(self._meta.collection_def.get, INIT_COLLECTIONS))
        candidates += [list(collection.node_list.value) for collection in stored]
        if (names := next(filter(None, candidates), None)) is None:
            return None
        if len(names) > 1 or parse_tensor_name(names[0]).node not in self._body.protos:
            raise ModelFormatError(f"the init op must be one node of the graph, got {names}")
        return parse_tensor_name(names[0]).node

    @functools.cached_property
    def init_nodes(self) -> set[str]:
        """The init op and all nodes that it depends on."""
        return self._index.find_ancestors([self.init_op] if self.init_op else [])

    @functools.cached_property
    def _assignments(self) -> dict[str, list[Proto]]:
        assignments_by_variable = collections.defaultdict(list)
        for node in self._body.protos.values():
            if node.op in ASSIGN_OPS and len(node.input) > 1:
                assignments_by_variable[parse_tensor_name(node.input[0]).node].append(node)
        return assignments_by_variable

    @functools.cached_property
    def _restore_nodes(self) -> set[str]:
        return self._index.find_ancestors([self._meta.saver_def.restore_op_name])

    def _read_constant(self, reference: str) -> np.ndarray | Text | None:
        node = self._body.protos.get(self._index.resolve_identity_chain(reference).node)
        return (
            self._body.get_unconnected_node(node.name).attrs["value"]
            if node and node.op == "Const"
            else None
        )

    def _read_string_input(self, node: Proto, index: int) -> tuple[bytes, ...]:
        value = self._read_constant(node.input[index]) if index < len(node.input) else None
        return value.items if isinstance(value, Text) else ()
