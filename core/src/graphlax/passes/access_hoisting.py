"""Moves the sparse reads and writes of large arrays out of branches.

Under `vmap`, a branch becomes a select between whole results. The transpose of a branch returns a
whole cotangent for each array that it reads. XLA may copy an array that only some branches write.
So a branch is split at each access, which runs unconditionally, and a write is masked:

    x = cond(p, write(x, i, f(x[j])), x)  =>  row = x[j]
                                              update = cond(p, f(row), 0)
                                              x = write(x, i, update, if p)
"""

from collections.abc import Sequence

import attrs
from jax import lax

from graphlax.ir import indexed_access, primitives
from graphlax.ir.builder import Builder, ValueMap
from graphlax.ir.ops import Apply, Block, Cond, Loop, Op, Program, find_free_vars
from graphlax.ir.traversal import find_required_ops, is_pure
from graphlax.ir.values import Var, make_constant, make_filled_constant
from graphlax.linear_maps import is_inexact
from graphlax.passes.config import CompileConfig
from graphlax.passes.loop_rewriter import make_alias, rewrite_loops, simplify_program

_INDEX_PRIMITIVES = primitives.ARITHMETIC | primitives.DATA_MOVEMENT | primitives.REDUCTIONS


def hoist_sparse_accesses(program: Program, config: CompileConfig) -> Program:
    """Rewrite the conditionals in loops, and all of a direct call, which updates in place."""
    program = rewrite_loops(program, _rewrite_loop, config)
    if config.is_differentiable or (ops := _rewrite_block(program.ops, config)) == list(
        program.ops
    ):
        return program
    return simplify_program(attrs.evolve(program, ops=ops), config)


