import numpy as np
import tensorflow as tf

from graphlax.testing import REALS, Case, op, table

f32, i32, i64 = np.float32, np.int32, np.int64
DIRECT = ["direct"]


def make_range_case(dtype, start, limit, delta, **options):
    start, limit, delta = map(dtype, (start, limit, delta))
    return op("Range", start=start, limit=limit, delta=delta, modes=DIRECT, **options)


test_range_matches_tensorflow = table(
    {
        "constants": op("Range", start=5, limit=-5, delta=-2),
        "every-dtype": make_range_case(i32, 1, 11, 3, dtypes=REALS),
        "descending": make_range_case(i64, 3, -3, -2),
        "empty": make_range_case(i32, 4, 4, -1),
        "fractional-step": make_range_case(f32, 1, 1.3, 0.1),
        "float32-error-does-not-accumulate": make_range_case(f32, 0.3, 1000, 0.1),
        "long-float16-range": make_range_case(np.float16, 0, 3000, 1.5),
        "span-overflows": make_range_case(i32, -2_000_000_000, 2_000_000_000, 1_500_000_000),
        "constant-span-overflows": Case(
            lambda: tf.raw_ops.Range(start=2**31 - 1, limit=-(2**31), delta=-(2**31)), modes=DIRECT
        ),
        "large-int64-bounds": make_range_case(i64, 2**62, 2**62 - 7, -3),
        "zero-step": make_range_case(i32, 0, 7, 0, raises="delta must be non-zero"),
        "wrong-direction": make_range_case(i32, 7, 0, 1, raises="start <= limit"),
        "nan-limit": make_range_case(f32, 0, np.nan, 1, raises=True),
        "infinite-limit": make_range_case(f32, 0, np.inf, 1, raises="must be finite"),
        "not-a-scalar": make_range_case(i32, [0, 1], 7, 1, raises="start must be a scalar"),
    }
)

test_linspace_matches_tensorflow = table(
    {
        "run-time-endpoints": op("LinSpace", start=f32(3), stop=f32(-2), num=7, dtypes=REALS),
        "one-point": op("LinSpace", start=f32(3), stop=f32(-2), num=1),
        "run-time-count": op("LinSpace", start=f32(0), stop=f32(1), num=i64(4), modes=DIRECT),
        "ends-exactly-at-stop": op(
            "LinSpace",
            start=f32(1e6),
            stop=f32(0.1),
            num=3,
            modes=DIRECT,
            compare=np.testing.assert_array_equal,
        ),
        "step-overflows": op("LinSpace", start=f32(-3e38), stop=f32(3e38), num=4, modes=DIRECT),
        "no-points": op(
            "LinSpace", start=f32(0), stop=f32(1), num=i32(0), raises="num must be positive"
        ),
        "not-a-scalar": op("LinSpace", start=f32([0, 1]), stop=f32(1), num=2, raises="scalar"),
    }
)
