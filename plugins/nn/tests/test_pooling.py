import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import FLOATS, Case, assert_same, integers, normal, op, table

IMAGE = 9 * normal(2, 5, 6, 2)
TIES = integers(0, 3, 2, 5, 6, 2).astype(np.float32)
SPECIAL_VALUES = np.float32([[1, np.nan, 2, 0], [1, 2, 0, np.nan], [-np.inf] * 4]).reshape(
    3, 2, 2, 1
)
NON_FINITE = np.float32([np.nan, -np.inf, -np.inf, 1, 2])[integers(0, 5, 1, 5, 6, 3)]
WITH_GRAD = {"modes": ["direct", "grad"]}
DIRECT = {"modes": ["direct"]}


def make_window_attrs(size, stride, padding="SAME", rank=2):
    size, stride = ([1, *np.broadcast_to(value, rank).tolist(), 1] for value in (size, stride))
    return {"ksize": size, "strides": stride, "padding": padding}


def make_avg_pool_case(x, attrs, name="AvgPool", **options):
    """Return a case that runs the pooling op `name` and its gradient op."""

    def compute_pooling_and_gradients(x):
        y = getattr(tf.raw_ops, name)(**{"value" if name == "AvgPool" else "input": x}, **attrs)
        return y, getattr(tf.raw_ops, f"{name}Grad")(orig_input_shape=shape, grad=y, **attrs)

    shape = x.shape
    return Case(compute_pooling_and_gradients, x, **options)


def make_max_pool_case(x, attrs, name="MaxPool{}", has_grad_grad=True, **options):
    """Return a case that runs the pooling op, its Grad op and optionally its GradGrad op."""
    pool, grad, grad_grad = (getattr(tf.raw_ops, name.format("Grad" * n)) for n in range(3))

    def compute_pooling_and_gradients(x, g):
        y = pool(input=x, **attrs)
        forward_args = {"orig_input": x, "orig_output": y, **attrs}
        dx = grad(grad=pool(input=g, **attrs), **forward_args)
        return (y, dx, grad_grad(grad=g, **forward_args)) if has_grad_grad else (y, dx)

    return Case(compute_pooling_and_gradients, x, 9 * normal(*x.shape, seed=1), **options)


def make_argmax_case(x, include_batch_in_index, **options):
    attrs = make_window_attrs((2, 3), 2) | {"include_batch_in_index": include_batch_in_index}

    def compute_pooling_and_gradients(x):
        y, argmax = tf.raw_ops.MaxPoolWithArgmax(input=x, **attrs)
        return y, argmax, tf.raw_ops.MaxPoolGradWithArgmax(input=x, grad=y, argmax=argmax, **attrs)

    return Case(compute_pooling_and_gradients, x, **options)


def make_dilation_case(x, w, stride, rate, padding, **options):
    attrs = {"strides": [1, *stride, 1], "rates": [1, *rate, 1], "padding": padding}
    is_non_finite = not np.isfinite(x).all()  # The result is then too large to be a gradient.

    def compute_dilation_and_gradients(x, w):
        y = tf.raw_ops.Dilation2D(input=x, filter=w, **attrs)
        g = tf.constant(9 * normal(*y.shape).astype(y.dtype.name)) if is_non_finite else y
        gradients = tf.raw_ops.Dilation2DBackpropInput, tf.raw_ops.Dilation2DBackpropFilter
        return y, [grad(input=x, filter=w, out_backprop=g, **attrs) for grad in gradients]

    return Case(compute_dilation_and_gradients, x, w, **options)


