"""A call of a saved function selects the trace that TensorFlow selects."""

import numpy as np
import pytest
import tensorflow as tf

import graphlax

X = np.float32([1, 2])
Spec = tf.TensorSpec


class Tagged(tf.experimental.ExtensionType):
    __name__ = "test_overloads.Tagged"
    values: tf.Tensor
    tag: str
    mask: tf.Tensor


def make_sparse_tensor(*shape):
    return tf.SparseTensor([[0, 0]], [1.0], shape)


def pack_arguments(*args, **kwargs):
    return args, kwargs


# The function, the calls that trace it, the calls to compare, and calls that both must reject.
CASES = {
    "dtypes": (
        lambda x: x + x,
        [pack_arguments(Spec([2], dtype)) for dtype in (tf.float16, tf.int32)],
        [pack_arguments(np.int32(X)), pack_arguments([1, 2]), pack_arguments([True, False])],
        [pack_arguments(X), pack_arguments([1, 2, 3])],
    ),
    "shapes": (
        lambda x: tf.constant(x.shape[0] or -1),
        [pack_arguments(Spec([1])), pack_arguments(Spec([None])), pack_arguments(Spec([2]))],
        [pack_arguments(X), pack_arguments(X[:1])],
        [pack_arguments(X[None])],
    ),
    "python_values": (
        lambda x, scale: x * scale + float(tf.is_tensor(scale)),
        [pack_arguments(X, Spec([])), pack_arguments(X, 2)],
        [pack_arguments(X, 2.0), pack_arguments(X, 3), pack_arguments(X, np.float32(2))],
        [pack_arguments(X), pack_arguments(X, None)],
    ),
    "keywords": (
        lambda x, flag=False, **options: x * len(options),
        [pack_arguments(X, True, training=True), pack_arguments(X, True)],
        [pack_arguments(X, True), pack_arguments(X, flag=True, training=True)],
        [pack_arguments(X), pack_arguments(X, True, training=False)],
    ),
    "containers": (
        lambda xs: xs[isinstance(xs, list)],
        [pack_arguments([X, X]), pack_arguments((X, X))],
        [pack_arguments((X, -X)), pack_arguments([X, -X])],
        [pack_arguments([X])],
    ),
    "ragged": (
        lambda rows: rows.flat_values * rows.shape[0],
        [pack_arguments(tf.RaggedTensorSpec([count, None])) for count in (1, 2)],
        [pack_arguments(tf.ragged.constant([[1.0], []]))],
        [pack_arguments(tf.ragged.constant([[1.0], [], []]))],
    ),
    "sparse": (
        lambda x: x.values * x.shape[0],
        [pack_arguments(make_sparse_tensor(2, 1))],
        [pack_arguments(make_sparse_tensor(2, 1))],
        [pack_arguments(make_sparse_tensor(2, 2))],
    ),
    "extension_type": (
        lambda x: Tagged(x.values * len(x.tag), "result", x.mask),
        [pack_arguments(Tagged(X, "bb", X))],
        [pack_arguments(Tagged(X, "bb", -X))],
        [pack_arguments(Tagged(X, "c", -X))],
    ),
    "variable": (
        lambda x: x * (2.0 if isinstance(x, tf.Variable) else 3.0),
        [pack_arguments(tf.Variable(-X)), pack_arguments(X)],
        [pack_arguments(tf.Variable(X)), pack_arguments(X)],
        [pack_arguments(tf.Variable(1.0))],
    ),
}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    root, directory = tf.Module(), tmp_path_factory.mktemp("overloads")
    for name, (function, traces, *_) in CASES.items():
        setattr(root, name, tf.function(function, autograph=False))
        for args, kwargs in traces:
            getattr(root, name).get_concrete_function(*args, **kwargs)
    tf.saved_model.save(root, directory, signatures={})
    return directory


@pytest.fixture(scope="module")
def reference(model_directory):
    return tf.saved_model.load(model_directory)


@pytest.mark.parametrize("case", CASES)
def test_trace_selection_matches_tensorflow(model_directory, reference, case):
    loaded, restored = graphlax.load(model_directory, function=case), getattr(reference, case)
    *_, valid_calls, invalid_calls = CASES[case]
    for args, kwargs in valid_calls:
        expected = tf.nest.flatten(restored(*args, **kwargs), expand_composites=True)
        for pair in zip(tf.nest.flatten(loaded(*args, **kwargs)), expected, strict=True):
            np.testing.assert_array_equal(*pair, strict=True)
    for args, kwargs in invalid_calls:
        with pytest.raises((TypeError, ValueError)):
            restored(*args, **kwargs)
        with pytest.raises(graphlax.InvalidArgumentError):
            loaded(*args, **kwargs)


def test_conversion_that_tensorflow_rejects_must_be_unambiguous(model_directory):
    loaded = graphlax.load(model_directory, function="python_values")
    np.testing.assert_array_equal(loaded(np.float64(X), np.float64(3)), 3 * X + 1, strict=True)
    with pytest.raises(graphlax.InvalidArgumentError, match="must match one saved trace"):
        loaded(X, np.float64(2))
