"""One program must serve every input shape, and every size that depends on values."""

import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import assert_same, normal
from graphlax.testing.guard_checks import assert_matches_under_jit, assert_single_lowering
from graphlax.testing.padding import force_poisoned_padding

raw = tf.raw_ops
# The heights and widths cover every remainder by the strides 2 and 3.
IMAGE_SIZES = [(2, 16, 15), (2, 15, 14), (2, 14, 16), (2, 13, 11), (2, 12, 12), (2, 11, 13)]


def convolve(filter_shape, strides=1, padding="SAME", dilations=1):
    return lambda x: tf.nn.conv2d(x, normal(*filter_shape), strides, padding, dilations=dilations)


def convolve_depthwise(filter_shape, stride):
    return lambda x: tf.nn.depthwise_conv2d(
        x, normal(*filter_shape), [1, stride, stride, 1], "SAME"
    )


def differentiate_convolution(op, filter_shape, stride, padding="SAME"):
    def compute_output_and_gradients(x):
        w = tf.constant(normal(*filter_shape))
        y = op(x, w, [1, stride, stride, 1], padding)
        return y, tf.gradients(y, [x, w], y)

    return compute_output_and_gradients


def differentiate_pooling(op, size, stride, padding="SAME"):
    def compute_output_and_gradient(x):
        y = op(x, size, stride, padding)
        return y, tf.gradients(y, x, y)

    return compute_output_and_gradient


def upsample_by_transposed_convolution(x):
    batch_size, height, width, _ = tf.unstack(tf.shape(x))
    shape = [batch_size, 2 * height, 2 * width, 3]
    return [tf.nn.conv2d_transpose(x, normal(size, size, 3, 5), shape, 2) for size in (2, 3, 4)]


def normalize_batch(x, is_training=True):
    statistics = {} if is_training else {"mean": normal(5), "variance": normal(5) ** 2}
    return tf.compat.v1.nn.fused_batch_norm(
        x, normal(5), normal(5, seed=1), is_training=is_training, **statistics
    )


SAME_PADDED_FUNCTIONS = {
    "dense": differentiate_convolution(tf.nn.conv2d, (3, 3, 5, 4), 1),
    "strided": differentiate_convolution(tf.nn.conv2d, (3, 4, 5, 4), 2),
    "stride-aligned": differentiate_convolution(tf.nn.conv2d, (4, 2, 5, 4), 2),
    "stride-exceeds-filter-size": differentiate_convolution(tf.nn.conv2d, (2, 2, 5, 4), 3),
    "tiles": differentiate_convolution(tf.nn.conv2d, (3, 3, 5, 4), 3),
    "pointwise-strided": differentiate_convolution(tf.nn.conv2d, (1, 1, 5, 4), 2),
    "unrolled": convolve((2, 3, 5, 8), 2),
    "dilated": convolve((3, 3, 5, 4), dilations=3),
    "depthwise": convolve_depthwise((3, 3, 5, 2), 1),
    "depthwise-strided": differentiate_convolution(tf.nn.depthwise_conv2d, (3, 3, 5, 1), 2),
    "one-dimension": lambda x: tf.nn.conv1d(x[:, :, 0], normal(7, 5, 4), 2, "SAME"),
    "transposed": upsample_by_transposed_convolution,
    "max-pool": differentiate_pooling(tf.nn.max_pool2d, 3, 2),
    "max-pool-in-stages": differentiate_pooling(tf.nn.max_pool2d, 5, 3),
    "max-pool-exceeds-unroll-limit": differentiate_pooling(tf.nn.max_pool2d, [2, 65], [1, 2]),
    "average-pool": differentiate_pooling(tf.nn.avg_pool2d, 3, 2),
    "average-pool-exceeds-unroll-limit": differentiate_pooling(tf.nn.avg_pool2d, [2, 65], [1, 2]),
    "argmax-pool": lambda x: tf.nn.max_pool_with_argmax(x, 2, 2, "SAME"),
    "batch-norm": normalize_batch,
    "local-response": tf.nn.local_response_normalization,
}
VALID_PADDED_FUNCTIONS = {
    "strided": differentiate_convolution(tf.nn.conv2d, (3, 4, 5, 4), 2, "VALID"),
    "stride-aligned": differentiate_convolution(tf.nn.conv2d, (4, 2, 5, 4), 2, "VALID"),
    "depthwise": differentiate_convolution(tf.nn.depthwise_conv2d, (3, 3, 5, 1), 2, "VALID"),
    "max-pool": differentiate_pooling(tf.nn.max_pool2d, 2, 2, "VALID"),
    "average-pool": differentiate_pooling(tf.nn.avg_pool2d, 3, 2, "VALID"),
}


def make_image_calls(sizes):
    return [[normal(*size, 5)] for size in sizes]


@pytest.mark.parametrize("name", SAME_PADDED_FUNCTIONS)
def test_same_padding_has_one_lowering(name):
    calls = make_image_calls([*IMAGE_SIZES, (1, 1, 1)])
    assert_single_lowering(SAME_PADDED_FUNCTIONS[name], calls, tolerance=1e-4)


