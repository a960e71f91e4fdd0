"""Ops on arrays whose sizes depend on values, under the caller's `jax.jit`.

There a guard that fails is an error, so each case also shows that no guard excludes a valid size.
"""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import assert_same

MATRIX = np.float32(np.arange(15).reshape(5, 3) * 7 % 15 - 6)
SPLITS = np.int64([0, 2, 2, 3, 5, 5])


def summarize_tensor(x):
    """Return the shape of `x`, and a sum that depends on the order of its elements."""
    flat = tf.cast(tf.reshape(x, [-1]), tf.float32)
    return tf.shape(x), tf.reduce_sum(flat * tf.cast(tf.range(tf.size(flat)) + 1, tf.float32))


def make_indices(n):
    return tf.constant([3, 0, 3, 4, 0])[:n]


def make_mask(n):
    return tf.constant([3, 0, 4, 1, 2]) < n


def make_sparse_tensor(x, n):
    return tf.sparse.from_dense(tf.where(tf.reshape(tf.range(15) * 4 % 15, [5, 3]) < n, x, 0))


def make_ragged_tensor(x):
    return tf.RaggedTensor.from_row_splits(x, SPLITS, validate=False)


def get_components(sparse):
    return sparse.indices, sparse.values


def partition_and_stitch(x, n):
    labels = tf.cast(make_mask(n), tf.int32)
    parts, indices = (tf.dynamic_partition(data, labels, 2) for data in (x, tf.range(5)))
    return tf.dynamic_stitch(indices, [parts[0] * 2, parts[1]])


def differentiate_function(function):
    return lambda x, n: tf.convert_to_tensor(tf.gradients(function(x, n) ** 2, x)[0])


