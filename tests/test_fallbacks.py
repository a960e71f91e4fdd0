"""A fallback is logged, and is triggered only by the failure that it handles."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax


def test_runtime_failure_is_not_retried(caplog):
    calls = []

    def raise_os_error(x):
        calls.append(x)
        raise OSError("disk full")

    family = graphlax.OpFamily("failing")
    family.kernel("Sin", override=True)(
        lambda ctx: jax.pure_callback(raise_os_error, jax.typeof(ctx.input("x")), ctx.input("x"))
    )
    with pytest.raises(jax.errors.JaxRuntimeError, match="disk full"):
        graphlax.convert(tf.sin, families=[family])(np.float32(1))
    assert len(calls) == 1
    assert "without them" not in caplog.text


FAULTY_KERNELS = {
    "python": lambda x: x + len(None),
    "keyword": lambda x: jax.numpy.sum(x, shape=3),
    "missing-argument": lambda x: jax.numpy.reshape(x),
    "dtypes": lambda x: jax.lax.add(x, np.int32(1)),
}


@pytest.mark.parametrize("compute", FAULTY_KERNELS.values(), ids=FAULTY_KERNELS)
def test_kernel_type_error_names_its_family(compute):
    family = graphlax.OpFamily("faulty")
    family.kernel("Sin", override=True)(lambda ctx: compute(ctx.input("x")))
    with pytest.raises(graphlax.PluginError, match="'faulty' raised TypeError"):
        graphlax.convert(tf.sin, families=[family])(np.float32(1))


@pytest.mark.parametrize("add", [jax.lax.add, jax.numpy.add, jax.numpy.matmul])
def test_incompatible_shapes_raise_invalid_argument(add):
    family = graphlax.OpFamily("unchecked")
    family.kernel("AddV2", override=True)(lambda ctx: add(*ctx.inputs()))
    function = tf.function(tf.add, input_signature=[tf.TensorSpec(None)] * 2)
    with pytest.raises(graphlax.InvalidArgumentError, match="shape"):
        graphlax.convert(function, families=[family])(np.ones(2, "f"), np.ones(3, "f"))


def test_op_without_a_string_kernel_raises_unsupported_op():
    with pytest.raises(graphlax.UnsupportedOpError, match="strings"):
        graphlax.convert(lambda x: tf.nn.space_to_depth(tf.as_string(x), 2))(np.ones((1, 2, 2, 1)))
