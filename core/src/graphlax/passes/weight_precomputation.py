"""Hoists computations that depend only on weights, so that they do not run in every call."""

from collections.abc import Collection

from graphlax.ir.ops import Apply, Program, find_free_vars
from graphlax.ir.traversal import find_required_ops
from graphlax.ir.values import Var, collapse_broadcast

PASS_NAME = "weight_precomputation"

# The outputs of a hoisted op may be this much larger than twice its operands.
_MAX_EXTRA_BYTES = 2**16
_MAX_VIEW_SLICE_ELEMENTS = 2048


def find_precomputable_ops(program: Program, weights: Collection[Var]) -> list[Apply]:
    """Return the top-level ops that depend only on `weights` and constants, and expand no array."""
    invariant_vars, ops = set(weights), []
    for op in program.ops:
        if (
            isinstance(op, Apply)
            and not op.instruction.has_effects
            and all(x in invariant_vars or x.value is not None for x in op.operands)
            and sum(x.nbytes for x in op.outputs)
            <= 2 * sum(map(_get_storage_bytes, op.operands)) + _MAX_EXTRA_BYTES
            and op.name not in ("broadcast_in_dim", "iota")
        ):
            invariant_vars.update(op.outputs)
            ops.append(op)
    return ops


def split_weight_computation(program: Program, weights: Collection[Var]) -> tuple[Program, Program]:
    """Split `program` into a prologue that depends only on `weights`, and a main program.

    The main program takes the results of the prologue after the parameters of `program`.
    """
    ops = find_precomputable_ops(program, weights)
    # A view at the end of a chain costs less per call than an additional argument.
    hoisted_ops = set(ops)
    required_vars = set(
        find_free_vars([op for op in program.ops if op not in hoisted_ops], program.results)
    )
    for op in reversed(ops):
        is_view = op.name == "reshape" or (
            op.name == "slice" and op.output.size <= _MAX_VIEW_SLICE_ELEMENTS
        )
        if is_view and op.output in required_vars:
            hoisted_ops.remove(op)
            required_vars.update(op.operands)
    remaining_ops = [op for op in program.ops if op not in hoisted_ops]
    hoisted_outputs = {output for op in hoisted_ops for output in op.outputs}
    precomputed = [
        var for var in find_free_vars(remaining_ops, program.results) if var in hoisted_outputs
    ]
    prologue_ops = find_required_ops(ops, precomputed)
    prologue_parameters = [var for var in find_free_vars(prologue_ops) if var.value is None]
    main = Program([*program.parameters, *precomputed], remaining_ops, program.results)
    return Program(prologue_parameters, prologue_ops, precomputed), main


def _get_storage_bytes(var: Var) -> int:
    return var.nbytes if var.value is None else collapse_broadcast(var.value).nbytes
