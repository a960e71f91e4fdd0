"""Ragged tensors encoded as variants, the form in which `tf.map_fn` passes ragged rows."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import graphlax
from graphlax import Graph, InvalidArgumentError, Variants, XlaOpKernelContext
from graphlax_array.arguments import require_min_rank
from graphlax_array.index_math import compute_differences
from graphlax_array.ragged import check_nested_splits, compute_uniform_splits
from graphlax_array.ragged_composites import RaggedBatch, RaggedTensor
from graphlax_array.registry import family

_UNPACKS_ROWS = "_unpacks_rows"


@family.graph_pass("RaggedTensorToVariant")
def unpack_differentiated_rows(graph: Graph) -> Graph:
    """Make each row a separate value if `graph` contains TensorFlow's gradient of a ragged map.

    That saves arrays of each row's length in lists, which cannot be padded. With the lengths known
    before the loops, a short loop is unrolled instead of having graph breaks in each iteration.
    """
    if not _contains_op(graph, "RaggedTensorToVariantGradient"):
        return graph
    nodes = (
        attrs.evolve(node, attrs={**node.attrs, _UNPACKS_ROWS: True})
        if node.op == "RaggedTensorToVariant"
        else node
        for node in graph.nodes
    )
    return attrs.evolve(graph, nodes=tuple(nodes))


def _contains_op(graph: Graph, op: str) -> bool:
    functions = (x for node in graph.nodes for x in node.attrs.values() if isinstance(x, Graph))
    return any(node.op == op for node in graph.nodes) or any(_contains_op(x, op) for x in functions)


@family.kernel(
    "RaggedTensorToVariant", static_shape_reason="each row is a separate value in the program"
)
def lower_ragged_to_variant(ctx: XlaOpKernelContext) -> Any:
    nested_splits = ctx.inputs("rt_nested_splits")
    is_batched = ctx.attr("batched_input")
    values = require_min_rank(ctx, "rt_dense_values", int(is_batched or bool(nested_splits)))
    is_valid = (
        check_nested_splits(ctx, nested_splits, values, "rt_nested_splits")
        if nested_splits
        else True
    )
    if not is_batched:
        return RaggedTensor(nested_splits, values).pad_to_capacity(ctx)
    if not nested_splits:
        return Variants((RaggedTensor((), row) for row in values), values.shape[:1])
    # The checks run after the splits are read, so invalid ones are replaced by empty rows.
    batch = RaggedBatch((jnp.where(is_valid, splits, 0) for splits in nested_splits), values)
    return batch.unpack_items(ctx) if ctx.has_attr(_UNPACKS_ROWS) else batch


def _concatenate_splits(parts: Sequence[jax.Array], dtype: Any) -> jax.Array:
    lengths: list[Any] = [
        np.zeros(1, dtype),
        *(compute_differences(part).astype(dtype) for part in parts),
    ]
    return lax.cumsum(lax.concatenate(lengths, 0))


@family.kernel("RaggedTensorFromVariant")
def lower_ragged_from_variant(ctx: XlaOpKernelContext) -> list[Any]:
    """Lower RaggedTensorFromVariant. The variant tensor's axes become the outermost axes."""
    encoded, shape = ctx.input("encoded_ragged"), ctx.input_shape("encoded_ragged")
    dtype = ctx.attr("Tsplits")
    rank = ctx.attr("output_ragged_rank")
    inner_rank = ctx.attr("input_ragged_rank")
    inner_rank = max(rank - len(shape), 0) if inner_rank == -1 else inner_rank
    if (
        isinstance(encoded, RaggedBatch)
        and len(encoded.nested_splits) == rank == inner_rank + 1
        and (encoded.values.ndim == 1 or shape != (0,))  # With no rows, values.shape is [0].
    ):
        return [*(splits.astype(dtype) for splits in encoded.nested_splits), encoded.values]
    rows = Variants.from_value(graphlax.unpack_variants(ctx, encoded)).items
    if not all(
        isinstance(row, RaggedTensor) and len(row.nested_splits) == inner_rank for row in rows
    ):
        actual_types = {
            f"ragged rank {len(row.nested_splits)}"
            if isinstance(row, RaggedTensor)
            else type(row).__name__
            for row in rows
        }
        raise InvalidArgumentError(
            f"encoded_ragged must contain ragged tensors with input_ragged_rank={inner_rank}, got "
            f"{', '.join(sorted(actual_types))}"
        )
    rows = tuple(row.remove_padding(ctx) for row in rows)
    if not shape:
        return [*rows[0].nested_splits, rows[0].values]
    if not rank:
        return [jnp.stack([row.values for row in rows]).reshape(shape + rows[0].values.shape)]
    outer_splits = lax.cumsum(jnp.array([0, *(row.row_count for row in rows)], dtype))
    inner_splits = [
        _concatenate_splits([row.nested_splits[i] for row in rows], dtype)
        for i in range(inner_rank)
    ]
    parts = [row.values for row in rows if not graphlax.is_known_equal(row.values.shape[0], 0)]
    parts = parts or [row.values for row in rows[:1]]
    values = lax.concatenate(parts, 0) if parts else np.zeros(0, ctx.attr("Tvalues"))
    return [*compute_uniform_splits(shape, dtype), outer_splits, *inner_splits, values]


@family.kernel("RaggedTensorToVariantGradient")
def lower_ragged_to_variant_gradient(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower RaggedTensorToVariantGradient. A row without a gradient contributes zeros."""
    shape = ctx.constant_ints("dense_values_shape")
    dtype = ctx.attr("Tvalues")
    (gradient,) = ctx.inputs("encoded_ragged_grad")
    if isinstance(gradient, RaggedBatch):
        return gradient.values.reshape(shape)
    parts = [np.zeros(0, dtype)]
    for i, row in enumerate(Variants.from_value(gradient).items):
        if isinstance(row, RaggedTensor):
            parts.append(row.remove_padding(ctx).values.ravel())
        else:
            row_length = np.diff(ctx.constant_input("row_splits"))[i]
            parts.append(np.zeros(row_length * math.prod(shape[1:]), dtype))
    return lax.concatenate(parts, 0).reshape(shape)
