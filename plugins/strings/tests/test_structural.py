"""Structural ops on dense string tensors."""

import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import Case, const, make_strings, op, table

raw, i32 = tf.raw_ops, np.int32

# Trailing null bytes detect a conversion to NumPy's fixed-width strings.
CUBE = make_strings([b"%d\xff\0" % (i % 17) for i in range(24)]).reshape(2, 3, 4)
MATRIX, VECTOR, SCALAR = CUBE[0], CUBE[0, 0], CUBE[0, 0, 1, ...]
EMPTY = CUBE[:, :0]
REPEATED = make_strings(["b", "", "a", "b", "", "b"])


def inspect_shapes(x, scalar):
    return (
        tf.shape_n([x, scalar], tf.int64),
        raw.Shape(input=x),
        raw.Size(input=x),
        raw.Rank(input=x),
    )


def forward_strings(x):
    x = raw.GuaranteeConst(input=raw.DeepCopy(x=tf.stop_gradient(x)))
    x = raw.Cast(x=raw.PreventGradient(input=x, message="text"), DstT=tf.string)
    return tf.ensure_shape(x, [None, 4])


def change_layout(x, empty):
    return [
        tf.reshape(x, [-1, 2]),
        raw.Reshape(tensor=empty, shape=[0, -1]),
        tf.squeeze(tf.expand_dims(x[:1], -1)),
        tf.squeeze(x[:1, :1], [0, -3]),
        tf.transpose(x, [1, 2, 0]),
        raw.ConjugateTranspose(x=x, perm=[2, 1, 0]),
        tf.reverse(x, [0, -1]),
        raw.Reverse(tensor=x, dims=[False, True, False]),
        tf.reverse_sequence(x, [0, 1, 3, 2], seq_axis=1, batch_axis=2),
        tf.roll(x, [1, -5, 1], [1, 2, 1]),
    ]


def combine_and_split(x, scalar):
    return [
        tf.stack([x, x], -1),
        tf.stack([scalar, "constant"]),
        tf.unstack(x, 3, 1),
        tf.unstack(x[0, 0], 4),
        tf.concat([x, x[:, :1]], -2),
        raw.Concat(concat_dim=0, values=[x, x]),
        tf.split(x, 2, -1),
        tf.split(x, [1, -1, 0], 2),
    ]


def fill_and_pad(x, scalar):
    return [
        tf.fill([2, 1], scalar),
        raw.ZerosLike(x=x),
        raw.Empty(shape=[2], dtype=tf.string, init=True),
        tf.broadcast_to(x[:, :1], [2, 3, 2]),
        tf.tile(x, [2, 1]),
        tf.one_hot([[0, -1, 2]], 3, scalar, "off", axis=1),
        raw.Pad(input=x, paddings=[[1, 0], [0, 2]]),
        tf.pad(x, [[1, 0], [0, 2]], constant_values=scalar),
        *(tf.pad(x, [[2, 0], [1, 3]], mode) for mode in ("REFLECT", "SYMMETRIC")),
    ]


def slice_strings(x, i):
    return [
        *(x[i], x[1, -1, i], x[..., None, ::-2], x[:, i:, 2:0:-1], x[5:], x[:, 0:2:-1]),
        tf.slice(x, [0, i, 1], [1, -1, 2]),
        raw.TensorStridedSliceUpdate(
            input=x, begin=[1, 2], end=[2, 0], strides=[1, -1], value=x[0, 0]
        ),
    ]


def gather_and_scatter(x, i):
    return [
        raw.Gather(params=x, indices=i),
        tf.gather(x[0, 0], i[0, 0]),
        tf.gather(x, i, axis=-1),
        *(raw.GatherV2(params=x, indices=i, axis=axis, batch_dims=1) for axis in (1, 2)),
        tf.gather_nd(x, i),
        tf.gather_nd(x[0], i[0]),
        tf.gather_nd(x, i[:, :0]),
        raw.GatherNd(params=x, indices=i * 2, bad_indices_policy="IGNORE"),
        tf.tensor_scatter_nd_update(x, i, x[:, 2]),
        tf.scatter_nd([[1], [1], [3]], x[0, 0, :3], [4]),
        raw.InplaceUpdate(x=x, i=[-1], v=x[:1]),
    ]


