"""Each case is differentiated as converted and as saved, and compared with a GradientTape."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax

X = np.float32([1, 2])


def scale_gradient(x, factor):
    """Return `x` unchanged, with its gradient multiplied by `factor()`."""

    @tf.custom_gradient
    def forward_input(x):
        return tf.identity(x), lambda dy: dy * factor()

    return forward_input(x)


class GradientCases(tf.Module):
    def __init__(self):
        self.v = tf.Variable(3.0)
        self.c = tf.constant([5.0, 7.0])

    def capture_local_tensor(self, x):
        square = x * x
        return scale_gradient(x, lambda: square)

    def capture_eager_constant(self, x):
        return scale_gradient(x * self.c, lambda: self.c)

    def capture_variable_only_in_rule(self, x):
        return tf.function(lambda x: scale_gradient(x, lambda: self.v))(x)

    def capture_nested_function_argument(self, x):
        return tf.function(lambda x, y: scale_gradient(x, lambda: y))(x, x + 1)

    def capture_outer_tensor_in_loop(self, x):
        factor = x + 1
        return tf.while_loop(
            lambda i, _: i < 2, lambda i, y: (i + 1, scale_gradient(y, lambda: factor)), (0, x)
        )[1]

    def capture_outer_tensor_in_branch(self, x):
        factor = x + 1
        return tf.cond(x[0] > 0, lambda: scale_gradient(x, lambda: factor), lambda: x)

    def omit_input_gradient(self, x):
        @tf.custom_gradient
        def multiply_operands(a, b):
            return a * b, lambda dy: (None, 10 * dy)

        return multiply_operands(x, x)


def compute_jax_gradient(converted):
    return jax.grad(lambda x: converted(x).sum())(X)


def compute_tape_gradient(fn):
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = fn(x)
    return tape.gradient(y, x)


CASES = [name for name in vars(GradientCases) if not name.startswith("_")]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    module, directory = GradientCases(), tmp_path_factory.mktemp("gradients")
    for name in CASES:
        setattr(module, name, tf.function(getattr(module, name), [tf.TensorSpec([2])]))
    tf.saved_model.save(module, directory)
    return directory


@pytest.mark.parametrize("case", CASES)
def test_custom_gradient_matches_gradient_tape(case, model_directory):
    fn = getattr(GradientCases(), case)
    expected = compute_tape_gradient(fn)
    np.testing.assert_allclose(compute_jax_gradient(graphlax.convert(fn)), expected)
    np.testing.assert_allclose(
        compute_jax_gradient(graphlax.load(model_directory, function=case)), expected
    )


def test_custom_gradient_applies_to_a_variable():
    v = tf.Variable(3.0, name="v")

    @tf.custom_gradient
    def multiply_input_by_variable(x):
        return x * v, lambda dy, variables: (dy, [100 * tf.reduce_sum(dy)])

    converted = graphlax.convert(tf.function(multiply_input_by_variable).get_concrete_function(X))
    assert jax.grad(lambda vs: converted.apply(vs, X)[0].sum())(converted.variables) == {"v": 200}


def test_recursive_gradient_rule_has_a_second_derivative():
    @tf.custom_gradient
    def compute_exp(x):
        return tf.exp(x), lambda dy: 2 * dy * compute_exp(x)

    second = jax.grad(jax.grad(graphlax.convert(compute_exp)))(np.float32(0))
    assert second == 4


def test_gradient_override_map_is_applied():
    def round_input_with_identity_gradient(x):
        with tf.compat.v1.get_default_graph().gradient_override_map({"Round": "Identity"}):
            return tf.round(x * 1.25)

    np.testing.assert_array_equal(
        compute_jax_gradient(graphlax.convert(round_input_with_identity_gradient)), [1.25, 1.25]
    )


def capture_later_tensor(x):
    y = scale_gradient(x, lambda: later)
    later = y + 1
    return y


@pytest.mark.parametrize("fn", [lambda x: scale_gradient(x, lambda: 1 / 0), capture_later_tensor])
def test_unavailable_gradient_rule_fails_only_on_differentiation(fn):
    converted = graphlax.convert(fn)
    np.testing.assert_array_equal(converted(X), X)
    with pytest.raises(graphlax.TransformationError):
        compute_jax_gradient(converted)
