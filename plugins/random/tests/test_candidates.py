import numpy as np
import tensorflow as tf

import graphlax
from graphlax.testing import assert_same, op, table

TRUE_CLASSES = np.int64([[1, 4], [0, 1], [3, 2]])
UNIGRAMS = {"unigrams": [9, 1, 0, 4], "distortion": 0.75, "num_reserved_ids": 1}


def assert_same_distribution(actual, expected):
    """Assert equal expected counts, and class frequencies that agree to within 0.03."""
    (actual_classes, actual_counts, _), (expected_classes, expected_counts, _) = actual, expected
    assert_same(actual_counts, expected_counts)
    frequencies = (
        np.bincount(drawn, minlength=5) / len(drawn) for drawn in (actual_classes, expected_classes)
    )
    np.testing.assert_allclose(*frequencies, atol=0.03)


def make_sampler_case(name, **arguments):
    defaults = {
        "num_sampled": 20_000,
        "unique": False,
        "range_max": 5,
        "modes": ["direct", "export"],
    }
    options = defaults | {"compare": assert_same_distribution} | arguments
    return op(f"{name}CandidateSampler", true_classes=TRUE_CLASSES, num_true=2, **options)


def make_accidental_hits_case(sampled):
    options = {"true_classes": TRUE_CLASSES, "sampled_candidates": np.int64(sampled), "num_true": 2}
    return op("ComputeAccidentalHits", **options, modes=["direct"])


CASES = {
    "uniform": make_sampler_case("Uniform"),
    "log-uniform": make_sampler_case("LogUniform"),
    "fixed-unigram": make_sampler_case("FixedUnigram", **UNIGRAMS),
    "all": op(
        "AllCandidateSampler", true_classes=TRUE_CLASSES, num_true=2, num_sampled=5, unique=True
    ),
    "too-few-classes": make_sampler_case("Uniform", unique=True, raises="requires num_sampled"),
    "true-class-out-of-range": make_sampler_case("Uniform", range_max=4, raises="not in"),
    "hits-report-the-last-index": make_accidental_hits_case([1, 7, 3, 1]),
    "no-hits": make_accidental_hits_case([7]),
}
test_matches_tensorflow = table(CASES)


def test_expected_counts_of_unique_candidates_follow_the_draw_count():
    sample = graphlax.convert(lambda x: tf.random.log_uniform_candidate_sampler(x, 2, 40, True, 50))
    sampled, _, expected = map(np.asarray, sample(TRUE_CLASSES))
    assert len(set(sampled) & set(range(50))) == 40
    probabilities = np.log((sampled + 2) / (sampled + 1)) / np.log(51)
    draw_counts = (np.log1p(-expected[sampled > 9]) / np.log1p(-probabilities[sampled > 9])).round()
    assert draw_counts.min() == draw_counts.max() > 40
