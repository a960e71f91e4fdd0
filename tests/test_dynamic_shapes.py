"""Shapes that depend on values: padding and graph breaks, in direct calls and under `jax.jit`."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import Calls, assert_same, normal, table

f32, i32 = np.float32, np.int32
WEIGHTS = normal(8, 8) / 3


def apply_layers(x):
    for _ in range(3):
        x = tf.sigmoid(x @ WEIGHTS)
    return x


def apply_mask_between_layers(x, keep):
    return tf.reduce_mean(apply_layers(tf.boolean_mask(apply_layers(x), keep)), 0)


def sieve_primes(numbers):
    def remove_multiples(remaining, primes):
        return tf.boolean_mask(remaining, remaining % remaining[0] != 0), tf.concat(
            [primes, remaining[:1]], 0
        )

    shapes = [tf.TensorShape([None])] * 2
    return tf.while_loop(
        lambda remaining, _: tf.size(remaining) > 0,
        remove_multiples,
        [numbers, numbers[:0]],
        shapes,
    )[1]


def grow_rank(x, n):
    shapes = [tf.TensorShape([]), tf.TensorShape(None)]
    return tf.while_loop(
        lambda i, _: i < n, lambda i, y: (i + 1, tf.stack([y, -y])), [0, x], shapes
    )


def tile_input_in_branch(x, n):
    return tf.cond(n < 100, lambda: tf.tile(x, [n]), lambda: x[:1])


def make_distinct_counter():
    digits = tf.Variable(0)

    def count_distinct_values(rows):
        for row in rows:
            digits.assign(digits * 10 + tf.size(tf.unique(row).y))
            tf.debugging.assert_less(digits, 10**5)
        return digits.read_value()

    return count_distinct_values


def make_prefix_mask(count, size=40):
    return np.arange(size) < count


CASES = {
    "mask-between-layers": Calls(
        apply_mask_between_layers,
        [(normal(40, 8), make_prefix_mask(n)) for n in (7, 0, 40, 7, 7, 7)],
        1e-5,
    ),
    "carry-that-shrinks": Calls(sieve_primes, [[np.arange(2, n, dtype=i32)] for n in (20, 2)]),
    "carry-whose-rank-grows": Calls(grow_rank, [(normal(2), i32(n)) for n in (3, 0)]),
    "untaken-branch-shape-is-not-evaluated": Calls(
        tile_input_in_branch, [(normal(200), i32(n)) for n in (2, 2**30, -1)]
    ),
    "variable-and-check-in-a-loop-on-the-host": Calls(
        make_distinct_counter(),
        [[i32(rows)] for rows in ([[1, 1], [1, 2]], [[3, 4]], [[5, 5]] * 3)],
    ),
    "vectorized-loops-of-unequal-length": Calls(
        lambda x: tf.vectorized_map(
            lambda v: tf.while_loop(lambda y: y < 9, lambda y: [y * 2], [v]), x
        ),
        [[f32([1, 20, 3])]],
    ),
}
test_matches_tensorflow = table(CASES)


def test_new_counts_trigger_no_compilation(compilations):
    converted, x = graphlax.convert(apply_mask_between_layers), normal(40, 8)
    converted(x, make_prefix_mask(1))
    assert compilations
    compilations.clear()
    for count in range(20):
        converted(x, make_prefix_mask(count))
    assert not compilations


@pytest.mark.usefixtures("no_background_compilation")
def test_sizes_after_a_graph_break_share_buckets(compilations):
    converted = graphlax.convert(lambda n: tf.cumsum(tf.range(n)), disabled_passes="interpreter")
    assert [converted(i32(n))[-1].item() for n in (100, 99)] == [4950, 4851]
    compilations.clear()
    assert [len(converted(i32(n))) for n in range(2, 99)] == list(range(2, 99))
    assert not compilations


def test_guard_failure_does_not_repeat_effects(capfd):
    @tf.function
    def sum_windows(x, n):
        sums = tf.TensorArray(x.dtype, 0, dynamic_size=True)
        for i in tf.range(n):
            tf.print(i)
            sums = sums.write(i, tf.reduce_sum(x[i : i + 2]))
        return sums.stack()

    # The capacity guard fails first. Then the size guard fails, since the last window is shorter.
    assert len(graphlax.convert(sum_windows)(normal(140), i32(140))) == 140
    assert capfd.readouterr().err.split() == list(map(str, range(140)))


def test_cheap_ops_after_a_mask_are_padded():
    report = graphlax.convert(apply_mask_between_layers).lower(normal(40, 8), make_prefix_mask(3))
    assert not report.graph_breaks


def test_expensive_ops_after_a_mask_get_a_graph_break():
    converted = graphlax.convert(apply_mask_between_layers)
    report = converted.lower(normal(200_000, 8), make_prefix_mask(3, 200_000))
    assert "(Where)" in report.graph_breaks[0] and "microseconds" in report.graph_breaks[0]


def test_dynamic_slice_of_static_size_needs_no_graph_break():
    converted = graphlax.convert(lambda x, i: x[i : i + 2] * tf.ones(tf.shape(x)[1:]))
    assert converted.lower(normal(5, 3), i32(1)).graph_breaks == []


def test_error_under_jit_names_node_input_and_remedy():
    converted = graphlax.convert(lambda n: tf.fill([n], 1.0, name="ones"))
    with pytest.raises(graphlax.DynamicShapeError, match=r"(?s)'dims'.*static_argnums.*'ones'"):
        jax.jit(converted)(i32(3))


def test_concrete_argument_under_jit_becomes_constant():
    converted, x, keep = (
        graphlax.convert(apply_mask_between_layers),
        normal(40, 8),
        make_prefix_mask(5),
    )
    expected = apply_mask_between_layers(x, keep).numpy()
    assert_same(jax.jit(lambda x: converted(x, keep))(x), expected, tolerance=1e-5)


def test_gradient_crosses_graph_break():
    converted = graphlax.convert(lambda x: tf.reduce_sum(tf.boolean_mask(x, x > 0) ** 2))
    assert_same(jax.grad(converted)(f32([1, -2, 3])), f32([2, 0, 6]))


def select_positives(x):
    return tf.boolean_mask(x, x > 0)


def test_output_of_runtime_length_under_jit_requires_the_option():
    with pytest.raises(graphlax.DynamicShapeError, match="padded_outputs=True"):
        jax.jit(graphlax.convert(select_positives))(f32([1, -2, 3]))


def test_padded_outputs_have_sizes_and_zero_padding():
    converted = graphlax.convert(select_positives, padded_outputs=True)
    result = jax.jit(converted)(f32([1, np.nan, 3]))
    assert result.data.tolist() == [1, 3, 0] and result.remove_padding().tolist() == [1, 3]
    batch = jax.vmap(converted)(f32([[1, -2, 3], [-1, -2, -3]]))
    assert batch.data.tolist() == [[1, 3, 0], [0, 0, 0]] and batch.sizes[0].tolist() == [2, 0]


def test_export_returns_the_shapes_of_padded_outputs():
    converted = graphlax.convert(select_positives, padded_outputs=True)
    exported = graphlax.export(converted, jax.ShapeDtypeStruct([3], f32))
    results = jax.export.deserialize(exported.serialize()).call(f32([-1, 2, 3]))
    [(name, shape)] = results["_shapes"].items()
    assert shape.tolist() == [2] and results[name].tolist() == [2, 3, 0]


def test_size_without_a_bound_under_jit_uses_max_list_size():
    def sum_range(n):
        return tf.reduce_sum(tf.range(n))

    bounded = jax.jit(graphlax.convert(sum_range, max_list_size=10))
    assert [bounded(i32(n)).item() for n in (0, 4, 10)] == [0, 6, 45]
    with pytest.raises(Exception, match="11 exceeds max_list_size=10"):
        bounded(i32(11)).block_until_ready()
