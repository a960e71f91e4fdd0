"""The CPU passes, in order. They change how an op is implemented, not what it computes."""

import functools
from collections.abc import Callable
from typing import Any

from graphlax.extend import CompileConfig, Loop, ProgramPass, make_loop_pass
from graphlax_cpu.conditions import (
    is_untransformed,
    precomputes_weights,
    supports_outlining,
)
from graphlax_cpu.cost_model import is_dominated_by_matmuls
from graphlax_cpu.outlining.regions import outline_regions
from graphlax_cpu.rewrites.fusion_boundaries import (
    break_long_chains,
    materialize_shared_values,
)
from graphlax_cpu.rewrites.in_place_slices import access_slices_in_place
from graphlax_cpu.rewrites.layers import flatten_reduced_axes, isolate_transposes
from graphlax_cpu.rewrites.lazy_error_values import defer_error_values
from graphlax_cpu.rewrites.logsumexp import convert_logsumexp_to_matmul
from graphlax_cpu.rewrites.matmul import (
    expand_small_matmuls,
    materialize_transposed_operands,
    optimize_weight_layouts,
)
from graphlax_cpu.rewrites.pairwise_ops import expand_pairwise_ops
from graphlax_cpu.rewrites.reductions import reduce_by_slices
from graphlax_cpu.rewrites.short_rows import flatten_narrow_rows, vectorize_short_rows
from graphlax_cpu.rewrites.single_thread_matmul import tile_weight_columns
from graphlax_cpu.rewrites.transposed_weights import (
    transpose_loop_weights,
    transpose_precomputed_weights,
)

_make_loop_pass = functools.partial(make_loop_pass, phase="target", condition=supports_outlining)


def _make_small_op_pass(name: str, rewrite: Callable[..., Any], **options: Any) -> ProgramPass:
    """Return a loop pass that speeds up small ops, at the cost of compile time."""
    return _make_loop_pass(name, rewrite=functools.partial(_rewrite_small_ops, rewrite), **options)


def _rewrite_small_ops(rewrite: Callable[..., Any], loop: Loop, config: CompileConfig) -> Any:
    return None if is_dominated_by_matmuls(loop) else rewrite(loop, config)


PASSES = (
    make_loop_pass("logsumexp", "loops", convert_logsumexp_to_matmul, after="loop_fission"),
    ProgramPass("lazy_error_values", "target", defer_error_values, condition=supports_outlining),
    _make_small_op_pass("small_matmuls", rewrite=expand_small_matmuls, after="matmul_orientation"),
    _make_loop_pass("transposed_operands", rewrite=materialize_transposed_operands),
    _make_loop_pass(
        "transposed_weights", rewrite=transpose_loop_weights, condition=is_untransformed
    ),
    _make_loop_pass("weight_layouts", rewrite=optimize_weight_layouts),
    _make_loop_pass("weight_tiling", rewrite=tile_weight_columns, condition=is_untransformed),
    ProgramPass("pairwise_ops", "target", expand_pairwise_ops, condition=is_untransformed),
    _make_small_op_pass("sliced_reductions", rewrite=reduce_by_slices),
    _make_small_op_pass("row_flattening", rewrite=flatten_narrow_rows),
    ProgramPass(
        "in_place_slices",
        "target",
        access_slices_in_place,
        after="licm",
        condition=is_untransformed,
    ),
    ProgramPass("flat_reductions", "target", flatten_reduced_axes, condition=supports_outlining),
    ProgramPass("isolated_transposes", "target", isolate_transposes, condition=supports_outlining),
    ProgramPass(
        "transposed_weights", "target", transpose_precomputed_weights, condition=precomputes_weights
    ),
    ProgramPass(
        "shared_values", "codegen", materialize_shared_values, condition=supports_outlining
    ),
    ProgramPass("fusion_limit", "codegen", break_long_chains, condition=supports_outlining),
    _make_small_op_pass("row_vectorization", phase="codegen", rewrite=vectorize_short_rows),
    ProgramPass("outlining", "codegen", outline_regions, condition=supports_outlining),
)
