"""Computes reductions and slices of an op on all pairs, such as `a[:, None] + b`, from `a` and `b`.

XLA would store the array of all pairs, with scalar code if its rows are short. Here each slice is
computed from slices of the small operands, so a reduction over them becomes one vectorized fusion.
"""

from typing import Any

import attrs
import jax.numpy as jnp
from jax import lax

from graphlax.extend import (
    Apply,
    Builder,
    CompileConfig,
    Program,
    Var,
    collapse_broadcast,
    is_static,
    make_constant,
    make_filled_constant,
    primitives,
    simplify_program,
)
from graphlax_cpu.outlining import outlined_call
from graphlax_cpu.rewrites.op_replacement import replace_program_ops
from graphlax_cpu.rewrites.reductions import REDUCTIONS
from graphlax_cpu.rewrites.simd import LANE_COUNT, MAX_TERM_COUNT, reduce_terms_pairwise

# A longer expression costs more compile time for each slice than it saves in run time.
MAX_EXPRESSION_OP_COUNT = 4
# Storing fewer pairs than this takes less time than an additional kernel does.
MIN_PAIR_COUNT = 256
# An operand counts as small if the array of all pairs is at least this many times as large.
MIN_EXPANSION_FACTOR = 4
# XLA's own code is as fast for a reduction over a longer last axis.
MAX_INNER_AXIS_LENGTH = 48


def expand_pairwise_ops(program: Program, config: CompileConfig) -> Program:
    op_counts: dict[Var, int] = {}
    padded_values: dict[Var, Var] = {}

    def expand_op(b: Builder, op: Apply) -> Var | None:
        if op_count := _count_expression_ops(op, op_counts):
            op_counts[op.output] = op_count
        is_user = op.operands and op.operands[0] in op_counts
        new = _expand_user(b, op, op_counts) if is_user else _widen_op(b, op, padded_values)
        if new is None:
            return None
        shape = op.output.shape
        if op.name in REDUCTIONS:
            sizes = enumerate(op.operands[0].shape)
            shape = tuple(1 if axis in op.params["axes"] else size for axis, size in sizes)
        elif new.shape == shape:
            return new
        else:
            padded_values[op.output] = new
        # XLA would repeat a reduction in each user, and drop the padding before a fused slice.
        stored = b.emit_call(outlined_call.materialize_array, new)
        return b.emit_reshape(
            b.emit_call(lax.slice, stored, (0,) * len(shape), shape), op.output.shape
        )

    replaced = replace_program_ops(program, config, expand_op)
    return program if replaced is program else simplify_program(replaced, config)


def _count_expression_ops(op: Apply, op_counts: dict[Var, int]) -> int:
    """Return the number of arithmetic ops from small operands to the output of `op`, or else 0."""
    if op.name not in primitives.ARITHMETIC or not is_static(op.output.shape):
        return 0
    max_size = op.output.size // MIN_EXPANSION_FACTOR
    if op.output.size < MIN_PAIR_COUNT or not all(
        x in op_counts or _count_stored_elements(x) <= max_size for x in op.operands
    ):
        return 0
    op_count = 1 + max(op_counts.get(x, 0) for x in op.operands)
    return op_count if op_count <= MAX_EXPRESSION_OP_COUNT else 0


def _count_stored_elements(x: Var) -> int:
    if broadcast := x.get_producer("broadcast_in_dim"):
        return broadcast.operands[0].size
    return x.size if x.value is None else collapse_broadcast(x.value).size


def _widen_op(b: Builder, op: Apply, padded_values: dict[Var, Var]) -> Var | None:
    """Return `op` on padded rows, if it is arithmetic on `padded_values` and uniform constants."""
    shapes = {padded_values[x].shape for x in op.operands if x in padded_values}
    if op.name not in primitives.ARITHMETIC or len(shapes) != 1:
        return None
    shape, operands = shapes.pop(), []
    for x in op.operands:
        if x in padded_values and x.shape == op.output.shape:
            operands.append(padded_values[x])
        elif x.value is not None and _count_stored_elements(x) == 1:
            operands.append(make_filled_constant(shape, x.value.flat[0], x.dtype))
        else:
            return None
    return b.apply_instruction(op.instruction, operands, [(shape, op.output.dtype)])[0]


