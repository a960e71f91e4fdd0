import numpy as np
import tensorflow as tf

from graphlax.testing import Case, normal, table

raw = tf.raw_ops
f32, i32 = np.float32, np.int32
DIRECT, BATCHED = ["direct"], ["direct", "vmap"]


def make_optional(*components):
    return raw.OptionalFromValue(components=components)


def get_value(optional, *dtypes, shape=None):
    dtypes = dtypes or [tf.float32]
    return raw.OptionalGetValue(
        optional=optional, output_types=dtypes, output_shapes=[shape] * len(dtypes)
    )


def make_optional_if(flag, x):
    return tf.cond(flag, lambda: make_optional(x), raw.OptionalNone)


def get_value_or_default(flag, x):
    optional = make_optional_if(flag, x)
    return tf.cond(
        raw.OptionalHasValue(optional=optional), lambda: get_value(optional)[0], lambda: -x
    )


def select_optional(flag, x, y):
    return tf.cond(flag, lambda: make_optional(x), lambda: make_optional(y))


def add_optionals(flag, x):
    a, b = select_optional(flag, x, -x), make_optional(x * x)
    zeros = raw.ZerosLike(x=a)
    return (
        get_value(raw.AddN(inputs=[a, b, zeros])),
        get_value(raw.AddN(inputs=[b, a])),
        get_value(zeros),
    )


def reshape_input_in_branches(flag, x):
    """Run a conditional whose branches both save a shape and a matrix, in the same outputs."""

    def apply_ops_in_shape(*sizes):
        shape = tf.concat([tf.shape(x)[:1] // 2, sizes], 0)
        return tf.reshape(tf.sin(tf.reshape(tf.exp(x), shape)) ** 2, tf.shape(x))

    return tf.cond(flag, lambda: apply_ops_in_shape(6), lambda: apply_ops_in_shape(2, 3) * x)


def make_derivative(function, order):
    """Differentiate `function` `order` times, with dynamic shapes so only tags identify values."""

    @tf.function(input_signature=[tf.TensorSpec([], tf.bool), tf.TensorSpec([None, None])])
    def compute_derivative(flag, x):
        y = function(flag, x)
        for _ in range(order):
            (y,) = tf.gradients(y * y, x)
        return y

    return lambda flag, x: [compute_derivative(p, x) for p in (flag, ~flag)]


def nest_conditionals(flag, x):
    def run_inner_conditional():
        return tf.cond(x[0, 0] > 0, lambda: tf.tanh(x) * x, lambda: tf.exp(x[::-1]))

    return tf.cond(flag, run_inner_conditional, lambda: tf.sin(x) * tf.reduce_sum(x))


def alternate_branches(flag, x):
    def run_body(i, h):
        return i + 1, reshape_input_in_branches(tf.equal(i == 1, flag), h * 0.5)

    return tf.while_loop(
        lambda i, _: i < 3, run_body, [0, x], [tf.TensorShape([]), tf.TensorShape(None)]
    )[1]


CASES = {
    "round-trip": Case(
        lambda x, y: get_value(make_optional(x, y), x.dtype, y.dtype), normal(2), f32(3)
    ),
    "has-value": Case(
        lambda p, x: [get_value_or_default(flag, x) for flag in (p, ~p)],
        True,
        normal(2),
        modes=BATCHED,
    ),
    "nested": Case(
        lambda x: get_value(get_value(make_optional(make_optional(x)), tf.variant)[0]),
        normal(2),
        modes=DIRECT,
    ),
    "branches-of-one-shape": Case(
        lambda p, x: get_value(select_optional(p, x, x * 2)), False, normal(2), modes=BATCHED
    ),
    "branches-of-two-shapes": Case(
        lambda p, x: get_value(select_optional(p, x, x[:1])), False, normal(2), modes=DIRECT
    ),
    "zeros-and-sums": Case(add_optionals, True, normal(2), modes=BATCHED),
    "none-has-no-value": Case(
        lambda x: get_value(raw.OptionalNone()), f32(1), raises="must have a value"
    ),
    "branch-returns-none": Case(
        lambda p, x: get_value(make_optional_if(p, x)), False, f32(1), raises="have a value"
    ),
    "wrong-dtype": Case(
        lambda x: get_value(make_optional(x), tf.int32), f32(1), raises="expected types"
    ),
    "wrong-shape": Case(
        lambda x: get_value(make_optional(x), shape=[3]), normal(2), raises="expected types"
    ),
    "gradient-of-branches-that-save-different-types": Case(
        make_derivative(reshape_input_in_branches, 1),
        True,
        normal(4, 3) / 2,
        modes=BATCHED,
        tolerance=1e-4,
    ),
    "second-gradient-of-nested-branches": Case(
        make_derivative(nest_conditionals, 2), True, normal(4, 3), modes=["jit"], tolerance=1e-4
    ),
    "gradient-of-branches-in-a-loop": Case(
        make_derivative(alternate_branches, 1), True, normal(4, 3), modes=["jit"], tolerance=1e-4
    ),
}
test_matches_tensorflow = table(CASES)
