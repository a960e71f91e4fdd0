"""Models whose requests vary in shape. A builder returns `(function, input_specs, draw_request)`.

This module imports no other benchmark module, so that `runpy.run_path` can load it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

layers = tf.keras.layers

Request = tuple[np.ndarray, ...]
Workload = tuple[
    Callable[..., Any], Sequence[tf.TensorSpec], Callable[[np.random.Generator], Request]
]

TOKEN_SPEC = tf.TensorSpec([None, None], tf.int32, "tokens")
IMAGE_SPEC = tf.TensorSpec([None, None, 3], name="image")
VOCABULARY_SIZE = 2000
END_TOKEN = 0
SAMPLE_RATE = 16_000


def draw_tokens(generator: np.random.Generator) -> Request:
    shape = generator.integers(1, 9), generator.integers(5, 121)
    return (generator.integers(1, VOCABULARY_SIZE, shape, dtype=np.int32),)


def draw_image(generator: np.random.Generator) -> Request:
    return (generator.standard_normal((*generator.integers(64, 200, 2), 3), np.float32),)


def add_logit_margin(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Return logits whose maximum is at `labels`, by a margin of at least 1.

    Untrained weights produce near ties, which rounding resolves differently on each engine.
    """
    return tf.tanh(logits) + tf.one_hot(labels, logits.shape[-1], 3.0)


def build_bilstm_tagger() -> Workload:
    model = tf.keras.Sequential(
        [
            tf.keras.Input([None], dtype="int32"),
            layers.Embedding(VOCABULARY_SIZE, 64, mask_zero=True),
            layers.Bidirectional(layers.LSTM(64, return_sequences=True)),
            layers.Dense(12, activation="softmax"),
        ]
    )
    return model, [TOKEN_SPEC], draw_tokens


def build_transformer_classifier() -> Workload:
    tokens = tf.keras.Input([None], dtype="int32")
    hidden = layers.Embedding(VOCABULARY_SIZE, 128)(tokens)
    for _ in range(2):
        attended = layers.MultiHeadAttention(4, 32)(hidden, hidden)
        hidden = layers.LayerNormalization()(hidden + attended)
        projected = layers.Dense(128)(layers.Dense(256, activation="gelu")(hidden))
        hidden = layers.LayerNormalization()(hidden + projected)
    model = tf.keras.Model(tokens, layers.Dense(4)(layers.GlobalAveragePooling1D()(hidden)))
    return model, [TOKEN_SPEC], draw_tokens


def build_candidate_ranker() -> Workload:
    hidden_layers = [layers.Dense(width, activation="relu") for width in (128, 64)]
    model = tf.keras.Sequential([tf.keras.Input([48]), *hidden_layers, layers.Dense(1)])

    def rank_candidates(features: tf.Tensor) -> tf.Tensor:
        return tf.math.top_k(model(features)[:, 0], 10).values

    def draw_request(generator: np.random.Generator) -> Request:
        return (generator.standard_normal((generator.integers(10, 1000), 48), np.float32),)

    return rank_candidates, [tf.TensorSpec([None, 48], name="features")], draw_request


def build_detector_with_threshold() -> Workload:
    convolutions = [layers.Conv2D(width, 3, 2, "same", activation="relu") for width in (16, 32)]
    model = tf.keras.Sequential(
        [tf.keras.Input([None, None, 3]), *convolutions, layers.Conv2D(5, 1)]
    )

    def detect_objects(image: tf.Tensor) -> Any:
        cells = tf.reshape(model(image[None]), [-1, 5])
        selected = tf.boolean_mask(cells, tf.reshape(image[::4, ::4, 0] > 1.5, [-1]))
        return selected[:, 1:], tf.sigmoid(selected[:, 0])

    return detect_objects, [IMAGE_SPEC], draw_image


