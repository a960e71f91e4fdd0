"""TF1's rules for dead tensors, evaluated at compile time.

A Switch leaves all outputs but one dead. A node with a dead input or control input is dead, with
two exceptions: a Merge needs only one live input, and a ControlTrigger needs none.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from graphlax import DType, Node, Opaque, Tensor, Text
from graphlax_control_flow.tf1.builder import make_fake_param
from graphlax_control_flow.tf1.frames import Frame, make_format_error
from graphlax_control_flow.tf1.loops import Loop
from graphlax_control_flow.tf1.merges import (
    Decision,
    DecisionTree,
    build_decision_tree,
    can_be_dead,
    find_common_guard,
)
from graphlax_control_flow.tf1.steps import (
    Guard,
    Join,
    Operation,
    Predicate,
    Step,
    conjoin_guards,
    find_free_tensors,
)

# Bypassing these ops reveals which Switches share a predicate, and which values are invariant.
FORWARDING_OPS = frozenset({"Identity", "Enter", "Exit", "NextIteration"})
# An op internal to this pass. It is alive where its second input is, regardless of control inputs.
# Its value is its first input, or a FakeParam where that is dead.
ALWAYS_ALIVE = "_AlwaysAlive"


class GuardedValue(NamedTuple):
    """A tensor is alive where `guard` is satisfied, and then equals `source`."""

    source: Tensor
    guard: Guard | None

    def build_liveness_tree(self, assumed: Guard) -> DecisionTree:
        """Return the decision tree for whether it is alive, given that `assumed` is satisfied."""
        return build_decision_tree({} if self.guard is None else {0: self.guard}, assumed)


class Liveness:
    """Converts nodes to `steps`. Each node that can run gets a step of its name, for ordering."""

    def __init__(self, nodes: Sequence[Node], results: Iterable[Tensor]) -> None:
        self.steps: list[Step] = []
        self.dtypes: dict[Tensor, DType | None] = {
            Tensor(node.name, index): dtype
            for node in nodes
            for index, dtype in enumerate(node.output_dtypes)
        }
        self._used_tensors = {*results, *(tensor for node in nodes for tensor in node.inputs)}
        self._guards: dict[str, Guard | None] = {}
        self._values: dict[Tensor, GuardedValue] = {}

    def visit_members(self, members: Iterable[Node | Frame], base: Guard) -> None:
        """Add the members of a frame that runs where the guard `base` is satisfied."""
        for member in members:
            if isinstance(member, Frame):
                self._visit_frame(member)
            # The Merge of a loop variable already has its value.
            elif member.op == "ControlTrigger" or Tensor(member.name) in self._values:
                self._add_ordering_step(member, base)
            elif member.op == "Merge":
                self._visit_merge(member, base)
            elif member.op == ALWAYS_ALIVE:
                self._visit_always_alive_node(member, base)
            else:
                self._visit_node(member, base)

    def require_live_value(self, tensor: Tensor, assumed: Guard, name: str) -> Tensor:
        """Return the value of `tensor`, with a run-time check that it is alive under `assumed`."""
        value = self._get_value(tensor)
        tree = value.build_liveness_tree(assumed)
        if can_be_dead(tree):
            text = f"'{tensor}' does not have a value: it is in a branch that was not taken"
            message = self._add_constant(f"{name}:message", assumed, Text((text.encode(),)))
            inputs = (self._add_liveness_flag(name, assumed, tree), message)
            attributes = {"T": (Opaque.STRING,), "summarize": 1}
            self._add_operation(Node(f"{name}:check", "Assert", inputs, attributes), assumed)
        return self._select_input(name, assumed, tree, [value.source], self.dtypes.get(tensor))

    def _get_value(self, tensor: Tensor) -> GuardedValue:
        return self._values.get(tensor) or GuardedValue(tensor, self._guards.get(tensor.node))

    def _add_ordering_step(self, node: Node, guard: Guard) -> None:
        self._guards[node.name] = guard
        # This omits a Merge's back edge from its NextIteration, which has not been visited yet.
        control_inputs = [name for name in node.predecessors if name in self._guards]
        self.steps.append(Step(node.name, guard, control_inputs=control_inputs))

    def _visit_node(self, node: Node, base: Guard) -> None:
        values = [self._get_value(tensor) for tensor in node.inputs]
        control_guards = map(self._guards.get, node.control_inputs)
        guard = conjoin_guards([base, *(value.guard for value in values), *control_guards])
        if guard is None:
            return
        sources = [value.source for value in values]
        if node.op in ("Switch", "_SwitchN"):
            self._add_ordering_step(node, guard)
            predicate = Predicate(sources[1], node.attrs.get("num_outs", 2))
            for branch_index in range(predicate.branch_count):
                value = GuardedValue(sources[0], conjoin_guards([guard, {predicate: branch_index}]))
                self._values[Tensor(node.name, branch_index)] = value
        elif node.op in FORWARDING_OPS:
            self._add_ordering_step(node, guard)
            self._values[Tensor(node.name)] = GuardedValue(sources[0], guard)
        else:
            if node.op == "LoopCond":  # Keep it distinct, since the body may test its input too.
                node = attrs.evolve(node, op="Identity", attrs={"T": np.dtype(bool)})
            self._guards[node.name] = guard
            self.steps.append(Operation(node.name, guard, sources, node.predecessors, node=node))

    def _visit_merge(self, node: Node, base: Guard) -> None:
        name, values = node.name, [self._get_value(tensor) for tensor in node.inputs]
        input_guards = (conjoin_guards([base, value.guard]) for value in values)
        guards = {index: guard for index, guard in enumerate(input_guards) if guard is not None}
        if not guards:
            return
        guard = find_common_guard(guards)
        tree = build_decision_tree(guards, guard)
        sources = [value.source for value in values]
        outputs = [self._select_input(f"{name}:value", guard, tree, sources, node.attrs["T"])]
        if Tensor(name, 1) in self._used_tensors:
            indices = [
                self._add_constant(f"{name}:input:{i}", guard, np.int32(i))
                for i in range(len(values))
            ]
            outputs.append(
                self._select_input(f"{name}:index", guard, tree, indices, np.dtype(np.int32))
            )
        if isinstance(tree, Decision):
            self.steps.append(Join(name, guard, (), node.predecessors, predicate=tree.predicate))
        else:
            self._add_ordering_step(node, guard)
        if can_be_dead(tree):
            guard = {**guard, Predicate(self._add_liveness_flag(name, guard, tree)): 1}
        self._guards[name] = guard
        self._values.update(
            {Tensor(name, i): GuardedValue(t, guard) for i, t in enumerate(outputs)}
        )

    def _visit_always_alive_node(self, node: Node, base: Guard) -> None:
        value, pivot = map(self._get_value, node.inputs)
        if (guard := conjoin_guards([base, pivot.guard])) is not None:
            tree = value.build_liveness_tree(guard)
            source = self._select_input(
                f"{node.name}:pick", guard, tree, [value.source], node.attrs["T"]
            )
            self._values[Tensor(node.name)] = GuardedValue(source, guard)
            self._add_ordering_step(node, guard)

    def _visit_frame(self, frame: Frame) -> None:
        # An invariant may be dead in a loop that runs, as in the gradient of an outer branch.
        enters = [variable.enter for variable in frame.variables] or frame.enters
        base = conjoin_guards(self._guards.get(enter.name) for enter in enters)
        if base is None:
            return
        if frame.variables:
            self._visit_loop(frame, base)
        else:  # A frame without a back edge runs once.
            self.visit_members(frame.members, base)

    def _visit_loop(self, frame: Frame, base: Guard) -> None:
        loop_conds, exits = frame.find_nodes("LoopCond"), frame.find_nodes("Exit")
        if len(loop_conds) != 1:
            raise make_format_error(
                f"loop {frame.name!r} must have exactly 1 LoopCond node, "
                f"got {len(loop_conds)} LoopCond nodes"
            )
        name, predicate = f"{loop_conds[0].name}:frame", Predicate(Tensor(loop_conds[0].name))

        variables, initial, index_updates = self._declare_loop_variables(frame, base)
        outer_steps, self.steps = self.steps, []
        self.visit_members(frame.members, base)
        updates = [
            self.require_live_value(
                Tensor(x.next_iteration.name), {**base, predicate: 1}, f"{x.merge.name}:next"
            )
            for x in frame.variables
        ] + index_updates
        for node in (*loop_conds, *exits):
            expected_guard = base if node in loop_conds else {**base, predicate: 0}
            if self._guards.get(node.name) != expected_guard:
                raise make_format_error(
                    f"{node.op} node {node.name!r} must depend only on the predicate of the loop "
                    f"{frame.name!r}, got guard {self._guards.get(node.name)!r}"
                )
        steps, self.steps = [step.assume_predicates(base) for step in self.steps], outer_steps

        results = [self._get_value(Tensor(node.name)).source for node in exits]
        declared = set(variables)
        invariants = [
            t for t in find_free_tensors(steps, [*updates, *results]) if t not in declared
        ]
        self.steps.append(
            Loop(
                name,
                base,
                invariants,
                [enter.name for enter in frame.enters],
                steps=steps,
                predicate=predicate,
                variables=variables,
                initial=initial,
                updates=updates,
                exits=results,
            )
        )
        for index, node in enumerate(exits):
            self._guards[node.name] = base
            self._values[Tensor(node.name)] = GuardedValue(Tensor(name, index), base)
            self.dtypes[Tensor(name, index)] = node.attrs["T"]
            self.steps.append(Step(node.name, base, control_inputs=[name]))

    def _declare_loop_variables(
        self, frame: Frame, base: Guard
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Return the loop variables, their initial values, and the updates of the trailing ones.

        Those are the used `value_index` outputs, which distinguish the first iteration from others.
        """
        outputs = [Tensor(variable.merge.name) for variable in frame.variables]
        initial = [
            self._get_value(Tensor(variable.enter.name)).source for variable in frame.variables
        ]
        index_updates = []
        for variable in frame.variables:
            name = variable.merge.name
            self._guards[name] = base
            if Tensor(name, 1) in self._used_tensors:
                enter_index = variable.merge.inputs.index(Tensor(variable.enter.name))
                outputs.append(Tensor(name, 1))
                initial.append(self._add_constant(f"{name}:first", base, np.int32(enter_index)))
                index_updates.append(
                    self._add_constant(f"{name}:later", base, np.int32(1 - enter_index))
                )
        variables = [Tensor(f"{output.node}:carried", output.output) for output in outputs]
        for output, carried in zip(outputs, variables, strict=True):
            self._values[output] = GuardedValue(carried, base)
            self.dtypes[carried] = self.dtypes[output]
        return variables, initial, index_updates

    def _select_input(
        self,
        name: str,
        guard: Guard,
        tree: DecisionTree,
        inputs: Sequence[Tensor],
        dtype: DType | None,
    ) -> Tensor:
        """Return the element of `inputs` that `tree` selects, or a FakeParam if all are dead."""

        def lower_leaf(name: str, guard: Guard, index: int | None) -> Tensor:
            return (
                self._add_operation(make_fake_param(name, dtype), guard)
                if index is None
                else inputs[index]
            )

        return self._lower_decision_tree(name, guard, tree, lower_leaf, dtype)

    def _add_liveness_flag(self, name: str, guard: Guard, tree: DecisionTree) -> Tensor:
        def lower_leaf(name: str, guard: Guard, index: int | None) -> Tensor:
            return self._add_constant(name, guard, np.bool_(index is not None))

        return self._lower_decision_tree(f"{name}:alive", guard, tree, lower_leaf, np.dtype(bool))

    def _lower_decision_tree(
        self,
        name: str,
        guard: Guard,
        tree: DecisionTree,
        lower_leaf: Callable[[str, Guard, int | None], Tensor],
        dtype: DType | None,
    ) -> Tensor:
        if not isinstance(tree, Decision):
            return lower_leaf(name, guard, tree)
        options = [
            self._lower_decision_tree(
                f"{name}/{branch_index}",
                {**guard, tree.predicate: branch_index},
                outcome,
                lower_leaf,
                dtype,
            )
            for branch_index, outcome in enumerate(tree.outcomes)
        ]
        if len(set(options)) == 1:
            return options[0]
        self.steps.append(Join(name, guard, options, predicate=tree.predicate))
        self.dtypes[Tensor(name)] = dtype
        return Tensor(name)

    def _add_constant(self, name: str, guard: Guard, value: Any) -> Tensor:
        value = value if isinstance(value, Text) else np.asarray(value)
        dtype = Opaque.STRING if isinstance(value, Text) else value.dtype
        return self._add_operation(
            Node(name, "Const", attrs={"value": value, "dtype": dtype}), guard
        )

    def _add_operation(self, node: Node, guard: Guard) -> Tensor:
        self.steps.append(Operation(node.name, guard, node.inputs, node=node))
        self.dtypes[Tensor(node.name)] = node.attrs.get("dtype")
        return Tensor(node.name)