def _expand_user(b: Builder, op: Apply, op_counts: dict[Var, int]) -> Var | None:
    """Return the result of a slice or a reduction along one short axis, with padded rows."""
    x = op.operands[0]
    if op.name == "slice":
        axes = [i for i, size in enumerate(op.output.shape) if size != x.shape[i]]
    elif op.name in REDUCTIONS and x.dtype.itemsize >= 4 and x.dtype.kind != "c":
        axes = [i for i in op.params["axes"] if x.shape[i] > 1]
    else:
        return None
    row_axis = max((i for i, size in enumerate(x.shape) if size > 1 and i not in axes), default=-1)
    if len(axes) != 1 or row_axis < 0 or x.shape[row_axis] < LANE_COUNT // 2:
        return None
    axis, length = axes[0], x.shape[axes[0]]
    if length > (MAX_TERM_COUNT if axis < row_axis else MAX_INNER_AXIS_LENGTH):
        return None
    slicer = _Slicer(b, op_counts, axis, row_axis)
    if op.name == "slice":
        index = op.params["start_indices"][axis]
        return slicer.emit_slice(x, index) if op.output.shape[axis] == 1 else None
    return reduce_terms_pairwise(
        lambda *terms: b.emit_call(REDUCTIONS[op.name][0], *terms),
        [slicer.emit_slice(x, index) for index in range(length)],
    )


@attrs.frozen
class _Slicer:
    """Emits slices of size 1 along `axis`. LLVM vectorizes their loop over `row_axis`."""

    builder: Builder
    op_counts: dict[Var, int]
    axis: int
    row_axis: int

    def emit_slice(self, x: Var, index: int) -> Var:
        b, axis = self.builder, self.axis
        if not x.shape:
            return x
        shape = list(x.shape)
        shape[axis], shape[self.row_axis] = 1, _get_padded_length(x.shape[self.row_axis])
        if x in self.op_counts and (op := x.producer):
            operands = [self.emit_slice(operand, index) for operand in op.operands]
            return b.apply_instruction(op.instruction, operands, [(tuple(shape), x.dtype)])[0]
        if broadcast := x.get_producer("broadcast_in_dim"):
            source, axes = broadcast.operands[0], broadcast.params["broadcast_dimensions"]
            sizes = dict(zip(axes, source.shape, strict=True))
            x = b.emit_reshape(source, [sizes.get(i, 1) for i in range(len(shape))])
        elif x.value is not None:
            x = make_constant(collapse_broadcast(x.value))
        return b.emit_call(jnp.broadcast_to, self._emit_operand_slice(x, index), tuple(shape))

    def _emit_operand_slice(self, x: Var, index: int) -> Var:
        b, shape = self.builder, list(x.shape)
        index, row_length = min(index, shape[self.axis] - 1), shape[self.row_axis]
        is_strided = self.axis > self.row_axis and row_length > 1
        if not is_strided and _get_padded_length(row_length) == row_length:
            return b.emit_slice(x, self.axis, index, index + 1)
        shape[self.axis], shape[self.row_axis] = 1, _get_padded_length(row_length)
        slices = b.emit_call(_store_padded_slices, x, self.axis, self.row_axis)
        return b.emit_reshape(b.emit_slice(slices, 0, index, index + 1), shape)


def _get_padded_length(row_length: int) -> int:
    """Round a short row up to whole vectors, since LLVM computes the remainder with scalar code."""
    return row_length + (-row_length % (LANE_COUNT // 2) if 1 < row_length < MAX_TERM_COUNT else 0)


def _store_padded_slices(x: Any, axis: int, row_axis: int) -> Any:
    """Return `x` in memory, with padding along `row_axis` and with `axis` first."""
    widths = [(0, (_get_padded_length(n) - n) * (i == row_axis)) for i, n in enumerate(x.shape)]
    return outlined_call.materialize_array(jnp.moveaxis(jnp.pad(x, widths), axis, 0))