def build_speech_recognizer() -> Workload:
    convolutions = [layers.Conv1D(96, 5, 2, "same", activation="relu") for _ in range(2)]
    model = tf.keras.Sequential(
        [
            tf.keras.Input([None, 64]),
            *convolutions,
            layers.GRU(128, return_sequences=True),
            layers.Dense(29, activation="log_softmax"),
        ]
    )

    def recognize_speech(waveform: tf.Tensor) -> tf.Tensor:
        """Return the score of each frame's greedy label, which a tie does not change."""
        spectrogram = tf.abs(tf.signal.stft(waveform, 400, 160, 512))
        mel_weights = tf.signal.linear_to_mel_weight_matrix(64, 257, SAMPLE_RATE, 80, 7600)
        log_mel = tf.math.log(spectrogram @ mel_weights + 1e-3)
        scores = model((log_mel - tf.reduce_mean(log_mel, 0))[None])[0]
        return tf.gather(scores, tf.argmax(scores, -1), batch_dims=1)

    def draw_request(generator: np.random.Generator) -> Request:
        sample_count = generator.integers(SAMPLE_RATE // 2, 4 * SAMPLE_RATE)
        return (generator.standard_normal(sample_count, np.float32),)

    return recognize_speech, [tf.TensorSpec([None], name="waveform")], draw_request


def compute_segment_softmax(scores: tf.Tensor, ids: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    weights = tf.exp(scores - tf.gather(tf.math.unsorted_segment_max(scores, ids, count), ids))
    return weights / tf.gather(tf.math.unsorted_segment_sum(weights, ids, count), ids)


def build_graph_attention_network() -> Workload:
    encoder, classifier = layers.Dense(64), layers.Dense(7)
    blocks = [(layers.Dense(64), layers.Dense(1), layers.Dense(64, "relu")) for _ in range(3)]

    def classify_nodes(nodes: tf.Tensor, edges: tf.Tensor) -> Any:
        senders, receivers = tf.unstack(edges, axis=1)
        hidden, node_count = encoder(nodes), tf.shape(nodes)[0]
        for message_layer, score_layer, update_layer in blocks:
            messages = tf.gather(message_layer(hidden), senders)
            scores = score_layer(tf.nn.leaky_relu(messages + tf.gather(hidden, receivers)))
            weights = compute_segment_softmax(scores, receivers, node_count)
            totals = tf.math.unsorted_segment_sum(weights * messages, receivers, node_count)
            hidden += update_layer(tf.concat([hidden, totals], 1))
        return classifier(hidden), tf.reduce_mean(hidden, 0)

    def draw_request(generator: np.random.Generator) -> Request:
        node_count = generator.integers(50, 1000)
        edge_count = generator.integers(2 * node_count, 8 * node_count)
        return (
            generator.standard_normal((node_count, 32), np.float32),
            generator.integers(node_count, size=(edge_count, 2), dtype=np.int32),
        )

    specs = [tf.TensorSpec([None, 32], name="nodes"), tf.TensorSpec([None, 2], tf.int32, "edges")]
    return classify_nodes, specs, draw_request


def build_attention_decoder() -> Workload:
    embedding = layers.Embedding(VOCABULARY_SIZE, 64)
    encoder = layers.GRU(128, return_sequences=True, return_state=True)
    cell, projection = layers.GRUCell(128), layers.Dense(VOCABULARY_SIZE)
    cell.build((None, 64 + 128))
    projection.build((None, 128))

    def translate_tokens(tokens: tf.Tensor) -> Any:
        """Decode greedily. The margin makes the decoder copy `tokens`, up to `END_TOKEN`."""
        memory, initial_state = encoder(embedding(tokens))
        mask = tf.where(tokens == END_TOKEN, -1e9, 0.0)
        batch_size, length = tf.unstack(tf.shape(tokens))

        def should_continue(step: tf.Tensor, is_finished: tf.Tensor, *_: Any) -> tf.Tensor:
            return (step < length + length // 2) & ~tf.reduce_all(is_finished)

        def decode_token(step, is_finished, token, state, score, outputs):
            attention = tf.nn.softmax(tf.einsum("btd,bd->bt", memory, state) + mask)
            context = tf.einsum("bt,btd->bd", attention, memory)
            state, _ = cell(tf.concat([embedding(token), context], 1), [state])
            logits = add_logit_margin(projection(state), tokens[:, tf.minimum(step, length - 1)])
            token = tf.where(is_finished, END_TOKEN, tf.argmax(logits, -1, tf.int32))
            score += tf.where(is_finished, 0.0, tf.reduce_max(tf.nn.log_softmax(logits), -1))
            is_finished |= token == END_TOKEN
            return step + 1, is_finished, token, state, score, outputs.write(step, token)

        initial_values = (
            0,
            tf.zeros([batch_size], tf.bool),
            tf.ones([batch_size], tf.int32),
            initial_state,
            tf.zeros([batch_size]),
            tf.TensorArray(tf.int32, 0, dynamic_size=True),
        )
        *_, score, outputs = tf.while_loop(should_continue, decode_token, initial_values)
        return tf.transpose(outputs.stack()), score

    def draw_request(generator: np.random.Generator) -> Request:
        batch_size, length = generator.integers(1, 5), generator.integers(5, 31)
        tokens = generator.integers(1, VOCABULARY_SIZE, (batch_size, length), dtype=np.int32)
        # A row of full length has no END_TOKEN, so it is decoded up to the limit.
        lengths = generator.integers(length // 2, length + 1, (batch_size, 1))
        return (np.where(np.arange(length) < lengths, tokens, END_TOKEN),)

    return translate_tokens, [TOKEN_SPEC], draw_request


def build_unet_segmenter() -> Workload:
    def make_convolution(width: int) -> layers.Layer:
        return layers.Conv2D(width, 3, padding="same", activation="relu")

    down_layers = [make_convolution(width) for width in (8, 16, 32)]
    up_layers = [make_convolution(width) for width in (16, 8)]
    upsampler, classifier = layers.Conv2DTranspose(16, 2, 2), layers.Conv2D(4, 1)

    def segment_image(image: tf.Tensor) -> Any:
        full = down_layers[0](image[None])
        half = down_layers[1](tf.nn.max_pool2d(full, 2, 2, "SAME"))
        quarter = down_layers[2](tf.nn.max_pool2d(half, 2, 2, "SAME"))
        hidden = upsampler(quarter)[:, : tf.shape(half)[1], : tf.shape(half)[2]]
        hidden = up_layers[0](tf.concat([hidden, half], -1))
        hidden = tf.image.resize(hidden, tf.shape(full)[1:3])
        logits = classifier(up_layers[1](tf.concat([hidden, full], -1)))[0]
        logits = add_logit_margin(logits, tf.reduce_sum(tf.cast(image > 0, tf.int32), -1))
        return tf.argmax(logits, -1, tf.int32), tf.reduce_max(logits, -1)

    return segment_image, [IMAGE_SPEC], draw_image


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "bilstm_tagger": build_bilstm_tagger,
    "transformer_classifier": build_transformer_classifier,
    "candidate_ranker": build_candidate_ranker,
    "detector_with_threshold": build_detector_with_threshold,
    "speech_recognizer": build_speech_recognizer,
    "graph_attention_network": build_graph_attention_network,
    "attention_decoder": build_attention_decoder,
    "unet_segmenter": build_unet_segmenter,
}
