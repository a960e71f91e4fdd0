"""Convolutions with their gradients, pooling, top-k, softmax and normalisation."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from benchmarks.kernels import Builder
from benchmarks.workloads.tables import Workload, sample_normal_array


def select_size(size: str, small: Any, large: Any) -> Any:
    return small if size == "small" else large


def make_gradient_builder(build: Builder) -> Builder:
    """Return a builder for the VJP of `build`'s function with respect to all its arguments."""

    def build_workload(size: str) -> Workload:
        function, args = build(size)

        def compute_gradients(cotangent, *args):
            with tf.GradientTape() as tape:
                tape.watch(args)
                result = function(*args)
            return tape.gradient(result, args, cotangent)

        return compute_gradients, (sample_normal_array(*function(*args).shape), *args)

    return build_workload


def make_builder(function: Callable[..., Any], small: Any, large: Any) -> Builder:
    """Return a builder that calls `function` on random arrays of the given shapes."""
    return lambda size: (
        function,
        tuple(sample_normal_array(*shape) for shape in select_size(size, small, large)),
    )


def make_conv_builder(stride: int, small: Any, large: Any) -> Builder:
    return make_builder(lambda x, w: tf.nn.convolution(x, w, stride, "SAME"), small, large)


def make_depthwise_builder(stride: int, small: Any, large: Any) -> Builder:
    strides = [1, stride, stride, 1]
    return make_builder(lambda x, w: tf.nn.depthwise_conv2d(x, w, strides, "SAME"), small, large)


def make_pool_builder(function: Callable[..., Any], window: int, stride: int) -> Builder:
    return make_builder(
        lambda x: function(x, window, stride, "SAME"), [(1, 16, 16, 16)], [(8, 56, 56, 64)]
    )


def upsample_images(x: tf.Tensor, w: tf.Tensor) -> Any:
    batch, height, width, _ = x.shape
    return tf.nn.conv2d_transpose(x, w, [batch, 2 * height, 2 * width, w.shape[2]], 2)


def convolve_images_in_loop(x: tf.Tensor, w: tf.Tensor) -> Any:
    run_body = lambda i, x: (i + 1, tf.tanh(tf.nn.conv2d(x, w, 1, "SAME") / 100))  # noqa: E731
    return tf.while_loop(lambda i, x: i < 20, run_body, (0, x))[1]


def normalize_batch(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> Any:
    return tf.compat.v1.nn.fused_batch_norm(x, scale, offset)[0]


def compute_cross_entropy(logits: tf.Tensor) -> Any:
    labels = tf.range(logits.shape[0]) % logits.shape[1]
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


DIFFERENTIABLE = {
    "conv_3x3": make_conv_builder(
        1, [(1, 16, 16, 16), (3, 3, 16, 16)], [(8, 56, 56, 64), (3, 3, 64, 64)]
    ),
    "conv_strided": make_conv_builder(
        2, [(1, 16, 16, 16), (3, 3, 16, 32)], [(8, 28, 28, 128), (3, 3, 128, 128)]
    ),
    "conv_deep": make_conv_builder(
        1, [(1, 4, 4, 128), (3, 3, 128, 128)], [(1, 7, 7, 512), (3, 3, 512, 512)]
    ),
    "conv_1x1": make_conv_builder(
        1, [(1, 16, 16, 16), (1, 1, 16, 32)], [(8, 28, 28, 128), (1, 1, 128, 256)]
    ),
    "conv_stem": make_conv_builder(
        2, [(1, 32, 32, 3), (3, 3, 3, 16)], [(8, 128, 128, 3), (3, 3, 3, 32)]
    ),
    "conv_patches": make_conv_builder(
        8, [(1, 32, 32, 3), (8, 8, 3, 32)], [(8, 128, 128, 3), (8, 8, 3, 256)]
    ),
    "conv_1d": make_conv_builder(1, [(1, 100, 16), (5, 16, 16)], [(8, 1000, 64), (5, 64, 64)]),
    "conv_3d": make_conv_builder(
        1, [(1, 6, 6, 6, 8), (3, 3, 3, 8, 8)], [(2, 16, 16, 16, 32), (3, 3, 3, 32, 32)]
    ),
    "conv_transposed": make_builder(
        upsample_images, [(1, 8, 8, 32), (4, 4, 16, 32)], [(8, 32, 32, 64), (4, 4, 32, 64)]
    ),
    "depthwise_3x3": make_depthwise_builder(
        1, [(1, 16, 16, 16), (3, 3, 16, 1)], [(8, 32, 32, 144), (3, 3, 144, 1)]
    ),
    "depthwise_5x5_strided": make_depthwise_builder(
        2, [(1, 16, 16, 16), (5, 5, 16, 1)], [(8, 28, 28, 240), (5, 5, 240, 1)]
    ),
    "depthwise_multiplier": make_depthwise_builder(
        1, [(1, 16, 16, 8), (3, 3, 8, 2)], [(8, 32, 32, 64), (3, 3, 64, 2)]
    ),
    "max_pool_2x2": make_pool_builder(tf.nn.max_pool2d, 2, 2),
    "max_pool_3x3": make_pool_builder(tf.nn.max_pool2d, 3, 2),
    "avg_pool_3x3": make_pool_builder(tf.nn.avg_pool2d, 3, 1),
    "batch_norm": make_builder(
        normalize_batch, [(2, 16, 16, 16), (16,), (16,)], [(8, 56, 56, 64), (64,), (64,)]
    ),
    "lrn": make_builder(lambda x: tf.nn.lrn(x, 2, beta=0.75), [(1, 16, 16, 16)], [(8, 27, 27, 96)]),
    "cross_entropy": make_builder(compute_cross_entropy, [(32, 10)], [(256, 8000)]),
}
CASES = {
    **DIFFERENTIABLE,
    **{f"{name}_gradients": make_gradient_builder(build) for name, build in DIFFERENTIABLE.items()},
    "conv_grouped": make_conv_builder(
        1, [(1, 16, 16, 16), (3, 3, 4, 16)], [(8, 28, 28, 128), (3, 3, 4, 128)]
    ),
    "conv_in_loop": make_builder(
        convolve_images_in_loop, [(1, 16, 16, 8), (3, 3, 8, 8)], [(2, 32, 32, 32), (3, 3, 32, 32)]
    ),
    "softmax": make_builder(tf.nn.softmax, [(32, 10)], [(256, 8000)]),
    "top_k": make_builder(lambda x: tf.math.top_k(x, 10), [(1, 1000)], [(64, 50000)]),
    "sort": make_builder(tf.sort, [(1000,)], [(64, 4000)]),
}
