import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import (
    FLOATS,
    Case,
    assert_matches_tensorflow,
    assert_same,
    normal,
    op,
    raw_op,
    untested_ops,
)

X = normal(2, 3)


def override_neg_kernel(function):
    family = graphlax.OpFamily("faulty")
    family.kernel("Neg", override=True)(lambda ctx: function(ctx.input("x")))
    return [family]


def test_assert_matches_tensorflow_covers_dtypes_shapes_and_modes():
    modes = ["direct", "jit", "vmap", "grad", "export"]
    assert_matches_tensorflow(tf.add, X, -2 * X, dtypes=FLOATS, shapes=[(), (0, 2)], modes=modes)


@jax.custom_batching.custom_vmap
def lower_neg_with_faulty_batching(x):
    return -x


@lower_neg_with_faulty_batching.def_vmap
def negate_first_element(axis_size, is_batched, batch):
    return -batch[0], False


FAULTS = {
    "value": (lambda x: x, {}, r"direct output 0: 6 of 6 float32 values differ; at index \[0, 0\]"),
    "shape": (lambda x: -x.T, {}, r"got float32\[3, 2\], expected float32\[2, 3\]"),
    "one-dtype": (
        lambda x: x if x.dtype == np.float16 else -x,
        {"dtypes": FLOATS, "modes": []},
        r"with float16\[2, 3\]",
    ),
    "one-shape": (
        lambda x: -x if x.ndim else x,
        {"shapes": [(4,), ()], "modes": []},
        r"with float32\[\]",
    ),
    "mixed-batch-elements": (
        lower_neg_with_faulty_batching,
        {"modes": ["vmap"]},
        r"in mode 'vmap' of <Case Neg\(float32",
    ),
    "gradient": (lambda x: -jax.lax.stop_gradient(x), {"modes": ["grad"]}, "grad output 0"),
}


@pytest.mark.parametrize(("kernel", "options", "message"), FAULTS.values(), ids=FAULTS)
def test_kernel_fault_is_detected_and_described(kernel, options, message):
    with pytest.raises(AssertionError, match=message):
        op("Neg", x=X, families=override_neg_kernel(kernel), **options).check()


def compute_remainder(x):
    """Apply Mod, for which TensorFlow registers no gradient function."""
    return tf.raw_ops.Mod(x=x, y=2.0)


WITHOUT_GRADIENT = {
    "integer-argument": (tf.negative, np.int32([1]), "no argument has a float"),
    "boolean-output": (lambda x: x > 0, X, "no output has a float"),
    "gradient-is-none": (tf.stop_gradient, X, r"TensorFlow defines no gradient of outputs \[0\]"),
    "gradient-raises": (compute_remainder, X, r"TensorFlow defines no gradient of outputs \[0\]"),
}


@pytest.mark.parametrize(
    ("function", "x", "reason"), WITHOUT_GRADIENT.values(), ids=WITHOUT_GRADIENT
)
def test_only_an_explicit_grad_mode_requires_a_gradient(function, x, reason):
    Case(function, x).check()
    with pytest.raises(AssertionError, match=f"no gradient to compare: {reason}"):
        Case(function, x, modes=["grad"]).check()


WITH_GRADIENT = {
    "float16": (tf.negative, np.float16(X)),
    "complex": (lambda z: -(z * z), np.complex64(X + 1j)),
    "next-to-an-output-without-one": (lambda x: (compute_remainder(x), -x), X),
}


@pytest.mark.parametrize(("function", "x"), WITH_GRADIENT.values(), ids=WITH_GRADIENT)
def test_gradient_is_compared_wherever_tensorflow_defines_one(function, x):
    Case(function, x, modes=["grad"]).check()
    families = override_neg_kernel(lambda x: -jax.lax.stop_gradient(x))
    with pytest.raises(AssertionError, match="grad output 0"):
        Case(function, x, families=families).check()


def test_missing_error_is_detected():
    family = graphlax.OpFamily("lenient")
    family.kernel("Div", override=True)(lambda ctx: ctx.input("x"))
    with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
        op("Div", x=np.int32(1), y=np.int32(0), raises=True, families=[family]).check()


def test_vmap_repeats_the_arguments_if_others_could_raise_or_not_terminate():
    def assert_input_above_one(x):
        tf.debugging.assert_greater(x, 1.0)
        return x

    def square_input_until_100(x):
        return tf.while_loop(lambda x: x < 100, lambda x: [x * x], [x])

    for function in assert_input_above_one, square_input_until_100:
        Case(function, np.float32(1.5), modes=["vmap"]).check()


def test_non_finite_values_must_be_equal():
    assert_same(jnp.array([np.nan, np.inf, 1]), np.float32([np.nan, np.inf, 1 + 1e-6]))
    with pytest.raises(AssertionError, match=r"at index \[1\] got -inf, expected inf"):
        assert_same(np.float32([1, -np.inf]), np.float32([1, np.inf]))


def test_unknown_mode_and_op_are_named_in_errors():
    with pytest.raises(ValueError, match="unknown mode 'gard'"):
        Case(tf.abs, X, modes=["gard"])
    with pytest.raises(graphlax.PluginError, match="a family defines, got 'Nothing'"):
        raw_op("Nothing")


def test_an_op_without_a_case_is_listed(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "from graphlax.testing import normal, op, table\n"
        "test = table({'neg': op('Neg', x=normal(2))})"
    )
    family = graphlax.OpFamily("partially_tested")
    family.kernel("Neg", "Abs")(print)
    assert untested_ops(family, tmp_path) == ["Abs"]
