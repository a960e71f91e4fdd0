"""Converts the steps of a frame to a While node."""

from collections.abc import Sequence

import attrs

from graphlax import Node, Tensor
from graphlax_control_flow.tf1.builder import FunctionBuilder
from graphlax_control_flow.tf1.effects import Access, get_node_access
from graphlax_control_flow.tf1.steps import Operation, Predicate, Step, find_free_tensors


@attrs.frozen(eq=False, kw_only=True)
class Loop(Step):
    """A frame, whose `inputs` are its invariants and whose outputs are its `exits`:

    variables = initial
    while True:
        header
        if not predicate: break
        body
        variables = updates
    epilogue
    """

    steps: Sequence[Step]
    predicate: Predicate
    variables: Sequence[Tensor]
    initial: Sequence[Tensor]
    updates: Sequence[Tensor]
    exits: Sequence[Tensor]

    @property
    def read_tensors(self) -> list[Tensor]:
        return [*super().read_tensors, *self.initial]

    def emit_nodes(self, function: FunctionBuilder) -> None:
        """Add the While node and the epilogue to `function`.

        A While's body cannot read the values of its condition, so it recomputes them. If that would
        repeat an effect, the header runs before the loop and at the end of the body instead, and
        its values are carried. That is only a fallback, since it makes the trip count dynamic.
        """
        header, body, epilogue = self._split_phases()
        predicate_tensor = self.predicate.tensor
        body_inputs = find_free_tensors(body, self.updates)
        epilogue_inputs = find_free_tensors(epilogue, self.exits)
        repeated = _find_producers(header, [*body_inputs, *epilogue_inputs])
        is_carried = (
            _get_max_access(header) is Access.WRITE and _get_max_access(repeated) is not Access.NONE
        )
        names = {step.name for step in header} if is_carried else set()
        carried = [
            t
            for t in dict.fromkeys([predicate_tensor, *body_inputs, *epilogue_inputs])
            if t.node in names
        ]
        operands = [*self.variables, *carried, *self.inputs]
        condition = FunctionBuilder(f"{self.name}:cond", function.dtypes, operands)
        iteration = FunctionBuilder(f"{self.name}:body", function.dtypes, operands)

        function.bind_tensors(self.variables, self.initial)
        if is_carried:
            function.add_steps(header, carried)
        else:
            condition.add_steps(header, [predicate_tensor])
            iteration.add_steps(_find_producers(header, body_inputs), body_inputs)
        iteration.add_steps(body, self.updates)
        iteration.bind_tensors(self.variables, self.updates)
        if is_carried:
            iteration.unbind_tensors(carried)
            iteration.add_steps(header, carried)

        attributes = {
            "T": function.get_dtypes(operands),
            "cond": condition.build_graph([predicate_tensor]),
            "body": iteration.build_graph(operands),
        }
        loop = Node(f"{self.name}:loop", "While", tuple(operands), attributes)
        function.add_node(loop, [*self.variables, *carried])
        if not is_carried:
            function.add_steps(_find_producers(header, epilogue_inputs), epilogue_inputs)
        function.add_steps(epilogue, self.exits)
        function.bind_tensors((Tensor(self.name, i) for i in range(len(self.exits))), self.exits)

    def _split_phases(self) -> tuple[list[Step], list[Step], list[Step]]:
        """Return the steps of the header, of the body and of the epilogue."""
        branch_indices: dict[str, int] = {}
        phases: dict[int | None, list[Step]] = {None: [], 1: [], 0: []}
        for step in self.steps:
            # A ControlTrigger has no guard, but still comes after the body.
            inherited = max(
                (branch_indices[name] for name in step.dependencies if name in branch_indices),
                default=None,
            )
            if (branch_index := step.guard.get(self.predicate, inherited)) is not None:
                branch_indices[step.name] = branch_index
            phases[branch_index].append(step.assume_predicates([self.predicate]))
        return phases[None], phases[1], phases[0]


def _find_producers(steps: Sequence[Step], tensors: Sequence[Tensor]) -> list[Step]:
    """Return the elements of `steps` that `tensors` depend on."""
    needed = {tensor.node for tensor in tensors}
    for step in reversed(steps):
        if step.name in needed:
            needed.update(tensor.node for tensor in step.read_tensors)
    return [step for step in steps if step.name in needed]


def _get_max_access(steps: Sequence[Step]) -> Access:
    """Return the strongest access to state among `steps`, including those of nested loops."""
    direct_accesses = (get_node_access(step.node) for step in steps if isinstance(step, Operation))
    nested_accesses = (_get_max_access(step.steps) for step in steps if isinstance(step, Loop))
    return max([Access.NONE, *direct_accesses, *nested_accesses])
