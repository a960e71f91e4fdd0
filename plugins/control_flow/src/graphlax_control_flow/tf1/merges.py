"""Builds the decision tree that selects the live input of a Merge."""

from collections.abc import Mapping
from typing import NamedTuple

from graphlax_control_flow.tf1.steps import Guard, Predicate


class Decision(NamedTuple):
    predicate: Predicate
    outcomes: tuple["DecisionTree", ...]


# A leaf is the index of an input, or None where all inputs are dead.
DecisionTree = Decision | int | None


def find_common_guard(guards: Mapping[int, Guard]) -> Guard:
    first, *others = guards.values()
    return {
        p: branch_index
        for p, branch_index in first.items()
        if all(other.get(p) == branch_index for other in others)
    }


def build_decision_tree(guards: Mapping[int, Guard], assumed: Guard) -> DecisionTree:
    """Return the tree that selects a live input by its `guards`, if `assumed` is satisfied."""
    remaining_guards = {
        index: {p: branch_index for p, branch_index in guard.items() if p not in assumed}
        for index, guard in guards.items()
        if all(assumed.get(p, branch_index) == branch_index for p, branch_index in guard.items())
    }
    if not remaining_guards:
        return None
    for index, guard in remaining_guards.items():
        if not guard:
            return index
    predicate = next(p for guard in remaining_guards.values() for p in guard)
    outcomes = (
        build_decision_tree(remaining_guards, {predicate: branch_index})
        for branch_index in range(predicate.branch_count)
    )
    return Decision(predicate, tuple(outcomes))


def can_be_dead(tree: DecisionTree) -> bool:
    return any(map(can_be_dead, tree.outcomes)) if isinstance(tree, Decision) else tree is None
