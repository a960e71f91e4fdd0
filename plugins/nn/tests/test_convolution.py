import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import FLOATS, Case, assert_same, const, normal, op, table

UNIT_STRIDES = [1, 1, 1, 1]
IMAGE, FILTER = 3 * normal(2, 5, 6, 4), 3 * normal(2, 3, 4, 2)
VOLUME, FILTER_3D = normal(2, 3, 4, 5, 2), normal(2, 2, 3, 2, 3)
ATTRS_2D = {"strides": UNIT_STRIDES, "padding": "SAME"}
ATTRS_3D = {"strides": [1, 1, 2, 1, 1], "padding": "SAME"}
DIRECT = {"modes": ["direct"]}
GRADIENT_OPS = {
    "Conv2D": ("Conv2DBackpropInput", "Conv2DBackpropFilter"),
    "Conv3D": ("Conv3DBackpropInputV2", "Conv3DBackpropFilterV2"),
    "DepthwiseConv2dNative": (
        "DepthwiseConv2dNativeBackpropInput",
        "DepthwiseConv2dNativeBackpropFilter",
    ),
}


def make_convolution_case(
    name, shape, filter_shape, strides=1, padding="SAME", dilations=1, **options
):
    """Return a case that runs the convolution `name` and both of its gradient ops."""
    forward, backprop_input, backprop_filter = (
        getattr(tf.raw_ops, op) for op in (name, *GRADIENT_OPS[name])
    )
    attrs = {
        key: [1, *np.broadcast_to(value, len(shape) - 2).tolist(), 1]
        for key, value in {"strides": strides, "dilations": dilations}.items()
    }
    if isinstance(padding, str):
        attrs["padding"] = padding
    else:
        attrs |= {"padding": "EXPLICIT", "explicit_paddings": [0, 0, *padding, 0, 0]}

    def compute_convolution_and_gradients(x, w):
        y = forward(input=x, filter=w, **attrs)
        dx = backprop_input(input_sizes=shape, filter=w, out_backprop=y, **attrs)
        return y, dx, backprop_filter(input=x, filter_sizes=filter_shape, out_backprop=y, **attrs)

    return Case(
        compute_convolution_and_gradients, normal(*shape), normal(*filter_shape), **DIRECT | options
    )


def make_dense_case(*args, **options):
    return make_convolution_case("Conv2D", *args, **options)


def make_depthwise_case(*args, **options):
    return make_convolution_case("DepthwiseConv2dNative", *args, **options)


