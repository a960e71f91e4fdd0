import numpy as np
import tensorflow as tf

from graphlax.testing import ALL, COMPLEX, Case, normal, op, table

X = normal(2, 3, 4)
DIRECT = ["direct"]


def reshape_empty_tensor(x):
    return [tf.raw_ops.Reshape(tensor=x, shape=shape) for shape in ([-1, 2], [0, -1], [5, 0])]


def bitcast_input_to_dtypes(words, complex_values):
    target_dtypes = [tf.float32, tf.uint8, tf.int64, tf.bfloat16, tf.complex64]
    casts = [tf.bitcast(words, dtype) for dtype in target_dtypes]
    return casts, tf.bitcast(complex_values, tf.int16), tf.bitcast(complex_values, tf.complex128)


CASES = {
    "reshape": op("Reshape", tensor=X, shape=[4, -1], dtypes=ALL),
    "reshape-empty": Case(reshape_empty_tensor, normal(0, 4), modes=DIRECT),
    "reshape-at-run-time": op("Reshape", tensor=X, shape=np.int64([-1, 6]), modes=DIRECT),
    "reshape-mismatch": op("Reshape", tensor=X, shape=[5, -1], raises="24 values"),
    "expand-dims": op("ExpandDims", input=X, axis=-2),
    "expand-dims-bad-axis": op("ExpandDims", input=X, axis=4, raises="dim must be in"),
    "squeeze": Case(lambda x: (tf.squeeze(x), tf.squeeze(x, [-1])), normal(1, 3, 1)),
    "squeeze-non-unit-axis": op(
        "Squeeze", input=X, axis=[0], raises="must be 1 because squeeze_dims"
    ),
    "transpose": op("Transpose", x=X, perm=[2, 0, 1], dtypes=ALL),
    "transpose-repeated-axis": op("Transpose", x=X, perm=[0, 0, 1], raises="permutation"),
    "conjugate-transpose": op("ConjugateTranspose", x=X, perm=[1, 0, 2], dtypes=COMPLEX),
    "reverse": op("ReverseV2", tensor=X, axis=[-1, 0], dtypes=ALL),
    "reverse-by-mask": op("Reverse", tensor=X, dims=[True, False, True]),
    "reverse-repeated-axis": op("ReverseV2", tensor=X, axis=[2, -1], raises="duplicates"),
    "reverse-sequence": op(
        "ReverseSequence", input=X, seq_lengths=np.int64([3, 0]), seq_dim=2, dtypes=ALL
    ),
    "reverse-sequence-time-major": op(
        "ReverseSequence", input=X, seq_lengths=np.int32([2, 1, 2]), seq_dim=0, batch_dim=1
    ),
    "reverse-sequence-too-long": op(
        "ReverseSequence", input=X, seq_lengths=np.int32([4, 1]), seq_dim=1, raises="seq_lengths"
    ),
    "roll": op("Roll", input=X, shift=[1, -5, 2, 2], axis=[2, 1, -1, 0], dtypes=ALL),
    "roll-at-run-time": op("Roll", input=X, shift=np.int64([7, -1]), axis=[2, 1]),
    "bitcast": Case(
        bitcast_input_to_dtypes, normal(2, 2).view(np.int32), normal(4).view(np.complex64)
    ),
    "bitcast-wrong-width": op("Bitcast", input=X, type=tf.float64, raises="must be 2 to bitcast"),
    "pack": op("Pack", values=[X, X + 1], axis=-2, dtypes=ALL),
    "pack-shape-mismatch": op("Pack", values=[X, X[:1]], raises="must match"),
    "unpack": op("Unpack", value=X, num=3, axis=-2, dtypes=ALL),
    "unpack-wrong-count": op("Unpack", value=X, num=3, raises="must equal num=3"),
    "concat": op("ConcatV2", values=[X, X[:, :0], X[:, 1:]], axis=-2, dtypes=ALL),
    "concat-v1": op("Concat", values=[X, X], concat_dim=0, modes=DIRECT),
    "concat-shape-mismatch": op(
        "ConcatV2", values=[X, X[:, 1:]], axis=0, raises="must match values"
    ),
    "split": op("Split", value=X, axis=-1, num_split=2, dtypes=ALL),
    "split-uneven": op("Split", value=X, axis=1, num_split=2, raises="divisible by num_split"),
    "split-by-sizes": op("SplitV", value=X, size_splits=[1, -1, 0], axis=2, num_split=3),
    "split-by-wrong-sizes": op(
        "SplitV", value=X, size_splits=np.int32([5, -1]), axis=2, num_split=2, raises="sum to"
    ),
}
test_matches_tensorflow = table(CASES)
