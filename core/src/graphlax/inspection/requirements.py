"""The plugins that a model needs, and the ops that run on the host."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import attrs
import jax

from graphlax import first_party_families
from graphlax.graph import Graph, Node
from graphlax.lowering.graph_passes import (
    find_missing_ops,
    find_reachable_graphs,
    get_called_functions,
    suggest_feeds,
)
from graphlax.lowering.host_placement import HostPlacement
from graphlax.lowering.unsupported_ops import get_exclusion_reason
from graphlax.op_defs import Opaque
from graphlax.registry import CORE, CORE_OPS, get_registry, supported_ops


@attrs.frozen
class Requirements:
    """The plugins that a model needs.

    Attributes:
        ops_by_family: The model's ops in each op family, installed or not.
        missing_plugins: The families and the optimization plugins that are not installed.
        install_command: The pip command for `missing_plugins`. If there are none, the command for
            all first-party plugins that the model uses.
        missing_ops: Each op that no family implements, with the name of one of its nodes.
        exclusion_reasons: For each of `missing_ops` that is unsupported by design, the reason.
        bypass_inputs: The `inputs` of `load` with which no missing op runs, if there are any.
        host_ops: The ops that have a node which runs on the host in each call.
    """

    ops_by_family: Mapping[str, Sequence[str]]
    missing_plugins: Sequence[str]
    install_command: str
    missing_ops: Mapping[str, str]
    exclusion_reasons: Mapping[str, str]
    bypass_inputs: Sequence[str]
    host_ops: Sequence[str]


def find_requirements(graphs: Mapping[Graph, Graph]) -> Requirements:
    """Return the requirements of `graphs`, which maps each graph to its result after the passes.

    The first is the model's, and a second is its init op's. The ops before the passes are required
    too, since a pass belongs to the family of the ops that it removes.
    """
    host_nodes = [find_host_nodes(graph) for graph in graphs.values()]
    all_host_nodes = [node for nodes in host_nodes for node in nodes if _needs_kernel(node)]
    ops_by_family = _group_ops_by_family(graphs, all_host_nodes)
    missing_families = sorted(ops_by_family.keys() - _list_installed_families())
    missing_plugins = missing_families + first_party_families.list_missing_optimization_plugins()
    used_plugins = sorted(ops_by_family.keys() & first_party_families.list_family_names())
    used_plugins += first_party_families.OPTIMIZATION_PLUGINS

    installable_ops = {op for family in missing_families for op in ops_by_family[family]}
    missing_nodes = [node for node in all_host_nodes if not _find_host_family(node.op)] + [
        node
        for graph in graphs.values()
        for node, _ in find_missing_ops(graph, get_registry(), jax.default_backend()).values()
    ]
    missing_nodes = [node for node in missing_nodes if node.op not in installable_ops]
    missing_ops = dict(sorted({node.op: node.name for node in missing_nodes}.items()))
    return Requirements(
        ops_by_family,
        missing_plugins,
        first_party_families.make_install_command(missing_plugins or used_plugins),
        missing_ops,
        {op: reason for op in missing_ops if (reason := get_exclusion_reason(op))},
        suggest_feeds(next(iter(graphs.values())), lambda node: node.op in missing_ops),
        sorted({x.op for x in host_nodes[0] if _needs_kernel(x)} - missing_ops.keys()),
    )


def find_host_nodes(graph: Graph) -> set[Node]:
    """Return the nodes of `graph`, and of the functions that the host enters, that run there."""
    placement = HostPlacement(get_registry(), jax.default_backend())
    host_nodes: set[Node] = set()
    pending, visited = [graph], {graph}
    while pending:
        function = pending.pop()
        strings = [
            x.name for x in function.nodes if x.op == "_Arg" and Opaque.STRING in x.output_dtypes
        ]
        nodes = placement.find_host_nodes(function, strings)
        host_nodes |= nodes
        callees = {callee for node in nodes for callee in get_called_functions(node)} - visited
        pending += callees
        visited |= callees
    return host_nodes


def _needs_kernel(node: Node) -> bool:
    return node.op not in CORE_OPS and not get_called_functions(node)


def _find_host_family(op: str) -> str | None:
    kernel = get_registry().find_host_kernel(op)
    return kernel.family if kernel else first_party_families.get_host_family_by_op().get(op)


def _list_installed_families() -> set[str]:
    return {*supported_ops().values(), *(x.family for x in get_registry().kernels.values())}


def _group_ops_by_family(
    graphs: Mapping[Graph, Graph], host_nodes: Collection[Node]
) -> dict[str, list[str]]:
    family_by_op = first_party_families.get_family_by_op() | supported_ops()
    functions = [x for graph in (*graphs, *graphs.values()) for x in find_reachable_graphs(graph)]
    ops = {node.op for function in functions for node in function.nodes}
    pairs = {(family_by_op.get(op), op) for op in ops}
    pairs |= {(_find_host_family(node.op), node.op) for node in host_nodes}
    ops_by_family = defaultdict(list)
    for family, op in sorted((family, op) for family, op in pairs if family and family != CORE):
        ops_by_family[family].append(op)
    return dict(ops_by_family)
