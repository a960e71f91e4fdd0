"""Tests of recurrent layers and training steps in Keras 3 and tf_keras."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import graphlax
from graphlax.testing import Calls, normal

TOKENS = np.int32([[1, 4, 2, 0], [3, 0, 0, 0]])


def make_training_step(model, optimizer):
    optimizer.build(model.trainable_variables)

    def run_training_step(x, labels):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss, [tf.identity(weight) for weight in model.weights]

    return run_training_step


def build_classifier(keras_module, make_recurrent_layer):
    keras_module.utils.set_random_seed(0)
    embedding = keras_module.layers.Embedding(5, 3, mask_zero=True)
    inputs = keras_module.Input([None], dtype="int32")
    return keras_module.Sequential(
        [inputs, embedding, make_recurrent_layer(), keras_module.layers.Dense(3)]
    )


def test_masked_lstm_training_matches_tensorflow():
    model = build_classifier(keras, lambda: keras.layers.LSTM(2))
    calls = [(TOKENS, np.int32([0, 2])), (TOKENS[::-1], np.int32([1, 1]))]
    Calls(make_training_step(model, keras.optimizers.SGD(0.1, 0.9)), calls, tolerance=1e-4).check()


def test_legacy_gru_training_with_sparse_updates_matches_tensorflow():
    model = build_classifier(tf_keras, lambda: tf_keras.layers.GRU(2, go_backwards=True))
    calls = [(TOKENS, np.int32([0, 2])), (TOKENS + 1, np.int32([1, 1]))]
    Calls(make_training_step(model, tf_keras.optimizers.Adagrad(0.1)), calls, 1e-4).check()


def test_stateful_layer_preserves_state_between_calls():
    layer = keras.layers.SimpleRNN(2, stateful=True)
    layer.build((2, None, 3))
    Calls(lambda x: layer(x), [[normal(2, 4, 3)], [normal(2, 2, 3)]], tolerance=1e-5).check()


def test_rnn_on_ragged_input_matches_tensorflow():
    layer = tf_keras.layers.SimpleRNN(2, return_sequences=True)
    layer.build((None, None, 2))

    def apply_layer(values, lengths):
        return layer(tf.RaggedTensor.from_row_lengths(values, lengths)).values

    Calls(apply_layer, [(normal(5, 2), np.int64([2, 0, 3]))], tolerance=1e-5).check()


def test_bidirectional_layer_lowers_to_scans_without_graph_breaks():
    model = build_classifier(keras, lambda: keras.layers.Bidirectional(keras.layers.GRU(2)))
    lowered = graphlax.convert(model).lower(TOKENS)
    assert not lowered.graph_breaks
    assert [(loop.kind, loop.max_trip_count) for loop in lowered.loops] == [("scan", 4)] * 2
