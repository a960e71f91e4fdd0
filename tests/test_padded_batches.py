"""Ops that need some static dimensions still accept a symbolic batch, and padding adds no guard."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.runtime import subgraph_lowering
from graphlax.testing import assert_same, normal
from graphlax.testing.padding import force_poisoned_padding

SEED = np.int32([1, 2])


def apply_to_matrices(function):
    def call_function(x):
        matrices = tf.reshape(x, [-1, 5, 5])
        return function(matrices @ tf.linalg.adjoint(matrices) + tf.eye(5))

    return call_function


def compute_svd_magnitudes(a):
    return [tf.abs(x) for x in tf.linalg.svd(a)]


BATCHED_FUNCTIONS = {
    "eigh": apply_to_matrices(lambda a: [tf.abs(x) for x in tf.linalg.eigh(a)]),
    "eig": apply_to_matrices(lambda a: tf.reduce_max(tf.abs(tf.linalg.eigvals(a)), -1)),
    "svd": apply_to_matrices(compute_svd_magnitudes),
    "least-squares": apply_to_matrices(lambda a: tf.linalg.lstsq(a, a[..., :2] + 1, fast=False)),
    "square-root": apply_to_matrices(tf.linalg.sqrtm),
    "logarithm": apply_to_matrices(lambda a: tf.linalg.logm(tf.cast(a, tf.complex64))),
    "fft": apply_to_matrices(lambda a: tf.signal.ifft(tf.signal.fft2d(tf.cast(a, tf.complex64)))),
    "stft": lambda x: tf.abs(tf.signal.stft(x, 6, 2, 8)),
    "inverse-stft": lambda x: tf.signal.inverse_stft(tf.signal.stft(x, 6, 3, pad_end=True), 6, 3),
    "fractional-pooling": apply_to_matrices(
        lambda a: tf.nn.fractional_max_pool(a[..., None], [1, 1.5, 1.5, 1], seed=1)
    ),
}


@pytest.mark.parametrize("name", BATCHED_FUNCTIONS)
def test_batch_dimension_is_padded(name):
    function = tf.function(BATCHED_FUNCTIONS[name], input_signature=[tf.TensorSpec([None, None])])
    x = normal(3, 25)
    with force_poisoned_padding() as failures:
        actual = graphlax.convert(function)(x)
    assert not failures
    assert_same(actual, function(x), tolerance=1e-3)


def draw_unseeded_samples(x):
    shape = tf.shape(x)
    return [
        tf.nn.dropout(x, 0.5),
        tf.random.normal(shape),
        tf.random.truncated_normal(shape),
        tf.random.shuffle(x),
        tf.random.categorical(x, 9),
    ]


def test_unseeded_samples_do_not_depend_on_padding():
    def draw_from_prefix(x, count):
        return [
            tf.reduce_sum(tf.cast(y, tf.float32) ** 2)
            for y in draw_unseeded_samples(x[:count, :count])
        ]

    x, key = normal(5, 5), jax.random.key(0)
    padded = graphlax.convert(draw_from_prefix)
    exact = graphlax.convert(lambda x: draw_from_prefix(x, 3))
    draw_samples = jax.jit(lambda count: padded.apply({}, x, count, rng=key)[0])
    assert_same(draw_samples(np.int32(3)), exact.apply({}, x, rng=key)[0], tolerance=1e-6)


def apply_common_ops(x):
    ids, batch = tf.argmax(x, 1, output_type=tf.int32), x[:, None]
    return [
        tf.reduce_mean(ids),
        tf.matmul(batch, batch, transpose_a=True) @ tf.ones([1, 4, 2]),
        tf.einsum("...i,...i->...", x, x),
        tf.cumsum(x),
        x == x[:1],
        tf.math.unsorted_segment_max(x, ids, 4),
        tf.math.bincount(ids, x[:, 0], minlength=4, maxlength=4),
        tf.linalg.solve(batch * x[..., None] + tf.eye(4), x[..., None]),
        tf.random.stateless_uniform(tf.shape(x), SEED, 0, 9, tf.int32),
        # With more rows, TensorFlow's samples depend on its thread count.
        tf.random.stateless_categorical(x[:4], 9, SEED),
    ]


def apply_matrix_ops(x):
    gramian = tf.matmul(x, x, transpose_b=True) + tf.eye(tf.shape(x)[0])
    bands = tf.transpose(x[:, :3] + [9, 5, 0])
    return [
        tf.linalg.cholesky(gramian),
        tf.linalg.inv(gramian),
        tf.linalg.det(gramian / 4),
        *tf.linalg.lu(gramian[::-1]),
        *tf.linalg.qr(gramian),
        tf.linalg.lstsq(gramian, x),
        tf.linalg.banded_triangular_solve(bands[:1], x),
        tf.linalg.tridiagonal_solve(bands, x),
        tf.linalg.tridiagonal_solve(bands, x, partial_pivoting=False),
        tf.linalg.tridiagonal_matmul(bands, x),
    ]


@pytest.mark.parametrize("apply_ops", [apply_common_ops, apply_matrix_ops])
def test_one_lowering_serves_every_row_count(apply_ops, monkeypatch):
    function = tf.function(apply_ops, input_signature=[tf.TensorSpec([None, 4])])
    converted = graphlax.convert(function)
    for row_count in (2, 3):
        converted(normal(row_count, 4))
    monkeypatch.delattr(subgraph_lowering, "_LoweringAttempt")
    for row_count in (1, 20):
        assert_same(converted(normal(row_count, 4)), function(normal(row_count, 4)), tolerance=1e-3)
