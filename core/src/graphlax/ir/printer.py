"""Prints a program as text, with the TensorFlow node of each op as a comment."""

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from graphlax.ir.ops import (
    MAX_TRIP_COUNT,
    Apply,
    Check,
    Cond,
    GuardFailure,
    Loop,
    Op,
    Program,
    Region,
)
from graphlax.ir.values import UninitializedBuffer, Var, collapse_broadcast

MAX_PRINTED_ELEMENTS = 8

# The type of the output already shows these parameters.
_IMPLIED_PARAMETERS = frozenset(
    {"shape", "new_sizes", "new_dtype", "dtype", "slice_sizes", "preferred_element_type"}
)


def format_program(program: Program) -> str:
    """Return `program` as text, with one op on each line and its `source` as a comment.

    Values are numbered in order of appearance. The text is for reading, and cannot be parsed back.
    """
    printer = _Printer()
    header = f"program({printer.format_definitions(program.parameters)})"
    return "\n".join(printer.format_block(header, program.ops, "return", program.results))


class _Printer:
    """Numbers the values in the order of their first appearance."""

    def __init__(self) -> None:
        self._numbers: dict[Var, int] = {}

    def format_definitions(self, values: Iterable[Var]) -> str:
        return ", ".join(f"{self._format_use(value)}: {value.type}" for value in values)

    def format_block(
        self, header: str, ops: Sequence[Op], terminator: str, results: Sequence[Var]
    ) -> Iterator[str]:
        yield f"{header} {{"
        yield from (f"  {line}" for op in ops for line in self._format_op(op))
        yield f"  {terminator} {self._format_uses(results)}".rstrip()
        yield "}"

    def _format_op(self, op: Op) -> Iterator[str]:
        outputs = f"{self.format_definitions(op.outputs)} = " if op.outputs else ""
        first_line, *lines = self._format_op_expression(op)
        yield outputs + first_line + (f"  # {op.source}" if op.source else "")
        yield from lines

    def _format_op_expression(self, op: Op) -> Iterator[str]:
        if isinstance(op, Loop):
            yield from self.format_block(self._format_loop_header(op), op.body, "yield", op.results)
        elif isinstance(op, Region):
            yield from self.format_block("region", op.body, "yield", op.outputs)
        elif isinstance(op, Cond):
            yield f"switch {self._format_use(op.index)}"
            for index, branch in enumerate(op.branches):
                yield from self.format_block(f"case {index}", branch.ops, "yield", branch.results)
        elif isinstance(op, Apply):
            yield f"{op.name}{_format_parameters(op)}({self._format_uses(op.operands)})"
        else:
            is_guard = isinstance(op, Check) and isinstance(op.failure, GuardFailure)
            yield f"{'guard' if is_guard else op.name}({self._format_uses(op.operands)})"

    def _format_loop_header(self, loop: Loop) -> str:
        limit = "" if loop.limit.is_constant_fill(MAX_TRIP_COUNT) else self._format_use(loop.limit)
        iterations = f"range({limit})" if not loop.reverse else f"reversed(range({limit}))"
        clauses = [f"{self._format_use(loop.step)} in {iterations}"]
        for carry in loop.carries:
            current = self.format_definitions([carry.current])
            clauses.append(f"carry {current} = {self._format_use(carry.initial)}")
        for scan_input in loop.scan_inputs:
            element = self.format_definitions([scan_input.row])
            clauses.append(f"{element} in {self._format_use(scan_input.array)}")
        if loop.predicate_index is not None:
            clauses.append(f"while {self._format_use(loop.carries[loop.predicate_index].current)}")
        return f"loop({'; '.join(clauses)})"

    def _format_uses(self, values: Iterable[Var]) -> str:
        return ", ".join(map(self._format_use, values))

    def _format_use(self, value: Var) -> str:
        if value.value is None:
            return f"%{self._numbers.setdefault(value, len(self._numbers))}"
        if isinstance(value, UninitializedBuffer):
            return f"uninitialized:{value.type}"
        if not value.shape:
            return str(value.value)
        distinct = collapse_broadcast(value.value)
        if distinct.size == 1:
            return f"{distinct.flat[0]!s}:{value.type}"
        is_short = value.size <= MAX_PRINTED_ELEMENTS
        elements = f"[{', '.join(map(str, value.value.flat))}]" if is_short else "constant"
        return f"{elements}:{value.type}"


def _format_parameters(op: Apply) -> str:
    formatted_parameters = [
        f"{name}={_format_parameter(value)}"
        for name, value in op.params.items()
        if name not in _IMPLIED_PARAMETERS and value is not None and value is not False
    ]
    return f"[{', '.join(formatted_parameters)}]" if formatted_parameters else ""


def _format_parameter(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({','.join(map(_format_parameter, value))})"
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return f"<{len(value.eqns)} equations>"
    if isinstance(value, enum.Enum):
        return value.name
    return str(value) if isinstance(value, int | float | str | np.generic | np.dtype) else "..."
