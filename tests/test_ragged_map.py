"""`tf.map_fn` over the rows of a ragged tensor."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.ir.traversal import walk_ops
from graphlax.lowering.capacities import INITIAL_CAPACITY
from graphlax.testing import Calls, assert_same, normal, table

RAGGED_VECTOR = tf.RaggedTensorSpec([None], tf.float32, ragged_rank=0)
RAGGED_MATRIX = tf.RaggedTensorSpec([None, None], tf.float32, ragged_rank=1)
SIGNATURE = [tf.TensorSpec([None], tf.float32), tf.TensorSpec([None], tf.int64)]


def make_arguments(row_lengths):
    return normal(sum(row_lengths)), np.cumsum([0, *row_lengths], dtype=np.int64)


def map_rows(function, values, splits, signature):
    rows = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    result = tf.map_fn(function, rows, fn_output_signature=signature)
    return tf.nest.flatten(result, expand_composites=True)


def sum_rows(values, splits):
    return map_rows(tf.reduce_sum, values, splits, tf.float32)


def accumulate_rows(values, splits):
    return map_rows(tf.cumsum, values, splits, RAGGED_VECTOR)


def filter_rows(values, splits):
    return map_rows(lambda row: tf.concat([row[row > 0], [1]], 0), values, splits, RAGGED_VECTOR)


def stack_row_statistics(values, splits):
    def compute_statistics(row):
        return tf.stack([tf.reduce_sum(row), tf.cast(tf.size(row), tf.float32)])

    return map_rows(compute_statistics, values, splits, RAGGED_VECTOR)


def map_matrix_rows(values, splits):
    signature = tf.RaggedTensorSpec([None, 2], tf.float32, ragged_rank=0)
    return map_rows(lambda row: row[1:] * 2, tf.stack([values, -values], 1), splits, signature)


def map_nested_rows(values, splits):
    inner = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    row_count = tf.size(splits, tf.int64) - 1
    outer_splits = tf.stack([0, row_count // 2, row_count // 2, row_count])
    return map_rows(lambda rows: rows * 2, inner, outer_splits, RAGGED_MATRIX)


def differentiate_function(function):
    return lambda values, splits: tf.gradients(function(values, splits)[0] ** 2, values)


FUNCTIONS = {
    "dense-output": sum_rows,
    "ragged-output": accumulate_rows,
    "filtered-output": filter_rows,
    "uniform-output": stack_row_statistics,
    "matrix-rows": map_matrix_rows,
    "nested-rows": map_nested_rows,
}
CALLS = [make_arguments(lengths) for lengths in ([2, 0, 3, 1], [0, 5, 1, 0], [0, 0, 0, 6])]
CASES = {
    "filtered-output": Calls(filter_rows, CALLS),
    "gradient-of-dense-output": Calls(differentiate_function(sum_rows), CALLS),
    "gradient-of-ragged-output": Calls(differentiate_function(accumulate_rows), CALLS[:2]),
}
test_matches_tensorflow = table(CASES)


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        *(
            pytest.param(name, [[2, 0, 3, 1], [0, 4, 1, 2, 0, 1], [3]], id=name)
            for name in FUNCTIONS
        ),
        pytest.param("matrix-rows", [[2], [0, 0], []], id="no-values-and-no-rows"),
        pytest.param("ragged-output", [[1500, 2, 200]], id="row-exceeds-initial-capacity"),
    ],
)
def test_row_lengths_match_tensorflow(name, calls):
    traced = tf.function(FUNCTIONS[name], input_signature=SIGNATURE)
    converted = graphlax.convert(traced)
    for row_lengths in calls:
        args = make_arguments(row_lengths)
        assert_same(converted(*args), traced(*args), tolerance=1e-4, label=f"{row_lengths}")


@pytest.mark.parametrize("function", [sum_rows, accumulate_rows])
def test_program_has_few_ops_and_arrays_of_linear_size(function):
    row_count = 4000
    lowered = graphlax.convert(function).lower(*make_arguments([3, 0] * (row_count // 2)))
    ops = [op for subgraph in lowered.subgraphs for op in walk_ops(subgraph.program.ops)]
    assert len(ops) < 300
    assert len(lowered.graph_breaks) <= 1  # The total length of a ragged output may be one.
    assert max(var.size for op in ops for var in op.outputs) <= 2 * INITIAL_CAPACITY * row_count


def test_decreasing_splits_raise():
    with pytest.raises(graphlax.InvalidArgumentError, match="non-decreasing"):
        graphlax.convert(accumulate_rows)(normal(6), np.int64([0, 5, 2, 6]))


@pytest.mark.parametrize("function", [sum_rows, accumulate_rows])
def test_new_row_lengths_need_no_compilation(function):
    converted, compilations = graphlax.convert(function), []

    def record_compilation(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            compilations.append(event)

    converted(*make_arguments([2, 0, 3, 1]))
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        for row_lengths in [0, 5, 1, 0], [6, 0, 0, 0], [1, 1, 2, 2]:
            converted(*make_arguments(row_lengths))
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert not compilations


@pytest.mark.parametrize("function", [sum_rows, accumulate_rows])
def test_jax_gradient_under_jit_matches_tensorflow(function):
    def compute_loss(values, splits):
        return tf.reduce_sum(function(values, splits)[0] ** 2)

    compute_gradient = jax.jit(jax.grad(graphlax.convert(compute_loss)))
    compute_expected = tf.function(lambda x, splits: tf.gradients(compute_loss(x, splits), x)[0])
    for args in CALLS:
        assert_same(compute_gradient(*args), compute_expected(*map(tf.constant, args)))
