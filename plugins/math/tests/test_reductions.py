import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from graphlax.testing import FLOATS, NUMBERS, REALS, Case, normal, op, table

f32, i32 = np.float32, np.int32
raw, nan, inf = tf.raw_ops, np.nan, np.inf
DIRECT = ["direct"]
X = 2 * normal(2, 3, 4)
ARITHMETIC = [raw.Sum, raw.Mean, raw.Prod, raw.EuclideanNorm]
EXTREMES = [raw.Max, raw.Min]


def make_reduction_case(ops, x, axis, keep_dims=False, **options):
    return Case(lambda x: [f(input=x, axis=axis, keep_dims=keep_dims) for f in ops], x, **options)


test_reductions = table(
    {
        "arithmetic": make_reduction_case(ARITHMETIC, X, -2, dtypes=NUMBERS),
        "extremes": make_reduction_case(EXTREMES, X, [2, 0], keep_dims=True, dtypes=REALS),
        "logical": make_reduction_case([raw.All, raw.Any], X > 0, 0),
        "no-axes": make_reduction_case(ARITHMETIC + EXTREMES, X, i32([]), modes=DIRECT),
        "empty-floats": make_reduction_case(ARITHMETIC + EXTREMES, normal(0, 2), 0, modes=DIRECT),
        "empty-integers": make_reduction_case(ARITHMETIC + EXTREMES, i32([]), 0, modes=DIRECT),
        "extremes-keep-nan": make_reduction_case(
            EXTREMES, f32([[1, nan, 2], [inf, 0, -inf]]), 1, modes=DIRECT
        ),
        "ties-share-the-gradient": make_reduction_case(
            EXTREMES, f32([1, 3, 3, 1, 1]), 0, modes=["grad"]
        ),
        "product-with-zeros": make_reduction_case(
            [raw.Prod], f32([[0, 2, 3], [0, 0, 4]]), 1, modes=["grad"]
        ),
        "zero-norm-has-zero-gradient": make_reduction_case(
            [raw.EuclideanNorm], f32([[0, 1], [0, 1]]), 0, modes=["grad"]
        ),
        "mean-does-not-overflow": op("Mean", input=i32([2**31 - 1] * 3), axis=0, modes=DIRECT),
        "bfloat16-accumulates-in-float32": op(
            "Sum", input=np.ones((3000, 2), jnp.bfloat16), axis=0, modes=DIRECT
        ),
        "axis-known-at-run-time": op("Sum", input=X, axis=i32([1]), modes=DIRECT),
        "axis-out-of-range": op("Sum", input=X, axis=3, raises="reduction_indices must be in"),
        "duplicate-axis": op("Max", input=X, axis=[2, -1], raises="duplicate"),
    }
)


def make_arg_reduction_case(x, axis, dtype=tf.int64, **options):
    ops = raw.ArgMax, raw.ArgMin
    return Case(
        lambda x: [f(input=x, dimension=axis, output_type=dtype) for f in ops], x, **options
    )


EDGE_ROWS = f32([[nan, 1, 2], [2, nan, 1], [nan, nan, nan], [nan, -inf, inf], [3, 3, 3]])

test_arg_reductions = table(
    {
        "every-dtype": make_arg_reduction_case(X, -2, dtypes=[*REALS, np.bool_]),
        "first-extreme-ignores-nan": make_arg_reduction_case(EDGE_ROWS, 1, tf.int32, modes=DIRECT),
        "first-extreme-in-one-row": make_arg_reduction_case(EDGE_ROWS[1], 0, modes=DIRECT),
        "first-extreme-in-long-columns": make_arg_reduction_case(
            np.tile(EDGE_ROWS.T, [30, 1]), 0, modes=DIRECT
        ),
        "first-extreme-in-long-rows": make_arg_reduction_case(
            np.tile(EDGE_ROWS, 300), 1, modes=DIRECT
        ),
        "rows-of-many-blocks": make_arg_reduction_case(normal(2, 3, 1001), -1),
        "no-rows": make_arg_reduction_case(normal(0, 3), 1, modes=DIRECT),
        "empty-axis": op("ArgMax", input=normal(0, 3), dimension=0, raises="must be positive"),
        "axis-out-of-range": op("ArgMin", input=X, dimension=-4, raises="in the range"),
        "axis-is-a-vector": op("ArgMax", input=X, dimension=i32([0]), raises="scalar"),
    }
)


def make_scan_case(function, x, axis, **options):
    flags = [(False, False), (False, True), (True, False), (True, True)]
    return Case(
        lambda x: [function(x=x, axis=axis, exclusive=e, reverse=r) for e, r in flags], x, **options
    )


test_scans = table(
    {
        "sum": make_scan_case(raw.Cumsum, X, -1),
        "product": make_scan_case(raw.Cumprod, X, 1),
        "logsumexp": make_scan_case(raw.CumulativeLogsumexp, X, 0),
        "sum-dtypes": op("Cumsum", x=X, axis=1, exclusive=True, dtypes=NUMBERS, modes=[]),
        "product-dtypes": op("Cumprod", x=X, axis=0, dtypes=NUMBERS, modes=[]),
        "logsumexp-dtypes": op("CumulativeLogsumexp", x=X, axis=0, dtypes=FLOATS, modes=[]),
        "long-sums-round-in-order": make_scan_case(
            raw.Cumsum,
            normal(300).astype(jnp.bfloat16),
            0,
            modes=DIRECT,
            compare=np.testing.assert_equal,
        ),
        "long-product": op("Cumprod", x=1 + normal(2, 70) / 9, axis=1),
        "long-logsumexp": op(
            "CumulativeLogsumexp", x=normal(70), axis=0, exclusive=True, modes=DIRECT
        ),
        "empty": make_scan_case(raw.Cumsum, normal(2, 0), 1, modes=DIRECT),
        "infinities": make_scan_case(
            raw.CumulativeLogsumexp, f32([-inf, -inf, 1, 900]), 0, modes=DIRECT
        ),
        "axis-out-of-range": op("Cumsum", x=X, axis=3, raises="in the range"),
    }
)
