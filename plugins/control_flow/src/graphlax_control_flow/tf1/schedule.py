"""Orders steps so that those with the same predicate are adjacent."""

import collections
import heapq
from collections.abc import Iterator, Sequence

from graphlax_control_flow.tf1.steps import Predicate, Step


def schedule_steps(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """Yield blocks in execution order: one unconditional step, or the steps of one conditional.

    One predicate may need several conditionals, as when a gradient waits for the forward result.
    To minimize their number, a conditional is deferred while any other step is ready. To minimize
    the values passed between them, each contains only the steps that its outputs need.
    """
    return _Scheduler(steps).generate_blocks()


class _Scheduler:
    """A list scheduler. It identifies steps by their index, which is also their priority."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.scheduled: set[int] = set()
        # A step is ready when its `block_dependencies`, which can share its block, are ready, and
        # its other dependencies are scheduled.
        self.pending_counts = [0] * len(steps)
        self.block_dependencies: list[list[int]] = [[] for _ in steps]
        self.block_users: list[list[int]] = [[] for _ in steps]
        self.other_users: list[list[int]] = [[] for _ in steps]
        # A heap of (is conditional, index), and the ready outputs of each conditional.
        self.ready: list[tuple[bool, int]] = []
        self.outputs: dict[Predicate | None, list[int]] = collections.defaultdict(list)

        indices = {step.name: index for index, step in enumerate(steps)}
        for index, step in enumerate(steps):
            for dependency in {indices[name] for name in step.dependencies if name in indices}:
                self.pending_counts[index] += 1
                if (
                    steps[dependency].guard
                    and steps[dependency].conditional_predicate == step.conditional_predicate
                ):
                    self.block_dependencies[index].append(dependency)
                    self.block_users[dependency].append(index)
                else:
                    self.other_users[dependency].append(index)

    def generate_blocks(self) -> Iterator[list[Step]]:
        self._mark_steps_ready(
            [index for index, count in enumerate(self.pending_counts) if not count]
        )
        while self.ready:
            is_conditional, first = heapq.heappop(self.ready)
            if first in self.scheduled:
                continue
            outputs = (
                self.outputs.pop(self.steps[first].conditional_predicate)
                if is_conditional
                else [first]
            )
            block = self._collect_block(outputs)
            yield [self.steps[index] for index in block]
            self._mark_steps_ready(
                self._decrement_pending_counts(
                    [u for index in block for u in self.other_users[index]]
                )
            )

    def _mark_steps_ready(self, pending: list[int]) -> None:
        while pending:
            index = pending.pop()
            pending += self._decrement_pending_counts(self.block_users[index])
            if self.other_users[index] or not self.block_users[index]:
                predicate = self.steps[index].conditional_predicate
                heapq.heappush(self.ready, (predicate is not None, index))
                self.outputs[predicate].append(index)

    def _decrement_pending_counts(self, users: list[int]) -> list[int]:
        """Decrement the pending count of each of `users`, and return those that reach zero."""
        released = []
        for user in users:
            self.pending_counts[user] -= 1
            if not self.pending_counts[user]:
                released.append(user)
        return released

    def _collect_block(self, pending: list[int]) -> list[int]:
        block = []
        while pending:
            if (index := pending.pop()) not in self.scheduled:
                self.scheduled.add(index)
                block.append(index)
                pending += self.block_dependencies[index]
        return sorted(block)
