"""Dead code elimination."""

from collections import defaultdict
from collections.abc import Sequence

import attrs

from graphlax.ir.ops import Apply, Block, Cond, Loop, Op, Program
from graphlax.ir.values import Var


def eliminate_dead_code(program: Program) -> Program:
    """Return a copy of `program` without the code that no result, check or effect depends on.

    This removes ops, carries, scan inputs, scan outputs and branch results, but no parameters.
    """
    dependencies: dict[Var | Op | None, list[Var | Op | None]] = defaultdict(list)
    _record_dependencies(program.ops, None, dependencies)
    live: set[Var | Op | None] = set()
    pending: list[Var | Op | None] = [None, *program.results]
    while pending:
        if (item := pending.pop()) not in live:
            live.add(item)
            pending += dependencies.get(item, ())
    return attrs.evolve(program, ops=_filter_live_ops(program.ops, live))


def _record_dependencies(
    ops: Sequence[Op], parent: Op | None, dependencies: dict[Var | Op | None, list[Var | Op | None]]
) -> None:
    """Add what each value and op depends on to `dependencies`. The key None is the program."""
    for op in ops:
        dependencies[op].append(parent)
        for output in op.outputs:
            dependencies[output].append(op)
        if isinstance(op, Loop):
            dependencies[op] += [
                op.limit,
                *([] if op.predicate_index is None else [op.carries[op.predicate_index].current]),
            ]
            for carry in op.carries:
                dependencies[carry.final].append(carry.current)
                dependencies[carry.current] += [carry.initial, carry.next]
            for scan_input in op.scan_inputs:
                dependencies[scan_input.row].append(scan_input.array)
            for scan_output in op.scan_outputs:
                dependencies[scan_output.array].append(scan_output.row)
        elif isinstance(op, Cond):
            dependencies[op].append(op.index)
            for i, output in enumerate(op.outputs):
                dependencies[output] += [branch.results[i] for branch in op.branches]
        else:
            dependencies[op] += op.operands
            if not isinstance(op, Apply) or op.instruction.has_effects:
                dependencies[None].append(op)
        for block in op.blocks:
            _record_dependencies(block, op, dependencies)


def _filter_live_ops(ops: Sequence[Op], live: set[Var | Op | None]) -> list[Op]:
    return [_prune_op(op, live) for op in ops if op in live]


def _prune_op(op: Op, live: set[Var | Op | None]) -> Op:
    """Return `op` without its dead carries, scan operands, results and nested ops."""
    if isinstance(op, Loop):
        carries = [carry for carry in op.carries if carry.current in live]
        return attrs.evolve(
            op,
            carries=carries,
            body=_filter_live_ops(op.body, live),
            predicate_index=None
            if op.predicate_index is None
            else carries.index(op.carries[op.predicate_index]),
            scan_inputs=[scan_input for scan_input in op.scan_inputs if scan_input.row in live],
            scan_outputs=[
                scan_output for scan_output in op.scan_outputs if scan_output.array in live
            ],
        )
    if isinstance(op, Cond):
        live_indices = [i for i, output in enumerate(op.outputs) if output in live]
        branches = [
            Block(_filter_live_ops(branch.ops, live), [branch.results[i] for i in live_indices])
            for branch in op.branches
        ]
        return attrs.evolve(op, branches=branches, outputs=[op.outputs[i] for i in live_indices])
    return op
