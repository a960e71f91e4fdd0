"""The loops and branches of a graph, as a tree."""

import re
from collections import Counter
from collections.abc import Iterator

import attrs

from graphlax.control_flow import is_conditional, is_loop
from graphlax.graph import Graph, Node
from graphlax.lowering.graph_passes import get_called_functions
from graphlax.registry import CORE_OPS

# These ops compute nothing, so they are not counted.
STRUCTURAL_OPS = CORE_OPS | {"FakeParam", "ReadVariableOp"}
# A TF1 loop or branch has the name of one of its nodes. Users know it by that node's name scope.
TF1_SUFFIX = re.compile(r"(/(LoopCond|Switch\w*|switch_[tf]))?(:.*)?$")
BLOCK_NAMES = {"cond": "condition", "body": "body", "then_branch": "then", "else_branch": "else"}


@attrs.frozen
class ControlFlowTree:
    """A node of the tree. Its `kind` is "block", "loop" or "branch".

    A block is straight-line code, including the functions that it calls. It has `op_counts`, and
    its `children` are its loops and branches. The `children` of those are blocks.
    """

    kind: str
    name: str
    children: list["ControlFlowTree"] = attrs.field(factory=list)
    op_counts: Counter[str] = attrs.field(factory=Counter)


def build_control_flow_tree(graph: Graph, name: str) -> ControlFlowTree:
    """Return the block `name` for `graph`.

    A function is counted only at its first use, so the tree is no larger than the graph.
    """
    visited: set[Graph] = set()

    def iterate_nodes(function: Graph, scope: str) -> Iterator[tuple[Node, str]]:
        """Yield each node, with the name scopes of the calls that lead to it."""
        if function not in visited:
            visited.add(function)
            for node in function.nodes:
                yield node, scope
                if not _get_control_flow_kind(node):
                    inner_scope = scope + node.name[: node.name.rfind("/") + 1]
                    for callee in get_called_functions(node):
                        yield from iterate_nodes(callee, inner_scope)

    def build_block(block_name: str, function: Graph) -> ControlFlowTree:
        block = ControlFlowTree("block", block_name)
        for node, scope in iterate_nodes(function, ""):
            if kind := _get_control_flow_kind(node):
                children = [build_block(*pair) for pair in _list_blocks(node)]
                node_name = scope + TF1_SUFFIX.sub("", node.name)
                block.children.append(ControlFlowTree(kind, node_name, children))
            elif node.op not in STRUCTURAL_OPS:
                block.op_counts[node.op] += 1
        return block

    return build_block(name, graph)


def _get_control_flow_kind(node: Node) -> str | None:
    if is_loop(node) or node.op == "LoopCond":  # LoopCond marks a TF1 loop that is unstructured.
        return "loop"
    return "branch" if is_conditional(node) else None


def _list_blocks(node: Node) -> list[tuple[str, Graph]]:
    """Return the name and the function of each block of the loop or branch `node`."""
    cases = [(f"case {i}", branch) for i, branch in enumerate(node.attrs.get("branches", ()))]
    return cases + [(x, node.attrs[key]) for key, x in BLOCK_NAMES.items() if node.attrs.get(key)]
