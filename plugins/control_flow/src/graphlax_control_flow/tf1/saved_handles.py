"""Rewrites the handles that a loop pushes onto stacks for its gradient.

A stack stores a copy of the resource, but all pops of one TensorArray must share its gradient array
and observe its final size. So a handle from outside the loop bypasses the stacks. One created
inside is saved once at the end of each iteration, and restored once at the start of the backward
iteration.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from graphlax import Node, Opaque, Tensor
from graphlax_control_flow.tf1.frames import FrameNesting, FramePath
from graphlax_control_flow.tf1.liveness import ALWAYS_ALIVE

PUSH_OPS, POP_OPS = ("StackPush", "StackPushV2"), ("StackPop", "StackPopV2")
ALIAS_OPS = frozenset({"Identity", "RefIdentity", "Switch", "Enter"})
# The handles of these ops are strings.
LEGACY_ARRAY_OPS = ("TensorArray", "TensorArrayV2")
_HANDLE_ATTRS = {"T": Opaque.RESOURCE}


class _StackSave(NamedTuple):
    stack: Tensor
    push: Node
    pop: Node


def share_saved_handles(nodes: Sequence[Node]) -> Sequence[Node]:
    if not any(node.op in PUSH_OPS and isinstance(node.attrs["T"], Opaque) for node in nodes):
        return nodes
    rewriter = _HandleRewriter(nodes)
    for node in nodes:
        for index, dtype in enumerate(node.output_dtypes):
            if dtype is Opaque.RESOURCE or node.op in LEGACY_ARRAY_OPS:
                rewriter.share_handle(Tensor(node.name, index))
    return list(rewriter.nodes.values())


class _HandleRewriter:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = {node.name: node for node in nodes}
        self.nesting = FrameNesting(nodes)
        self.origins: dict[str, Tensor] = {}
        # The consumers of each tensor, including those of its aliases.
        self.users: dict[Tensor, list[Node]] = collections.defaultdict(list)
        # For each loop, one of its Exits, and a tensor that is alive in each iteration of its body.
        self.exits: dict[FramePath, str] = {}
        self.pivots: dict[FramePath, Tensor] = {}
        for node in nodes:
            path = self.nesting.paths[node.name]
            if node.op == "Exit":
                self.exits[path] = node.name
            if node.op == "Switch" and self.nodes[node.inputs[1].node].op == "LoopCond":
                self.pivots[path] = Tensor(node.name, 1)
            if node.op in ALIAS_OPS:
                self.origins[node.name] = self._get_origin(node.inputs[0])
            else:
                for tensor in node.inputs:
                    self.users[self._get_origin(tensor)].append(node)

    def share_handle(self, handle: Tensor) -> None:
        handle_path = self.nesting.get_output_path(handle.node)
        # For each frame that pops the handle, the tensor that replaces it there.
        restored: dict[FramePath, Tensor] = {}
        for save in self._find_stack_saves(handle):
            if len(handle_path) <= len(self.nesting.get_output_path(save.stack.node)):
                self._bypass_stack(save, handle, handle_path)
                continue
            frame = self.nesting.paths[save.pop.name][: len(handle_path)]
            if handle_path in self.pivots and frame in self.pivots:
                if frame not in restored:
                    self._add_per_iteration_push(save, handle, handle_path)
                    restored[frame] = self._add_per_iteration_pop(save, frame)
                self._bypass_stack(save, restored[frame], frame)

    def _find_stack_saves(self, handle: Tensor) -> Iterator[_StackSave]:
        """Yield the stacks that save `handle` for a gradient: those with one push and one pop."""
        for push in self.users[handle]:
            if push.op in PUSH_OPS and self._get_origin(push.inputs[1]) == handle:
                stack = self._get_origin(push.inputs[0])
                pushes = [node for node in self.users[stack] if node.op in PUSH_OPS]
                pops = [node for node in self.users[stack] if node.op in POP_OPS]
                if len(pushes) == len(pops) == 1:
                    yield _StackSave(stack, push, pops[0])

    def _add_per_iteration_push(
        self, save: _StackSave, handle: Tensor, handle_path: FramePath
    ) -> None:
        name = f"{save.push.name}:shared"
        uses = tuple(self._get_frame_member(user, handle_path) for user in self.users[handle])
        inputs = handle, self.pivots[handle_path]
        value = self._add_node(Node(f"{name}:value", ALWAYS_ALIVE, inputs, _HANDLE_ATTRS, uses))
        stack = self._add_enter_nodes(
            name, save.stack, self.nesting.get_output_path(save.stack.node), handle_path
        )
        self._add_node(attrs.evolve(save.push, name=name, inputs=(stack, value), control_inputs=()))

    def _add_per_iteration_pop(self, save: _StackSave, frame: FramePath) -> Tensor:
        name = f"{save.pop.name}:shared"
        pivot = self._add_node(
            Node(f"{name}:pivot", "Identity", (self.pivots[frame],), _HANDLE_ATTRS)
        )
        stack = self._add_enter_nodes(
            name, save.stack, self.nesting.get_output_path(save.stack.node), frame
        )
        pop = attrs.evolve(save.pop, name=name, inputs=(stack,), control_inputs=(pivot.node,))
        return self._add_node(pop)

    def _bypass_stack(self, save: _StackSave, handle: Tensor, handle_path: FramePath) -> None:
        """Make the pop return `handle`, from the frame `handle_path`, and the push a no-op."""
        push, pop = save.push, save.pop
        handle = self._add_enter_nodes(pop.name, handle, handle_path, self.nesting.paths[pop.name])
        guard = Node(f"{pop.name}:guard", "Identity", pop.inputs, _HANDLE_ATTRS, pop.control_inputs)
        self._add_node(guard)
        self._add_node(Node(pop.name, "Identity", (handle,), _HANDLE_ATTRS, (guard.name,)))
        self._add_node(
            Node(push.name, "Identity", push.inputs[1:], _HANDLE_ATTRS, push.control_inputs)
        )

    def _add_enter_nodes(
        self, name: str, handle: Tensor, outer: FramePath, inner: FramePath
    ) -> Tensor:
        for frame in inner[len(outer) :]:
            attributes = {**_HANDLE_ATTRS, "frame_name": frame}
            handle = self._add_node(Node(f"{name}:{frame}", "Enter", (handle,), attributes))
        return handle

    def _get_frame_member(self, node: Node, frame: FramePath) -> str:
        """Return the name of `node` if it is directly in `frame`, or else an Exit of its loop."""
        path = self.nesting.paths[node.name][: len(frame) + 1]
        return node.name if path == frame else self.exits[path]

    def _get_origin(self, tensor: Tensor) -> Tensor:
        return self.origins.get(tensor.node, tensor)

    def _add_node(self, node: Node) -> Tensor:
        self.nodes[node.name] = node
        return Tensor(node.name)
