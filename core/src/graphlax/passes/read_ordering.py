"""Orders the sparse reads of a large array before the op that overwrites it in place."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from graphlax.compat.workarounds.ordered_read import read_in_order
from graphlax.ir import indexed_access
from graphlax.ir.builder import Builder, ValueMap
from graphlax.ir.indexed_access import WindowLayout
from graphlax.ir.ops import Apply, Block, Cond, Instruction, Loop, Op, Program
from graphlax.ir.traversal import find_dependents, find_required_ops, is_pure, walk_ops
from graphlax.ir.values import Var
from graphlax.passes.config import CompileConfig
from graphlax.passes.loop_rewriter import make_alias, simplify_program


def order_reads_before_writes(program: Program, config: CompileConfig) -> Program:
    """Make each op that overwrites an array depend on its reads, so that XLA does not copy it."""
    if not any(_is_large_array_read(op) for op in walk_ops(program.ops)):
        return program
    # XLA must copy a parameter anyway. Under a transformation, only a loop repeats the copy.
    rewriter = _Rewriter(config, frozenset(program.parameters))
    ops = rewriter.rewrite_block(program.ops, program.results, not config.is_differentiable)
    if not rewriter.has_changed:
        return program
    return simplify_program(attrs.evolve(program, ops=ops), config)


def _is_large_array_read(op: Op) -> bool:
    return (
        indexed_access.is_sparse_access(op, indexed_access.READS)
        and op.operands[0].nbytes >= indexed_access.MIN_LARGE_ARRAY_BYTES
        and op.operands[0].value is None
    )


def _overwrites_array(op: Op, array: Var) -> bool:
    if isinstance(op, Loop) and any(carry.initial is array for carry in op.carries):
        return True
    if isinstance(op, Cond):
        return any(_overwrites_array(inner, array) for block in op.blocks for inner in block)
    return op.name in indexed_access.WRITES and op.operands[0] is array


@attrs.define
class _Rewriter:
    config: CompileConfig
    parameters: frozenset[Var]
    has_changed: bool = False

    def rewrite_block(
        self, ops: Sequence[Op], results: Sequence[Var], is_enabled: bool
    ) -> list[Op]:
        """Rewrite the blocks nested in `ops`, and `ops` themselves if `is_enabled`."""
        ops = [self._rewrite_nested_blocks(op, is_enabled) for op in ops]
        reads = filter(_is_large_array_read, ops) if is_enabled else ()
        for array in dict.fromkeys(read.operands[0] for read in reads):
            write = next((op for op in ops if _overwrites_array(op, array)), None)
            if write and array not in self.parameters:
                ops = self._order_reads(ops, results, array, write)
        return ops

    def _rewrite_nested_blocks(self, op: Op, is_enabled: bool) -> Op:
        if isinstance(op, Loop):
            return attrs.evolve(op, body=self.rewrite_block(op.body, op.results, is_enabled=True))
        if isinstance(op, Cond):
            branches = [
                Block(self.rewrite_block(x.ops, x.results, is_enabled), x.results)
                for x in op.branches
            ]
            return attrs.evolve(op, branches=branches)
        return op

    def _order_reads(
        self, ops: list[Op], results: Sequence[Var], array: Var, write: Op
    ) -> list[Op]:
        """Return `ops` with `array` threaded through its reads, and then into `write`.

        If one read needs that, all are threaded: XLA would fuse another one into `write`, and copy
        the array since that fusion has two versions of it as operands.
        """
        position, moved_ops, reads = ops.index(write), set[Op](), set[Op]()
        later_ops = ops[position:]
        for read in (x for x in ops if _is_large_array_read(x) and x.operands[0] is array):
            required_ops = find_required_ops(later_ops, read.outputs)
            if all(isinstance(x, Apply) and x is not write and is_pure(x) for x in required_ops):
                reads.add(read)
                moved_ops.update(required_ops)
        # A transformation changes the users of a read: its window may become a residual.
        if not reads or (
            not self.config.is_differentiable
            and _is_write_only_consumer(reads, write, ops, results)
        ):
            return ops

        builder, version = self.config.make_builder(), array
        for op in [*ops[:position], *(op for op in later_ops if op in moved_ops)]:
            if isinstance(op, Apply) and op in reads:
                builder.source = op.source
                version, window = _emit_ordered_read(builder, op, version)
                op = make_alias(op.output, window)
            builder.ops.append(op)
        outputs = builder.copy_ops([write], ValueMap({array: version})).map_values(write.outputs)
        builder.ops += map(make_alias, write.outputs, outputs)
        self.has_changed = True
        return [*builder.ops, *(op for op in later_ops[1:] if op not in moved_ops)]


def _is_write_only_consumer(
    reads: set[Op], write: Op, ops: Sequence[Op], results: Sequence[Var]
) -> bool:
    """Return whether the windows of `reads` reach `results` only through `write`."""
    predecessors = {write, *find_required_ops(ops, write.outputs)}
    windows = [var for read in reads for var in read.outputs]
    dependents = find_dependents([op for op in ops if op is not write], windows)
    other_operands = (var for op in ops if op not in predecessors for var in op.operands)
    return dependents.isdisjoint([*results, *other_operands])


def _emit_ordered_read(builder: Builder, op: Apply, array: Var) -> tuple[Var, Var]:
    if op.name == "gather":
        read, indices = functools.partial(_bind_gather, op.instruction), op.operands[1]
        return builder.emit_call(read_in_order, read, array, indices)
    layout, starts = WindowLayout.from_op(op), list(indexed_access.get_index_operands(op))
    indices = builder.emit_call(WindowLayout.pack_indices, layout, starts)
    return builder.emit_call(read_in_order, layout.read_window, array, indices)


def _bind_gather(instruction: Instruction, array: Any, indices: Any) -> Any:
    return instruction.bind_operands([array, indices])[0]
