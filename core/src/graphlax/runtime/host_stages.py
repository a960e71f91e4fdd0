"""Groups the host nodes of a graph, so that as few compiled subgraphs as possible lie between."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from graphlax import errors
from graphlax.first_party_families import (
    get_distribution_name,
    get_host_family_by_op,
    make_install_command,
)
from graphlax.graph import Graph, Node, Tensor, get_node_location
from graphlax.host_values import convert_text_to_array
from graphlax.lowering.graph_passes import get_called_functions
from graphlax.lowering.host_kernels import HostKernelCall
from graphlax.lowering.host_placement import HostPlacement
from graphlax.lowering.lower_graph import PASSIVE_OPS, Environment, evaluate_structural_op
from graphlax.op_defs import Opaque
from graphlax.runtime.graph_breaks import PaddingLevel, Subgraph
from graphlax.values import Text

_Step = tuple[Node, Callable[[list[Any]], Sequence[Any]], Sequence[Tensor]]


class HostStage:
    """Nodes that the host runs in sequence."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], placement: HostPlacement) -> None:
        self._graph, self._steps = graph, list[_Step]()
        self._constants = {Tensor(x.name): _evaluate_constant(x) for x in nodes if x.op == "Const"}
        self.kernel_nodes = [x for x in nodes if placement.registry.find_host_kernel(x.op)]
        for node in (x for x in nodes if x.op not in ("Const", "NoOp")):
            function: Any = functools.partial(evaluate_structural_op, node)
            if kernel := placement.registry.find_host_kernel(node.op):
                try:
                    function = HostKernelCall(kernel, node)
                except errors.Error as error:
                    raise error.set_location(get_node_location(node, graph)) from None
            outputs = [Tensor(node.name, index) for index in range(len(node.output_dtypes))]
            self._steps.append((node, function, outputs))

    def run_nodes(self, environment: Environment) -> None:
        environment.update(self._constants)
        for node, function, outputs in self._steps:
            try:
                results = function([environment[tensor] for tensor in node.inputs])
            except errors.Error as error:
                raise error.set_location(get_node_location(node, self._graph)) from error.__cause__
            environment.update(zip(outputs, results, strict=False))


def _evaluate_constant(node: Node) -> Any:
    value = node.attrs["value"]
    if not isinstance(value, Text):
        return evaluate_structural_op(node, [])[0]
    array = convert_text_to_array(value)
    array.flags.writeable = False
    return array


def partition_host_nodes(
    graph: Graph, host_arguments: Collection[str], placement: HostPlacement, padding: PaddingLevel
) -> list[Subgraph | HostStage]:
    """Return the stages of `graph`, in order. Each stage has its own copy of its constants."""
    host_nodes = placement.find_host_nodes(graph, host_arguments)
    _reject_missing_kernels(graph, host_nodes, placement)
    constants = {node.name: node for node in graph.nodes if node.op == "Const"}
    groups = _group_nodes(graph, host_nodes)
    stages: list[Subgraph | HostStage] = []
    required = list(graph.results)
    for index, nodes in reversed(list(enumerate(groups))):
        inputs = [tensor for node in nodes for tensor in node.inputs]
        used = [*inputs, *graph.results] if index == len(groups) - 1 else inputs
        own_constants = [
            constants[x] for x in dict.fromkeys(t.node for t in used) if x in constants
        ]
        if nodes and nodes[0] not in host_nodes:
            names = {node.name for node in nodes}
            outputs = [tensor for tensor in dict.fromkeys(required) if tensor.node in names]
            stage = Subgraph(graph, [*own_constants, *nodes], outputs, padding=padding)
            stage.precedes_host_nodes = any(
                not isinstance(x, HostStage) or x.kernel_nodes for x in stages
            )
            stages.append(stage)
        elif nodes and get_called_functions(nodes[0]):
            outputs = [Tensor(nodes[0].name, i) for i in range(len(nodes[0].output_dtypes))]
            reason = f"{nodes[0].op} {nodes[0].name!r} contains or takes strings or host ops"
            stage = Subgraph(
                graph, nodes, outputs, graph_break=reason, runs_on_host=True, padding=padding
            )
            stage.precedes_host_nodes = True
            stages += [stage, HostStage(graph, own_constants, placement)]
        else:
            stages.append(HostStage(graph, [*own_constants, *nodes], placement))
        required += inputs
    return stages[::-1]


def _group_nodes(graph: Graph, host_nodes: set[Node]) -> list[list[Node]]:
    """Return groups of compiled nodes, of host kernels, or of one control-flow node, in order.

    The last one is empty. Adds to `host_nodes` the passive nodes that only follow host nodes.
    """
    nodes = [node for node in graph.nodes if node.op != "_Arg"]
    groups: dict[int, list[Node]] = defaultdict(list)
    for node, level in _assign_levels(nodes, host_nodes).items():
        if node.op != "Const":
            groups[level].append(node)
    result: list[list[Node]] = []
    for level in sorted(groups):
        result.append([])
        for node in groups[level]:
            if node in host_nodes and get_called_functions(node):
                result += [[node], []]
            else:
                result[-1].append(node)
    return [*filter(None, result), []]


def _assign_levels(nodes: Sequence[Node], host_nodes: set[Node]) -> Mapping[Node, int]:
    """Give host nodes the earliest even level, and compiled nodes the latest odd one."""
    levels: dict[str, int] = {}
    for node in nodes:
        level = max((levels.get(name, 0) for name in node.predecessors), default=0)
        follows_host = level % 2 == 0 and node.op in PASSIVE_OPS
        if follows_host and not any(
            isinstance(x, Opaque) for x in node.output_dtypes if x is not Opaque.STRING
        ):
            host_nodes.add(node)
        levels[node.name] = level + (level % 2 == (node in host_nodes))
    last_level = max((level for level in levels.values() if level % 2), default=1)
    deadlines: dict[str, int] = {}
    for node in reversed(nodes):
        if node not in host_nodes:
            deadline = min(deadlines.get(node.name, last_level), last_level)
            levels[node.name] = deadline - (deadline % 2 == 0)
        for name in node.predecessors:
            deadlines[name] = min(deadlines.get(name, levels[node.name]), levels[node.name])
    return {node: levels[node.name] for node in nodes}


def _reject_missing_kernels(graph: Graph, host_nodes: set[Node], placement: HostPlacement) -> None:
    missing = {x.op: x for x in graph.nodes if x in host_nodes and not placement.can_run_on_host(x)}
    if not missing:
        return
    family_by_op = get_host_family_by_op()
    lines = ["the model needs ops on strings or tables that no installed family has:"]
    for op, node in sorted(missing.items()):
        family = family_by_op.get(op)
        remedy = f"in {get_distribution_name(family)}" if family else "in no first-party family"
        lines.append(f"  {op} ({get_node_location(node, graph)}): {remedy}")
    if families := sorted({family_by_op[op] for op in missing if op in family_by_op}):
        lines.append(f"To install them: {make_install_command(families)}")
    raise errors.UnsupportedOpError("\n".join(lines))
