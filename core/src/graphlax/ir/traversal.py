"""Traversals of ops, and queries about their effects and dependencies."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from graphlax.ir.ops import Apply, Block, Check, Cond, Effect, Loop, Op, Region
from graphlax.ir.values import Var


def walk_ops(ops: Iterable[Op]) -> Iterator[Op]:
    """Yield each of `ops`, followed by the ops nested in it at any depth."""
    for op in ops:
        yield op
        for block in op.blocks:
            yield from walk_ops(block)


def count_scan_operands(op: Apply) -> tuple[int, int]:
    """Return the constant count and the carry count of a JAX `scan`.

    Ranks identify the operands that are not sliced, since JAX's parameters for that vary.
    """
    body = op.params["jaxpr"]
    whole = sum(len(x.shape) == y.ndim for x, y in zip(op.operands, body.in_avals, strict=True))
    carried = sum(len(x.shape) == y.ndim for x, y in zip(op.outputs, body.out_avals, strict=True))
    return whole - carried, carried


def map_blocks(op: Op, transform: Callable[[Sequence[Op]], Sequence[Op]]) -> Op:
    """Return `op` with `transform` applied to the ops of each of its blocks.

    If `transform` returns its argument for every block, return `op` itself.
    """
    blocks = list(map(transform, op.blocks))
    if all(map(operator.is_, blocks, op.blocks)):
        return op
    if isinstance(op, Cond):
        return attrs.evolve(op, branches=list(map(Block, blocks, (x.results for x in op.branches))))
    assert isinstance(op, Loop | Region)
    return attrs.evolve(op, body=blocks[0])


def map_ops(ops: Sequence[Op], transform: Callable[[Op], Op]) -> Sequence[Op]:
    """Return `ops` with `transform` applied to every op at any depth, innermost first.

    If `transform` returns its argument for every op, return `ops` itself.
    """
    mapped = [transform(map_blocks(op, lambda block: map_ops(block, transform))) for op in ops]
    return ops if all(map(operator.is_, mapped, ops)) else mapped


def has_effects(*ops: Op) -> bool:
    """Return whether `ops` contain an `Effect` or a primitive with effects, at any depth."""
    return any(
        isinstance(op, Effect) or (isinstance(op, Apply) and op.instruction.has_effects)
        for op in walk_ops(ops)
    )


def has_checks(*ops: Op) -> bool:
    """Return whether `ops` contain a `Check`, at any depth."""
    return any(isinstance(op, Check) for op in walk_ops(ops))


def has_loops(*ops: Op) -> bool:
    """Return whether `ops` contain a `Loop`, at any depth."""
    return any(isinstance(op, Loop) for op in walk_ops(ops))


def may_not_terminate(*ops: Op) -> bool:
    """Return whether `ops` contain a `Loop` without a static trip count, at any depth."""
    return any(isinstance(op, Loop) and op.trip_count is None for op in walk_ops(ops))


def is_pure(*ops: Op) -> bool:
    """Return whether `ops` have neither checks nor effects. See also `may_not_terminate`."""
    return not has_checks(*ops) and not has_effects(*ops)


def find_dependents(ops: Iterable[Op], sources: Iterable[Var]) -> set[Var]:
    """Return `sources` and every output of `ops` that depends on them, transitively.

    All outputs of a `Loop` or `Cond` count as dependent on all of its operands.
    """
    dependents = set(sources)
    for op in ops:
        if not dependents.isdisjoint(op.operands):
            dependents.update(op.outputs)
    return dependents


def find_required_ops(ops: Sequence[Op], results: Iterable[Var]) -> list[Op]:
    """Return the ops of `ops` that `results` depend on, in order.

    A check or effect has no outputs, so it is included only as part of a required loop or branch.
    """
    required_vars, required_ops = set(results), []
    for op in reversed(ops):
        if not required_vars.isdisjoint(op.outputs):
            required_vars.update(op.operands)
            required_ops.append(op)
    return required_ops[::-1]
