"""Stateless ops, whose samples match TensorFlow's."""

import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import ALL, FLOATS, Case, normal, op, table, uniform

raw = tf.raw_ops
DIRECT = ["direct"]
SEED = np.int32([-5, 99])
KEY, COUNTER = (
    np.uint64([0x0123_4567_89AB_CDEF]),
    np.uint64([2**64 - 3, 2**32 - 1]),
)  # Low half wraps.
KEYED = {"key": KEY, "counter": COUNTER, "alg": 1}
FLOAT_TYPES = [tf.float16, tf.bfloat16, tf.float32, tf.float64]
INT_TYPES = [tf.int32, tf.int64, tf.uint32, tf.uint64]
INF, NAN = np.inf, np.nan


def assert_arrays_identical(actual, expected):
    for actual_array, expected_array in zip(
        tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True
    ):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


def make_multi_dtype_case(dtypes, name, shape=(3, 7), **options):
    def draw_each_dtype(key, counter):
        draw_samples = getattr(raw, name)
        return [draw_samples(shape=shape, key=key, counter=counter, alg=3, dtype=t) for t in dtypes]

    return Case(draw_each_dtype, KEY, COUNTER, **options)


def make_uniform_int_case(low, high, shape=(9,), **options):
    return op(
        "StatelessRandomUniformIntV2", shape=shape, minval=low, maxval=high, **KEYED, **options
    )


def make_multinomial_case(logits, count, **options):
    return op("StatelessMultinomial", logits=logits, num_samples=count, seed=SEED, **options)


def make_truncated_normal_case(shape, *parameters, **options):
    inputs = dict(zip(["means", "stddevs", "minvals", "maxvals"], parameters, strict=True))
    return op("StatelessParameterizedTruncatedNormal", shape=shape, seed=SEED, **inputs, **options)


def make_binomial_case(shape, counts, probs, dtype, **options):
    inputs = {"counts": counts, "probs": probs, "dtype": dtype}
    return op("StatelessRandomBinomial", shape=shape, seed=SEED, **inputs, **options)


test_seeds = table(
    {
        "key-and-counter": op("StatelessRandomGetKeyCounter", seed=SEED),
        "64-bit-seed": op("StatelessRandomGetKeyCounterAlg", seed=np.int64([-(2**40), 2**62])),
        "constant-seed": op("StatelessRandomGetKeyCounter", seed=[1, -2], modes=DIRECT),
        "algorithm": op("StatelessRandomGetAlg", modes=DIRECT),
        "seed-is-a-pair": op(
            "StatelessRandomUniform", shape=[1], seed=np.int32([1]), raises=r"\[2\]"
        ),
        "unknown-algorithm": op(
            "StatelessRandomUniformV2", shape=[1], **KEYED | {"alg": np.int32(7)}, raises="got 7"
        ),
        "short-counter": op(
            "StatelessRandomUniformV2", shape=[1], **KEYED | {"counter": KEY}, raises="at least 2"
        ),
        "negative-size": op(
            "StatelessRandomUniform", shape=np.int32([-1]), seed=SEED, raises=">= 0"
        ),
    }
)

test_uniform = table(
    {
        "floats": make_multi_dtype_case(
            FLOAT_TYPES, "StatelessRandomUniformV2", compare=assert_arrays_identical
        ),
        "scalar": op("StatelessRandomUniform", shape=np.int32([]), seed=SEED, modes=DIRECT),
        "empty": op("StatelessRandomUniform", shape=[2, 0], seed=SEED, modes=DIRECT),
        "full-range": make_multi_dtype_case(INT_TYPES, "StatelessRandomUniformFullIntV2"),
        "full-range-from-a-seed": op(
            "StatelessRandomUniformFullInt", shape=[3], seed=SEED, modes=DIRECT
        ),
        "range-wider-than-int32": make_uniform_int_case(np.int32(-(2**31)), np.int32(2**31 - 9)),
        "range-wider-than-int64": make_uniform_int_case(
            np.int64(-(2**63)), np.int64(2**62), modes=DIRECT
        ),
        "range-from-a-seed": op(
            "StatelessRandomUniformInt", shape=[9], seed=SEED, minval=-3, maxval=9, modes=DIRECT
        ),
        "empty-range": make_uniform_int_case(
            np.int32(3), np.int32(3), raises="minval=3 and maxval=3"
        ),
        "empty-shape-with-an-empty-range": make_uniform_int_case(
            np.int32(3), np.int32(3), [0], modes=DIRECT
        ),
    }
)

test_normal = table(
    {
        "floats": make_multi_dtype_case(FLOAT_TYPES, "StatelessRandomNormalV2"),
        "from-a-seed": op("StatelessRandomNormal", shape=[999], seed=SEED, modes=DIRECT),
        "truncated-floats": make_multi_dtype_case(
            FLOAT_TYPES, "StatelessTruncatedNormalV2", (33, 7), modes=DIRECT
        ),
        "truncated-from-a-seed": op("StatelessTruncatedNormal", shape=[999], seed=SEED),
        "truncated-empty": op("StatelessTruncatedNormal", shape=[0], seed=SEED, modes=DIRECT),
    }
)

# Wide, narrow, in the upper tail, in the lower tail, narrow in a tail, and a bounded tail.
BOUNDS = np.float32([[-4, 0, 3, -INF, -3.1, 2], [5, 1, INF, -2, -3, 6]])

