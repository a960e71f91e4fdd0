import itertools

import numpy as np
import tensorflow as tf

from graphlax.testing import ALL, Case, normal, op, table

X = normal(4, 5, 6)
DIRECT = ["direct"]
BOUNDS = [None, -9, -2, 0, 3, 9]
SLICE_SPEC = {"begin": [3, 1, 0], "end": [0, 2, 6], "strides": [-2, 1, 3], "shrink_axis_mask": 2}


def slice_input_with_every_range(x):
    ranges = itertools.product(BOUNDS, BOUNDS, [1, 3, -1, -2])
    return tf.concat([x[begin:end:step] for begin, end, step in ranges], 0)


def slice_input_with_every_mask(x):
    return [x[..., None], x[None, 1, ..., -1], x[1, None, ::-1, None], x[1, 2, 3][...], x[2:1]]


def add_gradient_output(function):
    """Wrap `function` to return its gradient too, so that the graph has the gradient ops."""

    def compute_value_and_gradient(x, *args):
        y = function(x, *args)
        return y, tf.gradients(y * y, x)

    return compute_value_and_gradient


def update_slice(x, value, i):
    begin, end = [0, i], [4, i + 1]
    return tf.raw_ops.TensorStridedSliceUpdate(
        input=x, begin=begin, end=end, strides=[2, 1], value=value, shrink_axis_mask=2
    )


CASES = {
    "strided-slice": op("StridedSlice", input=X, **SLICE_SPEC, dtypes=ALL),
    "every-range": Case(slice_input_with_every_range, np.arange(5), modes=DIRECT),
    "every-mask": Case(slice_input_with_every_mask, X, modes=DIRECT),
    "run-time-index": Case(add_gradient_output(lambda x, i: x[1:3, i]), X, np.int32(2)),
    "run-time-index-wraps": Case(lambda x, i: x[i, ..., i + 1], X, np.int64(-3)),
    "run-time-window": Case(add_gradient_output(lambda x, i: x[:, i : i + 2]), X, np.int32(1)),
    "run-time-window-backward": Case(
        add_gradient_output(lambda x, i: x[..., i + 3 : i : -2]), X, np.int32(-5)
    ),
    "run-time-window-clamped": Case(lambda x, i: x[i : i + 3], X, np.int32(2), modes=DIRECT),
    "run-time-bounds": Case(
        lambda x, i: [x[:i], x[i:], x[::i], x[i::-1], x[-i:i]], X, np.int32(2), modes=DIRECT
    ),
    "index-too-high": Case(lambda x, i: x[:, i], X, np.int32(5), raises="index 5 of dimension 1"),
    "index-too-low": Case(lambda x, i: x[i], X, np.int32(-5), raises="index -5 of dimension 0"),
    "constant-index-too-high": op(
        "StridedSlice", input=X[:, :1], **SLICE_SPEC, raises="out of bounds"
    ),
    "too-many-indices": op("StridedSlice", input=X[0], **SLICE_SPEC, raises="only 2 dims"),
    "zero-stride": op("StridedSlice", input=X, begin=[0], end=[1], strides=[0], raises="non-zero"),
    "gradient": op("StridedSliceGrad", dy=normal(2, 2), shape=X.shape, **SLICE_SPEC, dtypes=ALL),
    "gradient-of-empty-slice": op(
        "StridedSliceGrad", dy=normal(0), shape=[3], begin=[2], end=[1], strides=[2], modes=DIRECT
    ),
    "update": op("TensorStridedSliceUpdate", input=X, value=normal(2, 2), **SLICE_SPEC, dtypes=ALL),
    "update-broadcasts-at-run-time": Case(
        update_slice, X, normal(1, 1, 6), np.int32(-1), modes=["jit"]
    ),
    "update-mismatch": Case(update_slice, X, normal(5), np.int32(0), raises="Cannot broadcast"),
    "slice": op("Slice", input=X, begin=[1, 5, 2], size=[2, 0, -1], dtypes=ALL),
    "slice-at-run-time": Case(
        add_gradient_output(lambda x, i: tf.slice(x, [i, 1, 0], [2, -1, -1])), X, np.int32(2)
    ),
    "slice-to-the-end-at-run-time": op(
        "Slice", input=X, begin=np.int32([1, 2, 3]), size=[-1, 1, -1], modes=DIRECT
    ),
    "slice-does-not-clamp": op(
        "Slice", input=X, begin=np.int32([3, 0, 0]), size=[2, 1, 1], raises="begin"
    ),
}
test_matches_tensorflow = table(CASES)
