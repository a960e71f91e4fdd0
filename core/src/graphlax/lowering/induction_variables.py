"""Infers a loop's trip count, and rewrites its induction variables in closed form."""

from collections.abc import Iterator
from typing import Any

import attrs
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.ir import range_analysis, sizes
from graphlax.ir.builder import Builder, ValueMap
from graphlax.ir.ops import MAX_TRIP_COUNT, STEP_DTYPE, Carry, Instruction, Loop
from graphlax.ir.traversal import find_dependents, find_required_ops, is_pure
from graphlax.ir.values import Var, get_dtype_bounds, make_constant


def emit_loop_with_inferred_limit(builder: Builder, loop: Loop) -> list[Var]:
    """Append `loop` with a limit inferred from its predicate, and return the final carries."""
    assert loop.predicate_index is not None
    predicate = loop.carries[loop.predicate_index]
    induction_vars = _InductionVariables.from_loop(loop)
    # A term of the condition that no limit replaces must still be tested in each iteration.
    limit, terms, remaining_terms = loop.limit, list(_iterate_conjuncts(predicate.next)), []
    for term in terms:
        max_steps, is_exact = induction_vars.compute_max_trip_count(builder, term)
        if max_steps:
            limit = builder.emit_call(lax.min, limit, max_steps)
        if not is_exact:
            remaining_terms.append(term)
    is_counted = bool(terms) and not remaining_terms
    if is_counted:
        limit = builder.emit_call(
            lax.select, predicate.initial, limit, make_constant(0, STEP_DTYPE)
        )

    carries = [c for c in loop.carries if c.current not in induction_vars.strides]
    carries = [carry for carry in carries if not (is_counted and carry is predicate)]
    value_map, preconditions = (
        ValueMap(),
        list(_find_preconditions(builder, loop, induction_vars.varying)),
    )

    def build_body(body_builder: Builder, step: Var, currents: list[Var], _: Any) -> Any:
        value_map.update(zip((carry.current for carry in carries), currents, strict=True))
        value_map.update(induction_vars.compute_induction_values(body_builder, step))
        for instruction, operands in preconditions:
            body_builder.assume_predicate_true(instruction, value_map.map_values(operands))
        body_builder.copy_ops(loop.body, value_map)
        should_continue = make_constant(True)
        for term in remaining_terms:
            should_continue = body_builder.emit_call(
                lax.bitwise_and, should_continue, value_map[term]
            )
        return [
            should_continue if carry is predicate else value_map[carry.next] for carry in carries
        ], []

    new_loop = builder.build_loop(
        limit,
        [carry.initial for carry in carries],
        build_body,
        loop.remarks,
        predicate_index=None if is_counted else carries.index(predicate),
        bounds=[range_analysis.infer_carry_bounds(c, c.initial, limit.bounds[1]) for c in carries],
    )
    step_count = limit if is_counted else new_loop.iteration_count
    finals = induction_vars.compute_induction_values(builder, step_count)
    for old, new in zip(carries, new_loop.carries, strict=True):
        finals[old.current] = (
            _compute_running_maximum(builder, new_loop, new, step_count) or new.final
        )
    return [finals.get(carry.current, make_constant(False)) for carry in loop.carries]


def _iterate_conjuncts(var: Var) -> Iterator[Var]:
    if conjunction := var.get_producer("and"):
        for operand in conjunction.operands:
            yield from _iterate_conjuncts(operand)
    elif not var.is_constant_fill(1):
        yield var


