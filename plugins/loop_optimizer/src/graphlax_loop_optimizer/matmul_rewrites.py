"""Rewrites matmuls with loop-invariant weights so that less computation remains in the loop."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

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
    find_dependents,
    find_invariant_matmuls,
    find_weight_matmuls,
    get_contracted_axes,
    get_weight_axis,
    is_static,
    replace_ops,
)

# A smaller matmul costs less than the op that a rewrite would add to each iteration.
MIN_SAVED_MULTIPLICATIONS = 512
MAX_PART_COUNT = 4
# A matmul with fewer rows is bound by loading its weights, and takes as long as with this many.
MEMORY_BOUND_ROW_COUNT = 8
MAX_TRANSPOSED_COLUMNS = 4


def move_weights_to_rhs(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Rewrite `W @ x` as `(x.T @ W.T).T`, the only form that the other rewrites match."""

    def swap_operands(builder: Builder, op: Apply) -> Var | None:
        (weights, x), (axis,) = op.operands, get_contracted_axes(op, 0)
        if not is_static((*x.shape, *weights.shape)) or not x.size:
            return None
        depth, row_count = weights.shape[axis], weights.size // weights.shape[axis]
        # With more columns, the matmul is already efficient and the transposes would add time.
        if x.size // depth > max(
            min(row_count // MEMORY_BOUND_ROW_COUNT, MAX_TRANSPOSED_COLUMNS), 1
        ):
            return None
        if len(weights.shape) > 2:
            weights = builder.emit_reshape(
                builder.emit_call(jnp.moveaxis, weights, axis, -1), (row_count, depth)
            )
            axis = 1
        rows = builder.emit_reshape(
            builder.emit_call(jnp.moveaxis, x, get_contracted_axes(op, 1), -1),
            (x.size // depth, depth),
        )
        matmul = builder.emit_call(
            jnp.transpose, emit_weight_matmul(builder, op, rows, weights, axis)
        )
        return builder.emit_reshape(matmul, op.output.shape)

    return replace_ops(loop, config, find_invariant_matmuls(loop, 0), swap_operands)


def split_concatenated_operands(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Split `concat(x, h) @ W` into one matmul per part, so that of `x` can be precomputed."""
    carry_dependents = find_dependents(loop.body, [carry.current for carry in loop.carries])
    analysis = _LookupAnalysis(loop, config)

    def split_matmul(builder: Builder, op: Apply) -> Var | None:
        (x, weights), axis, column_count = op.operands, get_weight_axis(op), op.output.shape[-1]
        concatenation = x.get_producer("concatenate")
        if (
            not concatenation
            or concatenation.params["dimension"] != len(x.shape) - 1
            or x not in carry_dependents
        ):
            return None
        precomputable_parts = [
            part
            for part in concatenation.operands
            if (part not in carry_dependents and loop.predicate_index is None)
            or analysis.find_lookup(part, column_count)
        ]
        saved_multiplications = sum(part.size for part in precomputable_parts) * column_count
        if (
            saved_multiplications < MIN_SAVED_MULTIPLICATIONS
            or len(concatenation.operands) > MAX_PART_COUNT
        ):
            return None
        start, terms = 0, []
        for part in concatenation.operands:
            rows = builder.emit_slice(weights, axis, start, start := start + part.shape[-1])
            terms.append(emit_weight_matmul(builder, op, part, rows, axis))
        while len(terms) > 1:
            terms.append(builder.emit_call(lax.add, terms.pop(), terms.pop()))
        return terms[0]

    return replace_ops(loop, config, find_weight_matmuls(loop), split_matmul)


def fold_weights_into_tables(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Rewrite `table[i] @ B` as `(table @ B)[i]`, which computes the same sums before the loop."""
    analysis = _LookupAnalysis(loop, config)

    def fold_weights(builder: Builder, op: Apply) -> Var | None:
        x, weights = op.operands
        if (lookup := analysis.find_lookup(x, op.output.shape[-1])) is None:
            return None
        config.add_remark(loop, f"folded {weights.type} weights into a lookup table")
        table, indices = lookup.operands[:2]
        folded_table = emit_weight_matmul(builder, op, table, weights, get_weight_axis(op))
        if lookup.name == "gather":
            result = builder.emit_call(_gather_rows, folded_table, indices, lookup.params["mode"])
        else:
            result = builder.emit_call(_slice_row, folded_table, indices)
        return builder.emit_reshape(result, op.output.shape)

    return replace_ops(loop, config, find_weight_matmuls(loop), fold_weights)


class _LookupAnalysis:
    """Finds row lookups whose table is cheaper to multiply once than one row per iteration."""

    def __init__(self, loop: Loop, config: CompileConfig) -> None:
        varying = find_dependents(loop.body, loop.parameters)
        self._lookups = {
            op for op in loop.body if _is_row_lookup(op) and op.operands[0] not in varying
        }
        self._trip_count = estimate_trip_count(loop)
        self._memory_budget = config.options.memory_budget

    def find_lookup(self, x: Var, column_count: int) -> Apply | None:
        """Return the lookup that produces `x`, for weights with `column_count` columns."""
        depth = x.shape[-1]
        if reshaped := x.get_producer("reshape"):
            x = reshaped.operands[0]
        op = x.producer
        if op is None or op not in self._lookups or x.dtype not in ("f4", "f8"):
            return None
        row_count, table_depth = op.operands[0].shape
        if not is_static((*x.shape, row_count, column_count)) or table_depth != depth:
            return None
        is_cheaper = max(x.size // depth, MEMORY_BOUND_ROW_COUNT) * self._trip_count > row_count
        fits_budget = row_count * column_count * x.dtype.itemsize <= self._memory_budget
        is_large = depth * column_count >= MIN_SAVED_MULTIPLICATIONS
        return op if is_cheaper and fits_budget and is_large else None


def _is_row_lookup(op: Op) -> bool:
    """Return whether `op` reads whole rows of a matrix."""
    if not isinstance(op, Apply) or op.name not in ("dynamic_slice", "gather"):
        return False
    table, indices, *_ = op.operands
    if len(table.shape) != 2 or op.params["slice_sizes"] != (1, table.shape[1]):
        return False
    return op.name == "dynamic_slice" or op.params[
        "dimension_numbers"
    ] == _make_row_gather_dimensions(indices)


def _make_row_gather_dimensions(indices: Any) -> lax.GatherDimensionNumbers:
    return lax.GatherDimensionNumbers((len(indices.shape) - 1,), (0,), (0,))


def _gather_rows(table: Any, indices: Any, mode: Any) -> Any:
    return lax.gather(
        table, indices, _make_row_gather_dimensions(indices), (1, table.shape[1]), mode=mode
    )


def _slice_row(table: Any, index: Any) -> Any:
    return lax.dynamic_slice_in_dim(table, index, 1, allow_negative_indices=False)


def merge_sibling_matmuls(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Merge `h @ U` and `h @ V` into one matmul with `concat(U, V)`."""
    groups = defaultdict(list)
    captures = set(loop.captures)
    for op in find_weight_matmuls(loop):
        if op.operands[1] in captures:
            groups[op.operands[0], op.instruction].append(op)

    def emit_merged_matmul(builder: Builder, op: Apply) -> Var | None:
        group, axis = groups[op.operands[0], op.instruction], get_weight_axis(op)
        if len(group) < 2 or op not in group:
            return None
        weights = builder.emit_concatenate([other.operands[1] for other in group], 1 - axis)
        start = sum(other.output.shape[-1] for other in group[: group.index(op)])
        matmul = emit_weight_matmul(builder, op, op.operands[0], weights, axis)
        return builder.emit_slice(matmul, len(matmul.shape) - 1, start, start + op.output.shape[-1])

    return replace_ops(loop, config, find_weight_matmuls(loop), emit_merged_matmul)
