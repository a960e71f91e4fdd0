"""Reachability and topological sorting. Both are iterative, so a chain may have any length."""

import heapq
from collections.abc import Callable, Iterable, Mapping

from graphlax.errors import ModelFormatError
from graphlax.graph import Node

MERGE_OPS = ("Merge", "RefMerge")
BACK_EDGE_OPS = ("NextIteration", "RefNextIteration")


def compute_closure(
    roots: Iterable[str], get_neighbors: Callable[[str], Iterable[str]]
) -> list[str]:
    """Return the names reachable from `roots` through `get_neighbors`, including `roots`."""
    visited: dict[str, None] = {}
    pending = list(roots)
    while pending:
        name = pending.pop()
        if name not in visited:
            visited[name] = None
            pending.extend(get_neighbors(name))
    return list(visited)


def find_reachable_nodes(roots: Iterable[str], get_node: Callable[[str], Node]) -> dict[str, Node]:
    """Return the nodes that `roots` depend on, by name. `get_node` is called for no others."""
    names = compute_closure(roots, lambda name: get_node(name).predecessors)
    return {name: get_node(name) for name in names}


def sort_nodes_topologically(
    nodes: Mapping[str, Node], get_position: Callable[[str], int]
) -> list[Node]:
    """Return `nodes` in topological order, with ties broken by `get_position`."""
    in_degrees: dict[str, int] = {}
    successors: dict[str, list[str]] = {name: [] for name in nodes}
    for name, node in nodes.items():
        predecessors = _get_forward_predecessors(node, nodes)
        in_degrees[name] = len(predecessors)
        for predecessor in predecessors:
            successors[predecessor].append(name)

    ready = sorted((get_position(name), name) for name, count in in_degrees.items() if not count)
    order = []
    while ready:
        _, name = heapq.heappop(ready)
        order.append(nodes[name])
        for successor in successors[name]:
            in_degrees[successor] -= 1
            if not in_degrees[successor]:
                heapq.heappush(ready, (get_position(successor), successor))
    if len(order) < len(nodes):
        raise ModelFormatError(
            "graph must be acyclic, got a cycle through node "
            f"{_find_node_on_cycle(nodes, in_degrees)!r}"
        )
    return order


def _get_forward_predecessors(node: Node, nodes: Mapping[str, Node]) -> list[str]:
    if node.op in MERGE_OPS:
        return [name for name in node.predecessors if nodes[name].op not in BACK_EDGE_OPS]
    return node.predecessors


def _find_node_on_cycle(nodes: Mapping[str, Node], in_degrees: Mapping[str, int]) -> str:
    name = next(name for name, count in in_degrees.items() if count)
    seen = set()
    while name not in seen:
        seen.add(name)
        name = next(
            predecessor
            for predecessor in _get_forward_predecessors(nodes[name], nodes)
            if in_degrees[predecessor]
        )
    return name
