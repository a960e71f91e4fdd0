import numpy as np
import tensorflow as tf

from graphlax.testing import REALS, Case, integers, normal, op, table

TIES = integers(-9, 9, 2, 3, 40).astype(np.float32)
SPECIAL_VALUES = np.float32([-0.0, 0, -np.inf, -0.0, np.inf, -1] + [-5] * 40)
INT32_EXTREMES = np.int32([-(2**31), 2**31 - 1, 2**31 - 2, -1, 0, 1, 2] + [1 - 2**31] * 60)
PREDICTIONS = np.float32([[1, 3, 3, 0], [1, 3, 3, 0], [1, np.nan, 0, 0], [4, 3, 2, 1], [0] * 4])
TARGETS = np.int32([2, 0, 0, 4, 3])
DIRECT = {"modes": ["direct"]}


def compute_top_5_and_full_sort(x):
    return tf.math.top_k(x, 5), tf.math.top_k(x, x.shape[-1])


CASES = {
    "small-k-ties-by-index": op("TopKV2", input=TIES, k=3, dtypes=REALS),
    "large-k-ties-by-index": op("TopKV2", input=TIES, k=40, dtypes=REALS),
    "zeros-tie-and-infinities": Case(compute_top_5_and_full_sort, SPECIAL_VALUES, **DIRECT),
    "extreme-int32": Case(compute_top_5_and_full_sort, INT32_EXTREMES, **DIRECT),
    "extreme-uint32": Case(compute_top_5_and_full_sort, INT32_EXTREMES.view(np.uint32), **DIRECT),
    "index-type": op("TopKV2", input=TIES, k=np.int64(2), index_type=tf.int64, **DIRECT),
    "index-type-too-narrow": op(
        "TopKV2", input=normal(2**15), k=1, index_type=tf.int16, raises="int16"
    ),
    "k-is-zero": op("TopKV2", input=TIES, k=0, **DIRECT),
    "no-rows": op("TopKV2", input=normal(0, 40), k=2, **DIRECT),
    "k-too-large": op("TopKV2", input=TIES, k=41, raises="must be >= k="),
    "approximate": op("ApproxTopK", input=normal(3, 20), k=2),
    "in-top-k": op("InTopK", predictions=PREDICTIONS, targets=TARGETS, k=2, **DIRECT),
    "in-top-k-v2": op("InTopKV2", predictions=PREDICTIONS, targets=TARGETS, k=np.int32(1)),
    "nth-splits-gradient-among-ties": op(
        "NthElement", input=TIES, n=np.int32(7), dtypes=["u1", "i4"]
    ),
    "nth-largest": op("NthElement", input=TIES, n=2, reverse=True, **DIRECT),
    "nth-too-large": op("NthElement", input=TIES, n=np.int32(40), raises="n = 40"),
}
test_matches_tensorflow = table(CASES)
