"""Writes selected top-level values to memory, which ends XLA's fusions there."""

import collections
from collections.abc import Collection

from graphlax.extend import (
    Apply,
    Builder,
    CompileConfig,
    Op,
    Program,
    Var,
    is_static,
    primitives,
)
from graphlax_cpu.outlining import outlined_call
from graphlax_cpu.rewrites.op_replacement import emit_op_copy, replace_program_ops

MAX_CHAIN_LENGTH = 256
# Recomputing a value with this many ops per element takes longer than storing and loading it.
MIN_SHARED_OP_COUNT = 10
MIN_SHARED_ELEMENTS = 2**12

_FUSIBLE_PRIMITIVES = primitives.ELEMENTWISE | primitives.DATA_MOVEMENT


def break_long_chains(program: Program, config: CompileConfig) -> Program:
    """Limit the length of a fusion, since XLA's CPU compile time is quadratic in it."""
    lengths: dict[Var, int] = {}
    boundaries = set()
    for op in filter(_is_fusible, program.ops):
        length = 1 + max((lengths.get(var, 0) for var in op.operands), default=0)
        if length > MAX_CHAIN_LENGTH:
            boundaries.add(op)
        else:
            lengths[op.outputs[0]] = length
    return _materialize_outputs(program, config, boundaries)


def materialize_shared_values(program: Program, config: CompileConfig) -> Program:
    """Compute an expensive value once if several fusions use it.

    XLA copies a chain of cheap ops into each fusion, however long it is: an unrolled convolution
    before a swish and a mean would run three times.
    """
    expensive_ops = _find_expensive_ops(program)
    # The last ops of the fusions that use each value. None stands for a user that is no fusion.
    roots: dict[Var, set[Op | None]] = collections.defaultdict(set)
    roots.update({var: {None} for var in program.results})
    users: dict[Var, list[Op]] = collections.defaultdict(list)
    boundaries = set()
    for op in reversed(program.ops):
        op_roots: set[Op | None] = {op if op.name in primitives.REDUCTIONS else None}
        if _is_fusible(op):
            user_roots = roots[op.outputs[0]]
            is_shared = len(user_roots) > 1 or any(map(_is_column_reduction, user_roots))
            if None not in user_roots and is_shared and op in expensive_ops:
                boundaries.add(op)
            op_roots = {op} if None in user_roots or op in boundaries else user_roots
        elif _is_fused_barrier(op) and _are_overlapping(users[op.outputs[0]], op.outputs[0]):
            # XLA would compute the operand again for each window that reads it.
            op_roots = set(users[op.outputs[0]])
        for var in op.operands:
            roots[var] |= op_roots
            users[var].append(op)
    return _materialize_outputs(program, config, boundaries)


def _find_expensive_ops(program: Program) -> set[Op]:
    """Return the large ops that would be fused with many ops, or with a transcendental one."""
    stored = {
        x
        for op in program.ops
        if not (_is_fusible(op) or _is_fused_barrier(op) or op.name in primitives.REDUCTIONS)
        for x in op.operands
    }
    ancestors: dict[Var, set[Op]] = {}
    expensive_ops: set[Op] = set()
    for op in filter(_is_fusible, program.ops):
        (output,) = op.outputs
        if output.size < MIN_SHARED_ELEMENTS or output in stored or op.name == "broadcast_in_dim":
            continue
        fused_ops = {x for var in op.operands for x in ancestors.get(var, ())}
        if op.name not in primitives.VIEWS:
            fused_ops.add(op)
        is_expensive = len(fused_ops) >= MIN_SHARED_OP_COUNT or any(
            x in expensive_ops or x.name in primitives.TRANSCENDENTAL for x in fused_ops
        )
        ancestors[output] = {op} if is_expensive else fused_ops
        if is_expensive:
            expensive_ops.add(op)
    return expensive_ops


def _is_column_reduction(op: Op | None) -> bool:
    """Return whether `op` reduces and keeps the last axis. LLVM does not vectorize its fusion."""
    if not isinstance(op, Apply) or op.name not in primitives.REDUCTIONS:
        return False
    return len(op.operands[0].shape) - 1 not in op.params["axes"]


def _is_fused_barrier(op: Op) -> bool:
    """Return whether `op` is a barrier that XLA fuses across. It stores a padded operand anyway."""
    is_barrier = op.name == "optimization_barrier" and len(op.operands) == 1
    return is_barrier and not op.operands[0].get_producer("pad")


def _are_overlapping(users: Collection[Op], var: Var) -> bool:
    """Return whether `users` are static slices of `var` with more elements in total than it."""
    if not all(user.name == "slice" and _is_fusible(user) for user in users):
        return False
    return is_static(var.shape) and sum(user.outputs[0].size for user in users) > var.size


def _is_fusible(op: Op) -> bool:
    return isinstance(op, Apply) and op.name in _FUSIBLE_PRIMITIVES and is_static(op.output.shape)


def _materialize_outputs(program: Program, config: CompileConfig, ops: Collection[Op]) -> Program:
    def materialize_output(b: Builder, op: Apply) -> Var | None:
        if op not in ops:
            return None
        return b.emit_call(outlined_call.materialize_array, emit_op_copy(b, op, op.operands))

    return replace_program_ops(program, config, materialize_output) if ops else program
