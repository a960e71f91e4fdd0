"""The nodes that create lookup tables. A table that outlives a call is a variable of the model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphlax.errors import UnsupportedOpError
from graphlax.graph import Node, Tensor
from graphlax.host_values import convert_text_to_array
from graphlax.model import TensorSpec, Variable
from graphlax.op_defs import Opaque
from graphlax.tables.host_table import HostTable
from graphlax.values import Resource, Text

STATIC_TABLE_OPS = ("HashTable", "HashTableV2")
# Each execution of one of these outputs the same table.
PERSISTENT_TABLE_OPS = (
    *STATIC_TABLE_OPS,
    *("MutableHashTable", "MutableHashTableOfTensors", "MutableDenseHashTable"),
    *("MutableHashTableV2", "MutableHashTableOfTensorsV2", "MutableDenseHashTableV2"),
)
ANONYMOUS_TABLE_OPS = (
    *("AnonymousHashTable", "AnonymousMutableHashTable"),
    *("AnonymousMutableHashTableOfTensors", "AnonymousMutableDenseHashTable"),
)
TABLE_IMPORT_OPS = ("LookupTableImport", "LookupTableImportV2")
TEXT_FILE_INITIALIZER_OPS = ("InitializeTableFromTextFile", "InitializeTableFromTextFileV2")

# Takes the name of a table, its node and its empty contents. Returns the variable that contains it.
TableResolver = Callable[[str, Node, HostTable], Variable]


def get_shared_name(node: Node) -> str:
    """Return the name under which TensorFlow shares the table of `node`, or "" if it is private."""
    default = node.name if node.attrs.get("use_node_name_sharing") else ""
    return str(node.attrs.get("shared_name") or default)


def get_table_name(node: Node, function: str = "") -> str:
    """Return a variable name that is equal for nodes that output one table.

    `function` contains `node`, unless that is in the outermost graph. No other variable's name has
    such a prefix.
    """
    if shared_name := get_shared_name(node):
        return ":".join(filter(None, ["table", str(node.attrs["container"]), shared_name]))
    return f"table::{function}:{node.name}"


def create_empty_table(node: Node, producers: Sequence[Node | None]) -> HostTable:
    """Return the table that `node` creates. `producers` are the nodes that output its inputs."""
    values: list[Any] = []
    for producer in producers:
        if producer is None or producer.op != "Const":
            raise UnsupportedOpError(
                f"empty_key and deleted_key of table {node.name!r} must be constants, got "
                f"{f'an output of op {producer.op!r}' if producer else 'an argument'}"
            )
        value = producer.attrs["value"]
        values.append(convert_text_to_array(value) if isinstance(value, Text) else np.array(value))
    assert node.definition is not None
    if len(values) != len(node.definition.inputs):
        raise UnsupportedOpError(
            f"op {node.op!r} requires {len(node.definition.inputs)} inputs, got {len(values)}"
        )
    return HostTable.from_op(node.op, node.attrs, values)


def find_producer(tensor: Tensor, get_node: Callable[[str], Node]) -> Node:
    """Return the node that outputs `tensor`, before any Identity nodes."""
    node, seen = get_node(tensor.node), set()
    while node.op == "Identity" and node.inputs and node.name not in seen:
        seen.add(node.name)
        node = get_node(node.inputs[0].node)
    return node


def make_table_variable(name: str, resource: Resource) -> Variable:
    return Variable(TensorSpec(name, Opaque.RESOURCE, ()), resource, trainable=False)
