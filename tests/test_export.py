"""Tests of `jax.export` on converted functions, with `jax_enable_x64` off."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import assert_same, normal

WEIGHTS, TABLE = normal(8, 8) / 3, normal(5, 8)


def look_up_and_project_embeddings(state, row):
    index = tf.argmax(row[:5], output_type=tf.int32)
    return tf.tanh(tf.gather(TABLE, index) + tf.linalg.matvec(WEIGHTS, state))


FUNCTIONS = {
    "running-sum": lambda x: tf.scan(tf.add, x),
    "map": lambda x: tf.map_fn(tf.sin, x),
    "lookup-in-a-loop": lambda x: tf.scan(look_up_and_project_embeddings, x),
    "matmul-and-maximum": lambda x: tf.reduce_max(tf.nn.relu(x @ WEIGHTS), 0),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_export_supports_symbolic_leading_dimension(function):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), np.float32)
    exported = jax.export.export(jax.jit(graphlax.convert(function)))(spec)
    for x in normal(3, 8), normal(6, 8):
        assert_same(exported.call(x), function(tf.constant(x)).numpy(), tolerance=1e-5)


def test_export_with_variable_arguments_is_serializable():
    weight = tf.Variable(2.0, name="weight")
    f, x = graphlax.convert(lambda x: weight * x), np.float32(3)
    data = jax.export.export(jax.jit(f.apply))(f.variables, x).serialize()
    assert jax.export.deserialize(data).call(f.variables, x) == (6, {"weight": 2})


def test_export_returns_the_error_state_and_written_variables():
    total = tf.Variable(0.0, name="total")

    def accumulate_rows(indices, *, scale):
        rows = tf.gather(TABLE, indices) * scale
        total.assign_add(tf.reduce_sum(rows))
        return {"rows": rows}

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.int32)
    scale, variables = np.float32(2), {"total": np.float32(1)}
    exported = graphlax.export(graphlax.convert(accumulate_rows), spec, scale=scale)
    results = exported.call(np.int32([4, 0]), scale=scale, variables=variables)
    assert results["_ok"]
    assert_same(results["rows"], 2 * TABLE[[4, 0]])
    assert_same(results["_variables"]["total"], 1 + 2 * TABLE[[4, 0]].sum(), tolerance=1e-5)
    results = exported.call(np.int32([5]), scale=scale, variables=variables)
    assert not results["_ok"] and np.isnan(results["rows"]).all()
    assert results["_variables"] == variables
