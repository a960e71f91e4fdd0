import numpy as np
import tensorflow as tf

from graphlax.testing import integers, normal, op, table

DIRECT = ["direct"]
CASES = {
    "rows": op("IsotonicRegression", input=normal(6, 9), shapes=[(2, 3, 4)]),
    "equal-means-are-not-merged": op(
        "IsotonicRegression", input=integers(0, 3, 9, 12), output_dtype=tf.float64, modes=DIRECT
    ),
    "one-pool": op("IsotonicRegression", input=np.arange(6, dtype=np.float32), modes=DIRECT),
    "no-rows": op("IsotonicRegression", input=normal(0, 3), modes=DIRECT),
}
test_matches_tensorflow = table(CASES)
