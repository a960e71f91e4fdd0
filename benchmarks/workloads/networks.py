"""Neural networks."""

import numpy as np
import tensorflow as tf

from benchmarks.workloads.tables import (
    LOOPS,
    STRAIGHT_LINE,
    SizeSelector,
    Workload,
    make_weight,
    register_workload,
    sample_integers,
    sample_normal_array,
)

layers = tf.keras.layers


def make_inference_workload(layer: tf.keras.layers.Layer, x: np.ndarray) -> Workload:
    layer(x)
    return (lambda x: layer(x)), (x,)


def make_gradient_workload(layer: tf.keras.layers.Layer, x: np.ndarray) -> Workload:
    def compute_gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(layer(x) ** 2)
        return loss, tape.gradient(loss, [v.value for v in layer.trainable_variables])

    layer(x)
    return compute_gradients, (x,)


@register_workload(LOOPS)
def build_lstm_one_stream(select_size: SizeSelector) -> Workload:
    return make_inference_workload(
        layers.LSTM(64, return_sequences=True), sample_normal_array(1, select_size(500, 5000), 80)
    )


@register_workload(LOOPS)
def build_lstm_batch(select_size: SizeSelector) -> Workload:
    return make_inference_workload(
        layers.LSTM(128, return_sequences=True),
        sample_normal_array(32, select_size(100, 1000), 256),
    )


@register_workload(LOOPS)
def build_lstm_gradients(select_size: SizeSelector) -> Workload:
    return make_gradient_workload(
        layers.LSTM(128, return_sequences=True),
        sample_normal_array(16, select_size(100, 1000), 128),
    )


@register_workload(LOOPS)
def build_bidirectional_gru_gradients(select_size: SizeSelector) -> Workload:
    layer = layers.Bidirectional(layers.GRU(64, return_sequences=True))
    return make_gradient_workload(layer, sample_normal_array(4, select_size(200, 2000), 64))


@register_workload(LOOPS)
def build_map_fn_over_rows(select_size: SizeSelector) -> Workload:
    w1, w2 = make_weight(128, 256), make_weight(256, 16)

    def score_row(row):
        return tf.nn.softmax(tf.tanh(row[None] @ w1) @ w2)[0]

    return (lambda x: tf.map_fn(score_row, x)), (
        sample_normal_array(select_size(2000, 20000), 128),
    )


@register_workload(LOOPS)
def build_attention_decoder(select_size: SizeSelector) -> Workload:
    keys, query = make_weight(128, 128), make_weight(128, 128)
    cell, embed = make_weight(256, 128), make_weight(500, 128)

    def decode_tokens(memory, length):
        tokens = tf.TensorArray(tf.int32, 0, dynamic_size=True)
        state, token, i = tf.zeros([1, 128]), 0, 0
        while i < length:
            weights = tf.nn.softmax(tf.matmul(state @ query, memory @ keys, transpose_b=True))
            state = tf.tanh(tf.concat([weights @ memory, embed[token][None]], 1) @ cell)
            token = tf.argmax(tf.matmul(state, embed, transpose_b=True)[0], output_type=tf.int32)
            tokens = tokens.write(i, token)
            i += 1
        return tokens.stack()

    return decode_tokens, (sample_normal_array(select_size(200, 2000), 128), np.int32(100))


@register_workload(LOOPS)
def build_decoder_with_a_growing_cache(select_size: SizeSelector) -> Workload:
    embed, query, key, value = (
        make_weight(200, 64),
        make_weight(64, 64),
        make_weight(64, 64),
        make_weight(64, 64),
    )
    cache_shape, step_count = tf.TensorShape([None, 64]), select_size(60, 240)

    def decode_tokens_with_cache(x):
        keys, values = x @ key, x @ value
        for _ in tf.range(step_count):
            tf.autograph.experimental.set_loop_options(
                shape_invariants=[(keys, cache_shape), (values, cache_shape)]
            )
            context = tf.nn.softmax(tf.matmul(x @ query, keys, transpose_b=True)) @ values
            x = tf.tanh(x + tf.nn.softmax(tf.matmul(context, embed, transpose_b=True)) @ embed)
            keys, values = tf.concat([keys, x @ key], 0), tf.concat([values, x @ value], 0)
        return values

    return decode_tokens_with_cache, (sample_normal_array(1, 64),)


@register_workload(LOOPS)
def build_pooling_by_length(select_size: SizeSelector) -> Workload:
    scorer, sentence_count = make_weight(32, 1), select_size(100, 1000)

    def pool_words(example):
        words = example[0][: example[1]]
        return tf.reduce_sum(tf.nn.softmax(words @ scorer, 0) * words, 0)

    def pool_sentences(sentences, lengths):
        return tf.map_fn(pool_words, (sentences, lengths), fn_output_signature=tf.float32)

    return pool_sentences, (
        sample_normal_array(sentence_count, 40, 32),
        1 + sample_integers(40, sentence_count),
    )


@register_workload(LOOPS)
def build_echo_state_network(select_size: SizeSelector) -> Workload:
    reservoir, input_weights, readout = (
        make_weight(200, 200),
        make_weight(12, 200),
        make_weight(200, 3),
    )

    def run_reservoir(signal):
        state, outputs = tf.zeros([1, 200]), tf.TensorArray(tf.float32, len(signal))
        for t in tf.range(len(signal)):
            update = tf.tanh(0.9 * state @ reservoir + signal[t][None] @ input_weights)
            state = 0.7 * state + 0.3 * update
            outputs = outputs.write(t, tf.nn.softmax(state @ readout)[0])
        return outputs.stack()

    return run_reservoir, (sample_normal_array(select_size(400, 4000), 12),)


@register_workload(STRAIGHT_LINE)
def build_small_dense_call(select_size: SizeSelector) -> Workload:
    w1, w2 = make_weight(32, 64), make_weight(64, 4)
    return (lambda x: tf.nn.softmax(tf.nn.relu(x @ w1) @ w2)), (
        sample_normal_array(select_size(1, 1000), 32),
    )


@register_workload(STRAIGHT_LINE)
def build_mobilenet_v2(select_size: SizeSelector) -> Workload:
    model = tf.keras.applications.MobileNetV2((128, 128, 3), weights=None)
    return (lambda x: model(x, training=False)), (
        sample_normal_array(select_size(4, 16), 128, 128, 3),
    )


@register_workload(STRAIGHT_LINE)
def build_self_attention(select_size: SizeSelector) -> Workload:
    x = sample_normal_array(4, select_size(128, 512), 256)
    layer = layers.MultiHeadAttention(4, 64)
    layer(x, x)
    return (lambda x: layer(x, x)), (x,)
