"""Random ops: each case is `builder(size) -> (function, args)`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.kernels import Builder
from benchmarks.workloads.tables import Workload

SEED = np.int32([1, 2])
SAMPLE_COUNTS = {"small": 256, "large": 2**20}


def make_sampler_builder(draw: Callable[..., Any], **parameters: Any) -> Builder:
    def build_workload(size: str) -> Workload:
        return tf.function(lambda seed: draw([SAMPLE_COUNTS[size]], seed, **parameters)), (SEED,)

    return build_workload


def build_dropout(size: str) -> Workload:
    function = tf.function(lambda x, seed: tf.nn.experimental.stateless_dropout(x, 0.1, seed))
    return function, (np.ones((SAMPLE_COUNTS[size] // 64, 64), np.float32), SEED)


def build_categorical(size: str) -> Workload:
    """Sample one token. With more rows, TensorFlow's result depends on its thread count."""
    logits = np.random.default_rng(0).standard_normal(
        (1, min(SAMPLE_COUNTS[size], 50_000)), np.float32
    )
    return tf.function(lambda x, seed: tf.random.stateless_categorical(x, 1, seed)), (logits, SEED)


def build_shuffle(size: str) -> Workload:
    return tf.function(tf.random.experimental.stateless_shuffle), (
        np.arange(SAMPLE_COUNTS[size]),
        SEED,
    )


def build_random_walk(size: str) -> Workload:
    """Split the seed in every iteration, as in a Markov chain sampler."""

    @tf.function
    def run_walk(position, seed):
        for _ in tf.range(200):
            seed, step_seed = tf.unstack(tf.random.split(seed))
            position += tf.random.stateless_normal(position.shape, step_seed)
        return position

    return run_walk, (np.zeros(SAMPLE_COUNTS[size] // 64, np.float32), SEED)


CASES = {
    "uniform": make_sampler_builder(tf.random.stateless_uniform),
    "integers": make_sampler_builder(tf.random.stateless_uniform, maxval=1000, dtype=tf.int32),
    "normal": make_sampler_builder(tf.random.stateless_normal),
    "truncated_normal": make_sampler_builder(tf.random.stateless_truncated_normal),
    "gamma": make_sampler_builder(tf.random.stateless_gamma, alpha=2.5),
    "poisson": make_sampler_builder(tf.random.stateless_poisson, lam=4.0),
    "binomial": make_sampler_builder(tf.random.stateless_binomial, counts=100.0, probs=0.3),
    "dropout": build_dropout,
    "categorical": build_categorical,
    "shuffle": build_shuffle,
    "random_walk": build_random_walk,
}
