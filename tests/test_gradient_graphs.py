"""Gradient graphs that TensorFlow built, with nested TensorLists and optionals."""

import numpy as np
import tensorflow as tf

from graphlax.testing import Calls, normal, table

f32, i32, i64 = np.float32, np.int32, np.int64


def compute_gradient(y, x):
    return tf.convert_to_tensor(tf.gradients(y, x)[0])


def add_gradient_output(function):
    def compute_value_and_gradient(x, *others):
        y = function(x, *others)
        return y, compute_gradient(y * y, x)

    return compute_value_and_gradient


def sum_lower_triangle(x):
    total = 0.0
    for i in tf.range(4):
        for j in tf.range(i):
            total = tf.sin(total + x[i] * x[j])
    return total


def scale_elements_until_threshold(x):
    return tf.map_fn(lambda v: tf.while_loop(lambda y: y < 10, lambda y: [y * 1.05], [v])[0], x)


def differentiate_alternating_branches(x, n):
    y = x
    for i in tf.range(n):
        y = tf.sin(y) * x if i % 2 == 0 else y * y + x
    return compute_gradient(y, x)


def grow_carry(x, n):
    def append_element(i, y):
        return i + 1, tf.concat([y, tf.sin(y[-1:]) * x[:1]], 0)

    shapes = [tf.TensorShape([]), tf.TensorShape([None])]
    return tf.while_loop(lambda i, _: i < n, append_element, [0, x], shapes)[1]


def sum_uneven_splits(x, lengths, n):
    splits, total = tf.TensorArray(x.dtype, 3, infer_shape=False).split(x, lengths), 0.0
    for i in tf.range(n):
        total = total * 2 + tf.reduce_sum(splits.read(i) ** 2)
    return total


def sum_two_of_three_splits(x):
    splits = tf.TensorArray(x.dtype, 3, infer_shape=False).split(x, [1, 2, 3])
    return tf.reduce_sum(splits.read(1) ** 2) + tf.reduce_sum(splits.read(2) ** 3)


def compute_ragged_norms(x, lengths):
    rows = tf.RaggedTensor.from_row_lengths(x, lengths)
    return tf.map_fn(lambda row: tf.reduce_sum(row * row), rows, fn_output_signature=x.dtype)


def compute_scan_jacobian(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.scan(lambda h, v: tf.sin(h * v) + v, x)
    return tape.jacobian(y, x)


def make_gradient_case(function, *calls):
    return Calls(add_gradient_output(function), calls, tolerance=1e-4)


CASES = {
    "inner-bound-is-the-outer-induction-variable": make_gradient_case(
        sum_lower_triangle, [normal(4)]
    ),
    "data-dependent-inner-trip-counts": make_gradient_case(
        scale_elements_until_threshold, [f32([1, 20])], [f32([1e-3, 5])]
    ),
    "second-order-through-a-branch": make_gradient_case(
        differentiate_alternating_branches, *[(normal(2), i32(n)) for n in (3, 0)]
    ),
    "carry-that-grows": make_gradient_case(grow_carry, *[(normal(2), i32(n)) for n in (2, 0)]),
    "loop-over-uneven-splits": make_gradient_case(
        sum_uneven_splits, (normal(6, 2), i32([1, 2, 3]), i32(2))
    ),
    "sum-of-lists-with-different-unwritten-elements": make_gradient_case(
        sum_two_of_three_splits, [normal(6, 2)]
    ),
    "map-over-ragged-rows": make_gradient_case(compute_ragged_norms, (normal(5), i64([2, 0, 3]))),
    "jacobian-of-a-scan": Calls(compute_scan_jacobian, [[normal(3, 2)]], tolerance=1e-4),
    "hessian-of-a-fold": Calls(
        lambda x: tf.hessians(tf.foldl(lambda h, v: tf.sin(h * v), x), x), [[normal(3)]], 1e-4
    ),
}
test_matches_tensorflow = table(CASES)
