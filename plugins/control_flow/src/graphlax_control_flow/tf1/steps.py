"""A graph without Switch and Merge: steps, each with the condition under which it runs."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import attrs

from graphlax import Node, Tensor

if TYPE_CHECKING:
    from graphlax_control_flow.tf1.builder import FunctionBuilder


class Predicate(NamedTuple):
    """Selects one of `branch_count` outputs: the bool of a Switch, or the index of a `_SwitchN`."""

    tensor: Tensor
    branch_count: int = 2


# The branch that each predicate must select. A predicate is alive if earlier ones are satisfied.
Guard = Mapping[Predicate, int]


def conjoin_guards(guards: Iterable[Guard | None]) -> Guard | None:
    """Return the conjunction of `guards`. None represents an unsatisfiable guard."""
    joint: dict[Predicate, int] = {}
    for guard in guards:
        if guard is None or any(
            joint.setdefault(p, branch_index) != branch_index for p, branch_index in guard.items()
        ):
            return None
    return joint


@attrs.frozen(eq=False)
class Step:
    """Defines the tensors of the node `name`. The base class is only an ordering constraint."""

    name: str
    guard: Guard
    inputs: Sequence[Tensor] = ()
    control_inputs: Sequence[str] = ()

    @property
    def read_tensors(self) -> list[Tensor]:
        return [*(predicate.tensor for predicate in self.guard), *self.inputs]

    @property
    def dependencies(self) -> list[str]:
        return [*(tensor.node for tensor in self.read_tensors), *self.control_inputs]

    @property
    def conditional_predicate(self) -> Predicate | None:
        """The predicate of the outermost conditional that this step is a part of."""
        return next(iter(self.guard), None)

    def assume_predicates(self, assumed: Container[Predicate]) -> Self:
        """Return this step with the predicates `assumed` removed from its guard."""
        return attrs.evolve(
            self,
            guard={p: branch_index for p, branch_index in self.guard.items() if p not in assumed},
        )

    def emit_nodes(self, function: "FunctionBuilder") -> None:
        """Add the step's nodes to `function`, in which its guard is satisfied."""


@attrs.frozen(eq=False, kw_only=True)
class Operation(Step):
    node: Node

    def emit_nodes(self, function: "FunctionBuilder") -> None:
        function.add_node(attrs.evolve(self.node, inputs=tuple(self.inputs), control_inputs=()))


@attrs.frozen(eq=False, kw_only=True)
class Join(Step):
    """The end of a conditional. If it has inputs, its value is that of the branch that ran."""

    predicate: Predicate

    @property
    def read_tensors(self) -> list[Tensor]:
        return [*super().read_tensors, self.predicate.tensor]

    @property
    def conditional_predicate(self) -> Predicate:
        return next(iter(self.guard), self.predicate)


def find_free_tensors(steps: Sequence[Step], results: Iterable[Tensor]) -> list[Tensor]:
    """Return the tensors that `steps` and `results` read but `steps` do not define."""
    names = {step.name for step in steps}
    reads = [*(tensor for step in steps for tensor in step.read_tensors), *results]
    return [tensor for tensor in dict.fromkeys(reads) if tensor.node not in names]
