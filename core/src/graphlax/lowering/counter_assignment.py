"""Assigns a counter to each seeded node, wherever TensorFlow creates a kernel instance.

TensorFlow inlines calls, branches and loops, so a seeded node has one counter per call path. All
callers of a function that is not inlined share the counters in it.
"""

import functools
from typing import Any

import attrs

from graphlax.graph import Graph, Node
from graphlax.lowering.graph_passes import get_called_functions
from graphlax.lowering.graph_pruning import IS_OPAQUE
from graphlax.lowering.random_state import COUNTER_INDEX, has_seed

# The names of the functions, nodes and attributes that lead to a node.
CallPath = tuple[str | int, ...]


def assign_counters(graph: Graph) -> tuple[Graph, tuple[CallPath, ...]]:
    """Return `graph` with `COUNTER_INDEX` set on its seeded nodes, and the path of each counter.

    A function that contains a seeded node is copied for each call path.
    """
    indices: dict[CallPath, int] = {}

    @functools.cache
    def has_seeded_node(function: Graph) -> bool:
        nodes = function.nodes
        callees = (callee for node in nodes for callee in get_called_functions(node))
        return any(map(has_seed, nodes)) or any(map(has_seeded_node, callees))

    def rewrite_attribute(value: Any, path: CallPath, is_inlined: bool) -> Any:
        if isinstance(value, tuple):
            items = enumerate(value)
            return tuple(rewrite_attribute(item, (*path, i), is_inlined) for i, item in items)
        if isinstance(value, Graph):
            return rewrite_function(value, path if is_inlined else ())
        return value

    def rewrite_node(node: Node, path: CallPath) -> Node:
        changes = {COUNTER_INDEX: indices.setdefault(path, len(indices))} if has_seed(node) else {}
        if any(map(has_seeded_node, get_called_functions(node))):
            is_inlined = not node.attrs.get(IS_OPAQUE)
            for name, value in node.attrs.items():
                changes[name] = rewrite_attribute(value, (*path, name), is_inlined)
        return attrs.evolve(node, attrs={**node.attrs, **changes}) if changes else node

    def rewrite_function(function: Graph, path: CallPath) -> Graph:
        if not has_seeded_node(function):
            return function
        nodes = (rewrite_node(node, (*path, function.name, node.name)) for node in function.nodes)
        return attrs.evolve(function, nodes=tuple(nodes))

    return rewrite_function(graph, ()), tuple(indices)
