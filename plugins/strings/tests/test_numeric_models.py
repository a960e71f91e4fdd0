"""The strings family does not move the messages of a numeric model to the host."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax


def halve_positive_values(x):
    for _ in tf.range(2):
        prefix = tf.strings.reduce_join(
            tf.stack([tf.fill([1], "x"), tf.reshape(" is ", [1])]), [0, 1]
        )
        message = tf.strings.join([prefix, tf.as_string(x[0], precision=1)])
        tf.Assert(x[0] > 0, [message, tf.strings.format("all: {}", x)])
        tf.debugging.assert_non_negative(x)
        x = x / 2
    return x


def test_assertions_stay_in_one_program():
    converted, x = graphlax.convert(halve_positive_values), np.float32([4, 8])
    lowered = converted.lower(x)
    assert (len(lowered.subgraphs), len(lowered.host_stages)) == (1, 0)
    assert jax.jit(converted)(x).tolist() == [1, 2]
    with pytest.raises(graphlax.InvalidArgumentError, match=r"\[x is -4\.0\] \[all: \[-4 -8\]\]"):
        converted(-x)
