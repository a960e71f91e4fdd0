"""Trains, in TensorFlow, a GRU that spells numbers in words, and saves it as `speller/`."""

import pathlib
from typing import Any

import english
import numpy as np
import tensorflow as tf

UNIT_COUNT = 96
STEP_COUNT = 1500
VOCABULARY_SIZE = len(english.WORDS)


def make_weights(name: str, row_count: int, column_count: int) -> tf.Variable:
    return tf.Variable(
        tf.random.normal([row_count, column_count], stddev=row_count**-0.5), name=name
    )


class Speller(tf.Module):
    """Predicts one word per step, from the number's digits and the previous word."""

    def __init__(self) -> None:
        super().__init__()
        self.from_digits = make_weights("from_digits", 10 * english.MAX_DIGITS, 3 * UNIT_COUNT)
        self.from_word = make_weights("from_word", VOCABULARY_SIZE, 3 * UNIT_COUNT)
        self.from_state = make_weights("from_state", UNIT_COUNT, 3 * UNIT_COUNT)
        self.to_word = make_weights("to_word", UNIT_COUNT, VOCABULARY_SIZE)
        self.examples_seen = tf.Variable(0, trainable=False, name="examples_seen")

    def encode_digits(self, numbers: tf.Tensor) -> Any:
        digits = numbers[:, None] // 10 ** tf.range(english.MAX_DIGITS) % 10
        return tf.reshape(tf.one_hot(digits, 10), [-1, 10 * english.MAX_DIGITS]) @ self.from_digits

    def update_state(self, digits: tf.Tensor, state: tf.Tensor, word: tf.Tensor) -> Any:
        x_reset, x_keep, x_new = tf.split(digits + tf.gather(self.from_word, word), 3, axis=1)
        h_reset, h_keep, h_new = tf.split(state @ self.from_state, 3, axis=1)
        reset, keep = tf.sigmoid(x_reset + h_reset), tf.sigmoid(x_keep + h_keep)
        return keep * state + (1 - keep) * tf.tanh(x_new + reset * h_new)

    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)])
    def spell_number(self, number: tf.Tensor) -> Any:
        """Decode `number` into a growing TensorArray, until the model predicts the end token."""
        tf.debugging.assert_less(number, 10**english.MAX_DIGITS, "the number is too large")
        digits, state = self.encode_digits(number[None]), tf.zeros([1, UNIT_COUNT])
        words = tf.TensorArray(tf.int32, size=0, dynamic_size=True)
        word, is_done = tf.constant([english.END_TOKEN]), tf.constant(False)
        while not is_done:
            state = self.update_state(digits, state, word)
            word = tf.argmax(state @ self.to_word, axis=1, output_type=tf.int32)
            words = words.write(words.size(), word[0])
            is_done = word[0] == english.END_TOKEN or words.size() > 100
        return {"words": words.stack()}

    @tf.function(
        input_signature=[tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, None], tf.int32)]
    )
    def compute_loss(self, numbers: tf.Tensor, words: tf.Tensor) -> Any:
        """Return the mean cross-entropy of the target `words`, with teacher forcing."""
        self.examples_seen.assign_add(tf.size(numbers))
        digits, initial_state = (
            self.encode_digits(numbers),
            tf.zeros([tf.size(numbers), UNIT_COUNT]),
        )
        words = tf.transpose(words)
        previous = tf.pad(words[:-1], [[1, 0], [0, 0]], constant_values=english.END_TOKEN)
        states = tf.scan(
            lambda state, word: self.update_state(digits, state, word), previous, initial_state
        )
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(words, states @ self.to_word)
        return {"loss": tf.reduce_mean(losses)}


def main() -> None:
    tf.random.set_seed(0)
    model, rng = Speller(), np.random.default_rng(0)
    optimizer = tf.keras.optimizers.Adam(
        tf.keras.optimizers.schedules.CosineDecay(0.01, STEP_COUNT)
    )

    @tf.function
    def run_train_step(batch: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = model.compute_loss(**batch)["loss"]
        gradients = map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_variables))
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    for step in range(1, STEP_COUNT + 1):
        loss = run_train_step(english.make_batch(rng, 64))
        if step % 500 == 0:
            print(f"step {step}: loss {loss:.5f}")

    # A new model has none of the gradient functions that training has traced.
    saved = Speller()
    for target, source in zip(saved.variables, model.variables, strict=True):
        target.assign(source)
    signatures = {"serving_default": saved.spell_number, "loss": saved.compute_loss}
    tf.saved_model.save(saved, str(pathlib.Path(__file__).with_name("speller")), signatures)


if __name__ == "__main__":
    main()
