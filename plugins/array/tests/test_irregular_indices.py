"""Ragged and sparse ops on indices that are invalid, repeated, unordered or near overflow."""

import numpy as np
import tensorflow as tf

from graphlax.testing import Calls, op, table

raw, i32, i64, f32 = tf.raw_ops, np.int32, np.int64, np.float32
DIRECT = ["direct"]
VALUES = f32([1, 2, 3])
SPLITS = [[i64(x)] for x in ([0, 1, 3], [0, 1, 2], [1, 1, 3], [0, 2, 5], [0, 3, 1], [-1, 0, 3])]


def gather_row(splits):
    return raw.RaggedGather(
        params_nested_splits=[splits], params_dense_values=VALUES, indices=[1], OUTPUT_RAGGED_RANK=1
    )


def convert_partitions_to_dense(kinds, *partitions):
    return raw.RaggedTensorToTensor(
        shape=i64([2, 2]),
        values=VALUES,
        default_value=0.0,
        row_partition_tensors=partitions,
        row_partition_types=kinds,
    )


def encode_and_decode_ragged_tensor(splits):
    encoded = raw.RaggedTensorToVariant(
        rt_nested_splits=[splits], rt_dense_values=VALUES, batched_input=True
    )
    return raw.RaggedTensorFromVariant(
        encoded_ragged=encoded, input_ragged_rank=0, output_ragged_rank=1, Tvalues=tf.float32
    )


def compute_edit_distance(indices):
    truth = tf.SparseTensor([[0, 0], [1, 0]], [1, 2], [2, 2])
    return tf.edit_distance(tf.SparseTensor(indices, [2, 1, 1], [2, 2]), truth, normalize=False)


CASES = {
    "ragged-gather-splits": Calls(gather_row, SPLITS),
    "ragged-to-sparse-splits": Calls(
        lambda x: raw.RaggedTensorToSparse(rt_nested_splits=[x], rt_dense_values=VALUES), SPLITS
    ),
    "ragged-to-dense-splits": Calls(
        lambda x: convert_partitions_to_dense(["ROW_SPLITS"], x), SPLITS
    ),
    "ragged-to-dense-row-ids": Calls(
        lambda x: convert_partitions_to_dense(["FIRST_DIM_SIZE", "VALUE_ROWIDS"], i64(2), x),
        [[i64(row_ids)] for row_ids in ([0, 1, 1], [0, 1, 2], [1, 0, 1])],
    ),
    "ragged-to-variant-splits": Calls(encode_and_decode_ragged_tensor, SPLITS),
    "ragged-range-spans-more-than-int32": op(
        "RaggedRange",
        starts=i32([-2 * 10**9, 2 * 10**9]),
        limits=i32([2 * 10**9, -2 * 10**9]),
        deltas=i32([10**9, -(2**31)]),
        modes=DIRECT,
    ),
    "ragged-range-accumulates-floats": Calls(
        lambda limit: tf.ragged.range(0.0, limit, 0.1).flat_values - 99.0,
        [[f32(100)], [f32("nan")]],
    ),
    "sparse-slice-gradient-of-repeated-indices": op(
        "SparseSliceGrad",
        backprop_val_grad=f32([1, 2]),
        input_indices=i64([[0], [1], [1]]),
        input_start=i64([1]),
        output_indices=i64([[0], [0]]),
        modes=DIRECT,
    ),
    "sparse-reshape-does-not-wrap": op(
        "SparseReshape",
        input_indices=i64([[9, 1]]),
        input_shape=i64([5, 4]),
        new_shape=i64([2, -1]),
        modes=DIRECT,
    ),
    "edit-distance-of-unordered-and-repeated-indices": Calls(
        compute_edit_distance, [[i64([[1, 0], [0, 0], [1, 1]])], [i64([[0, 0], [0, 1], [0, 1]])]]
    ),
    "upper-bound-with-nan": op(
        "UpperBound", sorted_inputs=f32([[1, 2, 2, np.nan]]), values=f32([[2, 0, 7]]), modes=DIRECT
    ),
    "unravel-index-overflow": op(
        "UnravelIndex", indices=i32([1]), dims=i32([65536, 65537]), raises="overflows"
    ),
    "strided-slice-with-maximal-stride": op(
        "StridedSlice",
        input=VALUES,
        begin=i32([1]),
        end=i32([3]),
        strides=[2**31 - 1],
        modes=DIRECT,
    ),
}
test_matches_tensorflow = table(CASES)
