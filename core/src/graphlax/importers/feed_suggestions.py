"""Finds the tensors to feed in order to bypass some of a graph's nodes."""

from collections.abc import Callable, Collection, Iterable

from graphlax.graph import Graph, Node, Tensor
from graphlax.importers.graph_def.toposort import compute_closure
from graphlax.op_defs import Opaque

NodePredicate = Callable[[Node], bool]


class FeedAnalysis:
    """The feeds with which no node of `graph` that `is_bypassed` runs.

    A feed is numeric, or a string if `can_feed_strings`, and is outside TF1 loops and branches.
    """

    def __init__(
        self, graph: Graph, is_bypassed: NodePredicate, can_feed_strings: bool = True
    ) -> None:
        self._graph, self._nodes = graph, {node.name: node for node in graph.nodes}
        self._can_feed_strings = can_feed_strings
        self._nested_nodes = _find_nested_nodes(graph.nodes)
        dependents: dict[str, list[str]] = {name: [] for name in self._nodes}
        for node in graph.nodes:
            unfeedable = (tensor.node for tensor in node.inputs if not self._can_feed(tensor))
            for name in *unfeedable, *node.control_inputs:
                dependents[name].append(node.name)
        bypassed = (node.name for node in graph.nodes if is_bypassed(node))
        # The nodes that no feed can make runnable.
        self._blocked = set(compute_closure(bypassed, dependents.__getitem__))
        self._roots = [*(tensor.node for tensor in graph.results), *graph.targets]
        required = set(compute_closure(self._filter_runnable(self._roots), self._list_predecessors))
        self._required = [node for node in graph.nodes if node.name in required]

    def list_intermediate_feeds(self) -> list[Tensor]:
        """Return the feeds for those results and targets that can run."""
        inputs = (tensor for node in self._required for tensor in node.inputs)
        return list(dict.fromkeys(tensor for tensor in inputs if tensor.node in self._blocked))

    def list_input_names(self) -> list[str]:
        """Return the `inputs` of `load` with which all of the graph runs, or [] if none exist."""
        feeds = self.list_intermediate_feeds()
        if not feeds or not self._blocked.isdisjoint(map(self._skip_identities, self._roots)):
            return []
        arguments = [x for x in self._required if x.op == "_Arg" and _is_input(x)]
        return [*map(str, feeds), *(x.name if ":" in x.name else f"{x.name}:0" for x in arguments)]

    def _can_feed(self, tensor: Tensor) -> bool:
        # An op without a definition has no dtypes. An importer or a pass made a name with a colon.
        dtypes = self._nodes[tensor.node].output_dtypes[tensor.output :]
        if tensor.node in self._nested_nodes or ":" in tensor.node:
            return False
        if dtypes and isinstance(dtypes[0], Opaque):
            return dtypes[0] is Opaque.STRING and self._can_feed_strings
        return True

    def _filter_runnable(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self._blocked]

    def _list_predecessors(self, name: str) -> list[str]:
        return self._filter_runnable(self._nodes[name].predecessors)

    def _skip_identities(self, name: str) -> str:
        while name not in self._blocked and self._nodes[name].op == "Identity":
            name = self._nodes[name].inputs[0].node
        return name


def _is_input(argument: Node) -> bool:
    """Return whether `argument` is a fed tensor, and not a variable or a table."""
    return Opaque.RESOURCE not in argument.output_dtypes


def _find_nested_nodes(nodes: Collection[Node]) -> set[str]:
    """Return the nodes inside TF1 loops and branches. `nodes` are in topological order."""
    ops = {node.name: node.op.removeprefix("Ref") for node in nodes}
    depths: dict[str, int] = {}
    for node in nodes:
        op, input_ops = ops[node.name], {ops[tensor.node] for tensor in node.inputs}
        is_entry = op == "Enter" or (op == "Switch" and "LoopCond" not in input_ops)
        is_exit = op == "Exit" or (op == "Merge" and "Enter" not in input_ops)
        depth = max((depths.get(name, 0) for name in node.predecessors), default=0)
        depths[node.name] = depth + is_entry - is_exit
    return {name for name, depth in depths.items() if depth > 0}
