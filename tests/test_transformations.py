"""Each of JAX's transformations preserves 64-bit values, errors and prints."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import graphlax

assert_arrays_close = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-5)
# Tests that use one function share its compiled programs.
convert = functools.cache(graphlax.convert)

TRANSFORMATIONS = {
    "jit": jax.jit,
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x]))[0],
    "scan": lambda f: lambda x: jax.lax.map(f, jnp.stack([x]))[0],
    "grad": jax.grad,
    "jvp": jax.jacfwd,
    "grad-of-jit": lambda f: jax.grad(jax.jit(f)),
    "vmap-of-grad": lambda f: lambda x: jax.jit(jax.vmap(jax.grad(f)))(jnp.stack([x, x]))[0],
    "grad-of-checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "grad-of-scan": lambda f: jax.grad(lambda x: jax.lax.map(f, jnp.stack([x]))[0]),
}


def accumulate_increments_in_64_bits(x):
    """Accumulate increments of `1e-10 * x`, so the result would be zero in 32 bits."""
    wide, count = tf.cast(x, tf.float64), tf.constant(2**40, tf.int64)
    y = wide
    for _ in tf.range(2):
        y += 1e-10 * wide
    while y < wide * (1 + 4.5e-10):
        y, count = y + 1e-10 * wide, count + 1
    excess = (y - wide) * 1e10 if x > 0 else wide
    return tf.cast(excess * tf.cast(count // 2**40, tf.float64), tf.float32)


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_64_bit_precision_is_preserved(transform):
    assert_arrays_close(transform(convert(accumulate_increments_in_64_bits))(np.float32(1)), 5)
    assert not jax.config.jax_enable_x64


def test_eager_transformations_accept_python_and_numpy_numbers():
    f = graphlax.convert(tf.square)
    assert_arrays_close(
        [jax.jvp(f, [3.0], [1.0])[1], jax.hessian(f)(3.0), jax.linearize(f, 3.0)[1](1.0)], [6, 2, 6]
    )
    assert_arrays_close(jax.vmap(jax.grad(f))(np.float64([1, 2])), [2, 4])
    assert jax.vmap(f)(np.int64([1, 2])).tolist() == [1, 4]
    assert not f(jnp.asarray(3.0)).weak_type


def gather_elements_until_out_of_range(x):
    """Sum elements of `x` up to 3. For zeros, only the bounds check terminates the loop."""
    i, total = 0, tf.constant(0.0)
    while total < 3:
        if x[0] > -1:
            total += tf.gather(x, i)
        i += 1
    return total


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_errors_propagate_through_transformations(transform):
    f = convert(gather_elements_until_out_of_range)
    with pytest.raises(graphlax.InvalidArgumentError) as direct_error:
        f(np.float32([0, 0]))
    transformed = transform(lambda x: f(jnp.stack([x, x])))
    with pytest.raises(Exception) as transformed_error:
        jax.block_until_ready(transformed(np.float32(0)))
    assert str(direct_error.value) in str(transformed_error.value)
    assert transformed(np.float32(2)) in (4, 2)


def print_countdown(x):
    rows = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    while x > 0:
        if tf.cast(x, tf.int32) % 2 == 0:
            tf.print(tf.cast(x, tf.int32))
        rows, x = rows.write(rows.size(), x), x - 1
    return tf.reduce_sum(rows.stack())


def read_printed_integers(capfd):
    jax.effects_barrier()
    return list(map(int, capfd.readouterr().err.split()))


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["direct", "grad"])
def test_each_iteration_prints_once_when_a_list_exceeds_its_capacity(transform, capfd):
    transform(graphlax.convert(print_countdown))(np.float32(300))
    assert read_printed_integers(capfd) == list(range(300, 0, -2))


def test_each_batch_element_prints_only_its_own_iterations(capfd):
    def halve_and_print_input(x):
        while x > 1:
            if x > 2:
                tf.print(tf.cast(x, tf.int32))
            x /= 2
        return x

    jax.jit(jax.vmap(jax.grad(graphlax.convert(halve_and_print_input))))(np.float32([16, 5, 1]))
    assert read_printed_integers(capfd) == [16, 5, 8, 2, 4]
