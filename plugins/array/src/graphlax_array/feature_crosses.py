"""Feature crosses: the hashed Cartesian product of the columns' values within each row."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, UnsupportedOpError, XlaOpKernelContext
from graphlax_array import index_math
from graphlax_array.arguments import get_sparse_inputs
from graphlax_array.ragged import compute_ragged_indices, compute_row_splits
from graphlax_array.registry import family

_MULTIPLIER = np.uint64(0xC6A4A7935BD1E995)


class Column(NamedTuple):
    values: jax.Array
    row_lengths: jax.Array


def _combine_fingerprints(first: jax.Array, second: jax.Array) -> jax.Array:
    """Combine the fingerprints `first` and `second` with TensorFlow's hash function."""

    def xor_high_bits(x: jax.Array) -> jax.Array:
        return x ^ (x >> 47)

    combined = (
        first ^ _MULTIPLIER ^ (xor_high_bits(second * _MULTIPLIER) * _MULTIPLIER)
    ) * _MULTIPLIER
    return xor_high_bits(xor_high_bits(combined) * _MULTIPLIER)


def _count_row_entries(rows: jax.Array, row_count: int) -> jax.Array:
    """Count the entries of each row. TensorFlow stops reading at the first that is out of order."""
    is_unordered = rows < index_math.shift_rows(rows)
    is_read = lax.cummax(is_unordered.astype(np.int32)) == 0
    return index_math.count_occurrences(jnp.where(is_read, rows, row_count), row_count)


def _read_columns(ctx: XlaOpKernelContext) -> list[Column]:
    """Return the sparse columns, followed by the dense columns."""
    indices, shapes, dense = map(ctx.inputs, ("indices", "shapes", "dense_inputs"))
    for index, (_, _, shape) in enumerate(get_sparse_inputs(ctx)):
        if len(shape) != 2:
            raise InvalidArgumentError(f"shapes[{index}] must have length 2, got {len(shape)}")
    for index, x in enumerate(dense):
        if x.ndim != 2:
            raise InvalidArgumentError(
                f"dense_inputs[{index}] must have rank 2, got shape {list(x.shape)}"
            )
    row_counts = [*(x.shape[0] for x in dense), *(ctx.constant(x[0]).item() for x in shapes)]
    if not row_counts or any(count != row_counts[0] for count in row_counts):
        raise InvalidArgumentError(
            "shapes[i][0] and dense_inputs[i].shape[0] must all be equal, got batch sizes "
            f"{row_counts}"
        )
    row_count = row_counts[0]
    lengths = (_count_row_entries(x[:, 0], row_count) for x in indices)
    return [
        *map(Column, ctx.inputs("values"), lengths),
        *(Column(x.ravel(), lax.full([row_count], x.shape[1], np.int32)) for x in dense),
    ]


@family.kernel("SparseCross", ignore=["internal_type"])
def lower_sparse_cross(ctx: XlaOpKernelContext) -> list[jax.Array]:
    """Lower a hashed SparseCross. The last column varies fastest."""
    if not ctx.attr("hashed_output") or not all(isinstance(x, jax.Array) for x in ctx.inputs()):
        raise UnsupportedOpError(
            "SparseCross requires hashed_output=True and integer inputs, got "
            f"hashed_output={ctx.attr('hashed_output')}, sparse_types={ctx.attr('sparse_types')} "
            f"and dense_types={ctx.attr('dense_types')}"
        )
    columns = _read_columns(ctx)
    lengths = functools.reduce(lax.mul, (column.row_lengths for column in columns))
    entry_count = ctx.constant(lengths.sum(dtype=np.int32)).item()
    rows, column_indices = compute_ragged_indices(compute_row_splits(lengths), entry_count)

    features, remaining = [], column_indices
    for values, row_lengths in reversed(columns):
        remaining, offsets = jnp.divmod(remaining, index_math.take_rows(row_lengths, rows))
        starts = index_math.take_rows(compute_row_splits(row_lengths), rows)
        features.append(index_math.take_rows(values, starts + offsets).astype(np.uint64))
    key = lax.full([entry_count], np.int64(ctx.attr("hash_key")).astype(np.uint64))
    hashes = functools.reduce(_combine_fingerprints, reversed(features), key)
    bucket_count = np.uint64(ctx.attr("num_buckets") or np.iinfo(np.int64).max)
    return [
        jnp.stack([rows, column_indices], 1, dtype=np.int64),
        lax.rem(hashes, bucket_count).astype(np.int64),
        jnp.array([lengths.shape[0], lengths.max(initial=0)], np.int64),
    ]
