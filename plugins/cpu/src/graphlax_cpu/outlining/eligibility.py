"""Decides which ops of a loop are outlined into one region.

XLA's CPU runtime dispatches each fusion separately, which takes longer than a small op does. It
compiles a call that is marked as small into one function, including its loops and branches.
"""

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from graphlax.extend import (
    MIN_LIBRARY_MATMUL_DIMENSION,
    MIN_LIBRARY_REDUCTION_SIZE,
    Apply,
    Builder,
    Effect,
    Instruction,
    Loop,
    Op,
    Var,
    convert_jaxpr,
    get_matmul_dimensions,
    is_static,
    primitives,
    walk_ops,
)

# An outlined region runs on one thread. Larger ops are left for the runtime to parallelize.
MAX_OUTLINED_OP_SIZE = 2**15
MAX_OUTLINED_MULTIPLICATIONS = 2**18
# An outlined region concatenates arrays one element at a time.
MAX_CONCATENATION_SIZE = 1024
MIN_LARGE_BUFFER_BYTES = 2**17

_SUPPORTED_DTYPES = frozenset(
    map(np.dtype, ["bool", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"])
)
_FUSIBLE_PRIMITIVES = primitives.ELEMENTWISE | primitives.DATA_MOVEMENT
_FUSIBLE_PRIMITIVES |= {
    "gather",
    "bitcast_convert_type",
    "optimization_barrier",
    "population_count",
    "reduce_precision",
}
_FUSIBLE_PRIMITIVES |= {primitives.OPAQUE_ZERO, primitives.IS_ACTIVE}
_HIGHER_ORDER_PRIMITIVES = frozenset(
    {"scan", "while", "cond", "custom_jvp_call", "custom_vmap_call", "outlined_call"}
)


def can_outline(op: Op) -> bool:
    """Return whether an outlined region can contain `op`, and runs it faster than the runtime."""
    return all(
        _can_outline_primitive(inner) if isinstance(inner, Apply) else not isinstance(inner, Effect)
        for inner in walk_ops([op])
    )


def _can_outline_primitive(op: Apply) -> bool:
    values = (*op.operands, *op.outputs)
    if not all(var.dtype in _SUPPORTED_DTYPES and is_static(var.shape) for var in values):
        return False
    if op.name == "concatenate":
        # LLVM vectorizes the rows of a shifted matrix, but not a shifted vector.
        is_matrix_shift = len(op.output.shape) > 1 and all(map(_is_slice, op.operands))
        max_size = MAX_OUTLINED_OP_SIZE if is_matrix_shift else MAX_CONCATENATION_SIZE
        return op.output.size <= max_size
    if op.name in _HIGHER_ORDER_PRIMITIVES:
        return _can_outline_subjaxprs(op.instruction)
    if op.name in primitives.DYNAMIC_SLICES:
        return (
            op.output if op.name == "dynamic_slice" else op.operands[1]
        ).size <= MAX_OUTLINED_OP_SIZE
    if op.name == primitives.ORDERED_READ:
        return op.outputs[1].size <= MAX_OUTLINED_OP_SIZE
    if op.name in primitives.REDUCTIONS:
        return op.operands[0].size < MIN_LIBRARY_REDUCTION_SIZE
    if op.name == "dot_general":
        return _can_outline_matmul(op)
    return op.name in _FUSIBLE_PRIMITIVES and (
        op.name == "reshape" or max(var.size for var in op.outputs) <= MAX_OUTLINED_OP_SIZE
    )


def is_large_shift(op: Op) -> bool:
    """Return whether `op` concatenates a slice into a large array, as a stencil does."""
    return op.name == "concatenate" and _is_large(op) and any(map(_is_slice, op.operands))


def _is_large(op: Op) -> bool:
    return any(is_static(x.shape) and x.size > MAX_CONCATENATION_SIZE for x in op.outputs)


def _is_slice(var: Var) -> bool:
    return var.get_producer("slice") is not None


@functools.lru_cache(maxsize=256)
def _can_outline_subjaxprs(instruction: Instruction) -> bool:
    """Return whether the jaxprs in `instruction` (loops, branches, JVP rules) can be outlined."""
    parameter_values = (
        x for _, p in instruction.parameters for x in (p if isinstance(p, tuple) else [p])
    )
    jaxprs = [value for value in parameter_values if isinstance(value, ClosedJaxpr)]
    return not instruction.has_effects and all(map(can_outline_jaxpr, jaxprs))


def can_outline_jaxpr(jaxpr: Any) -> bool:
    b = Builder(is_differentiable=True)
    b.splice_trace(convert_jaxpr(jaxpr), [Var(x.shape, x.dtype) for x in jaxpr.in_avals])
    # Batching a scan transposes its whole inputs and outputs, once.
    return all(can_outline(op) or getattr(op, "name", None) == "transpose" for op in b.ops)


def _can_outline_matmul(op: Apply) -> bool:
    batch_size, rows, depth, columns = get_matmul_dimensions(op)
    is_tiny = max(rows, depth, columns) < MIN_LIBRARY_MATMUL_DIMENSION
    is_supported = op.output.dtype.kind == "f" and (batch_size == 1 or is_tiny)
    return (
        is_supported
        and (is_tiny or 1 in (rows, columns))
        and batch_size * rows * depth * columns <= MAX_OUTLINED_MULTIPLICATIONS
    )


def schedule_regions(ops: Sequence[Op]) -> list[tuple[bool, list[Op]]]:
    """Group `ops` into as few sequences as their dependencies allow.

    Return `(is_eligible, ops)` for each sequence, where `is_eligible` means that it can be
    outlined.
    """
    # A region would separate the large elementwise ops from a shift that XLA fuses them with.
    has_fused_shift = any(is_large_shift(op) and not can_outline(op) for op in ops)
    stages: dict[Var, int] = {}
    scheduled, last_ordered_stage = [], 0
    for op in ops:
        is_ordered = bool(op.blocks) or not isinstance(op, Apply) or op.instruction.has_effects
        stage = max([last_ordered_stage * is_ordered, *(stages.get(var, 0) for var in op.operands)])
        is_fused = has_fused_shift and op.name in _FUSIBLE_PRIMITIVES and _is_large(op)
        stage += stage % 2 == (can_outline(op) and not is_fused)  # Even stages are outlined.
        last_ordered_stage = stage if is_ordered else last_ordered_stage
        stages.update(dict.fromkeys(op.outputs, stage))
        scheduled.append((stage, op))
    pairs_by_stage = itertools.groupby(
        sorted(scheduled, key=lambda pair: pair[0]), lambda pair: pair[0]
    )
    groups = [(stage, [op for _, op in pairs]) for stage, pairs in pairs_by_stage]
    return [(stage % 2 == 0 and _has_several_kernels(group), group) for stage, group in groups]


def is_single_fusion(ops: Sequence[Op]) -> bool:
    """Return whether XLA compiles `ops`, which must have one result, into a single fusion."""
    return all(
        isinstance(op, Apply) and op.name in _FUSIBLE_PRIMITIVES | primitives.DYNAMIC_SLICES
        for op in ops
    )


def _has_several_kernels(ops: Sequence[Op]) -> bool:
    """Slices alone have none: a region would store them, where XLA fuses them into their users."""
    names = [op.name for op in walk_ops(ops) if op.name not in primitives.VIEWS]
    return len(names) > 2 and set(names) != {"slice"}


def needs_nested_region(buffers: Collection[Var], max_buffer_count: int = 1) -> bool:
    """Return whether an iteration that uses `buffers` needs its own region within its loop's.

    From JAX 0.12 on, XLA inlines an outlined region if it could overlap an iteration's work on
    large buffers. Up to `max_buffer_count` buffers need no nested region.
    """
    is_large = any(var.nbytes >= MIN_LARGE_BUFFER_BYTES for var in buffers)
    return jax.__version_info__ >= (0, 12) and len(buffers) > max_buffer_count and is_large


def find_overwritten_buffers(ops: Sequence[Op]) -> set[Var]:
    """Return the arrays that an outlined region of `ops` updates in place."""
    # An ordered read passes its array on to a write.
    updates = (op for op in ops if op.name in ("dynamic_update_slice", primitives.ORDERED_READ))
    carries = (carry for op in ops if isinstance(op, Loop) for carry in op.carries)
    return {*(op.operands[0] for op in updates), *(carry.initial for carry in carries)}
