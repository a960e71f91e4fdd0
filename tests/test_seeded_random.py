"""The counters of seeded random ops, across control flow, graph breaks and transformations."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax

trace_function = functools.partial(tf.function, autograph=False)
assert_equal = functools.partial(np.testing.assert_array_equal, strict=True)


def draw_uniform_samples(size=2):
    return tf.raw_ops.RandomUniform(shape=[size], dtype=tf.float32, seed=1, seed2=2)


draw_inlined = trace_function(draw_uniform_samples)
draw_not_inlined = trace_function(draw_uniform_samples, experimental_attributes={"_noinline": True})


def draw_samples_in_branches(count):
    return draw_inlined() + tf.cond(count > 2, draw_inlined, lambda: tf.zeros(2))


def draw_samples_in_padded_loop(count):
    def add_draw(index, total):
        return index + 1, total + tf.reduce_max(draw_uniform_samples(index % 3 + 1))

    return tf.while_loop(lambda i, _: i < count, add_draw, (0, 0.0), parallel_iterations=1)[1]


def draw_samples_until_list_overflows(count):
    def append_draw(index, rows):
        return index + 1, rows.write(index, draw_uniform_samples())

    def is_index_in_range(index, _):
        return tf.sqrt(tf.cast(index, tf.float32)) < tf.cast(count * 5, tf.float32)

    initial = 0, tf.TensorArray(tf.float32, 0, dynamic_size=True)
    return tf.while_loop(is_index_in_range, append_draw, initial, parallel_iterations=1)[1].stack()


CASES = {
    "call-sites-and-branches": draw_samples_in_branches,
    "shared-function": lambda _: draw_not_inlined() + draw_not_inlined(),
    "graph-break": lambda count: tf.concat([draw_uniform_samples(), draw_inlined(count)], 0),
    "padded-loop": draw_samples_in_padded_loop,
    "failed-guard": draw_samples_until_list_overflows,
}


@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
def test_successive_calls_match_tensorflow(function):
    reference = trace_function(function)
    converted = graphlax.convert(reference)
    for count in np.int32([3, 1, 4, 3]):
        assert_equal(converted(count), reference(tf.constant(count)).numpy())


def test_shapes_share_a_counter_only_if_they_share_a_tensorflow_trace():
    reference = trace_function(lambda x: draw_uniform_samples(tf.size(x)), reduce_retracing=True)
    converted = graphlax.convert(reference)
    for x in map(np.ones, [1, 2, 3, 2]):
        assert_equal(converted(x), reference(x).numpy())


def test_only_direct_and_differentiated_calls_advance_the_counters():
    reference = trace_function(lambda x: x * draw_uniform_samples())
    converted, x = graphlax.convert(reference), np.ones(2, np.float32)
    first, second, third = (reference(x).numpy() for _ in range(3))
    assert_equal(converted(x), first)
    converted.explain(x)
    assert_equal(converted.apply({}, x, rng=jax.random.key(0))[0], first)
    for call in functools.partial(converted.apply, {}), jax.jit(converted):
        with pytest.raises(graphlax.TransformationError, match="draws random numbers"):
            call(x)
    assert_equal(jax.grad(lambda x: converted(x).sum())(x), second)
    assert_equal(converted(x), third)
    assert not converted.variables


def test_equal_seeds_produce_equal_draws_for_each_key():
    converted = graphlax.convert(
        trace_function(lambda: (draw_uniform_samples(), draw_uniform_samples()))
    )
    keys = jax.random.split(jax.random.key(0), 3)
    first, second = jax.jit(jax.vmap(lambda key: converted.apply({}, rng=key)[0]))(keys)
    assert_equal(first, second)
    assert np.unique(first).size == first.size


def test_set_seed_restarts_the_stream():
    """Also a canary for the private attribute of TensorFlow by which `set_seed` is detected."""
    converted = graphlax.convert(draw_inlined)
    for _ in range(2):
        tf.random.set_seed(None)
        assert_equal([converted(), converted()], np.stack([draw_inlined(), draw_inlined()]))


def test_threads_get_distinct_draws():
    reference = trace_function(draw_uniform_samples)
    converted = graphlax.convert(reference)
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda _: converted().tolist(), range(100)))
    assert sorted(actual) == sorted(reference().numpy().tolist() for _ in range(100))


def test_a_plugin_kernel_gets_a_counter_only_for_a_seeded_node():
    family = graphlax.OpFamily("counting")

    @family.kernel("RandomUniform", override=True, ignore=["seed", "seed2"])
    def count_executions(ctx):
        return ctx.advance_counter(3).astype(np.float32)

    converted = graphlax.convert(draw_inlined, families=[family])
    assert [converted() for _ in range(3)] == [0, 3, 6]
    unseeded = trace_function(lambda: tf.raw_ops.RandomUniform(shape=[2], dtype=tf.float32))
    with pytest.raises(graphlax.PluginError, match="non-zero seed"):
        graphlax.convert(unseeded, families=[family])()
