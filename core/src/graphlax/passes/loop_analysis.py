"""Analyses of a loop that several passes need."""

from collections import Counter
from collections.abc import Sequence

import attrs

from graphlax.ir import primitives
from graphlax.ir.builder import Builder
from graphlax.ir.ops import Apply, Carry, Loop, Op
from graphlax.ir.traversal import find_dependents
from graphlax.ir.values import Var

# The trip count that cost estimates assume for a loop with a dynamic trip count.
ASSUMED_TRIP_COUNT = 100


@attrs.frozen
class Accumulator:
    """A carry whose only use in the loop is to have terms added to it.

    Attributes:
        carry: The carry, in which `next` is `current` plus all of `terms`.
        terms: The values that each iteration adds. They have the shape of the carry.
        additions: The chain of `add` ops from `carry.current` to `carry.next`, one for each term.
    """

    carry: Carry
    terms: Sequence[Var]
    additions: Sequence[Op]


def estimate_trip_count(loop: Loop) -> int:
    """Return the static trip count, or else its upper bound capped at `ASSUMED_TRIP_COUNT`."""
    return (
        loop.trip_count
        if loop.trip_count is not None
        else min(loop.limit.bounds[1], ASSUMED_TRIP_COUNT)
    )


def skip_views(var: Var) -> Var:
    """Return the source of `var`, following reshapes, broadcasts, copies and `stop_gradient`."""
    while view := var.get_producer(*primitives.VIEWS, "stop_gradient"):
        var = view.operands[0]
    return var


def count_uses(loop: Loop) -> Counter[Var]:
    """Return how often each value is an operand of an op in `loop.body`, or a result of the body.

    A nested loop or branch counts as one use, however often it reads the value.
    """
    return Counter([*(var for op in loop.body for var in op.operands), *loop.results])


def find_accumulators(loop: Loop) -> list[Accumulator]:
    """Return the accumulators of `loop` whose terms may be summed in another order.

    This excludes a floating-point carry that has less than 32 bits or only loop-invariant terms.
    """
    varying, use_counts, accumulators = (
        find_dependents(loop.body, loop.parameters),
        count_uses(loop),
        [],
    )
    users = {var: op for op in loop.body for var in op.operands if use_counts[var] == 1}
    for carry in loop.carries:
        partial_sum = carry.current
        terms: list[Var] = []
        additions: list[Op] = []
        while isinstance(op := users.get(partial_sum), Apply) and op.name == "add":
            terms.append(op.operands[op.operands[0] is partial_sum])
            additions.append(op)
            partial_sum = op.output
        if not terms or partial_sum is not carry.next or use_counts[partial_sum] > 1:
            continue
        # In half precision, or with invariant terms, rounding errors accumulate measurably.
        has_rounding_drift = not partial_sum.is_integer and (
            partial_sum.dtype.itemsize < 4 or varying.isdisjoint(terms)
        )
        if not has_rounding_drift and all(term.shape == partial_sum.shape for term in terms):
            accumulators.append(Accumulator(carry, terms, additions))
    return accumulators


def find_weight_matmuls(loop: Loop) -> list[Apply]:
    """Return the ops `x @ weights` of `loop.body`, where only `weights` is loop-invariant.

    `weights` has rank 2, and either of its axes is contracted with the last axis of `x`.
    """
    matmuls = (op for op in find_invariant_matmuls(loop, 1) if len(op.operands[1].shape) == 2)
    return [op for op in matmuls if get_contracted_axes(op, 0) == (len(op.operands[0].shape) - 1,)]


def find_invariant_matmuls(loop: Loop, operand_index: int) -> list[Apply]:
    """Return the matmuls of `loop.body` in which only `operands[operand_index]` is invariant.

    That operand has rank 2 or more. Each matmul has one contracted axis and no batch axes.
    """
    varying = find_dependents(loop.body, loop.parameters)
    return [
        op
        for op in loop.body
        if isinstance(op, Apply) and op.name == "dot_general"
        if op.operands[1 - operand_index] in varying and op.operands[operand_index] not in varying
        if len(op.operands[operand_index].shape) >= 2
        and len(get_contracted_axes(op, operand_index)) == 1
        if not op.params["dimension_numbers"][1][0]
    ]


def get_contracted_axes(op: Apply, operand_index: int) -> tuple[int, ...]:
    """Return the axes of `op.operands[operand_index]` that the `dot_general` `op` contracts."""
    return op.params["dimension_numbers"][0][operand_index]


def get_weight_axis(op: Apply) -> int:
    """Return the contracted axis of the weights, for an `op` from `find_weight_matmuls`."""
    return get_contracted_axes(op, 1)[0]


def emit_weight_matmul(builder: Builder, like: Apply, x: Var, weights: Var, axis: int) -> Var:
    """Append a matmul of the last axis of `x` with `axis` of `weights`, and return its result.

    It has the precision and the preferred element type of the `dot_general` op `like`.
    """
    return builder.build_dot(like, x, weights, (((len(x.shape) - 1,), (axis,)), ((), ())))