FUNCTIONS = {
    "boolean-mask": lambda x, n: [
        tf.boolean_mask(x, make_mask(n)),
        tf.boolean_mask(tf.transpose(x), make_mask(n), axis=1),
        tf.boolean_mask(x, tf.reshape(tf.range(15), [5, 3]) < n),
    ],
    "slices": lambda x, n: [x[:n], x[n:], x[:n][1:], x[:n][:-1], x[:n][-2:], x[:n, 1], x[1:n, :n]],
    "strided-slices": lambda x, n: [x[:n:2], x[n::3], x[:n][::2]],
    "backward-slices": lambda x, n: [x[:n:-1], x[n::-2], x[:n][::-1], x[:n][::-2]],
    "slice-op": lambda x, n: [
        tf.slice(x, [0, 0], [tf.minimum(n, 5), -1]),
        tf.slice(x[:n], [0, 1], [-1, 2]),
    ],
    "slice-update": lambda x, n: tf.raw_ops.TensorStridedSliceUpdate(
        input=x, begin=[0], end=[n], strides=[1], value=x[-1:]
    ),
    "unique": lambda x, n: [
        *tf.unique_with_counts(tf.minimum(tf.constant([4, 0, 2, 4, 1]), n)),
        *tf.unique_with_counts(make_indices(n)),
    ],
    "list-diff": lambda x, n: tf.raw_ops.ListDiff(x=make_indices(n), y=[0]),
    "where": lambda x, n: [tf.where(make_mask(n)), tf.where(x[:n] > 0), tf.where(x[:, :n] > 0)],
    "range": lambda x, n: [tf.range(tf.minimum(n, 8)), tf.range(1, tf.minimum(n + 1, 8), 2)],
    "gather": lambda x, n: [
        tf.gather(x, make_indices(n)),
        tf.gather(x, tf.range(tf.minimum(n, 3)), axis=1),
        tf.gather(x[:n], [2, 0], axis=1),
        tf.gather(x[:n], make_indices(n) % tf.maximum(n, 1)),
        tf.gather(x[:n], make_indices(n) % 3, batch_dims=1),
    ],
    "gather-nd": lambda x, n: [
        tf.gather_nd(x, tf.where(make_mask(n))),
        tf.gather_nd(x[:n], tf.where(x[:n] > 0)),
    ],
    "scatter": lambda x, n: [
        tf.tensor_scatter_nd_add(x, make_indices(n)[:, None], x[:n]),
        tf.scatter_nd(tf.where(x[:n] > 0), x[:n][x[:n] > 0], tf.shape(x[:n], tf.int64)),
    ],
    "scatter-update": lambda x, n: tf.tensor_scatter_nd_update(x, make_indices(n)[:, None], x[:n]),
    "reshape": lambda x, n: [
        tf.reshape(x[:n], [-1, 1]),
        tf.reshape(x[:n], [tf.shape(x[:n])[0], -1, 1]),
        tf.squeeze(x[:n, None], 1),
    ],
    "concat-and-split": lambda x, n: [
        tf.concat([x[n:], x[:n], x], 0),
        tf.stack([x[:n], x[:n] * 2], 1),
        *tf.unstack(x[:n], 3, axis=1),
        *tf.split(tf.concat([x, x[:n]], 0), [2, -1]),
    ],
    "tile-and-fill": lambda x, n: [
        tf.tile(x[:n], [2, 2]),
        tf.tile(x[:1], [tf.shape(x[:n])[0], 1]),
        tf.broadcast_to(x[:1], tf.shape(x[:n])),
        tf.fill(tf.shape(x[:n]), 2.0),
        tf.one_hot(make_indices(n), tf.shape(x[:n])[0]),
    ],
    "pad": lambda x, n: [
        tf.pad(x[:n], [[1, 2], [0, 1]]),
        tf.pad(x[:n], [[0, 5 - tf.shape(x[:n])[0]], [0, 0]], constant_values=1),
        tf.pad(x, [[tf.shape(x[:n])[0], 0], [0, 0]], "SYMMETRIC"),
    ],
    "reverse-and-roll": lambda x, n: [
        tf.reverse(x[:n], [0, 1]),
        tf.reverse_sequence(x[:n], make_indices(n) % 4, 1, 0),
        tf.roll(x[:n], 2, 0),
        tf.roll(x[:n], -n - 1, 0),
    ],
    "diagonals": lambda x, n: [
        tf.linalg.band_part(x[:n], -1, 0),
        tf.linalg.diag_part(x[:n]),
        tf.linalg.diag(x[:n, 0]),
    ],
    "search-sorted": lambda x, n: tf.searchsorted(tf.range(5)[:n], [-1, 0, 3, 9]),
    "partition": lambda x, n: tf.dynamic_partition(x[:n], make_indices(n), 9),
    "partition-and-stitch": partition_and_stitch,
    "sparse": lambda x, n: [
        tf.sparse.to_dense(make_sparse_tensor(x, n)),
        *get_components(tf.sparse.transpose(make_sparse_tensor(x, n))),
        *get_components(tf.sparse.reshape(make_sparse_tensor(x, n), [-1])),
        *get_components(tf.sparse.fill_empty_rows(make_sparse_tensor(x, n), 7.0)[0]),
        tf.sparse.reduce_sum(make_sparse_tensor(x, n), 1),
    ],
    "sparse-add": lambda x, n: get_components(
        tf.sparse.add(make_sparse_tensor(x, n), make_sparse_tensor(x, n // 2))
    ),
    "ragged": lambda x, n: [
        tf.gather(make_ragged_tensor(x), make_indices(n)).to_tensor(),
        *get_components(tf.gather(make_ragged_tensor(x), make_indices(n)).to_sparse()),
    ],
    "gradient-of-slice": differentiate_function(lambda x, n: x[:n]),
    "gradient-of-broadcast": differentiate_function(lambda x, n: x[:n] * x[0] + x[:n, :1]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_size_matches_tensorflow_under_jit(name):
    @tf.function(autograph=False)
    def compute_summaries(x, n):
        return [summarize_tensor(output) for output in tf.nest.flatten(FUNCTIONS[name](x, n))]

    jitted = jax.jit(graphlax.convert(compute_summaries))
    for n in np.arange(6, dtype=np.int32):
        expected = compute_summaries(tf.constant(MATRIX), tf.constant(n))
        assert_same(jitted(MATRIX, n), expected, label=f"n={n}")
