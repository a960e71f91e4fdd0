"""Tests of the optimizations for programs without loops."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.extend import CompileConfig
from graphlax.options import Options
from graphlax.testing import assert_same, normal
from graphlax_cpu import compiler_options, target
from graphlax_cpu.partitioning import search


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(target, "count_available_cores", lambda: 2)
    monkeypatch.setattr(search, "MIN_NETWORK_MICROSECONDS", 0)
    monkeypatch.setattr(search, "THREAD_DISPATCH_OVERHEAD_US", 0)


def list_applied_passes(function, *args):
    converted = graphlax.convert(function)
    assert_same(converted(*args), function(*map(tf.constant, args)), tolerance=1e-4)
    return converted.lower(*args).applied_passes


def make_training_step():
    table, depthwise = tf.Variable(normal(9, 32)), tf.Variable(normal(3, 3, 32, 1) / 3)
    pointwise = tf.Variable(normal(1, 1, 32, 32) / 6)

    def compute_gradients(tokens, targets):
        with tf.GradientTape() as tape:
            x = tf.nn.embedding_lookup(table, tokens)
            y = tf.nn.relu(tf.nn.separable_conv2d(x, depthwise, pointwise, [1] * 4, "SAME"))
            loss = tf.reduce_mean((tf.reduce_mean(y, [1, 2]) - targets) ** 2)
        return y, loss, tape.gradient(loss, [depthwise, pointwise])

    return compute_gradients


@pytest.mark.usefixtures("two_cores")
@pytest.mark.parametrize(("batch_size", "is_partitioned"), [(4, True), (3, False)])
def test_divisible_batch_is_partitioned(batch_size, is_partitioned):
    tokens = np.random.default_rng(0).integers(0, 9, (batch_size, 24, 24), np.int32)
    passes = list_applied_passes(make_training_step(), tokens, normal(batch_size, 32))
    assert ("partitioning" in passes) == is_partitioned


@pytest.mark.usefixtures("two_cores")
@pytest.mark.parametrize(("batch_size", "is_partitioned"), [(16, True), (8, False)])
def test_filter_gradient_keeps_a_batch_of_whole_vectors(batch_size, is_partitioned):
    def compute_filter_gradient(x):
        return tf.compat.v1.nn.conv2d_backprop_filter(x, [3, 3, 16, 16], x, [1] * 4, "SAME")

    passes = list_applied_passes(compute_filter_gradient, normal(batch_size, 24, 24, 16) / 20)
    assert ("partitioning" in passes) == is_partitioned


@pytest.mark.usefixtures("two_cores")
def test_statistics_of_the_batch_are_not_computed_per_partition():
    weights = tf.Variable(normal(64, 64) / 8)

    def normalize_batch(x):
        y = tf.tanh(x @ weights) @ weights
        return y - tf.reduce_mean(y, 0), tf.cumsum(y)[-1]

    assert "partitioning" in list_applied_passes(normalize_batch, normal(256, 64))


@pytest.mark.usefixtures("two_cores")
def test_short_prefix_of_a_network_is_not_partitioned():
    weights = tf.Variable(normal(64, 64) / 8)

    def normalize_first_layer(x):
        y = x @ weights
        y -= tf.reduce_mean(y, 0)
        for _ in range(8):
            y = tf.tanh(y @ weights)
        return y

    assert "partitioning" not in list_applied_passes(normalize_first_layer, normal(256, 64))


@pytest.mark.usefixtures("two_cores")
def test_invalid_index_in_the_second_partition_raises():
    tokens = np.zeros((4, 24, 24), np.int32)
    tokens[3, 5, 7] = 9
    with pytest.raises(graphlax.InvalidArgumentError, match="9"):
        graphlax.convert(make_training_step())(tokens, normal(4, 32))


def test_global_pooling_sums_one_axis():
    x = normal(1, 40, 36, 16)
    assert "flat_reductions" in list_applied_passes(lambda x: tf.reduce_mean(x, [1, 2]), x)
    pool = graphlax.convert(lambda x: tf.reduce_sum(x**2, [1, 2]))
    assert_same(jax.grad(lambda x: pool(x).sum())(x), 2 * x)


def test_dilated_convolution_has_isolated_transposes():
    filters = tf.Variable(normal(3, 3, 16, 16) / 12)

    def convolve_twice(x):
        y = tf.nn.relu(tf.nn.atrous_conv2d(x, filters, 2, "SAME"))
        return tf.nn.atrous_conv2d(y, filters, 3, "SAME")

    assert "isolated_transposes" in list_applied_passes(convolve_twice, normal(1, 32, 32, 16))


def test_fusion_boundaries_support_every_transformation(caplog):
    def mix_blocks(x):
        y = tf.transpose(tf.reshape(x * 3, [64, 2, 128]), [1, 0, 2])
        y = tf.reshape(y, [128, 128]) * 5
        y = tf.add_n([(i + 2) * y[:, i : i + 120] for i in range(8)]) / 500
        return tf.reduce_sum(y, 0)

    f, x, cotangent = graphlax.convert(mix_blocks), normal(128, 128), normal(120)
    with tf.GradientTape() as tape:
        tape.watch(tensor := tf.constant(x))
        expected = mix_blocks(tensor)
    gradient = tape.gradient(expected, tensor, tf.constant(cotangent))
    with caplog.at_level(5, "graphlax"):
        assert_same(jax.jit(jax.vmap(f))(x[None])[0], expected, tolerance=1e-4)
    assert "outlined_call" in caplog.text
    assert_same(jax.jit(jax.grad(lambda x: f(x) @ cotangent))(x), gradient, tolerance=1e-4)
    assert_same(jax.linear_transpose(f, x)(cotangent)[0], gradient, tolerance=1e-4)


@pytest.mark.parametrize(
    ("shape", "axis", "has_tree"),
    [((8, 512), 1, False), ((8, 4), 1, True), ((8, 4096), 1, True), ((512, 8), 0, True)],
)
def test_only_rows_of_moderate_length_are_summed_without_a_tree(shape, axis, has_tree):
    lowered = graphlax.convert(lambda x: tf.reduce_sum(x, axis)).lower(normal(*shape))
    options = compiler_options.choose_options(lowered.subgraphs[0].program, is_partition=False)
    assert ("tree_reduction_rewriter" not in options["xla_disable_hlo_passes"]) == has_tree


def make_dense_layer(shape=(512, 512)):
    return tf.Variable(normal(*shape) / 24, name="w")


@pytest.mark.parametrize(
    ("row_count", "is_transposed"), [(1, False), (2, True), (16, True), (21, False), (257, False)]
)
def test_large_weights_are_transposed_for_few_rows(row_count, is_transposed):
    weights = make_dense_layer()
    passes = list_applied_passes(lambda x: tf.nn.relu(x @ weights), normal(row_count, 512))
    assert ("transposed_weights" in passes) == is_transposed


@pytest.mark.parametrize(
    ("equation", "x_shape", "weight_shape"),
    [
        ("mk,nk->mn", (8, 512), (520, 512)),
        ("km,kn->mn", (512, 8), (512, 520)),
        ("btd,dhe->bthe", (1, 8, 512), (512, 8, 65)),
        ("bthe,ehd->btd", (1, 8, 8, 64), (64, 8, 520)),
    ],
)
@pytest.mark.parametrize("make_weights", [tf.Variable, tf.constant])
def test_weights_of_any_layout_are_transposed(equation, x_shape, weight_shape, make_weights):
    weights = make_weights(normal(*weight_shape) / 24)
    passes = list_applied_passes(lambda x: tf.einsum(equation, x, weights), normal(*x_shape))
    assert {"transposed_weights"} <= set(passes)


def test_weights_of_a_loop_are_transposed_directly_and_under_jit():
    def iterate_layer(x, weights):
        for _ in tf.range(12):
            x = tf.tanh(x @ weights)
        return x

    function, arguments = tf.function(iterate_layer), (normal(4, 512), normal(512, 512) / 32)
    assert "transposed_weights" in list_applied_passes(function, *arguments)
    jitted = jax.jit(graphlax.convert(function))
    assert_same(jitted(*arguments), function(*arguments), tolerance=1e-4)
    assert "tensor<512x4xf32>" in jitted.lower(*arguments).as_text()


def test_programs_for_different_shapes_share_transposed_weights():
    weights = make_dense_layer((520, 528))
    layer = graphlax.convert(lambda x: x @ weights)
    for row_count in (4, 8, 16):
        layer.precompile(normal(row_count, 520))
        assert_same(layer(x := normal(row_count, 520)), x @ weights, tolerance=1e-4)
    assert sum(array.shape == (528, 520) for array in jax.live_arrays()) == 1


def test_weights_that_change_in_each_call_are_not_transposed():
    weights, x = make_dense_layer((520, 536)), normal(4, 520)
    layer = graphlax.convert(lambda x: x @ weights)
    layer(x)

    def count_transposed_copies():
        assert_same(layer(x), x @ np.asarray(layer.variables["w"]), tolerance=1e-4)
        return sum(array.shape == (536, 520) for array in jax.live_arrays())

    counts = []
    for _ in range(5):
        layer.variables = {"w": layer.variables["w"] + 0.01}
        counts.append(count_transposed_copies())
    assert counts == [1, 1, 0, 0, 0]
    assert [count_transposed_copies() for _ in range(8)] == [0] * 7 + [1]


def test_convolution_before_squeeze_and_excitation_is_computed_once():
    filters = tf.Variable(normal(3, 3, 32, 1))

    def apply_block(x):
        y = tf.nn.silu(tf.nn.depthwise_conv2d(x, filters, [1] * 4, "SAME"))
        return y * tf.sigmoid(tf.reduce_mean(y, [1, 2], keepdims=True))

    x = normal(1, 12, 12, 32)
    assert "shared_values" in list_applied_passes(apply_block, x)
    assert "shared_values" not in list_applied_passes(lambda x: tf.nn.silu(x) + 1, x)


@pytest.mark.parametrize(("size", "is_stored"), [(3, True), (2, False)])
def test_convolution_before_overlapping_windows_is_stored(size, is_stored):
    filters = tf.Variable(normal(3, 3, 3, 32))

    def apply_stem(x):
        return tf.nn.max_pool2d(tf.nn.relu(tf.nn.conv2d(x, filters, 2, "VALID")), size, 2, "VALID")

    assert ("shared_values" in list_applied_passes(apply_stem, normal(1, 41, 41, 3))) == is_stored


@pytest.mark.parametrize(("feature_count", "is_expanded"), [(20, True), (64, False)])
def test_distances_over_few_features_are_expanded(feature_count, is_expanded):
    def compute_distances(x, centers):
        return tf.reduce_sum((x[:, None] - centers) ** 2, -1)

    args = normal(30, feature_count), normal(12, feature_count)
    assert ("pairwise_ops" in list_applied_passes(compute_distances, *args)) == is_expanded


@pytest.mark.usefixtures("two_cores")
def test_classifier_runs_once_for_all_partitions():
    filters, weights = tf.Variable(normal(3, 3, 64, 1024) / 24), make_dense_layer((1024, 1000))

    def classify(x):
        return tf.reduce_mean(tf.nn.conv2d(x, filters, 1, "SAME"), [1, 2]) @ weights

    x = normal(4, 32, 32, 64)
    assert "partitioning" in list_applied_passes(classify, x)
    program = graphlax.convert(classify, optimize=False).lower(x).subgraphs[0].program
    config = CompileConfig(Options(), "cpu", invariant_parameters=program.parameters[1:])
    partitioning = search.partition_program(program, config, core_count=2)
    assert "dot_general" in {op.name for op in partitioning.epilogue.ops}


def test_weights_are_transposed_for_padded_rows_beside_larger_matmuls():
    small, large = tf.Variable(normal(512, 256) / 24), make_dense_layer((256, 1024))
    passes = list_applied_passes(lambda x: (x @ small)[::32] @ large, normal(96, 512))
    assert "transposed_weights" in passes