test_parameterized_truncated_normal = table(
    {
        "every-proposal": make_truncated_normal_case(
            [21, 6], np.float32(0.5), np.float32(1.5), *BOUNDS, modes=DIRECT
        ),
        "every-proposal-in-float64": make_truncated_normal_case(
            [21, 6], np.float64(0.5), np.float64(1.5), *np.float64(BOUNDS), modes=DIRECT
        ),
        "parameters-broadcast": make_truncated_normal_case(
            [3, 2, 3], normal(2, 1), uniform(1, 2, 3), np.float32(-1), uniform(0, 3, 2, 3)
        ),
        "empty": make_truncated_normal_case([0], *np.float32([0, 1, -1, 1]), modes=DIRECT),
        "reversed-bounds": make_truncated_normal_case(
            [2], *np.float32([0, 1, 1, -1]), raises="invalid parameters"
        ),
        "nan-mean": make_truncated_normal_case(
            [2], *np.float32([NAN, 1, -1, 1]), raises="failed to accept"
        ),
    }
)

ALPHAS = np.float32([[0.2, 0.99, 1], [1.01, 3, 500]])

test_gamma = table(
    {
        "alpha-below-and-above-one": op(
            "StatelessRandomGammaV2", shape=[200, 2, 3], seed=SEED, alpha=ALPHAS
        ),
        "compacts-pending-outputs": op(
            "StatelessRandomGammaV3",
            shape=[3000, 2, 3],
            alpha=np.float64(ALPHAS),
            **KEYED,
            modes=DIRECT,
        ),
        "shape-ends-with-alpha": op(
            "StatelessRandomGammaV2", shape=[3, 2], seed=SEED, alpha=ALPHAS, raises="must end with"
        ),
        "gradient": op(
            "RandomGammaGrad", alpha=uniform(0.1, 9, 4), sample=uniform(0.1, 9, 3, 1), dtypes=FLOATS
        ),
    }
)

test_poisson_and_binomial = table(
    {
        "poisson": op(
            "StatelessRandomPoisson",
            shape=[99, 7],
            seed=SEED,
            lam=np.float32([-1, 0, 0.5, 9.9, 10, 70, 1e6]),
            dtype=tf.int64,
        ),
        "poisson-of-integer-rates": op(
            "StatelessRandomPoisson",
            shape=[9, 2],
            seed=SEED,
            lam=np.int32([3, 30]),
            dtype=tf.float16,
            compare=assert_arrays_identical,
            modes=DIRECT,
        ),
        "binomial": make_binomial_case(
            [40, 4, 6],
            np.float32([[0], [7], [30], [5000]]),
            np.float32([0, 0.001, 0.4, 0.5, 0.9, 1]),
            tf.int32,
        ),
        "binomial-of-nan-and-out-of-range": make_binomial_case(
            [2, 3], np.float64([[-1], [4]]), np.float64([NAN, -1, 2]), tf.float64, modes=DIRECT
        ),
    }
)

test_multinomial_and_shuffle = table(
    {
        "multinomial-by-linear-search": make_multinomial_case(normal(3, 5), 3, dtypes=FLOATS),
        "multinomial-by-binary-search": make_multinomial_case(
            normal(3, 5), 41, output_dtype=tf.int32
        ),
        "multinomial-skips-non-finite-logits": make_multinomial_case(
            np.float32([[-INF, 900, NAN, 901, INF], [-INF] * 5]), 8, modes=DIRECT
        ),
        "multinomial-with-zero-samples": make_multinomial_case(normal(2, 3), 0, modes=DIRECT),
        "multinomial-needs-a-class": make_multinomial_case(
            normal(2, 0), 1, raises="logits\\.shape"
        ),
        "multinomial-needs-a-matrix": make_multinomial_case(normal(3), 1, raises="matrix"),
        "shuffle-rows": op("StatelessShuffle", value=normal(9, 2), **KEYED, dtypes=ALL[::5]),
        "shuffle-one": op("StatelessShuffle", value=normal(1), **KEYED, modes=DIRECT),
        "shuffle-scalar": op("StatelessShuffle", value=normal(), **KEYED, modes=DIRECT),
    }
)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_shuffle_is_the_same_for_every_backend(backend):
    def shuffle_rows(value):
        return raw.StatelessShuffle(value=value, **KEYED)

    value = np.arange(3000, dtype=np.int32)
    converted = graphlax.convert(shuffle_rows).with_options(backend=backend)
    np.testing.assert_array_equal(converted(value), shuffle_rows(value))


def test_threefry_raises_unsupported_op_error():
    draw_samples = graphlax.convert(
        lambda: raw.StatelessRandomUniformV2(shape=[1], **KEYED | {"alg": 2})
    )
    with pytest.raises(graphlax.UnsupportedOpError, match="ThreeFry"):
        draw_samples()


def test_nan_parameters_produce_nan_samples():
    def draw_samples(x):
        gamma = raw.StatelessRandomGammaV2(shape=[1], seed=SEED, alpha=x)
        return gamma, raw.StatelessRandomPoisson(shape=[1], seed=SEED, lam=x, dtype=tf.float32)

    assert np.isnan(graphlax.convert(draw_samples)(np.float32(NAN))).all()