ALL_MODES = ["direct", "vmap", "grad", "export"]
LOWERINGS = {
    "dense": make_dense_case((2, 7, 6, 5), (3, 2, 5, 4), modes=ALL_MODES, dtypes=FLOATS),
    "dense-strided": make_dense_case((2, 7, 8, 5), (3, 4, 5, 4), (2, 3)),
    "dense-stride-aligned": make_dense_case((2, 9, 8, 5), (4, 3, 5, 4), (2, 3)),
    "dense-stride-aligned-with-remainder": make_dense_case(
        (2, 9, 7, 3), (4, 2, 3, 2), (2, 1), "VALID"
    ),
    "dense-explicit-padding": make_dense_case((1, 5, 6, 5), (3, 3, 5, 4), (1, 2), (4, 0, 1, 3)),
    "dense-large-float64-filter": make_dense_case(
        (1, 9, 7, 2), (9, 6, 2, 2), 2, dtypes=[np.float64]
    ),
    "strided-with-large-patches": make_dense_case(
        (1, 300, 300, 6), (3, 3, 6, 2), 2, tolerance=1e-3
    ),
    "few-output-channels": make_dense_case((2, 6, 5, 9), (3, 2, 9, 2), 1, (0, 3, 1, 0)),
    "narrowing": make_dense_case((2, 6, 5, 12), (3, 3, 12, 3), modes=ALL_MODES),
    "narrowing-with-many-taps": make_dense_case((1, 9, 7, 8), (5, 5, 8, 2), 1, "VALID"),
    "row-bands": make_dense_case((4, 6, 5, 5), (3, 2, 5, 4), modes=ALL_MODES),
    "row-bands-padded": make_dense_case((6, 7, 5, 5), (4, 2, 5, 4), 1, (3, 1, 0, 2)),
    "row-bands-and-zero-images": make_dense_case((1, 7, 5, 5), (3, 3, 5, 4)),
    "row-bands-strided": make_dense_case((4, 12, 9, 5), (8, 7, 5, 2), 2),
    "few-output-pixels": make_dense_case((1, 5, 4, 3), (3, 3, 3, 16), 2),
    "few-input-channels": make_dense_case((2, 7, 8, 2), (3, 2, 2, 4), 2, modes=ALL_MODES),
    "pointwise": make_dense_case((2, 3, 4, 5), (1, 1, 5, 3)),
    "pointwise-strided-and-padded": make_dense_case((2, 5, 4, 5), (1, 1, 5, 3), 2, (1, 0, 0, 2)),
    "tiles-with-a-remainder": make_dense_case((2, 7, 8, 3), (2, 3, 3, 4), (2, 3), "VALID"),
    "tiles-padded": make_dense_case((2, 7, 7, 3), (2, 3, 3, 4), (2, 3)),
    "stride-exceeds-filter-size": make_dense_case((2, 9, 8, 2), (2, 2, 2, 3), 3, "VALID"),
    "three-dimensions": make_convolution_case(
        "Conv3D", (2, 4, 5, 4, 3), (2, 3, 2, 3, 2), (2, 2, 1), modes=ALL_MODES
    ),
    "three-dimensions-tiled": make_convolution_case("Conv3D", (1, 4, 5, 4, 3), (2, 2, 2, 3, 2), 2),
    "depthwise": make_depthwise_case(
        (2, 5, 6, 3), (2, 2, 3, 1), modes=ALL_MODES, dtypes=[np.float16]
    ),
    "depthwise-multiplier-strided": make_depthwise_case((2, 7, 6, 3), (3, 3, 3, 2), 2),
    "depthwise-strided": make_depthwise_case(
        (2, 7, 8, 3), (3, 5, 3, 1), 2, modes=["direct", "grad"]
    ),
    "depthwise-explicit-padding": make_depthwise_case((1, 5, 6, 3), (2, 2, 3, 1), 2, (1, 0, 0, 1)),
    "depthwise-one-channel": make_depthwise_case((2, 5, 6, 1), (2, 2, 1, 3), 1, "VALID"),
    "depthwise-large-filter": make_depthwise_case((1, 13, 14, 2), (12, 11, 2, 2)),
}
CASES = {
    **LOWERINGS,
    "int32": op("Conv2D", input=IMAGE.astype("i"), filter=FILTER.astype("i"), **ATTRS_2D, **DIRECT),
    "dilated": op(
        "Conv2D", input=IMAGE, filter=FILTER, dilations=[1, 3, 2, 1], **ATTRS_2D, **DIRECT
    ),
    "dilated-narrowing": op(
        "Conv2D", input=IMAGE, filter=FILTER[..., :1], dilations=[1, 3, 2, 1], **ATTRS_2D, **DIRECT
    ),
    "grouped": op("Conv2D", input=IMAGE, filter=normal(2, 2, 2, 6), **ATTRS_2D, **DIRECT),
    "empty-batch": make_dense_case((0, 5, 6, 4), (2, 3, 4, 2)),
    "no-output-channels": make_dense_case((1, 3, 3, 2), (2, 2, 2, 0)),
    "depthwise-no-channels": make_depthwise_case((1, 3, 3, 0), (2, 2, 0, 3)),
    "depthwise-empty-filter": op(
        "DepthwiseConv2dNative", input=IMAGE, filter=FILTER[:0], **ATTRS_2D, **DIRECT
    ),
    "dense-empty-filter": op(
        "Conv2D", input=IMAGE, filter=FILTER[:0], **ATTRS_2D, raises="zero elements"
    ),
    "empty-image": op("Conv2D", input=IMAGE[:, :0], filter=FILTER, **ATTRS_2D, **DIRECT),
    "spatial-input-sizes": op(
        "Conv2DBackpropInput",
        input_sizes=[5, 6],
        filter=FILTER,
        out_backprop=normal(2, 5, 6, 2),
        **ATTRS_2D,
        **DIRECT,
    ),
    "depthwise-gradient-confines-infinity-to-window": op(
        "DepthwiseConv2dNativeBackpropInput",
        input_sizes=[1, 5, 5, 2],
        filter=normal(3, 3, 2, 1),
        out_backprop=np.float32([np.inf, *range(7)]).reshape(1, 2, 2, 2),
        strides=[1, 2, 2, 1],
        padding="VALID",
        **DIRECT,
    ),
    "conv-with-batch-dims": op("Conv", input=VOLUME, filter=FILTER_3D[0], batch_dims=2, **ATTRS_2D),
    "conv-in-three-dimensions": op("Conv", input=VOLUME, filter=FILTER_3D, **ATTRS_3D, **DIRECT),
    # TensorFlow's kernels for these two ops are correct only for the first image of a batch.
    "mirror-padded": op(
        "FusedPadConv2D",
        input=IMAGE[:1],
        paddings=const([[0, 0], [1, 2], [3, 0], [0, 0]]),
        filter=FILTER,
        mode="REFLECT",
        **ATTRS_2D,
    ),
    **{
        f"resized-align-corners-{align}": op(
            "FusedResizeAndPadConv2D",
            input=IMAGE[:1],
            size=[8, 4],
            paddings=const([[0, 0], [1, 1], [2, 0], [0, 0]]),
            filter=FILTER,
            mode="SYMMETRIC",
            resize_align_corners=align,
            **ATTRS_2D,
            **DIRECT,
        )
        for align in (False, True)
    },
    "depth-mismatch": op(
        "Conv2D", input=IMAGE, filter=normal(1, 1, 3, 2), **ATTRS_2D, raises="depth"
    ),
    "input-of-rank-three": op("Conv2D", input=IMAGE[0], filter=FILTER, **ATTRS_2D, raises="rank 4"),
    "filter-too-large": op(
        "Conv2D",
        input=IMAGE,
        filter=normal(8, 1, 4, 2),
        strides=UNIT_STRIDES,
        padding="VALID",
        raises=True,
    ),
    "gradient-shape-mismatch": op(
        "Conv2DBackpropFilter",
        input=IMAGE,
        filter_sizes=FILTER.shape,
        out_backprop=normal(2, 4, 6, 2),
        **ATTRS_2D,
        raises="out_backprop",
    ),
}
test_matches_tensorflow = table(CASES)

