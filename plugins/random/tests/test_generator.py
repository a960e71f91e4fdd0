"""The ops of `tf.random.Generator`. Each case also compares the final state."""

import numpy as np
import tensorflow as tf

from graphlax.testing import Case, table

raw = tf.raw_ops
DIRECT = ["direct"]
STATE_NEAR_CARRY = [-700, 5, -(2**50)]


def make_generator_case(function, *args, state=STATE_NEAR_CARRY, **options):
    variable = tf.Variable(np.int64(state))
    return Case(lambda *args: function(variable.handle, *args), *args, **options)


def draw_samples(state):
    common = {"resource": state, "algorithm": 1, "shape": [2, 3]}
    return (
        raw.StatefulUniform(**common),
        raw.StatefulStandardNormalV2(**common, dtype=tf.float64),
        raw.StatefulTruncatedNormal(**common),
        raw.StatefulUniformInt(**common, minval=-4, maxval=90),
        raw.StatefulUniformFullInt(**common),
    )


def skip_blocks(state, forward, backward):
    raw.RngSkip(resource=state, algorithm=1, delta=backward)
    return [raw.RngReadAndSkip(resource=state, alg=1, delta=forward) for _ in range(2)]


def draw_binomial_samples(state, probs):
    # TensorFlow loses this op's update while the variable shares its buffer. A skip unshares it.
    raw.RngSkip(resource=state, algorithm=1, delta=1)
    return raw.StatefulRandomBinomial(
        resource=state, algorithm=1, shape=[4, 3], counts=50.0, probs=probs
    )


test_generator = table(
    {
        "each-draw-advances-the-state": make_generator_case(
            draw_samples, modes=["direct", "export"]
        ),
        "skips": make_generator_case(skip_blocks, np.uint64(3), np.int64(-1)),
        "longer-state": make_generator_case(
            skip_blocks, np.uint64(3), np.int64(1), state=[1, 2, 3, 4], modes=DIRECT
        ),
        "short-state": make_generator_case(
            skip_blocks, np.uint64(3), np.int64(1), state=[1, 2], raises="at least 3"
        ),
        "binomial": make_generator_case(
            draw_binomial_samples, np.float32([0.1, 0.5, 0.9]), modes=DIRECT
        ),
    }
)
