"""One program must serve lists of every length and element shape."""

import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import normal
from graphlax.testing.guard_checks import assert_matches_under_jit, assert_single_lowering


def unstack_rows(x):
    return tf.TensorArray(x.dtype, tf.shape(x)[0]).unstack(x)


def split_evenly(x):
    count, size = tf.shape(x)[0], tf.shape(x)[1]
    array = tf.TensorArray(x.dtype, count, infer_shape=False, element_shape=[None, x.shape[2]])
    array = array.split(tf.reshape(x, [-1, x.shape[2] or tf.shape(x)[2]]), tf.fill([count], size))
    return array.concat()


def append_rows(x):
    array = tf.TensorArray(x.dtype, 0, dynamic_size=True, element_shape=x.shape[1:])
    for i in tf.range(tf.shape(x)[0]):
        array = array.write(i, 2 * x[i])
    return array.concat()


FUNCTIONS = {
    "stack": lambda x: unstack_rows(x).stack(),
    "gather": lambda x: unstack_rows(x).gather(tf.range(tf.shape(x)[0])[::-1]),
    "concat": lambda x: unstack_rows(x).concat(),
    "split": split_evenly,
    "map": lambda x: tf.map_fn(tf.sin, x),
    "append": append_rows,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_length_and_element_shape_has_one_lowering(name):
    calls = [[normal(*shape)] for shape in [(8, 4, 2), (6, 3, 2), (1, 1, 1)]]
    assert_single_lowering(FUNCTIONS[name], calls)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_length_matches_tensorflow_under_jit(name):
    def compute_weighted_sum(x, mask):
        y = tf.reshape(FUNCTIONS[name](tf.boolean_mask(x, mask)), [-1])
        return tf.reduce_sum(y * tf.cumsum(tf.ones_like(y)))

    calls = [(normal(4, 3, 2), np.array([2, 0, 3, 1]) < count) for count in range(5)]
    assert_matches_under_jit(compute_weighted_sum, calls, tolerance=1e-4)


def test_stacking_zero_elements_of_unknown_shape_raises():
    @tf.function
    def stack_prefix(x, mask):
        items = tf.raw_ops.TensorListFromTensor(tensor=tf.boolean_mask(x, mask), element_shape=[-1])
        return tf.raw_ops.TensorListStack(
            input_handle=items, element_shape=-1, element_dtype=x.dtype
        )

    converted, x = graphlax.convert(stack_prefix), normal(3, 2)
    np.testing.assert_array_equal(converted(x, np.array([True, False, True])), x[::2])
    with pytest.raises(
        graphlax.InvalidArgumentError, match=r"fully defined element_shape, got \[\?"
    ):
        converted(x, np.zeros(3, bool))


def test_split_of_varying_slice_counts_accepts_unequal_lengths():
    @tf.function(input_signature=[tf.TensorSpec([None, 2]), tf.TensorSpec([None], tf.int64)])
    def read_last_slice(x, lengths):
        count = tf.size(lengths)
        array = tf.TensorArray(x.dtype, count, infer_shape=False)
        return array.split(tf.concat([x, x], 0), lengths).read(count - 1)

    converted = graphlax.convert(read_last_slice)
    for lengths in [2, 2], [2, 2, 2], [2, 2, 2, 2], [1, 2, 2, 3], [4, 0, 2], [2, 2, 2, 2, 2]:
        args = normal(len(lengths), 2), np.int64(lengths)
        np.testing.assert_array_equal(converted(*args), read_last_slice(*args), strict=True)