def _find_preconditions(
    builder: Builder, loop: Loop, varying: set[Var]
) -> Iterator[tuple[Instruction, list[Var]]]:
    """Yield the comparisons of carries that the condition makes true at the start of each step.

    They prove checks such as `i < n`, where `n` is symbolic or a run-time value.
    """
    assert loop.predicate_index is not None
    predicate, carries = (
        loop.carries[loop.predicate_index],
        {carry.next: carry for carry in loop.carries},
    )
    initial_terms = set(_iterate_conjuncts(predicate.initial))
    for term in _iterate_conjuncts(predicate.next):
        comparison_op = term.get_producer(*_NEGATIONS)
        if (
            comparison_op
            and not term.shape
            and all(
                x in carries if x in varying else x in loop.captures for x in comparison_op.operands
            )
        ):
            operand_carries = [carries[x] if x in varying else None for x in comparison_op.operands]
            pairs = list(zip(operand_carries, comparison_op.operands, strict=True))
            initials = [carry.initial if carry else x for carry, x in pairs]
            [result] = builder.create_nested_builder().apply_instruction(
                comparison_op.instruction, initials, [(term.shape, term.dtype)]
            )
            if result.is_constant_fill(1) or result in initial_terms:
                yield (
                    comparison_op.instruction,
                    [carry.current if carry else x for carry, x in pairs],
                )


@attrs.frozen
class _InductionVariables:
    """The carries that change by a constant stride."""

    loop: Loop
    strides: dict[Var, int]
    # The values that vary between iterations, and those that depend on other carries.
    varying: set[Var]
    non_affine: set[Var]

    @classmethod
    def from_loop(cls, loop: Loop) -> "_InductionVariables":
        strides = {}
        for carry in loop.carries:
            if carry.current.is_index and carry.current.size == 1:
                delta = carry.next.affine_expression - carry.current.affine_expression
                if not delta.terms and abs(delta.constant) < 2**31:
                    strides[carry.current] = delta.constant
        others = [carry.current for carry in loop.carries if carry.current not in strides]
        has_symbols = any(op.name == sizes.DEFINE_SYMBOL.name for op in loop.body)
        padded = sizes.find_symbol_dependents(loop.body) if has_symbols else []
        varying, non_affine = (
            find_dependents(loop.body, [*loop.parameters, *padded]),
            find_dependents(loop.body, [*others, *padded]),
        )
        return cls(loop, strides, varying, non_affine)

    def compute_induction_values(self, builder: Builder, step_count: Var) -> dict[Var, Var]:
        """Return the value of each induction variable after `step_count` iterations."""
        values = {}
        for carry in self.loop.carries:
            if (stride := self.strides.get(carry.current)) is not None:
                factor = make_constant(np.asarray(stride).astype(carry.initial.dtype))
                delta = builder.emit_call(
                    lax.mul, builder.emit_convert(step_count, factor.dtype), factor
                )
                values[carry.current] = builder.emit_call(lax.add, carry.initial, delta)
        return values

    def _compute_stride(self, var: Var) -> int | None:
        """Return the change of `var` per iteration, valid until an integer overflows, or None."""
        if var not in self.varying:
            return 0
        if var in self.non_affine or not var.is_index:
            return None
        if var in self.strides:
            return self.strides[var]
        if converted := var.get_producer("convert_element_type"):
            return self._compute_stride(converted.operands[0])
        total = 0
        for symbol, coefficient in var.affine_expression.terms.items():
            if symbol.var is var or (stride := self._compute_stride(symbol.var)) is None:
                return None
            total += coefficient * stride
        return total

    def compute_max_trip_count(self, builder: Builder, term: Var) -> tuple[Var | None, bool]:
        """Return the maximum trip count that `term` allows, or None, and whether it is exact."""
        comparison = None if term in self.non_affine else _parse_comparison(term)
        if not comparison:
            return None, False
        relation, low, high = comparison
        low_stride, high_stride = self._compute_stride(low), self._compute_stride(high)
        ops = find_required_ops(self.loop.body, [low, high])
        if (
            low_stride is None
            or high_stride is None
            or low_stride == high_stride
            or not is_pure(*ops)
        ):
            return None, False
        if relation == "ne" and low_stride < high_stride:
            low, high, low_stride, high_stride = high, low, high_stride, low_stride
        if low_stride < 0 or high_stride > 0:
            return None, False
        induction_vars = [low, *(x for op in ops for x in op.operands if x in self.strides)]
        min_values, max_values = zip(
            *(get_dtype_bounds(x.dtype) or (0, 0) for x in induction_vars), strict=True
        )
        exit_condition = _ExitCondition(
            relation, low_stride, -high_stride, max(min_values), min(max_values)
        )
        first = builder.copy_ops(ops, ValueMap({c.current: c.initial for c in self.loop.carries}))
        step_count, is_valid = builder.emit_call(
            _ExitCondition.count_steps, exit_condition, first[low], first[high]
        )
        limit = builder.emit_call(
            lax.select, is_valid, step_count, make_constant(MAX_TRIP_COUNT, STEP_DTYPE)
        )
        return limit, is_valid.is_constant_fill(1)


