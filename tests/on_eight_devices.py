"""Compares sharded calls with unsharded ones. `test_devices.py` runs this file."""

import functools
import re

import jax
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import graphlax
from graphlax.testing import normal

X = normal(16, 5, 3)
MESHES = {
    axis_type.name: jax.make_mesh((8,), ("batch",), (axis_type,))
    for axis_type in (AxisType.Auto, AxisType.Explicit)
}
parametrize_mesh = pytest.mark.parametrize("mesh", MESHES.values(), ids=MESHES)


def assert_trees_close(actual, expected):
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), actual, expected
    )


def shard_batch(x, mesh):
    return jax.device_put(x, NamedSharding(mesh, P("batch")))


def make_gradient(apply):
    return jax.jit(jax.grad(lambda variables, x: (apply(variables, x)[0] ** 2).sum()))


def map_function_over_shards(function, mesh):
    return jax.shard_map(
        function, mesh=mesh, in_specs=(P(), P("batch")), out_specs=(P("batch"), P())
    )


@pytest.fixture(scope="module")
def lstm():
    f = graphlax.convert(tf_keras.layers.LSTM(4)).trace(X)
    return f, f(X), make_gradient(f.apply)(f.variables, X)


@parametrize_mesh
def test_batch_sharded_lstm_compiles_without_collectives(lstm, mesh):
    (f, expected, _), x = lstm, shard_batch(X, mesh)
    compiled = jax.jit(f.apply).lower(f.variables, x).compile()
    assert not re.search("all-reduce|all-gather|all-to-all|collective-", compiled.as_text())
    for y in compiled(f.variables, x)[0], f(x):
        assert_trees_close(y, expected)
        assert y.sharding.shard_shape(y.shape) == (2, 4)


@parametrize_mesh
def test_gradient_in_mesh_context_matches_unsharded(lstm, mesh):
    f, _, expected = lstm
    with jax.set_mesh(mesh):
        uncached = f.with_options()
        assert_trees_close(
            make_gradient(uncached.apply)(f.variables, shard_batch(X, mesh)), expected
        )
    assert_trees_close(make_gradient(uncached.apply)(f.variables, X), expected)


def test_lstm_in_shard_map_matches_unsharded(lstm):
    (f, expected, expected_gradients), mesh = lstm, MESHES["Explicit"]
    apply, x = map_function_over_shards(f.apply, mesh), shard_batch(X, mesh)
    assert_trees_close(jax.jit(apply)(f.variables, x)[0], expected)
    assert_trees_close(make_gradient(apply)(f.variables, x), expected_gradients)


@parametrize_mesh
def test_shards_have_independent_branches_and_trip_counts(mesh):
    rate, call_count = tf.Variable(1.5, name="rate"), tf.Variable(0.0, name="calls")

    def grow_value_until_threshold(x):
        call_count.assign_add(rate * rate)
        while tf.reduce_sum(x * x) < 200:
            x = tf.nn.softplus(x) * rate if x[0, 0, 0] > 0 else tf.cumsum(x) + rate
        return x

    def compute_loss(apply, variables, x):
        y, updated = apply(variables, x)
        return y.sum() + 100 * updated["calls"]

    def apply_function_with_vmap(variables, x):
        y, updated = jax.vmap(f.apply, (None, 0))(variables, x.reshape(8, 2, 5, 3))
        return y, {"calls": updated["calls"][0]}

    f = graphlax.convert(grow_value_until_threshold)
    differentiate = jax.jit(jax.value_and_grad(compute_loss, 1), static_argnums=0)
    expected = differentiate(apply_function_with_vmap, f.variables, X)
    assert_trees_close(
        differentiate(map_function_over_shards(f.apply, mesh), f.variables, shard_batch(X, mesh)),
        expected,
    )


@parametrize_mesh
def test_error_propagates_from_one_shard(mesh):
    f = graphlax.convert(lambda indices: tf.gather([1.0, 2.0], indices))
    valid, invalid = (shard_batch(np.int32([0, 1, 0, 1, 0, last, 0, 1]), mesh) for last in (1, 7))
    shard_mapped = jax.shard_map(f, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    for function in f, jax.jit(f), jax.jit(shard_mapped):
        with pytest.raises(Exception, match="= 7 is not in"):
            function(invalid).block_until_ready()
        assert_trees_close(function(valid), np.float32([1, 2] * 4))


@parametrize_mesh
def test_graph_break_and_print_accept_a_sharded_argument(mesh, capfd):
    def select_positives(x):
        tf.print(tf.reduce_sum(x))
        return tf.boolean_mask(x, x > 0)

    assert_trees_close(
        graphlax.convert(select_positives)(shard_batch(np.arange(-4, 4), mesh)), np.int32([1, 2, 3])
    )
    assert capfd.readouterr().err.split() == ["-4"]


def test_call_runs_on_the_device_of_its_arguments():
    total, table = tf.Variable(0.0), normal(2000)
    f = graphlax.convert(lambda x: (x + table, total.assign_add(x), tf.constant(1)))
    for step, device in enumerate(jax.devices()[3:6], 1):
        f.variables = jax.device_put(f.variables, device)
        y, running_total, _ = f(jax.device_put(np.float32(1), device))
        assert y.devices() == {device}
        assert running_total == step
