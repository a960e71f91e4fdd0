"""Unseeded ops, which match TensorFlow in distribution, and how they use `rng`."""

import jax
import numpy as np
import tensorflow as tf

import graphlax
from graphlax.testing import Case, op, table

raw = tf.raw_ops
DIRECT = ["direct"]
SAMPLE_COUNT = 5000


def assert_same_distribution(actual, expected, axis=0):
    """Run a Kolmogorov-Smirnov test along `axis`, with a false positive rate of about 1e-10."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    rows = (np.sort(np.moveaxis(x, axis, -1).reshape(-1, SAMPLE_COUNT)) for x in (actual, expected))
    for actual_row, expected_row in zip(*rows, strict=True):
        points = np.concatenate([actual_row, expected_row])
        gaps = actual_row.searchsorted(points, "right") - expected_row.searchsorted(points, "right")
        assert np.abs(gaps).max() < 5 * SAMPLE_COUNT**0.5


def assert_same_row_distributions(actual, expected):
    assert_same_distribution(actual, expected, axis=1)


def assert_rows_shuffled(actual, expected):
    np.testing.assert_array_equal(np.sort(actual), np.sort(expected), strict=True)
    assert abs(np.corrcoef(actual, np.arange(SAMPLE_COUNT))[0, 1]) < 0.1


def make_sample_case(name, *, modes=DIRECT, **arguments):
    return op(
        name, shape=[SAMPLE_COUNT], compare=assert_same_distribution, modes=modes, **arguments
    )


def import_op(name, inputs, version, **dtypes):
    """Import an op that has no Python wrapper, or that requires an older graph `version`."""
    tensors = {f"input{i}": tf.convert_to_tensor(value) for i, value in enumerate(inputs)}
    graph = tf.compat.v1.GraphDef(versions={"producer": version})
    for key, tensor in tensors.items():
        graph.node.add(name=key, op="Placeholder").attr[
            "dtype"
        ].type = tensor.dtype.as_datatype_enum
    node = graph.node.add(name="op", op=name, input=list(tensors))
    for key, dtype in dtypes.items():
        node.attr[key].type = dtype.as_datatype_enum
    return tf.import_graph_def(graph, tensors, ["op:0"])[0]


def apply_stochastic_cast(x):
    inputs = [x, np.uint64([7]), np.uint64([1, 2]), 1]
    version = tf.version.GRAPH_DEF_VERSION
    return import_op("StochasticCastToInt", inputs, version, Tin=x.dtype, Tout=tf.int8)


def assert_unbiased_rounding(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(np.unique(actual), np.unique(expected))
    np.testing.assert_allclose(actual.mean(1), expected.mean(1), atol=0.1)


BOUNDS = {"minvals": np.float32([-4, 0, 3, -np.inf]), "maxvals": np.float32([5, 1, np.inf, -2])}
FRACTIONS = np.float32([[-300], [-2.25], [0.1], [5], [126.5], [np.inf], [np.nan]])

test_distributions = table(
    {
        "uniform": make_sample_case(
            "RandomUniform", dtype=tf.float32, modes=["direct", "vmap", "export"]
        ),
        "integers": make_sample_case("RandomUniformInt", minval=np.int64(-3), maxval=np.int64(4)),
        "full-range-integers": make_sample_case("NonDeterministicInts"),
        "normal": make_sample_case("RandomStandardNormal", dtype=tf.float64),
        "truncated-normal": make_sample_case("TruncatedNormal", dtype=tf.float16),
        "gamma": make_sample_case("RandomGamma", alpha=np.float32([0.3, 1, 7])),
        "poisson": make_sample_case("RandomPoissonV2", rate=np.float32([0.3, 9, 40])),
        "parameterized-truncated-normal": op(
            "ParameterizedTruncatedNormal",
            shape=[4, SAMPLE_COUNT],
            means=0.5,
            stdevs=[1.5],
            **BOUNDS,
            compare=assert_same_row_distributions,
            modes=DIRECT,
        ),
        "one-parameter-per-row": op(
            "ParameterizedTruncatedNormal",
            shape=[3, 4],
            means=0.0,
            stdevs=1.0,
            **BOUNDS,
            raises="shape",
        ),
        "multinomial": op(
            "Multinomial",
            logits=np.float32([[0, 1, 2], [5, -np.inf, 4]]),
            num_samples=SAMPLE_COUNT,
            compare=assert_same_row_distributions,
            modes=DIRECT,
        ),
        "shuffle": op(
            "RandomShuffle",
            value=np.arange(SAMPLE_COUNT),
            compare=assert_rows_shuffled,
            modes=DIRECT,
        ),
        "stochastic-cast": Case(
            apply_stochastic_cast,
            FRACTIONS.repeat(SAMPLE_COUNT, 1),
            compare=assert_unbiased_rounding,
        ),
    }
)


def draw_deprecated_poisson_samples(rate):
    """Run RandomPoisson. TensorFlow no longer executes it, so the eager oracle is its V2."""
    if tf.executing_eagerly():
        return raw.RandomPoissonV2(shape=[SAMPLE_COUNT], rate=rate, dtype=rate.dtype)
    return import_op("RandomPoisson", [[SAMPLE_COUNT], rate], 24, S=tf.int32, dtype=rate.dtype)


DEPRECATED_POISSON = Case(
    draw_deprecated_poisson_samples, np.float32(4), compare=assert_same_distribution, modes=DIRECT
)
DEPRECATED_POISSON.op = "RandomPoisson"
test_deprecated_ops = table({"poisson": DEPRECATED_POISSON})


def draw_uniform_variates(**seeds):
    return raw.RandomUniform(shape=[4], dtype=tf.float64, **seeds)


def are_draws_distinct(*draws):
    return np.unique(draws).size == np.size(draws)


def test_draws_differ_between_ops_and_between_calls():
    draw_samples = graphlax.convert(lambda: [draw_uniform_variates(), draw_uniform_variates()])
    assert are_draws_distinct(*draw_samples(), *draw_samples())


def test_draws_differ_between_loop_iterations():
    def draw_samples_in_loop(step_count):
        def run_body(step, _, latest):
            return step + 1, latest, draw_uniform_variates()

        return tf.while_loop(
            lambda step, *_: step < step_count,
            run_body,
            (0, draw_uniform_variates(), draw_uniform_variates()),
        )[1:]

    assert are_draws_distinct(*graphlax.convert(draw_samples_in_loop)(np.int32(3)))


def test_samples_depend_on_the_key_and_both_seeds():
    def draw_samples(key, **seeds):
        return graphlax.convert(lambda: draw_uniform_variates(**seeds)).apply(
            {}, rng=jax.random.key(key)
        )[0]

    first = draw_samples(0, seed=1, seed2=2)
    np.testing.assert_array_equal(first, draw_samples(0, seed=1, seed2=2))
    assert are_draws_distinct(
        first,
        draw_samples(1, seed=1, seed2=2),
        draw_samples(0, seed=2, seed2=2),
        draw_samples(0, seed=1),
    )