@pytest.mark.parametrize("name", VALID_PADDED_FUNCTIONS)
def test_valid_padding_has_one_lowering(name):
    assert_single_lowering(VALID_PADDED_FUNCTIONS[name], make_image_calls(IMAGE_SIZES), 1e-4)


@pytest.mark.parametrize("name", ["strided", "depthwise-strided", "max-pool", "average-pool"])
def test_gpu_lowering_supports_symbolic_image_sizes(name):
    traced = tf.function(SAME_PADDED_FUNCTIONS[name], [tf.TensorSpec([None, None, None, 5])])
    converted = graphlax.convert(traced, backend="gpu")
    with force_poisoned_padding() as failures:
        for (x,) in make_image_calls(IMAGE_SIZES[:3]):
            assert_same(converted(x), traced(x), tolerance=1e-4)
    assert not failures


def run_block_lstm(x):
    state, peephole = tf.zeros([tf.shape(x)[1], 4]), np.zeros(4, np.float32)
    return raw.BlockLSTM(
        seq_len_max=tf.shape(x, tf.int64)[0],
        x=x,
        cs_prev=state,
        h_prev=state,
        w=normal(9, 16),
        b=normal(16),
        **dict.fromkeys(["wci", "wcf", "wco"], peephole),
    )


def decode_logits(decoder, **options):
    def decode_full_sequences(x):
        (decoded,), scores = decoder(x, tf.fill(tf.shape(x)[1:2], tf.shape(x)[0]), **options)
        return decoded.indices, decoded.values, decoded.dense_shape, scores

    return decode_full_sequences


SEQUENCE_FUNCTIONS = {
    "softmax": lambda x: tf.nn.softmax(tf.transpose(x)),
    "top-k": lambda x: tf.math.top_k(tf.transpose(x), tf.minimum(3, tf.shape(x)[0])),
    "argsort": lambda x: tf.argsort(x, 0),
    "block-lstm": run_block_lstm,
    "greedy-decoder": decode_logits(tf.nn.ctc_greedy_decoder),
    "beam-search": decode_logits(tf.nn.ctc_beam_search_decoder, beam_width=3),
}


@pytest.mark.parametrize("name", SEQUENCE_FUNCTIONS)
def test_sequence_op_has_one_lowering(name):
    calls = [[normal(*size, 5)] for size in [(15, 4), (12, 3), (1, 1)]]
    assert_single_lowering(SEQUENCE_FUNCTIONS[name], calls, tolerance=1e-4)


def select_top_two(x):
    return tf.math.top_k(x, tf.minimum(2, tf.shape(x)[-1]))


MASKED_FUNCTIONS = {
    "softmax-of-rows": lambda x: tf.nn.softmax(x),
    "softmax-over-rows": lambda x: [tf.nn.softmax(x[:, 0]), tf.nn.log_softmax(tf.transpose(x))],
    "top-k-of-rows": select_top_two,
    "top-k-over-rows": lambda x: [select_top_two(x[:, 0]), select_top_two(tf.transpose(x))],
    "argsort": lambda x: tf.argsort(x[:, 0]),
    "cross-entropy": lambda x: [
        tf.nn.sparse_softmax_cross_entropy_with_logits(tf.argmax(x, 1), x),
        tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(-x), x),
    ],
    "in-top-k": lambda x: tf.math.in_top_k(tf.argmax(x, 1), x, 2),
    "batch-of-images": lambda x: differentiate_pooling(tf.nn.max_pool2d, 2, 2)(
        convolve((3, 3, 1, 2), 2)(tf.nn.bias_add(x, normal(5))[:, :, None, None])
    ),
    "convolution-over-rows": lambda x: tf.nn.conv1d(x[None], normal(7, 5, 4), 2, "SAME"),
    "valid-windows-over-rows": lambda x: [
        tf.nn.conv1d(x[None], normal(2, 5, 20), 2, "VALID"),
        tf.nn.max_pool1d(x[None], 2, 2, "VALID"),
    ],
    "batch-norm": lambda x: [normalize_batch(x[:, None, None], flag) for flag in (True, False)],
}


@pytest.mark.parametrize("name", MASKED_FUNCTIONS)
def test_every_row_count_matches_tensorflow_under_jit(name):
    def compute_weighted_sums(x, mask):
        outputs = tf.nest.flatten(MASKED_FUNCTIONS[name](tf.boolean_mask(x, mask)))
        vectors = [tf.cast(tf.reshape(y, [-1]), tf.float32) for y in outputs]
        return [tf.reduce_sum(y * tf.cumsum(tf.ones_like(y))) for y in vectors]

    calls = [(normal(4, 5), np.array([2, 0, 3, 1]) < count) for count in range(5)]
    assert_matches_under_jit(compute_weighted_sums, calls, tolerance=1e-4)
