"""Rewrites the large ops outside loops that XLA would compile to scalar code."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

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
from graphlax_cpu.rewrites.op_replacement import replace_program_ops

MIN_ELEMENT_COUNT = 2**14
# XLA splits a reduction over a longer axis into windows of this size.
REDUCTION_WINDOW_SIZE = 32

_FUSIBLE_PRIMITIVES = primitives.ELEMENTWISE | {"pad", "slice", "concatenate"}


def flatten_reduced_axes(program: Program, config: CompileConfig) -> Program:
    """Merge the adjacent axes of a sum, such as the rows and columns of an image.

    XLA's windows over several long axes need padding and a bounds check for each element. It sums
    several short axes without windows, one output element at a time.
    """

    def flatten_axes(b: Builder, op: Apply) -> Var | None:
        (x,), axes = op.operands, sorted(op.params["axes"])
        sizes = [x.shape[axis] for axis in axes]
        is_adjacent = bool(axes) and axes[-1] - axes[0] == len(axes) - 1
        if not is_adjacent or math.prod(sizes) <= max(REDUCTION_WINDOW_SIZE, *sizes):
            return None
        return b.emit_call(_sum_flattened_axes, x, axes[0], axes[-1] + 1)

    return _replace_large_ops(program, config, "reduce_sum", flatten_axes)


def _sum_flattened_axes(x: Any, start: int, stop: int) -> Any:
    # Without the barrier, XLA restores the original axes.
    return lax.reduce_sum(lax.optimization_barrier(lax.collapse(x, start, stop)), [start])


def isolate_transposes(program: Program, config: CompileConfig) -> Program:
    """Keep a transpose out of a fusion that it would join through a reshape, as in SpaceToBatch.

    Such a fusion computes each index by divisions, which LLVM does not vectorize.
    """
    users: dict[Var, list[Op]] = collections.defaultdict(list)
    for op in program.ops:
        for var in op.operands:
            users[var].append(op)

    def isolate_transpose(b: Builder, op: Apply) -> Var | None:
        before = op.operands[0].get_producer("reshape")
        after = (x for x in users[op.output] if x.name == "reshape")
        if not (before and before.operands[0].get_producer(*_FUSIBLE_PRIMITIVES)) and not any(
            user.name in _FUSIBLE_PRIMITIVES for x in after for user in users[x.outputs[0]]
        ):
            return None
        return b.emit_call(_transpose_unfused, op.operands[0], op.params["permutation"])

    return _replace_large_ops(program, config, "transpose", isolate_transpose)


def _transpose_unfused(x: Any, permutation: tuple[int, ...]) -> Any:
    return outlined_call.call_unfused_function(
        functools.partial(jnp.transpose, axes=permutation), x
    )


def _replace_large_ops(
    program: Program,
    config: CompileConfig,
    name: str,
    replace: Callable[[Builder, Apply], Var | None],
) -> Program:
    """Call `replace` on the top-level ops `name` that have a large, static operand."""
    named_ops = (op for op in program.ops if op.name == name and is_static(op.operands[0].shape))
    large_ops = {op for op in named_ops if op.operands[0].size >= MIN_ELEMENT_COUNT}
    return replace_program_ops(
        program, config, lambda b, op: replace(b, op) if op in large_ops else None
    )
