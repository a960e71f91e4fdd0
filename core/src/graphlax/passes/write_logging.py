"""Rewrites a program to update spare copies of its parameters in place, and to log the indices."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from jax import lax

from graphlax.ir import indexed_access
from graphlax.ir.builder import Builder, ValueMap
from graphlax.ir.indexed_access import WindowLayout
from graphlax.ir.ops import STEP_DTYPE, Apply, Block, Carry, Cond, Loop, Op, Program, Region
from graphlax.ir.traversal import walk_ops
from graphlax.ir.values import Var, is_static, make_constant, make_filled_constant

PASS_NAME = "in_place_variables"

# Copying a smaller array is faster than dispatching the program that replays a log.
MIN_ARRAY_BYTES = 2**20
# Replaying a log entry takes as long as copying this many bytes, plus this multiple of its window.
# A log is limited to the entries that can be replayed in the time of copying the array.
REPLAY_OVERHEAD_BYTES = 2**15
REPLAY_WINDOW_COST_RATIO = 16
# The limit on the indices in a log whose length is not static, since each call zeroes the log.
MAX_DYNAMIC_LOG_ELEMENTS = 2**16


@attrs.frozen
class LoggedWrite:
    """A write whose log has the indices of its first `capacity` executions."""

    op: Apply
    capacity: int
    can_overflow: bool


@attrs.frozen
class SparseUpdate:
    """A `result` that equals `parameter` except at the indices of `writes`.

    `versions` has the values from which `result` derives, through writes, branches and loops.
    """

    parameter: Var
    result: Var
    versions: frozenset[Var]
    writes: Sequence[LoggedWrite]


def find_sparse_updates(program: Program) -> list[SparseUpdate]:
    """Return at most one update for each large parameter of `program`."""
    results = [x for x in program.results if x.nbytes >= MIN_ARRAY_BYTES and is_static(x.shape)]
    # A target lowers a `Region` for its exact inputs and outputs, so no log can pass through one.
    if not results or any(isinstance(op, Region) for op in walk_ops(program.ops)):
        return []
    predecessors = indexed_access.find_predecessors(program.ops)
    updates: dict[Var, SparseUpdate] = {}
    for result in results:
        root, versions = indexed_access.trace_versions(result, predecessors)
        if root is None or root not in program.parameters:
            continue
        writes = list(_plan_logs(program.ops, versions, ()))
        if writes and all(write.capacity for write in writes):
            updates.setdefault(root, SparseUpdate(root, result, frozenset(versions), writes))
    return list(updates.values())


def _plan_logs(
    ops: Sequence[Op], versions: set[Var], loops: tuple[Loop, ...]
) -> Iterator[LoggedWrite]:
    """Yield the writes in `ops` that define `versions`. `loops` are the enclosing loops."""
    for op in ops:
        for block in op.blocks:
            yield from _plan_logs(block, versions, (*loops, op) if isinstance(op, Loop) else loops)
        if isinstance(op, Apply) and not versions.isdisjoint(op.outputs):
            max_count = math.prod(loop.limit.bounds[1] for loop in loops)
            window_cost = REPLAY_WINDOW_COST_RATIO * indexed_access.get_window(op).nbytes
            capacity = min(max_count, op.output.nbytes // (REPLAY_OVERHEAD_BYTES + window_cost))
            if any(loop.trip_count is None for loop in loops):
                index_count = sum(x.size for x in indexed_access.get_index_operands(op))
                capacity = min(capacity, math.ceil(MAX_DYNAMIC_LOG_ELEMENTS / max(index_count, 1)))
            yield LoggedWrite(op, capacity, can_overflow=capacity < max_count)


# For each write: the stacked indices of its executions, and the execution count.
_Logs = Mapping[Op, Sequence[Var]]


def add_write_logs(program: Program, updates: Sequence[SparseUpdate]) -> tuple[Program, list[Var]]:
    """Return a program that applies `updates` to spare parameters, and those parameters.

    They precede the original parameters, which they must equal. Reads of an original stay, so that
    they need not precede the writes. The results are the updated spares, the two values of the log
    of each write, and the original results that are not among `updates`.
    """
    spares = ValueMap({update.parameter: update.parameter.clone_var() for update in updates})
    rewriter = _Rewriter(spares, frozenset().union(*(update.versions for update in updates)))
    logs: _Logs = {x.op: _make_empty_log(x) for update in updates for x in update.writes}
    ops, final_logs = rewriter.rewrite_block(program.ops, logs)
    updated = [update.result for update in updates]
    results = [
        *updated,
        *(var for op in logs for var in final_logs[op]),
        *(var for var in program.results if var not in updated),
    ]
    return Program([*spares.values(), *program.parameters], ops, results), list(spares.values())


def _make_empty_log(write: LoggedWrite) -> list[Var]:
    operands = indexed_access.get_index_operands(write.op)
    indices = Builder(False).emit_call(
        WindowLayout.pack_indices, WindowLayout.from_op(write.op), list(operands)
    )
    return [
        make_filled_constant((write.capacity, *indices.shape), 0, indices.dtype),
        make_constant(0, STEP_DTYPE),
    ]


def _append_log_entry(layout: WindowLayout, log: Sequence[Any], operands: Sequence[Any]) -> Any:
    entries, count = log
    entries = lax.dynamic_update_index_in_dim(
        entries, layout.pack_indices(operands), count, 0, allow_negative_indices=False
    )
    return [entries, count + np.int64(1)]


@attrs.frozen
class _Rewriter:
    """Threads the logs through ops, and starts each chain of `versions` from its spare."""

    spares: ValueMap
    versions: frozenset[Var]

    def rewrite_block(self, ops: Sequence[Op], initial_logs: _Logs) -> tuple[list[Op], _Logs]:
        builder, logs = Builder(is_differentiable=False), dict(initial_logs)
        for op in ops:
            nested_logs = {x: logs[x] for x in walk_ops([op]) if x in logs}
            if isinstance(op, Apply) and nested_logs:
                operands = list(indexed_access.get_index_operands(op))
                layout = WindowLayout.from_op(op)
                logs[op] = builder.emit_call(_append_log_entry, layout, logs[op], operands)
                op = attrs.evolve(op, operands=[self.spares[op.operands[0]], *op.operands[1:]])
            elif isinstance(op, Cond | Loop) and nested_logs:
                outputs = _clone_logs(nested_logs)
                logs |= outputs
                op = (
                    self._rewrite_cond(op, nested_logs, outputs)
                    if isinstance(op, Cond)
                    else self._rewrite_loop(op, nested_logs, outputs)
                )
            builder.ops.append(op)
        return builder.ops, logs

    def _get_source(self, source: Var, target: Var) -> Var:
        return self.spares[source] if target in self.versions else source

    def _rewrite_cond(self, op: Cond, logs: _Logs, outputs: _Logs) -> Cond:
        branches = []
        for branch in op.branches:
            ops, final_logs = self.rewrite_block(branch.ops, logs)
            results = map(self._get_source, branch.results, op.outputs)
            branches.append(Block(ops, [*results, *_flatten_logs(final_logs)]))
        return attrs.evolve(op, branches=branches, outputs=[*op.outputs, *_flatten_logs(outputs)])

    def _rewrite_loop(self, op: Loop, logs: _Logs, outputs: _Logs) -> Loop:
        currents = _clone_logs(logs)
        body, nexts = self.rewrite_block(op.body, currents)
        carries = [
            attrs.evolve(carry, initial=self._get_source(carry.initial, carry.current))
            for carry in op.carries
        ]
        carries += map(Carry, *map(_flatten_logs, (logs, currents, nexts, outputs)))
        return attrs.evolve(op, carries=carries, body=body)


def _clone_logs(logs: _Logs) -> _Logs:
    return {op: [Var(x.shape, x.dtype) for x in log] for op, log in logs.items()}


def _flatten_logs(logs: _Logs) -> list[Var]:
    return [var for log in logs.values() for var in log]
