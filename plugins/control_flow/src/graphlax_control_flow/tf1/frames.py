"""Assigns each node to the frame of the loop that contains it."""

import collections
import graphlib
import heapq
from collections.abc import Container, Iterable, Mapping, Sequence

import attrs

from graphlax import ModelFormatError, Node, Tensor

# The names of the frames that contain a node, outermost first.
FramePath = tuple[str, ...]


@attrs.frozen(eq=False)
class LoopVariable:
    """The three nodes that pass one value between iterations."""

    enter: Node
    merge: Node
    next_iteration: Node


@attrs.frozen(eq=False)
class Frame:
    """One loop. Its Exits are among its `members`; its Enters run in the enclosing frame."""

    name: str
    members: Sequence["Node | Frame"]
    enters: Sequence[Node]
    variables: Sequence[LoopVariable]

    def find_nodes(self, op: str) -> list[Node]:
        return [node for node in self.members if isinstance(node, Node) and node.op == op]


def make_format_error(problem: str) -> ModelFormatError:
    return ModelFormatError(f"malformed control flow: {problem}")


class CycleError(ModelFormatError):
    def __init__(self, names: Sequence[str]) -> None:
        problem = f"node {names[0]!r} depends on itself through a cycle of length {len(set(names))}"
        super().__init__(make_format_error(problem).message)
        self.names = frozenset(names)


def build_frame_tree(nodes: Sequence[Node], results: Iterable[Tensor]) -> list[Node | Frame]:
    """Return the outermost nodes and frames of `nodes`, in topological order."""
    nesting = FrameNesting(nodes)
    for tensor in results:
        if path := nesting.get_output_path(tensor.node):
            raise make_format_error(
                f"output {str(tensor)!r} must be outside every loop, but is inside the loop "
                f"{path[-1]!r}"
            )
    while True:
        try:
            return nesting.sort_members(list(nesting.nodes), depth=0)
        except CycleError as cycle:
            if not (replacement := _make_cycle_breaking_node(nesting.nodes, cycle.names)):
                raise
            nesting = FrameNesting(list({**nesting.nodes, replacement.name: replacement}.values()))


def _make_cycle_breaking_node(nodes: Mapping[str, Node], cycle: Container[str]) -> Node | None:
    """Return a replacement node that removes a loop's dependency on its own result, or None.

    A gradient adds a counter and stack pushes to the forward loop. Under `control_dependencies`
    they inherit its control inputs, such as the loss, which only the backward loop needs.
    """
    enters = [node for node in nodes.values() if node.op == "Enter"]
    cyclic_enter = next((node for node in reversed(enters) if node.name in cycle), None)
    if cyclic_enter is None:
        return None
    first = next(
        node for node in enters if node.attrs["frame_name"] == cyclic_enter.attrs["frame_name"]
    )
    source = nodes[cyclic_enter.inputs[0].node]
    if first is cyclic_enter:
        return None
    if source.op == "Const" and source.name in cycle:
        return attrs.evolve(source, control_inputs=tuple(first.predecessors))
    if _has_only_control_uses(cyclic_enter, nodes):
        return attrs.evolve(first, name=cyclic_enter.name)
    return None


def _has_only_control_uses(node: Node, nodes: Mapping[str, Node]) -> bool:
    users = (user for user in nodes.values() if Tensor(node.name) in user.inputs)
    return all(user.op == "Identity" and _has_only_control_uses(user, nodes) for user in users)


