"""Programs with lists that grow, or whose elements differ."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import Calls, assert_same, normal, table

raw, f32, i32 = tf.raw_ops, np.float32, np.int32
SCALAR = np.zeros(0, i32)


def make_dynamic_array(dtype=tf.float32, **options):
    return tf.TensorArray(dtype, 0, dynamic_size=True, **options)


def compute_collatz_path(n):
    path = make_dynamic_array(tf.int32)
    while n > 1:
        path = path.write(path.size(), n)
        n = tf.where(n % 2 == 0, n // 2, 3 * n + 1)
    return path.stack()


def make_append_counter():
    calls, appends = tf.Variable(0), tf.Variable(0)

    def append_squares(limit):
        calls.assign_add(1)
        squares, value = make_dynamic_array(), 0.0
        while value * value < limit:
            squares = squares.write(appends.assign_add(1) * 0 + squares.size(), value * value)
            value += 1
        return squares.stack(), calls.read_value(), appends.read_value()

    return append_squares


def concat_prefixes(x, lengths):
    parts = make_dynamic_array(infer_shape=False, element_shape=[None, 2])
    for length in lengths:
        parts = parts.write(parts.size(), x[:length])
    return parts.concat()


def feed_back_running_mean(x, n):
    history, mean = make_dynamic_array(element_shape=[2]), tf.zeros([2])
    for i in tf.range(n):
        history = history.write(i, x + mean)
        mean = tf.reduce_mean(history.stack(), 0)
    return mean


def run_depth_first_search(edges):
    options = {"element_shape": SCALAR, "element_dtype": tf.int32}
    pending = raw.EmptyTensorList(max_num_elements=-1, **options)
    pending = raw.TensorListPushBack(input_handle=pending, tensor=0)
    order, seen = make_dynamic_array(tf.int32), tf.range(5) == 0
    while raw.TensorListLength(input_handle=pending) > 0:
        pending, node = raw.TensorListPopBack(input_handle=pending, **options)
        order = order.write(order.size(), node)
        for other in tf.range(5):
            if edges[node, other] and not seen[other]:
                seen |= tf.range(5) == other
                pending = raw.TensorListPushBack(input_handle=pending, tensor=other)
    return order.stack()


def append_element_in_branch(x, is_long):
    one = make_dynamic_array(element_shape=[2]).write(0, x)
    return tf.cond(is_long, lambda: one.write(1, -x).write(2, x * x), lambda: one).stack()


def make_ragged_ranges(limits):
    rows = tf.map_fn(tf.range, limits, fn_output_signature=tf.RaggedTensorSpec([None], tf.int32))
    return rows.values, rows.row_splits


CASES = {
    "a-rerun-applies-no-update-twice": Calls(
        make_append_counter(), [[f32(n)] for n in (9, 1e6, 0)]
    ),
    "unequal-elements": Calls(
        concat_prefixes,
        [(normal(4, 2), i32(lengths)) for lengths in ([1, 3, 0], [2, 2, 2], [0, 0, 0])],
    ),
    "stacked-inside-its-loop": Calls(feed_back_running_mean, [(normal(2), i32(n)) for n in (3, 0)]),
    "depth-first-search": Calls(
        run_depth_first_search, [[normal(5, 5, seed=seed) > 0] for seed in range(3)]
    ),
    "branches-of-different-lengths": Calls(
        append_element_in_branch, [(normal(2), True), (normal(2), False)]
    ),
    "ragged-results-of-map-fn": Calls(make_ragged_ranges, [[i32([2, 0, 3])], [i32([1, 1, 1])]]),
}
test_matches_tensorflow = table(CASES)


def test_growing_list_compiles_to_one_loop():
    converted = graphlax.convert(tf.function(compute_collatz_path))
    assert len(converted(i32(77031))) == 350
    report = converted.lower(i32(77031))
    assert len(report.loops) == 1 and not any(subgraph.host_node for subgraph in report.subgraphs)


def test_static_trip_count_under_jit_needs_no_max_list_size():
    def compute_differences(x):
        steps = make_dynamic_array()
        for i in tf.range(1, len(x)):
            steps = steps.write(steps.size(), x[i] - x[i - 1])
        return steps.stack()

    x = normal(2000)
    assert_same(jax.jit(graphlax.convert(tf.function(compute_differences)))(x), np.diff(x))


def test_under_jit_nested_loops_append_to_one_list():
    def flatten_rows(x):
        values = make_dynamic_array()
        for row in x:
            for value in row:
                values = values.write(values.size(), value)
        return values.stack()

    x = normal(4, 3)
    assert_same(jax.jit(graphlax.convert(tf.function(flatten_rows)))(x), x.ravel())


def test_unbounded_list_under_jit_requires_max_list_size():
    with pytest.raises(graphlax.DynamicShapeError, match=r"(?s)max_list_size.*TensorListSetItem"):
        jax.jit(graphlax.convert(tf.function(compute_collatz_path)))(i32(6))


def test_bounded_list_under_vmap_is_zero_padded():
    converted = graphlax.convert(tf.function(compute_collatz_path), max_list_size=5)
    assert_same(jax.vmap(converted)(i32([4, 5])), i32([[4, 2, 0, 0, 0], [5, 16, 8, 4, 2]]))


def test_popped_elements_under_jit_are_zeroed():
    def pop_elements(x, n):
        options = {"element_shape": SCALAR, "element_dtype": tf.float32}
        items = raw.TensorListFromTensor(tensor=x, element_shape=SCALAR)
        for _ in tf.range(n):
            items, _ = raw.TensorListPopBack(input_handle=items, **options)
        return raw.TensorListStack(input_handle=items, **options)

    converted = graphlax.convert(tf.function(pop_elements), max_list_size=4)
    assert_same(jax.jit(converted)(f32([1, 2, 3]), i32(1)), f32([1, 2, 0, 0]))


def test_exceeding_max_list_size_under_jit_raises():
    jitted = jax.jit(graphlax.convert(tf.function(compute_collatz_path), max_list_size=5))
    with pytest.raises(jax.errors.JaxRuntimeError, match="length 6 exceeds max_list_size=5"):
        jax.block_until_ready(jitted(i32(6)))
        jax.effects_barrier()


def test_under_jit_padding_never_reaches_another_op():
    def compute_path_mean(n):
        return tf.reduce_mean(tf.cast(compute_collatz_path(n), tf.float32))

    mean = jax.jit(graphlax.convert(compute_path_mean, max_list_size=5))
    assert [mean(i32(n)).item() for n in (4, 5)] == [3, 7]