def _rewrite_loop(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    body = _rewrite_block(loop.body, config)
    if body == list(loop.body):
        return None
    config.add_remark(loop, "reads and writes of large arrays moved out of conditionals")
    return [attrs.evolve(loop, body=body)]


def _rewrite_block(ops: Sequence[Op], config: CompileConfig) -> list[Op]:
    return [x for op in ops for x in (_rewrite_cond(op, config) if isinstance(op, Cond) else [op])]


def _rewrite_cond(cond: Cond, config: CompileConfig) -> Sequence[Op]:
    blocks = [_rewrite_block(ops, config) for ops in cond.blocks]
    builder = config.make_builder()
    builder.source = cond.source
    if blocks != list(map(list, cond.blocks)):
        # The copy has no aliases, which would hide the writes of the nested conditionals.
        pairs = zip(blocks, cond.branches, strict=True)
        branches = [_copy_block(Block(ops, branch.results), config) for ops, branch in pairs]
        cond = attrs.evolve(cond, branches=branches)
    updates = _find_sparse_updates(cond, config)
    accesses = _find_accesses(cond, updates, config)
    if not accesses:
        return [cond]

    # A masked write of another branch leaves an array unchanged, so the branches share one chain.
    arrays, remainders = ValueMap(), []
    other_indices = [index for index in range(len(cond.outputs)) if index not in updates]
    for branch_index, branch in enumerate(cond.branches):
        splitter = _BranchSplitter(builder, cond, branch_index, ValueMap(arrays))
        remaining_ops = splitter.hoist_accesses(accesses)
        arrays.update((x.array, splitter.values[branch.results[i]]) for i, x in updates.items())
        inner = builder.create_nested_builder()
        remainder = Block(remaining_ops, [branch.results[index] for index in other_indices])
        remainders.append((inner, inner.inline_block(remainder, splitter.values)))
    outputs = dict(zip(other_indices, builder.build_cond(cond.index, remainders), strict=True))
    outputs |= {index: arrays[update.array] for index, update in updates.items()}
    return [*builder.ops, *(make_alias(cond.outputs[index], x) for index, x in outputs.items())]


def _copy_block(block: Block, config: CompileConfig) -> Block:
    builder = config.make_builder()
    results = builder.inline_block(block, ValueMap())
    return Block(builder.ops, results)


@attrs.frozen
class _Update:
    """An output that each branch derives from the outer `array`, by some of `writes`."""

    array: Var
    writes: Sequence[Op]


def _find_sparse_updates(cond: Cond, config: CompileConfig) -> dict[int, _Update]:
    """Return the updates by output index, at most one for each array."""
    ops = [op for block in cond.blocks for op in block]
    min_bytes = 0 if config.is_differentiable else indexed_access.MIN_LARGE_ARRAY_BYTES
    maskable_writes = filter(indexed_access.is_maskable_write, ops)
    writes = [op for op in maskable_writes if op.outputs[0].nbytes >= min_bytes]
    predecessors = {op.outputs[0]: op.operands[:1] for op in writes}
    updates: dict[int, _Update] = {}
    for index, output in enumerate(cond.outputs if writes else ()):
        results = [branch.results[index] for branch in cond.branches]
        array, versions = indexed_access.trace_versions(output, {**predecessors, output: results})
        is_new = all(array is not update.array for update in updates.values())
        if array and array in cond.operands and is_new:
            updates[index] = _Update(array, indexed_access.find_writes(writes, versions))
    return updates


def _find_accesses(cond: Cond, updates: dict[int, _Update], config: CompileConfig) -> set[Op]:
    """Return the ops to hoist: the writes of `updates`, and reads of available arrays."""
    ops = [op for block in cond.blocks for op in block]
    writes = {write for update in updates.values() for write in update.writes}
    arrays = {var for write in writes for var in (write.operands[0], *write.outputs)}
    if config.is_differentiable:
        arrays.update(var for var in cond.operands if is_inexact(var) and var.value is None)
    reads = (op for op in ops if indexed_access.is_sparse_access(op, indexed_access.READS))
    return writes | {read for read in reads if read.operands[0] in arrays}


@attrs.frozen
class _BranchSplitter:
    """Appends parts of one branch to `builder`. `values` maps its values to those outside it."""

    builder: Builder
    cond: Cond
    branch_index: int
    values: ValueMap

    def hoist_accesses(self, accesses: set[Op]) -> list[Op]:
        """Append `accesses` and the ops that they require. Return the other ops of the branch."""
        branch = self.cond.branches[self.branch_index]
        pending: list[Op] = []
        for position, op in enumerate(branch.ops):
            if not isinstance(op, Apply) or op not in accesses:
                pending.append(op)
                continue
            required = find_required_ops(pending, op.operands)
            if not all(isinstance(x, Apply) and is_pure(x) for x in required):
                required = pending  # Checks and effects stay in order, and before a loop.
            pending = [x for x in pending if x not in required]
            later_ops = [*pending, *branch.ops[position:]]
            self._emit_conditionally(required, find_free_vars(later_ops, branch.results))
            self._emit_access(op)
        return pending

    def _emit_conditionally(self, ops: Sequence[Op], live_vars: Sequence[Var]) -> None:
        """Append `ops` in a `Cond` that yields their `live_vars`, or zeros in other branches."""
        if all(map(_is_index_arithmetic, ops)):
            self.builder.copy_ops(ops, self.values)
            return
        outputs = [var for op in ops for var in op.outputs if var in live_vars]
        zeros = [make_filled_constant(var.shape, 0, var.dtype) for var in outputs]
        branches = [(self.builder.create_nested_builder(), zeros) for _ in self.cond.branches]
        inner = branches[self.branch_index][0]
        branches[self.branch_index] = inner, inner.inline_block(Block(ops, outputs), self.values)
        results = self.builder.build_cond(self.cond.index, branches)
        self.values.update(zip(outputs, results, strict=True))

    def _emit_access(self, op: Apply) -> None:
        operands = self.values.map_values(op.operands)
        if op.name in indexed_access.WRITES:
            index = self.cond.index
            is_taken = self.builder.emit_call(
                lax.eq, index, make_constant(self.branch_index, index.dtype)
            )
            operands = self.builder.emit_call(
                indexed_access.mask_write_operands, op.name, is_taken, operands
            )
        types = [(op.output.shape, op.output.dtype)]
        [self.values[op.output]] = self.builder.apply_instruction(op.instruction, operands, types)


def _is_index_arithmetic(op: Op) -> bool:
    """Return whether `op` is cheap, and has no derivative that speculation could corrupt."""
    sizes = (var.size for var in (*op.operands, *op.outputs))
    return (
        op.name in _INDEX_PRIMITIVES
        and not any(map(is_inexact, op.outputs))
        and max(sizes) <= indexed_access.MAX_SMALL_ARRAY_SIZE
    )
