"""Checks the invariants of a program: single assignment, dominance and types."""

from collections.abc import Iterable, Sequence

import numpy as np

from graphlax.ir.ops import STEP_DTYPE, Check, Cond, Loop, Op, Program, Region
from graphlax.ir.values import Var

_PREDICATE = Var((), np.dtype(bool))
_ITERATION_INDEX = Var((), STEP_DTYPE)


class VerificationError(Exception):
    """A program violates an invariant of the IR."""


def verify_program(program: Program, like: Program | None = None) -> None:
    """Raise `VerificationError` unless `program` is well formed.

    Each value must be defined once, and be in scope where it is used. The types of carries, scan
    operands, branch results and predicates must agree. The operand types of primitives are not
    checked. With `like`, the parameters and results must have the same types as in that program.
    """
    if not isinstance(program, Program):
        raise VerificationError(f"program must be a Program, got {type(program).__name__}")
    if like is not None:
        check_same_types("program.parameters", program.parameters, like.parameters)
        check_same_types("program.results", program.results, like.results)
    _Verifier().verify_block(program.parameters, program.ops, program.results)


def check_same_types(description: str, actual: Sequence[Var], expected: Sequence[Var]) -> None:
    """Raise `VerificationError` unless `actual` has the shapes and dtypes of `expected`."""
    if [(x.shape, x.dtype) for x in actual] != [(x.shape, x.dtype) for x in expected]:
        actual_types, expected_types = ([x.type for x in values] for values in (actual, expected))
        raise VerificationError(
            f"{description} must have types {expected_types}, got {actual_types}"
        )


class _Verifier:
    def __init__(self) -> None:
        self._defined: set[Var] = set()
        self._in_scope: set[Var] = set()

    def verify_block(
        self, parameters: Sequence[Var], ops: Sequence[Op], results: Sequence[Var]
    ) -> None:
        self._define_values(parameters, "a block")
        for op in ops:
            self._verify_op(op)
        self._check_uses(results, "a block result")
        self._in_scope.difference_update(parameters, *(op.outputs for op in ops))

    def _verify_op(self, op: Op) -> None:
        if isinstance(op, Region):  # It exposes values of its body, and defines none itself.
            self.verify_block((), op.body, op.outputs)
            self._in_scope.update(op.outputs)
            return
        if isinstance(op, Loop):
            self._verify_loop(op)
        elif isinstance(op, Cond):
            self._check_uses([op.index], op)
            for index, branch in enumerate(op.branches):
                self.verify_block((), branch.ops, branch.results)
                check_same_types(f"branches[{index}].results of {op}", branch.results, op.outputs)
        else:
            self._check_uses(op.operands, op)
            if isinstance(op, Check):
                check_same_types(f"predicate of {op}", [op.predicate], [_PREDICATE])
        self._define_values(op.outputs, op)

    def _verify_loop(self, loop: Loop) -> None:
        initials = [carry.initial for carry in loop.carries]
        self._check_uses(
            [loop.limit, *initials, *(scan_input.array for scan_input in loop.scan_inputs)], loop
        )
        self.verify_block(loop.parameters, loop.body, loop.results)
        check_same_types(f"limit of {loop}", [loop.limit], [_ITERATION_INDEX])
        for index, carry in enumerate(loop.carries):
            values = carry.current, carry.next, carry.final
            description = f"current, next and final of carries[{index}] of {loop}"
            check_same_types(description, values, [carry.initial] * len(values))
        if loop.predicate_index is not None:
            check_same_types(
                f"predicate carries[{loop.predicate_index}] of {loop}",
                [initials[loop.predicate_index]],
                [_PREDICATE],
            )
        if loop.trip_count is None and (loop.scan_inputs or loop.scan_outputs or loop.reverse):
            raise VerificationError(
                f"{loop} requires a static trip_count for {len(loop.scan_inputs)} scan_inputs, "
                f"{len(loop.scan_outputs)} scan_outputs and reverse={loop.reverse}, "
                f"got limit={loop.limit} and predicate_index={loop.predicate_index}"
            )
        for operand in (*loop.scan_inputs, *loop.scan_outputs):
            stacked = Var((loop.trip_count or 0, *operand.row.shape), operand.row.dtype)
            check_same_types(f"scan array {operand.array} of {loop}", [operand.array], [stacked])

    def _define_values(self, values: Iterable[Var], owner: Op | str) -> None:
        for value in values:
            if value in self._defined or value.value is not None:
                raise VerificationError(
                    f"value {value} must have exactly one definition, but {owner} redefines it"
                )
            self._defined.add(value)
            self._in_scope.add(value)

    def _check_uses(self, values: Iterable[Var], user: Op | str) -> None:
        for value in values:
            if value.value is None and value not in self._in_scope:
                raise VerificationError(
                    f"operand {value} of {user} is not in scope: a definition must dominate it"
                )
