"""Skips or speeds up the initialization of the buffers that loops write."""

from typing import Any

import attrs
import jax.numpy as jnp

from graphlax.extend import (
    Builder,
    Carry,
    Loop,
    Op,
    Program,
    UninitializedBuffer,
    Var,
    collapse_broadcast,
    make_constant,
    skip_views,
)
from graphlax_cpu.outlining import outlined_call

# Filling a smaller buffer is faster than passing it as an argument.
MIN_SCRATCH_BYTES = 2**16
# Several threads fill a larger buffer faster than one does.
MAX_SERIAL_FILL_BYTES = 2**22
# A matmul result needs no initialization, so pooling it only saves the OS overhead of a large
# allocation.
MIN_MATMUL_SCRATCH_BYTES = 2**21


def extract_scratch_buffers(program: Program, max_bytes: int) -> tuple[Program, list[Var]]:
    """Move the internal loop buffers of `program` to its first parameters and results.

    Return the new program and the buffer parameters, which total at most `max_bytes`. Their initial
    contents do not affect the results.
    """
    b, results = Builder(is_differentiable=False), set(map(skip_views, program.results))
    scratch: dict[Var, Var] = {}

    def reserve_buffer(var: Var) -> Var | None:
        total_bytes = var.nbytes + sum(reserved.nbytes for reserved in scratch)
        is_pooled = var not in results and total_bytes <= max_bytes
        return scratch.setdefault(var, var.clone_var()) if is_pooled else None

    def make_initial_value(carry: Carry) -> Var:
        initial = carry.initial
        if initial.value is None or initial.nbytes < MIN_SCRATCH_BYTES:
            return initial
        if isinstance(initial, UninitializedBuffer) and (buffer := reserve_buffer(carry.final)):
            return buffer
        element = collapse_broadcast(initial.value)
        if element.size > 1 or initial.nbytes > MAX_SERIAL_FILL_BYTES:
            return initial
        return b.emit_reshape(
            b.emit_call(_fill_flat_array, make_constant(element.flat[0]), initial.size),
            initial.shape,
        )

    def rewrite_op(op: Op) -> Op:
        if not isinstance(op, Loop):
            return op
        for array in map(skip_views, op.captures):
            if array.get_producer("dot_general") and array.nbytes >= MIN_MATMUL_SCRATCH_BYTES:
                reserve_buffer(array)
        return attrs.evolve(
            op, carries=[attrs.evolve(c, initial=make_initial_value(c)) for c in op.carries]
        )

    for op in program.ops:
        b.ops.append(rewrite_op(op))
    buffers = list(scratch.values())
    return Program([*buffers, *program.parameters], b.ops, [*scratch, *program.results]), buffers


def _fill_flat_array(element: Any, size: int) -> Any:
    """Return a flat array of `size` copies of `element`. XLA fills short rows with scalar code."""
    return outlined_call.call_unfused_function(lambda x: jnp.full(size, x), element)
