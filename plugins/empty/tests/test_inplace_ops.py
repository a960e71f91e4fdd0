import numpy as np
import tensorflow as tf

from graphlax.testing import ALL, NUMBERS, Case, normal, op, table

i32 = np.int32
DIRECT = ["direct"]
ROWS = 3 * normal(3, 2)


def create_empty_tensors(shape, dtypes):
    return [tf.raw_ops.Empty(shape=shape, dtype=dtype, init=True) for dtype in dtypes]


def assert_zeros_like(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert not actual.any()


SUPPORTED_DTYPES = [
    "float16",
    "float32",
    "float64",
    "uint8",
    "int32",
    "int64",
    "bool",
    "complex64",
]

test_empty_matches_tensorflow = table(
    {
        "every-dtype": Case(lambda: create_empty_tensors([2, 3], SUPPORTED_DTYPES)),
        "scalar": op("Empty", shape=i32([]), dtype=tf.int64, init=True, modes=DIRECT),
        "no-elements": op("Empty", shape=i32([0, 4]), dtype=tf.bool, init=True, modes=DIRECT),
        "uninitialised": op(
            "Empty", shape=[2], dtype=tf.float32, modes=DIRECT, compare=assert_zeros_like
        ),
        "negative-size": op("Empty", shape=i32([-1]), dtype=tf.float32, raises="negative"),
        "not-a-vector": op("Empty", shape=i32(2), dtype=tf.float32, raises="vector"),
    }
)

test_row_updates_match_tensorflow = table(
    {
        "update-single-row": op("InplaceUpdate", x=ROWS, i=i32([1]), v=normal(1, 2), dtypes=ALL),
        "last-update-wins": op("InplaceUpdate", x=ROWS, i=i32([1, -1, 4]), v=-ROWS),
        "add-repeated-indices": op(
            "InplaceAdd", x=ROWS, i=i32([0, 2, 0]), v=ROWS[::-1], dtypes=NUMBERS
        ),
        "subtract-single-row": op("InplaceSub", x=ROWS, i=i32([-4]), v=normal(1, 2)),
        "subtract-repeated-indices": op(
            "InplaceSub", x=ROWS, i=i32([2, 2]), v=normal(2, 2), modes=DIRECT
        ),
        "no-updates": op("InplaceAdd", x=ROWS, i=i32([]), v=normal(0, 2), modes=DIRECT),
        "row-shape-mismatch": op(
            "InplaceUpdate", x=ROWS, i=i32([0]), v=normal(1, 3), raises="v.shape must equal"
        ),
        "parallel-concat": Case(
            lambda a, b: tf.raw_ops.ParallelConcat(values=[a, b], shape=[2, 2]), ROWS[:1], ROWS[2:]
        ),
    }
)
