"""Seeded ops reserve as much of their stream as TensorFlow's kernels, so later calls agree too."""

import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import assert_same, normal

SAMPLER = {"true_classes": np.int64([[1, 4]]), "num_true": 2, "num_sampled": 4}
PARAMETERS = {"means": 0.5, "stdevs": 1.5, "maxvals": 2.0}
CASES = {
    "uniform": ("RandomUniform", {"shape": [5], "dtype": tf.float32}),
    "truncated-normal": ("TruncatedNormal", {"shape": [5], "dtype": tf.float32}),
    "shuffle": ("RandomShuffle", {"value": np.arange(18).reshape(9, 2)}),
    "multinomial": ("Multinomial", {"logits": normal(3, 4), "num_samples": 5}),
    "regrouped-rows": (
        "ParameterizedTruncatedNormal",
        {"shape": [3, 70], "minvals": -2.0, **PARAMETERS},
    ),
    "one-long-row": (
        "ParameterizedTruncatedNormal",
        {"shape": [1, 1100], "minvals": [-2.0], **PARAMETERS},
    ),
    # A quarter of all 64-bit values is rejected for this range.
    "uniform-candidates-with-rejections": (
        "UniformCandidateSampler",
        {**SAMPLER, "num_sampled": 20, "unique": False, "range_max": 3 * 2**61},
    ),
    "log-uniform-candidates": (
        "LogUniformCandidateSampler",
        {**SAMPLER, "unique": False, "range_max": 50},
    ),
    "unique-unigram-candidates": (
        "FixedUnigramCandidateSampler",
        {**SAMPLER, "unique": True, "range_max": 6, "unigrams": [9, 1, 0, 4, 2, 2]},
    ),
}


@pytest.mark.parametrize(("op_name", "arguments"), CASES.values(), ids=CASES)
def test_successive_calls_match_tensorflow(op_name, arguments):
    @tf.function(autograph=False)
    def draw_samples():
        return tf.nest.flatten(getattr(tf.raw_ops, op_name)(**arguments, seed=11, seed2=-5))

    converted = graphlax.convert(draw_samples)
    for _ in range(3):
        assert_same(converted(), [x.numpy() for x in draw_samples()])
