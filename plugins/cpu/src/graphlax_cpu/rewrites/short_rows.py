"""Rewrites the elementwise ops on short rows in a loop so that LLVM vectorizes them."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
from jax import lax

from graphlax.extend import (
    Apply,
    Builder,
    CompileConfig,
    Loop,
    Op,
    Var,
    primitives,
    replace_ops,
)
from graphlax_cpu.outlining import eligibility, outlined_call
from graphlax_cpu.rewrites.op_replacement import emit_op_copy
from graphlax_cpu.rewrites.simd import LANE_COUNT, MIN_VECTORIZED_ROW_LENGTH
from graphlax_cpu.rewrites.unrolling import get_row_length, has_short_rows, prevent_unrolling

# LLVM vectorizes across rows of these lengths.
INTERLEAVED_ROW_LENGTHS = (2, 3, 4, 8)

_FUSIBLE_PRIMITIVES = primitives.ELEMENTWISE | primitives.DATA_MOVEMENT | primitives.DYNAMIC_SLICES
# These branch on the index or access memory with a stride, unless their loop is unrolled.
_IRREGULAR_PRIMITIVES = primitives.parse_names("concatenate pad transpose rev tile")
_VECTORIZED_FUNCTIONS = primitives.parse_names("exp log tanh logistic")


def vectorize_short_rows(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Apply `prevent_unrolling` in each fusion of `loop.body` that has short rows."""
    fusion_roots = {carry.next for carry in loop.carries}
    irregular: set[Var] = set()
    for op in loop.body:
        if op.name not in _FUSIBLE_PRIMITIVES | primitives.REDUCTIONS:
            fusion_roots.update(op.operands)
        elif op.name in _IRREGULAR_PRIMITIVES or not irregular.isdisjoint(op.operands):
            irregular.update(op.outputs)

    def can_vectorize(var: Var) -> bool:
        return var.value is None and var not in irregular and has_short_rows(var)

    def keep_rolled(b: Builder, var: Var) -> Var:
        return b.emit_call(prevent_unrolling, var, loop.step)

    def rewrite_op(b: Builder, op: Apply) -> Var | None:
        # A new last op would change which ops XLA fuses, so this replaces an operand.
        if op.name in _VECTORIZED_FUNCTIONS:
            candidates = list(filter(has_short_rows, op.operands))
        elif op.name == "dynamic_update_slice":
            candidates = list(filter(can_vectorize, op.operands[1:2]))
        elif op.output in fusion_roots and _is_computed(op) and can_vectorize(op.output):
            candidates = [x for x in op.operands if can_vectorize(x) and x.size == op.output.size]
        else:
            return None
        if not candidates:
            return None
        replacements = {candidates[0]: keep_rolled(b, candidates[0])}
        return emit_op_copy(b, op, [replacements.get(x, x) for x in op.operands])

    fusible_ops = {op for op in loop.body if op.name in _FUSIBLE_PRIMITIVES}
    replacement = replace_ops(loop, config, fusible_ops, rewrite_op)
    if not any(can_vectorize(write.row) for write in loop.scan_outputs):
        return replacement
    b = config.make_builder()
    scan_outputs = [
        attrs.evolve(write, row=keep_rolled(b, write.row)) if can_vectorize(write.row) else write
        for write in loop.scan_outputs
    ]
    body = replacement[0].blocks[0] if replacement else loop.body
    return [attrs.evolve(loop, body=[*body, *b.ops], scan_outputs=scan_outputs)]


def _is_computed(op: Apply) -> bool:
    """Return whether `op` needs a kernel. A reshape of an array in memory does not."""
    return op.name != "reshape" or bool(op.operands[0].get_producer(*_FUSIBLE_PRIMITIVES))


def flatten_narrow_rows(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Flatten the operands of transcendental ops whose rows are shorter than a SIMD vector.

    LLVM does not vectorize such rows, but does vectorize the flattened array.
    """

    def flatten_op(b: Builder, op: Apply) -> Var | None:
        (x,), row_length = op.operands, get_row_length(op.output.shape)
        if (
            row_length >= LANE_COUNT
            or row_length in INTERLEAVED_ROW_LENGTHS
            or x.size < MIN_VECTORIZED_ROW_LENGTH
            or not eligibility.can_outline(op)
        ):
            return None
        return b.emit_reshape(
            b.emit_call(_apply_unfused_op, b.emit_reshape(x, [x.size]), op.name), x.shape
        )

    function_ops = {op for op in loop.body if op.name in _VECTORIZED_FUNCTIONS}
    return replace_ops(loop, config, function_ops, flatten_op)


def _apply_unfused_op(x: Any, name: str) -> Any:
    function = getattr(lax, name)
    implementation = functools.partial(
        outlined_call.call_unfused_function, lambda x: prevent_unrolling(function(x))
    )
    return outlined_call.call_with_reference_derivative(function, implementation, x)
