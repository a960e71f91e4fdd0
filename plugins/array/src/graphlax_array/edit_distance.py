"""The Levenshtein distance between sequences held in sparse tensors."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_array import index_math
from graphlax_array.arguments import get_sparse_input, read_constant_shape
from graphlax_array.registry import family
from graphlax_array.sparse_merge import merge_indices_sequentially


def _read_sparse_entries(
    ctx: XlaOpKernelContext, name: str, batch_shape: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """Return the flat batch index and the value of each entry of the sparse input `name`."""
    indices, values, _ = get_sparse_input(ctx, f"{name}_")
    sizes = jnp.array(batch_shape, np.int64)
    ctx.check_indices(indices[:, :-1], sizes, f"{name}_indices")
    return index_math.ravel_indices(indices[:, :-1], sizes), values


def _pad_sequences(
    ctx: XlaOpKernelContext, rows: jax.Array, values: jax.Array, sequence_count: int, width: int
) -> tuple[jax.Array, jax.Array]:
    """Return each sequence as a padded row, with its gaps removed, and the sequence lengths."""
    lengths = index_math.count_occurrences(rows, sequence_count)
    # With repeated indices, a sequence may be longer than the last dimension of the dense shape.
    width = ctx.constant(jnp.maximum(lengths.max(initial=0), width), speculate=width).item()
    padded = jnp.zeros((sequence_count, width), values.dtype)
    return padded.at[rows, index_math.compute_run_offsets(rows)].set(values), lengths


def _mask_omitted_batch_indices(
    hypothesis_rows: jax.Array, truth_rows: jax.Array, sequence_count: int
) -> list[jax.Array]:
    """Set to `sequence_count` the batch index of each entry that TensorFlow's result omits.

    TensorFlow treats each run of equal batch indices as a sequence, and merges the runs of both
    inputs as if they were sorted. For each batch index, the last merged pair is the result.
    """
    operands = hypothesis_rows, truth_rows
    runs = [
        lax.cumsum((index_math.compute_run_offsets(x) == 0).astype(np.int32)) - 1 for x in operands
    ]
    keys = [
        jnp.full_like(x, sequence_count).at[run].set(x)
        for x, run in zip(operands, runs, strict=True)
    ]
    merged = merge_indices_sequentially(keys[0][:, None], keys[1][:, None])
    steps = lax.iota(np.int32, merged[0].shape[0])
    last_steps = jnp.zeros(sequence_count, np.int32)
    for key, merged_runs in zip(keys, merged, strict=True):
        step_rows = jnp.where(
            merged_runs >= 0, index_math.take_rows(key, merged_runs), sequence_count
        )
        last_steps = last_steps.at[step_rows].max(steps)
    return [
        jnp.where(
            index_math.take_rows(merged_runs, index_math.take_rows(last_steps, rows)) == run,
            rows,
            sequence_count,
        )
        for rows, run, merged_runs in zip(operands, runs, merged, strict=True)
    ]


def _compute_levenshtein_distance(
    a: jax.Array, a_length: jax.Array, b: jax.Array, b_length: jax.Array
) -> jax.Array:
    columns = lax.iota(np.int32, b.shape[0] + 1)

    def compute_next_row(
        row: jax.Array, step: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, None]:
        symbol, is_present = step
        costs = jnp.append(row[:1] + 1, jnp.minimum(row[1:] + 1, row[:-1] + (symbol != b)))
        with_insertions = lax.cummin(costs - columns) + columns
        return jnp.where(is_present, with_insertions, row), None

    return lax.scan(compute_next_row, columns, (a, lax.iota(np.int32, a.shape[0]) < a_length))[0][
        b_length
    ]


@family.kernel("EditDistance")
def lower_edit_distance(ctx: XlaOpKernelContext) -> jax.Array:
    hypothesis_shape = read_constant_shape(ctx, "hypothesis_shape")
    truth_shape = read_constant_shape(ctx, "truth_shape")
    if len(hypothesis_shape) != len(truth_shape) or len(hypothesis_shape) < 2:
        raise InvalidArgumentError(
            "hypothesis_shape and truth_shape must have equal lengths >= 2, got "
            f"{list(hypothesis_shape)} and {list(truth_shape)}"
        )
    batch_shape = tuple(map(max_dim, hypothesis_shape[:-1], truth_shape[:-1]))
    sequence_count = math.prod(batch_shape)
    hypothesis_rows, hypothesis_values = _read_sparse_entries(ctx, "hypothesis", batch_shape)
    truth_rows, truth_values = _read_sparse_entries(ctx, "truth", batch_shape)
    hypothesis_rows, truth_rows = lax.cond(
        index_math.is_nondecreasing(hypothesis_rows) & index_math.is_nondecreasing(truth_rows),
        lambda: [hypothesis_rows, truth_rows],
        lambda: _mask_omitted_batch_indices(hypothesis_rows, truth_rows, sequence_count),
    )
    hypotheses = _pad_sequences(
        ctx, hypothesis_rows, hypothesis_values, sequence_count, hypothesis_shape[-1]
    )
    truths, lengths = _pad_sequences(ctx, truth_rows, truth_values, sequence_count, truth_shape[-1])
    distances = jax.vmap(_compute_levenshtein_distance)(*hypotheses, truths, lengths).astype(
        np.float32
    )
    if ctx.attr("normalize"):
        distances = jnp.where(distances == 0, 0, distances / lengths.astype(np.float32))
    return distances.reshape(batch_shape)
