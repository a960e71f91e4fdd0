"""Finds the nodes that may write a variable, given the nodes that output its handle."""

import collections
from collections.abc import Callable, Iterable, Iterator

from graphlax.graph import Graph, Node, list_functions
from graphlax.importers.graph_def.captures import is_forwarding_node
from graphlax.importers.graph_def.refs import READ_ONLY_REF_OPS
from graphlax.importers.graph_def.toposort import MERGE_OPS, compute_closure
from graphlax.op_defs import Opaque

# Any other op that takes a handle or a ref is assumed to write it.
READ_ONLY_OPS = {
    *READ_ONLY_REF_OPS,
    *MERGE_OPS,
    *("Identity", "IdentityN", "Switch", "Enter", "Exit", "NextIteration", "_CustomGradient"),
    *("ReadVariableOp", "_ReadVariablesOp", "ResourceGather", "ResourceGatherNd"),
    *("VarIsInitializedOp", "VariableShape", "DisableCopyOnRead"),
    *("LookupTableFind", "LookupTableSize", "LookupTableExport"),
    *("LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2"),
}


def find_variable_writers(handle: str, get_consumers: Callable[[str], Iterable[Node]]) -> list[str]:
    """Return the nodes that may write the variable whose handle or ref the node `handle` outputs.

    `get_consumers` returns the nodes that take an output of the named node as a data input.
    """
    aliases = compute_closure(
        [handle], lambda name: (n.name for n in get_consumers(name) if _has_handle_output(n))
    )
    return [
        n.name for alias in aliases for n in get_consumers(alias) if _may_write_variable(n, alias)
    ]


def may_write_argument(function: Graph, index: int) -> bool:
    """Return whether `function` may write the variable that is its argument `index`."""
    return may_write_handle(function, function.arguments[index])


def may_write_handle(function: Graph, handle: str) -> bool:
    """Return whether `function` may write the variable that its node `handle` outputs."""
    consumers = collections.defaultdict(list)
    for node in function.nodes:
        for name in {tensor.node for tensor in node.inputs}:
            consumers[name].append(node)
    return bool(find_variable_writers(handle, consumers.__getitem__))


def _has_handle_output(node: Node) -> bool:
    outputs = node.definition.outputs if node.definition else ()
    return Opaque.RESOURCE in node.output_dtypes or any(output.is_ref for output in outputs)


def _may_write_variable(node: Node, alias: str) -> bool:
    if node.op in READ_ONLY_OPS:
        return False
    indices = [i for i in _list_handle_indices(node) if node.inputs[i].node == alias]
    if not is_forwarding_node(node):
        return bool(indices)
    functions = list_functions(node)
    offsets = [index - len(node.inputs) for index in indices]
    return any(
        -offset > len(function.arguments) or may_write_argument(function, offset)
        for function in functions
        for offset in offsets
    )


def _list_handle_indices(node: Node) -> Iterator[int]:
    """Yield the indices of the inputs that may be handles or refs."""
    parameters = node.definition.inputs if node.definition else ()
    is_value = [
        not parameter.is_ref and dtype is not Opaque.RESOURCE
        for parameter in parameters
        for dtype in parameter.get_dtypes(node.attrs)
    ]
    return (i for i in range(len(node.inputs)) if i >= len(is_value) or not is_value[i])