class FrameNesting:
    """Infers the frame in which each node runs, and stores it in `paths`."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = {node.name: node for node in nodes}
        self.dependencies = {node.name: self._get_forward_predecessors(node) for node in nodes}
        self.paths: dict[str, FramePath] = {}
        for name in _sort_names_topologically(self.dependencies):
            self.paths[name] = self._infer_frame_path(name, self.dependencies[name])
        for node in nodes:
            if node.op == "Merge":  # Validate it again, including its back edge.
                self._infer_frame_path(node.name, node.predecessors)

    def get_output_path(self, name: str) -> FramePath:
        node, path = self.nodes[name], self.paths[name]
        if node.op == "Enter":
            return (*path, node.attrs["frame_name"])
        return path[:-1] if node.op == "Exit" else path

    def sort_members(self, names: Sequence[str], depth: int) -> list[Node | Frame]:
        """Sort the nodes `names` of a frame at `depth`, with each inner loop as one member."""
        loops = {name: self.paths[name][depth] for name in names if self.paths[name][depth:]}
        first_nodes = {loop: name for name, loop in reversed(loops.items())}
        representatives = {name: first_nodes[loop] for name, loop in loops.items()}
        groups = collections.defaultdict(list)
        for name in names:
            groups[representatives.get(name, name)].append(name)
        dependencies = {
            representative: {
                representatives.get(n, n) for name in group for n in self.dependencies[name]
            }
            - {representative}
            for representative, group in groups.items()
        }
        return [
            self._build_frame(groups[name], depth + 1)
            if name in representatives
            else self.nodes[name]
            for name in _sort_names_topologically(dependencies)
        ]

    def _get_forward_predecessors(self, node: Node) -> list[str]:
        names = node.predecessors
        forward = [name for name in names if self.nodes[name].op != "NextIteration"]
        if len(forward) < len(names) and node.op != "Merge":
            raise make_format_error(
                f"node {node.name!r} consumes a NextIteration, so it must be a Merge, "
                f"got op {node.op!r}"
            )
        return forward

    def _infer_frame_path(self, name: str, dependencies: Iterable[str]) -> FramePath:
        path, *others = sorted(set(map(self.get_output_path, dependencies))) or [()]
        if others:
            frames = " and ".join(repr(p[-1]) if p else "no loop" for p in (path, others[0]))
            raise make_format_error(
                f"the inputs of node {name!r} must be in one frame, got different frames: {frames}"
            )
        if not path and self.nodes[name].op in ("Exit", "NextIteration"):
            raise make_format_error(
                f"{self.nodes[name].op} node {name!r} is not inside a loop: its inputs "
                f"{list(map(str, self.nodes[name].inputs))} must be in the frame of an Enter node"
            )
        return path

    def _build_frame(self, names: Sequence[str], depth: int) -> Frame:
        direct_nodes = [self.nodes[name] for name in names if len(self.paths[name]) == depth]
        dependencies = dict.fromkeys(
            dependency for node in direct_nodes for dependency in self.dependencies[node.name]
        )
        enters = [self.nodes[name] for name in dependencies if len(self.paths[name]) < depth]
        merges = [
            node for node in direct_nodes if self.dependencies[node.name] != node.predecessors
        ]
        variables = [self._build_loop_variable(merge) for merge in merges]
        return Frame(
            self.paths[names[0]][depth - 1], self.sort_members(names, depth), enters, variables
        )

    def _build_loop_variable(self, merge: Node) -> LoopVariable:
        inputs = sorted((self.nodes[tensor.node] for tensor in merge.inputs), key=lambda n: n.op)
        if [node.op for node in inputs] != ["Enter", "NextIteration"]:
            raise make_format_error(
                f"the inputs of Merge node {merge.name!r} must be one Enter and one "
                f"NextIteration, got {[node.op for node in inputs]}"
            )
        enter, next_iteration = inputs
        return LoopVariable(enter, merge, next_iteration)


def _sort_names_topologically(dependencies: Mapping[str, Iterable[str]]) -> list[str]:
    """Return the keys of `dependencies` in topological order, with ties in their original order."""
    names = list(dependencies)
    indices = {name: index for index, name in enumerate(names)}
    sorter = graphlib.TopologicalSorter(
        {indices[name]: [indices[n] for n in dependencies[name] if n in indices] for name in names}
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise CycleError([names[index] for index in error.args[1]]) from None
    order: list[str] = []
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        index = heapq.heappop(ready)
        sorter.done(index)
        order.append(names[index])
    return order