_NEGATIONS = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_SWAPPED_RELATIONS = {"gt": "lt", "ge": "le"}


def _parse_comparison(term: Var) -> tuple[str, Var, Var] | None:
    """Return `term` as the relation "lt", "le" or "ne" and two integer operands, or None."""
    negation = term.get_producer("not")
    comparison_op = (negation.operands[0] if negation else term).get_producer(*_NEGATIONS)
    if (
        not comparison_op
        or not comparison_op.operands[0].is_integer
        or comparison_op.operands[0].dtype == np.uint64
    ):
        return None
    relation, (x, y) = (
        _NEGATIONS[comparison_op.name] if negation else comparison_op.name,
        comparison_op.operands,
    )
    if relation in _SWAPPED_RELATIONS:
        return _SWAPPED_RELATIONS[relation], y, x
    return None if relation == "eq" else (relation, x, y)


@attrs.frozen
class _ExitCondition:
    """A comparison of an increasing value `low` with a decreasing value `high`.

    They wrap around below `min_value` and above `max_value`.
    """

    relation: str
    low_increment: int
    high_decrement: int
    min_value: int
    max_value: int

    def count_steps(self, low: Any, high: Any) -> tuple[Any, Any]:
        """Return the trip count, and whether it is valid because nothing wraps around.

        `low` and `high` are the values after the first iteration.
        """
        stride, inclusive_offset = (
            STEP_DTYPE.type(self.low_increment + self.high_decrement),
            int(self.relation == "le"),
        )
        is_narrow = low.dtype.itemsize < STEP_DTYPE.itemsize
        low, high = low.astype(STEP_DTYPE), high.astype(STEP_DTYPE)
        distance = high - low
        if not is_narrow:  # The difference may not fit.
            clamped = jnp.minimum(distance.astype(np.uint64), np.uint64(MAX_TRIP_COUNT))
            distance = jnp.where(high < low, -1, clamped.astype(STEP_DTYPE))
        is_valid = jnp.asarray(True)
        if self.low_increment:
            is_valid &= high <= self.max_value - (self.low_increment - 1 + inclusive_offset)
        if self.high_decrement:
            is_valid &= low >= self.min_value + (self.high_decrement - 1 + inclusive_offset)
        if self.relation == "ne":
            is_valid &= (distance >= 0) & (lax.rem(distance, stride) == 0)
        step_count = 1 + lax.div(jnp.maximum(distance + inclusive_offset, 0) + (stride - 1), stride)
        return step_count, is_valid


def _compute_running_maximum(
    builder: Builder, loop: Loop, carry: Carry, step_count: Var
) -> Var | None:
    """Return the final value of `carry = max(carry, index)`, such as a growing list's length."""
    maximum = carry.next.get_producer("max")
    if not maximum or carry.current not in maximum.operands or not carry.next.is_index:
        return None
    first, second = maximum.operands
    candidate = second if first is carry.current else first
    if candidate.shape != carry.next.shape or candidate.size > 1 or not step_count.value:
        return None
    if not range_analysis.has_exact_expressions(candidate) or any(
        s.var is not loop.step for s in candidate.affine_expression.terms
    ):
        return None
    stride = sum(candidate.affine_expression.terms.values())
    max_candidate = candidate.affine_expression.constant + max(
        0, stride * (int(step_count.value) - 1)
    )
    return builder.emit_call(lax.max, carry.initial, make_constant(max_candidate, candidate.dtype))