WINDOWS = {
    "tiles-with-a-remainder": (TIES, make_window_attrs((2, 4), (2, 4), "VALID")),
    "tiles-padded": (TIES, make_window_attrs((2, 4), (2, 4))),
    "stride-exceeds-window-size": (IMAGE, make_window_attrs((1, 2), (2, 3))),
    "stride-aligned": (TIES, make_window_attrs((2, 4), (1, 2), "VALID")),
    "separated": (TIES, make_window_attrs((4, 5), (2, 1))),
    "exceeds-unroll-limit": (
        integers(0, 9, 1, 2, 80, 2).astype("f"),
        make_window_attrs((1, 66), (1, 3)),
    ),
}
EXPLICIT_PADDING_ATTRS = make_window_attrs(3, 2, "EXPLICIT") | {
    "explicit_paddings": [0, 0, 2, 0, 1, 2, 0, 0]
}
VOLUME, ATTRS_3D = normal(1, 3, 4, 5, 2), make_window_attrs((2, 1, 3), (1, 2, 2), rank=3)
CASES = {
    "average": make_avg_pool_case(IMAGE, make_window_attrs((2, 3), (1, 2)), dtypes=FLOATS),
    "average-3d": make_avg_pool_case(VOLUME, ATTRS_3D, "AvgPool3D"),
    **{f"average-{name}": make_avg_pool_case(*args, **DIRECT) for name, args in WINDOWS.items()},
    "average-long-window-with-a-remainder": make_avg_pool_case(
        normal(2, 67, 2, 1), make_window_attrs((66, 1), (2, 1), "VALID"), **DIRECT
    ),
    "average-empty-batch": make_avg_pool_case(
        normal(0, 4, 4, 2), make_window_attrs(2, 1), **DIRECT
    ),
    "max-first-of-ties": make_max_pool_case(TIES, make_window_attrs((2, 3), (1, 2))),
    "max-dtypes": make_max_pool_case(
        IMAGE, make_window_attrs(2, 2), dtypes=["f2", "f8", "i1", "u8"], **DIRECT
    ),
    "max-v2": make_max_pool_case(TIES, make_window_attrs(2, 2), "MaxPool{}V2"),
    "max-3d": make_max_pool_case(
        VOLUME, ATTRS_3D, "MaxPool3D{}", modes=["direct", "vmap", "export"]
    ),
    "max-3d-near-ties": make_max_pool_case(
        1e-5 * VOLUME, make_window_attrs(2, 2, rank=3), "MaxPool3D{}", **WITH_GRAD
    ),
    "max-3d-minus-infinity": op(
        "MaxPool3D",
        input=VOLUME - np.inf,
        **ATTRS_3D,
        compare=np.testing.assert_array_equal,
        **DIRECT,
    ),
    "max-3d-non-finite": make_max_pool_case(
        np.resize(NON_FINITE, (1, 4, 3, 3, 2)), ATTRS_3D, "MaxPool3D{}", **DIRECT
    ),
    "max-3d-many-channels": op(
        "MaxPool3D", input=np.resize(NON_FINITE, (1, 3, 3, 3, 16)), **ATTRS_3D, **DIRECT
    ),
    "max-separated-non-finite": make_max_pool_case(
        NON_FINITE, make_window_attrs((3, 6), 2), **DIRECT
    ),
    **{
        f"max-{name}": make_max_pool_case(*args, has_grad_grad=False, **DIRECT)
        for name, args in WINDOWS.items()
    },
    "max-explicit-padding": make_max_pool_case(
        IMAGE, EXPLICIT_PADDING_ATTRS, has_grad_grad=False, **DIRECT
    ),
    "max-ignores-nan": make_max_pool_case(
        SPECIAL_VALUES, make_window_attrs(2, 2), has_grad_grad=False, **DIRECT
    ),
    "max-over-depth": op(
        "MaxPool", input=IMAGE, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="SAME", **DIRECT
    ),
    "max-empty-image": op("MaxPool", input=IMAGE[:, :0], **make_window_attrs(2, 1), **DIRECT),
    "max-window-too-large": op(
        "MaxPool", input=IMAGE, **make_window_attrs(8, 1, "VALID"), raises="negative"
    ),
    "max-gradient-shape-mismatch": op(
        "MaxPoolGrad",
        orig_input=IMAGE,
        orig_output=IMAGE,
        grad=IMAGE,
        **make_window_attrs(2, 2),
        raises=True,
    ),
    "argmax": make_argmax_case(TIES, False, modes=["direct", "vmap", "export"], dtypes=[np.int32]),
    "argmax-with-batch": make_argmax_case(IMAGE, True, **DIRECT),
    "argmax-empty": op(
        "MaxPoolWithArgmax", input=IMAGE[:0], **make_window_attrs(2, 1), raises="empty"
    ),
    "argmax-gradient": op(
        "MaxPoolWithArgmax", input=TIES, **make_window_attrs(2, 1), modes=["grad"]
    ),
    "dilation": make_dilation_case(TIES, TIES[0, :2, :2], (1, 1), (1, 1), "SAME", dtypes=[np.int8]),
    "dilation-strided": make_dilation_case(
        IMAGE, normal(2, 3, 2), (2, 1), (2, 2), "VALID", **DIRECT
    ),
    "dilation-non-finite": make_dilation_case(
        NON_FINITE, normal(2, 2, 3), (1, 1), (2, 1), "SAME", **DIRECT
    ),
    "dilation-depth-mismatch": make_dilation_case(
        IMAGE, normal(2, 2, 1), (1, 1), (1, 1), "SAME", raises=True
    ),
}
test_matches_tensorflow = table(CASES)


@pytest.mark.parametrize("name", ["average", "average-separated", "max-separated", "max-3d"])
def test_gpu_lowering_matches_cpu_lowering(name):
    function, args = CASES[name].function, CASES[name].args
    converted = graphlax.convert(tf.function(function))
    assert_same(converted.with_options(backend="gpu")(*args), converted(*args))
