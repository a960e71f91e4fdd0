"""`split_preprocessing` makes a model with strings trainable under `jit(grad(...))`."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import assert_same, normal

TEXTS = tf.TensorSpec([None], tf.string)
WORDS = ["the", "cat", "sat", "on", "a", "mat"]
BUCKET_COUNT = 50


def draw_texts(seed, count=4):
    generator = np.random.default_rng(seed)
    return [" ".join(generator.choice(WORDS, generator.integers(1, 4))) for _ in range(count)]


def hash_words(texts):
    return tf.strings.to_hash_bucket_fast(tf.strings.split(texts), BUCKET_COUNT)


def embed_sparse_words(table, texts):
    return tf.nn.safe_embedding_lookup_sparse(table, hash_words(texts).to_sparse())


def embed_dense_words(table, texts):
    return tf.reduce_mean(tf.gather(table, hash_words(texts).to_tensor()), 1)


def embed_each_word(table, texts):
    return tf.gather(table, hash_words(texts).to_tensor())


def embed_wide_hash(table, texts):
    ids = tf.strings.to_hash_bucket_fast(texts, 2**62)
    offset = tf.cast(tf.round(table[0, 0]), tf.int64)
    return tf.gather(table, (ids + offset) % BUCKET_COUNT)


def make_model(embed):
    table = tf.Variable(normal(BUCKET_COUNT, 3), name="table")
    traced = tf.function(lambda texts: embed(table, texts), input_signature=[TEXTS])
    return table, traced, graphlax.convert(traced).trace(["a"])


@pytest.mark.parametrize(
    ("embed", "max_trace_count"),
    [(embed_sparse_words, 3), (embed_dense_words, 2), (embed_each_word, 3), (embed_wide_hash, 1)],
)
def test_gradient_under_jit_matches_tensorflow(embed, max_trace_count):
    table, traced, converted = make_model(embed)
    preprocess, apply_model = graphlax.split_preprocessing(converted)
    traces = []

    @jax.jit
    @jax.value_and_grad
    def compute_loss(variables, features):
        traces.append(None)
        return (apply_model(variables, features)[0] ** 2).sum()

    for seed in range(8):
        texts = draw_texts(seed)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(traced(texts) ** 2)
        expected = loss, tf.convert_to_tensor(tape.gradient(loss, table))
        assert_same(compute_loss(converted.variables, preprocess(texts)), expected, tolerance=1e-5)
    assert len(traces) <= max_trace_count


def test_string_output_is_none():
    def classify(table, texts):
        scores = embed_wide_hash(table, texts)
        return {"scores": scores, "label": tf.gather(WORDS, tf.argmax(scores, 1))}

    _, traced, converted = make_model(classify)
    preprocess, apply_model = graphlax.split_preprocessing(converted)
    outputs, _ = jax.jit(apply_model)(converted.variables, preprocess(WORDS))
    assert outputs["label"] is None
    assert_same(outputs["scores"], traced(WORDS)["scores"])


def test_dropout_follows_the_key():
    def embed_with_dropout(table, texts):
        return tf.nn.dropout(tf.cast(tf.strings.length(texts), tf.float32), 0.5) * table[0, 0]

    converted = make_model(embed_with_dropout)[2]
    preprocess, apply_model = graphlax.split_preprocessing(converted)
    features = preprocess(WORDS * 10)
    first, same, other = (
        apply_model(converted.variables, features, jax.random.key(seed))[0] for seed in (0, 0, 1)
    )
    assert np.array_equal(first, same) and not np.array_equal(first, other)


def test_concrete_strings_work_without_the_split():
    table, traced, converted = make_model(embed_sparse_words)
    texts = draw_texts(0)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(traced(texts))
    expected = tf.convert_to_tensor(tape.gradient(loss, table))
    compute_gradient = jax.grad(lambda variables: converted.apply(variables, texts)[0].sum())
    for function in compute_gradient, jax.jit(compute_gradient):
        assert_same(function(converted.variables), expected)


def test_string_that_is_used_with_a_variable_is_rejected():
    def select_text(table, texts):
        return tf.strings.length(tf.gather(texts, tf.argmax(table[0])))

    preprocess, _ = graphlax.split_preprocessing(make_model(select_text)[2])
    with pytest.raises(graphlax.TransformationError, match="cannot be split"):
        preprocess(WORDS)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_model_with_many_sparse_features_has_no_graph_break(batch_size):
    def add_embeddings(table, texts):
        ids = hash_words(texts).to_sparse()
        columns = (ids.with_values((ids.values + i) % BUCKET_COUNT) for i in range(8))
        return tf.add_n([tf.nn.safe_embedding_lookup_sparse(table, x) for x in columns])

    _, traced, converted = make_model(add_embeddings)
    texts = draw_texts(0, batch_size)
    assert_same(converted(texts), traced(texts), tolerance=1e-5)
    assert not converted.lower(texts).graph_breaks
