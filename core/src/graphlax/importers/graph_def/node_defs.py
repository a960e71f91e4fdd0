"""Indexes the NodeDefs of a GraphDef or FunctionDef, and converts each without its inputs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from graphlax.errors import Error, ModelFormatError
from graphlax.graph import Node, describe_node
from graphlax.importers.graph_def.nodes import make_call_node
from graphlax.importers.graph_def.schemas import Proto
from graphlax.importers.graph_def.validation import check_node
from graphlax.op_defs import get_standard_op

if TYPE_CHECKING:
    from graphlax.importers.graph_def.library import Library


class NodeDefs:
    """NodeDefs by name. All subgraphs of one GraphDef share an instance, and so its constants."""

    def __init__(self, name: str, protos: Iterable[Proto], library: Library) -> None:
        self.name = name
        self.library = library
        self.protos: dict[str, Proto] = {}
        self._duplicate_names: set[str] = set()
        for proto in protos:
            if self.protos.setdefault(proto.name, proto) is not proto:
                self._duplicate_names.add(proto.name)
        self._positions = {name: index for index, name in enumerate(self.protos)}
        self.constants: dict[str, Node] = {}

    def get_position(self, name: str) -> int:
        """Return the index of the node `name` in the file.

        A synthesized node has index -1, unless it is named `node:...` after a node of the file.
        """
        return self._positions.get(name.partition(":")[0], -1)

    def format_location(self, name: str) -> str:
        return describe_node(name, self.protos[name].op, self.name)

    def read_node(self, name: str) -> Node:
        if name in self.constants:
            return self.constants[name]
        if name not in self.protos:
            raise ModelFormatError(
                f"node name must be defined in graph {self.name!r}, got {name!r}"
            )
        try:
            node = self._read_node_def(self.protos[name])
        except Error as error:
            raise error.set_location(self.format_location(name)) from None
        if node.op == "Const":
            self.constants[name] = node
        return node

    def _read_node_def(self, proto: Proto) -> Node:
        name, op, library = proto.name, proto.op, self.library
        if name in self._duplicate_names:
            raise ModelFormatError(
                f"node names in graph {self.name!r} must be unique, got the duplicate {name!r}"
            )
        if op in library.functions:
            return make_call_node(name, library.get_function(op, is_called_as_op=True))
        stored = proto.attr
        attributes = {key: library.read_attribute(stored[key]) for key in stored if key[:1] != "_"}
        if op == "PlaceholderWithDefault":
            op, attributes = "Identity", {"T": attributes.get("dtype")}
        custom = library.get_custom_definition(op)
        if definition := custom or get_standard_op(op):
            attributes = {**definition.defaults, **attributes}
        node = Node(name, op, attrs=attributes, custom_definition=custom)
        check_node(node)
        return node
