"""64-bit arguments and variables that a caller's transformation has narrowed to 32 bits."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax


def add_input_signature(function, dtype):
    return tf.function(function, input_signature=[tf.TensorSpec([], dtype)])


NEEDS_64_BITS = {
    "declared-float": (add_input_signature(tf.sin, tf.float64), np.float64(1)),
    "declared-integer": (add_input_signature(tf.negative, tf.int64), np.int64(1)),
    "declared-unsigned": (add_input_signature(tf.identity, tf.uint64), np.uint64(1)),
    "integer-for-a-float": (add_input_signature(tf.sin, tf.float64), np.int64(1)),
    "added-to-a-float": (lambda x: x + tf.constant(1, tf.float64), np.float64(1)),
    "added-to-an-integer": (lambda x: x + tf.constant(1, tf.int64), np.int64(1)),
}


@pytest.mark.parametrize(("function", "x"), NEEDS_64_BITS.values(), ids=NEEDS_64_BITS)
def test_narrowed_argument_is_rejected(function, x):
    for transform in jax.jit, jax.checkpoint, lambda f: lambda x: jax.vmap(f)(x[None]):
        with pytest.raises(graphlax.TransformationError, match="enable_x64"):
            transform(graphlax.convert(function))(x)


def test_int64_input_is_rejected_regardless_of_earlier_calls():
    f = graphlax.convert(add_input_signature(tf.negative, tf.int64))
    for value in 5, 2**40, 5:
        with pytest.raises(graphlax.TransformationError, match="enable_x64"):
            jax.jit(f)(np.int64(value))
        assert int(jax.jit(f)(f(np.int64(value)))) == value
        with jax.enable_x64(True):
            assert int(jax.jit(f)(np.int64(value))) == -value


def test_a_function_without_a_signature_accepts_32_bits_after_64():
    f = graphlax.convert(tf.negative)
    f(np.int64(2**40))
    assert jax.jit(f)(np.int32(5)) == -5


def test_64_bit_variables_keep_their_precision_under_jit():
    generator, mean = tf.random.Generator.from_seed(2**40), tf.Variable(np.float64(1 + 1e-12))
    f = graphlax.convert(lambda: mean.assign_add(generator.uniform([], dtype=tf.float64)))
    with jax.enable_x64(True):
        y, variables = jax.jit(f.apply)(f.trace().variables)
    assert np.asarray(y) == mean.assign_add(generator.uniform([], dtype=tf.float64)).numpy()
    for name, value in variables.items():
        with pytest.raises(graphlax.TransformationError, match="narrowed"):
            jax.jit(f.apply)({name: np.asarray(value)})


def test_narrowed_variable_is_rejected_regardless_of_its_value():
    steps = tf.Variable(np.int64(7), name="steps")
    apply = jax.jit(graphlax.convert(lambda: steps.assign_add(1)).apply)
    with pytest.raises(graphlax.TransformationError, match="narrowed"):
        apply({"steps": np.int64(2**40)})
