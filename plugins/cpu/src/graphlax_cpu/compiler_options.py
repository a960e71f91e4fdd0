"""Chooses the XLA compiler options for a direct call."""

from typing import Any

import jax
import numpy as np

from graphlax.extend import Apply, Program, has_loops, primitives, walk_ops
from graphlax_cpu.cost_model import estimate_microseconds
from graphlax_cpu.outlining.eligibility import can_outline, is_large_shift
from graphlax_cpu.rewrites.layers import REDUCTION_WINDOW_SIZE
from graphlax_cpu.rewrites.transposed_weights import is_dominated_by_transposed_matmuls

# YNNPACK is faster for a larger reduction, although its operand must then be stored.
MAX_FUSED_REDUCTION_ELEMENTS = 2**20
# In a shorter program, waking another thread takes more time than it saves.
MIN_PARALLEL_MICROSECONDS = 150
# Without a reduction tree, the rounding error of a sum grows with its length.
MAX_ROW_LENGTH = 2048

YNNPACK_OPTION = "xla_cpu_experimental_ynn_fusion_type"
ONLY_MATMULS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
NO_CONVOLUTIONS = f"{ONLY_MATMULS},LIBRARY_FUSION_TYPE_REDUCE"
_OPS_WITH_HIDDEN_REDUCTIONS = primitives.parse_names("reduce scan while cond custom_jvp_call")


def choose_options(program: Program, is_partition: bool) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    pads = (op for op in walk_ops(program.ops) if op.name == "pad")
    loop_ops = walk_ops([op for op in program.ops if op.blocks])
    has_bounds_checks = not all(map(can_outline, pads)) or any(map(is_large_shift, loop_ops))
    if has_loops(*program.ops) and not has_bounds_checks:
        # At level 3, LLVM unrolls the loops over short rows instead of vectorizing them. However,
        # only level 3 hoists the bounds checks of a large `pad` or `concatenate`.
        options["xla_backend_optimization_level"] = 2
    disabled_passes = []
    if not has_loops(*program.ops):
        # XLA fuses a reduction with the ops before it, unless it calls YNNPACK for it.
        if _has_only_small_reductions(program):
            # Only for these matmuls is YNNPACK faster than Eigen.
            has_large_weights = not is_partition and is_dominated_by_transposed_matmuls(program)
            options[YNNPACK_OPTION] = ONLY_MATMULS if has_large_weights else ""
            # LLVM vectorizes the reduction of a row, but not of the windows that this pass creates.
            disabled_passes += ["tree_reduction_rewriter"] * _has_only_row_reductions(program)
        elif any(op.name == "conv_general_dilated" for op in walk_ops(program.ops)):
            options[YNNPACK_OPTION] = NO_CONVOLUTIONS  # Eigen's are faster.
    if is_partition or estimate_microseconds(program.ops, 1) < MIN_PARALLEL_MICROSECONDS:
        # After a parallel op, a program continues on one of XLA's threads, whose core may be busy.
        disabled_passes.append("cpu-parallel-task-assigner")
    if disabled_passes:
        options["xla_disable_hlo_passes"] = ",".join(disabled_passes)
    return options


def _has_only_row_reductions(program: Program) -> bool:
    """Return whether `program` has long reductions, all over a last axis of moderate length."""
    has_long_rows = False
    for op in walk_ops(program.ops):
        # `inline_dispatch` adds a conditional with a constant index.
        is_dead_branch = op.name == "cond" and op.operands[0].value is not None
        if isinstance(op, Apply) and op.name in _OPS_WITH_HIDDEN_REDUCTIONS and not is_dead_branch:
            return False
        if isinstance(op, Apply) and op.name in primitives.REDUCTIONS:
            shape, axes = op.operands[0].shape, list(op.params["axes"])
            max_length = MAX_ROW_LENGTH if axes == [len(shape) - 1] else REDUCTION_WINDOW_SIZE
            if any(shape[axis] > max_length for axis in axes):
                return False
            has_long_rows |= any(shape[axis] > REDUCTION_WINDOW_SIZE for axis in axes)
    return has_long_rows


def _has_only_small_reductions(program: Program) -> bool:
    """Return whether `program` has float reductions, as softmax does, and all are small."""
    sizes = [
        op.operands[0].size
        for op in walk_ops(program.ops)
        if op.name in primitives.REDUCTIONS and op.operands[0].dtype == np.float32
    ]
    return bool(sizes) and max(sizes) <= MAX_FUSED_REDUCTION_ELEMENTS
