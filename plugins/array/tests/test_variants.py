import numpy as np
import tensorflow as tf

from graphlax.testing import Calls, normal, table

raw = tf.raw_ops
VALUES, OUTER_SPLITS, INNER_SPLITS = normal(6, 2), np.int64([0, 2, 2, 3]), np.int64([0, 1, 4, 6])


def encode_ragged_tensor(values, *nested_splits, batched=True):
    return raw.RaggedTensorToVariant(
        rt_nested_splits=nested_splits, rt_dense_values=values, batched_input=batched
    )


def decode_ragged_tensor(variants, inner_rank, rank):
    return raw.RaggedTensorFromVariant(
        encoded_ragged=variants,
        input_ragged_rank=inner_rank,
        output_ragged_rank=rank,
        Tvalues=tf.float32,
    )


def rearrange_rows(values, outer, inner):
    rows = encode_ragged_tensor(values, outer, inner)
    grid = tf.reshape(tf.gather(rows[::-1], [0, 1, 2, 0]), [2, 2])
    return decode_ragged_tensor(rows[0], 1, 1), decode_ragged_tensor(grid, -1, 3)


def compute_round_trip_and_gradient(values, splits):
    nested_splits, flat = decode_ragged_tensor(encode_ragged_tensor(values, splits), 0, 1)
    return nested_splits, tf.gradients(flat**2, values)


def serialize_and_deserialize_sparse_rows(x):
    rows = raw.SerializeManySparse(**make_sparse_inputs(x), out_type=tf.variant)
    unbatched = raw.SerializeSparse(**make_sparse_inputs(x), out_type=tf.variant)
    variants = rows[::-1], rows[0], unbatched
    return [
        raw.DeserializeSparse(serialized_sparse=variant, dtype=tf.float32) for variant in variants
    ]


def make_sparse_inputs(x):
    indices = tf.where(x > 0)
    values, shape = tf.gather_nd(x, indices), tf.shape(x, tf.int64)
    return {"sparse_indices": indices, "sparse_values": values, "sparse_shape": shape}


CASES = {
    "sparse-rows": Calls(serialize_and_deserialize_sparse_rows, [(VALUES,)]),
    "rows-rearranged": Calls(rearrange_rows, [(VALUES, OUTER_SPLITS, INNER_SPLITS)]),
    "unbatched": Calls(
        lambda *parts: decode_ragged_tensor(encode_ragged_tensor(*parts, batched=False), 1, 1),
        [(VALUES, INNER_SPLITS)],
    ),
    "gradient": Calls(
        compute_round_trip_and_gradient, [(VALUES, INNER_SPLITS), (VALUES, np.int64([0, 0, 6, 6]))]
    ),
}
test_matches_tensorflow = table(CASES)