def select_strings(x, repeated):
    return [
        tf.equal(x, x[0]),
        tf.not_equal(x[0, 0], x[0, 1]),
        raw.Equal(x=x, y=repeated, incompatible_shape_error=False),
        tf.where(tf.equal(repeated, ""), "empty\0", repeated),
        raw.Select(condition=[True, False, True], x=x, y=x[::-1] + "!"),
        raw.Select(condition=False, x=x[0, 0], y=x[0, 1]),
        tf.unique(repeated, tf.int64),
        tf.unique_with_counts(repeated),
        raw.UniqueV2(x=tf.tile(x, [1, 2]), axis=[-1]),
        raw.UniqueWithCountsV2(x=repeated[:0], axis=[0]),
        raw.ListDiff(x=repeated, y=["a", "c"]),
        tf.dynamic_partition(x, [2, 0, 2], 3),
        tf.dynamic_stitch([[2, 0, 1], 0], [x, x[2]]),
        raw.ParallelDynamicStitch(indices=[[2, 0, 1]], data=[x]),
        tf.boolean_mask(repeated, repeated != ""),
    ]


CASES = {
    "shapes": Case(inspect_shapes, EMPTY, SCALAR),
    "identities": Case(forward_strings, MATRIX),
    "snapshot": op("Snapshot", input=MATRIX, reference=tf.identity),
    "layout": Case(change_layout, CUBE, EMPTY),
    "concatenation": Case(combine_and_split, CUBE, SCALAR),
    "fill-and-pad": Case(fill_and_pad, MATRIX, SCALAR),
    "slices": Case(slice_strings, CUBE, i32(1)),
    "gathers": Case(gather_and_scatter, CUBE, i32([[1, 0], [0, 1]])),
    "selection": Case(select_strings, MATRIX, REPEATED),
}
test_matches_tensorflow = table(CASES)

ERRORS = {
    "ensure-shape": op("EnsureShape", input=VECTOR, shape=[3], raises="compatible"),
    "reshape-size": op("Reshape", tensor=VECTOR, shape=i32([3]), raises=True),
    "reshape-negative": op("Reshape", tensor=VECTOR, shape=i32([-2]), raises="non-negative"),
    "squeeze": op("Squeeze", input=MATRIX, axis=[0], raises=True),
    "transpose": op("Transpose", x=MATRIX, perm=i32([0, 0]), raises=True),
    "concat": op("ConcatV2", values=[MATRIX, VECTOR], axis=0, raises=True),
    "unpack": op("Unpack", value=VECTOR, num=3, raises="num=3"),
    "split": op("Split", axis=0, value=VECTOR, num_split=3, raises=True),
    "split-v": op(
        "SplitV", value=VECTOR, size_splits=i32([1, 1]), axis=0, num_split=2, raises="sum"
    ),
    "tile": op("Tile", input=VECTOR, multiples=i32([-1]), raises="non-negative"),
    "mirror-pad": op(
        "MirrorPad", input=VECTOR, paddings=i32([[4, 0]]), mode="REFLECT", raises="most"
    ),
    "slice": op("Slice", input=VECTOR, begin=i32([2]), size=i32([3]), raises="range"),
    "index": Case(lambda x, i: x[i], VECTOR, i32(4), raises="out of bounds"),
    "gather": op(
        "GatherV2", params=VECTOR, indices=i32([0, -1]), axis=const(0), raises=r"\[1\] = -1"
    ),
    "gather-nd": op("GatherNd", params=MATRIX, indices=i32([[3, 0]]), raises="not in"),
    "equal": op("Equal", x=VECTOR, y=REPEATED, raises=True),
    "select": op("Select", condition=np.ones(4, bool), x=MATRIX, y=MATRIX, raises="condition"),
    "partition": op(
        "DynamicPartition",
        data=VECTOR,
        partitions=i32([0, 1, 2, 0]),
        num_partitions=2,
        raises="not in",
    ),
}
test_raises_as_tensorflow_does = table(ERRORS)


def test_output_past_the_size_limit_is_rejected():
    with pytest.raises(graphlax.LimitError, match="MAX_ELEMENT_COUNT"):
        graphlax.convert(tf.fill)(i32([1 << 20, 1 << 20]), SCALAR)


def test_shape_of_strings_adds_no_graph_break():
    lowered = graphlax.convert(lambda x: tf.ones(raw.Shape(input=x)) * 2).lower(MATRIX)
    assert len(lowered.subgraphs) == 1
