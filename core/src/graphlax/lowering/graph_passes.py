"""Prepares a graph for lowering: runs the families' graph passes, and finds unsupported ops."""

from collections.abc import Callable

import attrs

from graphlax.errors import PluginError, UnsupportedOpError
from graphlax.first_party_families import (
    get_distribution_name,
    get_family_by_op,
    get_host_family_by_op,
    make_install_command,
)
from graphlax.graph import Graph, Node, list_functions, map_functions
from graphlax.importers import FeedAnalysis
from graphlax.lowering.graph_pruning import prune_graph
from graphlax.lowering.unsupported_ops import get_exclusion_reason
from graphlax.op_defs import Opaque
from graphlax.registry import CORE_OPS, Registry, get_installed_plugins


def rewrite_and_validate_graph(graph: Graph, registry: Registry, backend: str) -> Graph:
    """Run the graph passes on `graph` and prune it. Raise if an op has no kernel for `backend`."""
    graph = prune_graph(run_passes(graph, registry))
    if missing := find_missing_ops(graph, registry, backend):
        raise UnsupportedOpError(_format_missing_ops(missing, graph, registry))
    return graph


def get_called_functions(node: Node) -> list[Graph]:
    """Return the functions that `node` may call when it runs, which excludes a gradient rule."""
    return [] if node.op == "_CustomGradient" else list_functions(node)


def find_reachable_graphs(graph: Graph) -> list[Graph]:
    """Return `graph` and each function that it calls, directly or indirectly, once each."""
    reached = {graph: None}
    pending = [graph]
    while pending:
        callees = {f: None for node in pending.pop().nodes for f in get_called_functions(node)}
        pending += [function for function in callees if function not in reached]
        reached |= callees
    return list(reached)


def run_passes(graph: Graph, registry: Registry) -> Graph:
    """Apply the passes of `registry` to `graph`, then to each function that the result calls."""
    rewritten: dict[Graph, Graph] = {}

    def rewrite_function(function: Graph) -> Graph:
        if function not in rewritten:
            result = _apply_passes(function, registry)
            rewritten[function] = attrs.evolve(result, nodes=tuple(map(rewrite_node, result.nodes)))
        return rewritten[function]

    def rewrite_node(node: Node) -> Node:
        if definition := registry.definitions.get(node.op):
            attributes = {**definition.defaults, **node.attrs}
            node = attrs.evolve(node, custom_definition=definition, attrs=attributes)
        return map_functions(node, rewrite_function) if get_called_functions(node) else node

    return rewrite_function(graph)


def _apply_passes(graph: Graph, registry: Registry) -> Graph:
    for graph_pass in registry.passes:
        if not graph_pass.ops or any(node.op in graph_pass.ops for node in graph.nodes):
            graph = graph_pass.function(graph)
            if not isinstance(graph, Graph):
                raise PluginError(
                    f"graph pass {graph_pass.function!r} of family {graph_pass.family!r} returned "
                    f"{graph!r}, not a Graph"
                )
    return graph


def find_missing_ops(
    graph: Graph, registry: Registry, backend: str
) -> dict[str, tuple[Node, Graph]]:
    """Map each op without a kernel or a definition to one of its nodes and that node's function."""
    missing: dict[str, tuple[Node, Graph]] = {}
    for function in find_reachable_graphs(graph):
        for node in function.nodes:
            has_kernel = registry.find_kernel(node.op, backend) or _has_host_kernel(node, registry)
            is_supported = has_kernel and node.definition
            if not is_supported and node.op not in CORE_OPS:
                missing.setdefault(node.op, (node, function))
    return dict(sorted(missing.items()))


def _has_host_kernel(node: Node, registry: Registry) -> bool:
    """A host kernel for strings does not replace the compiled kernel of another family."""
    if not (kernel := registry.find_host_kernel(node.op)):
        return False
    is_numeric = not any(isinstance(x, Opaque) for x in (*node.input_dtypes, *node.output_dtypes))
    compiled_family = get_family_by_op().get(node.op)
    return not (
        is_numeric and kernel.family == get_host_family_by_op().get(node.op) != compiled_family
    )


def suggest_feeds(
    graph: Graph, is_bypassed: Callable[[Node], bool], can_feed_strings: bool = True
) -> list[str]:
    """Return the `inputs` of `load` with which no node that `is_bypassed` runs, or else []."""

    def contains_bypassed_node(node: Node) -> bool:
        functions = (
            x for callee in get_called_functions(node) for x in find_reachable_graphs(callee)
        )
        return is_bypassed(node) or any(is_bypassed(x) for f in functions for x in f.nodes)

    if not graph.results:  # An init op, which takes no inputs.
        return []
    return FeedAnalysis(graph, contains_bypassed_node, can_feed_strings).list_input_names()


def _format_missing_ops(
    missing: dict[str, tuple[Node, Graph]], graph: Graph, registry: Registry
) -> str:
    family_by_op = get_family_by_op()
    lines = ["the model needs ops that no installed family has:"]
    for op, (node, function) in missing.items():
        lines.append(
            f"  {op} (node {node.name!r} in {function.name!r}): {_format_remedy(node, registry)}"
        )
    if families := sorted({family_by_op[op] for op in missing if op in family_by_op}):
        lines.append(f"To install them: {make_install_command(families)}")
    third_party_ops = missing.keys() - family_by_op.keys()
    if feeds := suggest_feeds(graph, lambda node: node.op in third_party_ops):
        lines.append(f"To skip the ops that no family has, feed these tensors: inputs={feeds}.")
    for plugin in get_installed_plugins():
        if plugin.error:
            lines.append(f"The plugin {plugin.name!r} failed to load: {plugin.error}")
    return "\n".join(lines)


def _format_remedy(node: Node, registry: Registry) -> str:
    if family := get_family_by_op().get(node.op):
        return f"in {get_distribution_name(family)}"
    if not (family := registry.get_family_by_op().get(node.op)):
        reason = get_exclusion_reason(node.op)
        return reason or "in no first-party family; a plugin can add it"
    if not node.definition:
        return f"family {family!r} has it, but must also call define_op"
    return f"family {family!r} has no kernel for it on the selected backend"
