import jax
import numpy as np
import tensorflow as tf

import graphlax
from graphlax.testing import Case, integers, op, table

TIES = integers(-3, 4, 2, 11, 14, 2).astype(np.float32)
RATIO = [1, 1.7, 2.6, 1]
SEEDED = {"pooling_ratio": RATIO, "deterministic": True, "seed": 5, "seed2": -7}


def compute_pool_and_gradients(x):
    pooled = [
        tf.raw_ops.FractionalMaxPool(value=x, pseudo_random=True, overlapping=True, **SEEDED),
        tf.raw_ops.FractionalAvgPool(value=x, **SEEDED),
    ]
    return pooled, [tf.gradients(y, x, y) for y, _, _ in pooled]


CASES = {
    "max-of-shuffled-cells": op("FractionalMaxPool", value=TIES, **SEEDED),
    "average-of-even-overlapping-cells": op(
        "FractionalAvgPool",
        value=TIES,
        pseudo_random=True,
        overlapping=True,
        dtypes=["i4"],
        **SEEDED,
    ),
    "gradient-ops": Case(compute_pool_and_gradients, TIES, modes=["direct"]),
    "gradient-of-uneven-cells": op(
        "FractionalAvgPoolGrad",
        orig_input_tensor_shape=[2, 11, 14, 2],
        out_backprop=TIES[:, :2, :2],
        row_pooling_sequence=np.int64([0, 1, 11]),
        col_pooling_sequence=np.int64([0, 12, 14]),
        modes=["direct"],
    ),
    "ratio-too-large": op(
        "FractionalMaxPool", value=TIES, pooling_ratio=[1, 12, 1, 1], raises=True
    ),
    "seed-requires-deterministic": op(
        "FractionalMaxPool", value=TIES, pooling_ratio=RATIO, seed=1, raises="must be 0"
    ),
}
test_matches_tensorflow = table(CASES)


def test_unseeded_cells_depend_on_the_rng_key():
    pool = graphlax.convert(lambda x: tf.nn.fractional_max_pool(x, RATIO)[2])
    keys = jax.random.split(jax.random.key(0), 20)
    sizes = np.diff(jax.vmap(lambda key: pool.apply({}, TIES, rng=key)[0])(keys))
    assert (np.sort(sizes) == [2, 3, 3, 3, 3]).all()
    assert len(np.unique(sizes, axis=0)) > 1