# TensorFlow's CPU kernels lack most of these gradients, so XLA's convolution is the reference.
XLA_REFERENCE_CASES = {
    "dense-dilated": make_dense_case((2, 7, 8, 5), (3, 3, 5, 4), 1, "VALID", (2, 3)),
    "dense-strided-and-dilated": make_dense_case((2, 9, 8, 5), (3, 2, 5, 4), 2, "SAME", (2, 3)),
    "depthwise-dilated": make_depthwise_case((2, 9, 8, 3), (3, 2, 3, 2), 2, "SAME", (2, 3)),
    "narrow-groups": make_dense_case((2, 5, 6, 6), (2, 2, 2, 9), 2),
    "wide-groups": make_dense_case((2, 5, 6, 32), (3, 3, 16, 4), (1, 2)),
    "one-output-channel-per-group": make_dense_case((1, 5, 6, 6), (1, 2, 3, 2)),
    "three-dimensions-dilated": make_convolution_case(
        "Conv3D", VOLUME.shape, FILTER_3D.shape, dilations=2
    ),
}


@pytest.mark.parametrize("case", XLA_REFERENCE_CASES.values(), ids=XLA_REFERENCE_CASES)
def test_cpu_lowering_matches_gpu_lowering(case):
    converted = graphlax.convert(tf.function(case.function))
    assert_same(converted(*case.args), converted.with_options(backend="gpu")(*case.args))


@pytest.mark.parametrize("name", ["dense-strided", "depthwise-strided"])
def test_hessian_vector_product_matches_gpu_lowering(name):
    args = LOWERINGS[name].args
    converted = graphlax.convert(tf.function(LOWERINGS[name].function))

    def compute_hessian_vector_product(function):
        gradient = jax.grad(lambda args: function(*args)[1].sum() ** 2 / 1e4)
        return jax.jit(lambda args: jax.jvp(gradient, [args], [args])[1])(args)

    expected = compute_hessian_vector_product(converted.with_options(backend="gpu"))
    assert_same(compute_hessian_vector_product(converted), expected, tolerance=1e-4)
