"""Rewrites the matmuls in a loop into the forms that are fastest on a CPU."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from graphlax.extend import (
    Apply,
    Builder,
    CompileConfig,
    Loop,
    Op,
    Var,
    emit_weight_matmul,
    estimate_trip_count,
    find_weight_matmuls,
    get_matmul_dimensions,
    get_weight_axis,
    is_static,
    replace_ops,
)
from graphlax_cpu.outlining import eligibility, outlined_call
from graphlax_cpu.rewrites.simd import (
    HAS_AVX512,
    LANE_COUNT,
    MAX_TERM_COUNT,
    MIN_VECTORIZED_ROW_LENGTH,
    reduce_terms_pairwise,
)

# Up to this many vector multiplications are faster than a call to XLA's library. Without AVX-512,
# each takes two instructions.
MAX_VECTOR_MULTIPLICATIONS = 2048 if HAS_AVX512 else 1024
# For a longer vector, XLA's own vector-matrix code is faster, except with AVX-512 before JAX 0.12.
MAX_VECTOR_LENGTH = (
    MAX_TERM_COUNT if HAS_AVX512 and jax.__version_info__ < (0, 12) else MIN_VECTORIZED_ROW_LENGTH
)
# Two layouts of a larger matrix would evict each other from the cache.
MAX_DUPLICATED_WEIGHT_BYTES = 2**18
# Fewer iterations do not amortize a pass over the weights.
MIN_TRIP_COUNT = 8


def is_static_real_matmul(op: Op) -> bool:
    """Return whether `op` is a float32 or float64 matmul with static shapes."""
    if not isinstance(op, Apply) or op.name != "dot_general" or op.output.dtype not in ("f4", "f8"):
        return False
    return all(x.dtype == op.output.dtype and is_static(x.shape) for x in op.operands)


def expand_small_matmuls(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Expand the small matmuls in `loop` into sums of outer products, which can be outlined."""

    def expand_matmul(b: Builder, op: Apply) -> Var | None:
        batch_size, rows, depth, columns = get_matmul_dimensions(op)
        if rows == columns == 1 and batch_size * depth <= eligibility.MAX_OUTLINED_OP_SIZE:
            x, y = (b.emit_reshape(z, (batch_size, depth)) for z in _reshape_to_matrices(b, op))
            return b.emit_reshape(
                b.emit_call(lax.reduce_sum, b.emit_call(lax.mul, x, y), (1,)), op.output.shape
            )
        is_vector = batch_size == 1 and 1 in (rows, columns)
        if not is_small_matmul(op) or (
            is_vector and (columns < LANE_COUNT // 2 or depth > MAX_VECTOR_LENGTH)
        ):
            return None
        y, y_contracting = op.operands[1], op.params["dimension_numbers"][0][1]
        is_transposed_in_loop = len(y.shape) - 1 in y_contracting and y not in loop.captures
        if is_vector and depth >= MIN_VECTORIZED_ROW_LENGTH and is_transposed_in_loop:
            return None
        result = b.emit_call(
            _sum_outer_products, *_reshape_to_matrices(b, op), op.params["precision"]
        )
        return b.emit_reshape(result, op.output.shape)

    return replace_ops(loop, config, set(filter(is_static_real_matmul, loop.body)), expand_matmul)


def is_small_matmul(op: Apply) -> bool:
    batch_size, rows, depth, columns = get_matmul_dimensions(op)
    # The remaining columns take one narrower vector for each power of two.
    vector_count = columns // LANE_COUNT + (columns % LANE_COUNT).bit_count()
    return (
        depth <= MAX_TERM_COUNT
        and batch_size * rows * depth * vector_count <= MAX_VECTOR_MULTIPLICATIONS
    )


def _reshape_to_matrices(b: Builder, op: Apply) -> tuple[Var, Var]:
    """Return the operands of `op` as `[batch, rows, depth]` and `[batch, depth, columns]`."""
    batch_size, rows, depth, columns = get_matmul_dimensions(op)
    (x_contracting, y_contracting), (x_batch, y_batch) = op.params["dimension_numbers"]
    x_destinations = (*range(len(x_batch)), *range(-len(x_contracting), 0))
    x = b.emit_call(jnp.moveaxis, op.operands[0], x_batch + x_contracting, x_destinations)
    y = b.emit_call(
        jnp.moveaxis,
        op.operands[1],
        y_batch + y_contracting,
        (*range(len(y_batch + y_contracting)),),
    )
    return b.emit_reshape(x, (batch_size, rows, depth)), b.emit_reshape(
        y, (batch_size, depth, columns)
    )


def _sum_outer_products(x: Any, y: Any, precision: Any) -> Any:
    def compute_sum(x: Any, y: Any) -> Any:
        return reduce_terms_pairwise(
            lax.add, [x[:, :, k : k + 1] * y[:, k : k + 1] for k in range(x.shape[2])]
        )

    reference = functools.partial(jnp.matmul, precision=precision)
    return outlined_call.call_with_reference_derivative(
        reference, functools.partial(outlined_call.call_unfused_function, compute_sum), x, y
    )


def materialize_transposed_operands(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Materialize `x.T` for each small `x.T @ y` in `loop`.

    XLA would otherwise call a library that takes several microseconds to start.
    """

    def materialize_operand(b: Builder, op: Apply) -> Var | None:
        (x, y), ((x_axes, y_axes), (batch, _)) = op.operands, op.params["dimension_numbers"]
        is_matrix = len(x.shape) == 2 and 1 not in get_matmul_dimensions(op)[1:]
        if batch or x_axes != (0,) or not is_matrix or x.size > eligibility.MAX_OUTLINED_OP_SIZE:
            return None
        rows = b.emit_call(outlined_call.materialize_array, b.emit_call(jnp.transpose, x))
        return b.build_dot(op, rows, y, (((1,), y_axes), ((), ())))

    return replace_ops(
        loop, config, set(filter(is_static_real_matmul, loop.body)), materialize_operand
    )


def optimize_weight_layouts(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Transpose and pad loop-invariant weights before `loop`.

    A matmul is fastest if the weights have one row of whole SIMD vectors per input feature.
    """
    before, captures = config.make_builder(), set(loop.captures)
    matmuls = [
        op
        for op in find_weight_matmuls(loop)
        if op.operands[1] in captures and is_static_real_matmul(op)
    ]
    use_counts = Counter(op.operands[1] for op in matmuls)

    def choose_layout(b: Builder, op: Apply) -> Var | None:
        x, weights = op.operands
        _, rows, depth, columns = get_matmul_dimensions(op)
        axis, width = 0, columns
        if rows == 1:
            is_too_large_to_copy = (
                use_counts[weights] > 1 and weights.nbytes > MAX_DUPLICATED_WEIGHT_BYTES
            )
            is_cached = eligibility.can_outline(op) and not is_too_large_to_copy
            if not is_cached and weights.shape[1] >= min(
                weights.shape[0], MIN_VECTORIZED_ROW_LENGTH
            ):
                return None  # It is memory-bound in either layout.
            axis = int(columns < min(depth, MIN_VECTORIZED_ROW_LENGTH))
            width += (
                -columns % LANE_COUNT if is_cached and columns > MIN_VECTORIZED_ROW_LENGTH else 0
            )
        if (axis, width) == (get_weight_axis(op), columns) or 1 in weights.shape:
            return None
        if axis != get_weight_axis(op):
            weights = before.emit_call(lax.transpose, weights, (1, 0))
        if width > columns:
            weights = before.emit_call(_pad_columns, weights, width)
        # Mark `weights` as loop-invariant, so that its transpose is not folded into the matmul.
        b.first_serial = weights.serial
        return b.emit_slice(
            emit_weight_matmul(b, op, x, weights, axis), len(x.shape) - 1, 0, columns
        )

    if estimate_trip_count(loop) < MIN_TRIP_COUNT:
        return None
    replaced = replace_ops(loop, config, matmuls, choose_layout)
    return replaced and [*before.ops, *replaced]


def _pad_columns(weights: Any, width: int) -> Any:
    return jnp.pad(weights, [(0, 0), (0, width - weights.shape[1])])
