import numpy as np
import tensorflow as tf

from graphlax.testing import FLOATS, Case, normal, op, table, uniform

LOGITS = 3 * normal(3, 5)
EXTREME = np.float32([[1e4, 0, -1e4], [-np.inf, 1, 2], [-np.inf] * 3, [np.nan, 0, 1]])
DENSE, SPARSE = "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"


def apply_softmax_and_log_softmax(x):
    return tf.nn.softmax(x), tf.nn.log_softmax(x)


CASES = {
    "softmax": op("Softmax", logits=normal(2, 3, 5), dtypes=FLOATS),
    "log-softmax": op("LogSoftmax", logits=LOGITS, dtypes=FLOATS),
    "extreme-logits": Case(apply_softmax_and_log_softmax, EXTREME, modes=["direct"]),
    "no-classes": Case(apply_softmax_and_log_softmax, normal(2, 0), modes=["direct"]),
    "scalar": op("Softmax", logits=normal(), raises="1 dimension"),
    "labels-need-not-sum-to-one": op(
        DENSE, features=LOGITS, labels=uniform(0, 1, 3, 5), dtypes=FLOATS
    ),
    "labels-broadcast": op(DENSE, features=LOGITS, labels=uniform(0, 1, 1, 5), modes=["direct"]),
    "sparse-labels": op(SPARSE, features=LOGITS, labels=np.int64([4, 0, 2]), dtypes=FLOATS),
    "sparse-masked-class": op(
        SPARSE, features=EXTREME[:2], labels=np.int32([2, 1]), modes=["direct"]
    ),
    "sparse-label-too-large": op(
        SPARSE, features=LOGITS, labels=np.int32([0, 5, 1]), raises=r"labels\[1\] = 5"
    ),
    "sparse-labels-too-few": op(SPARSE, features=LOGITS, labels=np.int32([0]), raises=True),
    "l2-loss": op("L2Loss", t=LOGITS, dtypes=[np.float16, np.float64]),
}
test_matches_tensorflow = table(CASES)
