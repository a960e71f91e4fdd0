"""Computes the values in a check's error message only if the check fails."""

from collections.abc import Sequence

import attrs
import numpy as np

from graphlax.extend import (
    Apply,
    Builder,
    Check,
    CompileConfig,
    Loop,
    Op,
    Program,
    ValueMap,
    Var,
    eliminate_dead_code,
    find_required_ops,
    is_pure,
    is_static,
    make_filled_constant,
    rewrite_loops,
    simplify_program,
)

# Searching at most this many elements for the failing index is faster than a branch.
MAX_EAGER_SEARCH_SIZE = 64


def defer_error_values(program: Program, config: CompileConfig) -> Program:
    def rewrite_loop(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
        body = _defer_error_values_in_block(loop.body, loop.results, config.make_builder())
        return body and [attrs.evolve(loop, body=body)]

    program = rewrite_loops(program, rewrite_loop, config)
    ops = _defer_error_values_in_block(program.ops, program.results, config.make_builder())
    return simplify_program(attrs.evolve(program, ops=ops), config) if ops else program


def _defer_error_values_in_block(
    ops: Sequence[Op], results: Sequence[Var], b: Builder
) -> Sequence[Op] | None:
    impure_ops = [op for op in ops if not is_pure(op)]
    required = [
        x for op in impure_ops for x in ([op.predicate] if isinstance(op, Check) else op.operands)
    ]
    message_only_ops = set(ops).difference(
        find_required_ops(ops, [*results, *required]), impure_ops
    )
    is_changed = False
    for op in ops:
        if isinstance(op, Check) and all(is_static(var.shape) for var in op.values):
            search_ops = _find_ancestors(op.values, message_only_ops)
            if any(
                var.size > MAX_EAGER_SEARCH_SIZE
                for search_op in search_ops
                for var in search_op.operands
            ):
                op, is_changed = _build_lazy_check(b, op, search_ops), True
        b.ops.append(op)
    # Remove the original search, or common subexpression elimination would merge its copy into it.
    return eliminate_dead_code(Program([], b.ops, results)).ops if is_changed else None


def _find_ancestors(values: Sequence[Var], candidates: set[Op]) -> list[Apply]:
    ancestors: set[Apply] = set()
    pending = list(values)
    while pending:
        op = pending.pop().producer
        if op is not None and op in candidates and op not in ancestors:
            ancestors.add(op)
            pending += op.operands
    return sorted(ancestors, key=lambda op: op.output.serial)


def _build_lazy_check(b: Builder, check: Check, search_ops: Sequence[Op]) -> Check:
    failed, passed = b.create_nested_builder(), b.create_nested_builder()
    values = failed.copy_ops(search_ops, ValueMap()).map_values(check.values)
    placeholders = [make_filled_constant(var.shape, 0, var.dtype) for var in values]
    lazy_values = b.build_cond(
        b.emit_convert(check.predicate, np.int32), [(failed, values), (passed, placeholders)]
    )
    return Check(check.predicate, check.failure, lazy_values)
