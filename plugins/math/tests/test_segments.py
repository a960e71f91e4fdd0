import numpy as np
import tensorflow as tf

from graphlax.testing import FLOATS, NUMBERS, REALS, Case, const, normal, op, table

f32, i32, i64 = np.float32, np.int32, np.int64
raw, nan, inf = tf.raw_ops, np.nan, np.inf
DIRECT = ["direct"]
DATA = 3 * normal(5, 2)
SORTED_IDS, UNSORTED_IDS = i32([1, 1, 3, 3, 4]), i32([3, -1, 0, 3, 1])
EDGE_VALUES = f32([nan, 1, 1, nan, -inf, inf])
ARITHMETIC, EXTREMES = ["Sum", "Prod"], ["Max", "Min"]


def make_unsorted_case(names, data, ids, **options):
    ops = [getattr(raw, f"UnsortedSegment{name}") for name in names]
    return Case(
        lambda x, ids: [f(data=x, segment_ids=ids, num_segments=5) for f in ops],
        data,
        ids,
        **options,
    )


@tf.function(jit_compile=True)
def reduce_segments_v2(data, ids):
    """Apply the Segment*V2 ops, which have a CPU kernel only in TensorFlow's XLA bridge."""
    ops = raw.SegmentSumV2, raw.SegmentProdV2, raw.SegmentMaxV2, raw.SegmentMinV2
    return [f(data=data, segment_ids=ids, num_segments=6) for f in ops]


test_unsorted = table(
    {
        "arithmetic": make_unsorted_case(ARITHMETIC, DATA, UNSORTED_IDS, dtypes=NUMBERS),
        "extremes": make_unsorted_case(
            EXTREMES, DATA, UNSORTED_IDS, dtypes=REALS, compare=np.testing.assert_allclose
        ),
        "ids-of-rank-two": make_unsorted_case(
            ["Sum"], normal(2, 2, 3), i64([[0, 4], [4, 2]]), modes=DIRECT
        ),
        "scalar-id": make_unsorted_case(["Sum"], DATA, i32(2), modes=DIRECT),
        "no-rows": make_unsorted_case(ARITHMETIC + EXTREMES, normal(0, 2), i32([]), modes=DIRECT),
        "edge-values": make_unsorted_case(
            EXTREMES, EDGE_VALUES, i32([0, 0, 1, 1, 2, 3]), modes=DIRECT
        ),
        "zeros-and-ties": make_unsorted_case(
            ["Prod", "Max"], f32([0, 2, 2, 0, 0, 5]), i32([0, 0, 0, 1, 1, 1]), modes=["grad"]
        ),
        "ties-with-the-initial-value": make_unsorted_case(
            ["Max"], f32([np.finfo(f32).min] * 2), i32([0, 1]), modes=["grad"]
        ),
        "id-too-large": make_unsorted_case(
            ["Sum"], DATA, i32([0, 5, 0, 0, 0]), raises=r"ids\[1\] = 5"
        ),
        "too-few-ids": op(
            "UnsortedSegmentSum",
            data=DATA,
            segment_ids=i32([0]),
            num_segments=1,
            raises="start with",
        ),
        "sorted-with-a-count": Case(reduce_segments_v2, DATA, SORTED_IDS, modes=["direct", "vmap"]),
    }
)


def make_sorted_case(ids, names, data, **options):
    ops = [getattr(raw, f"Segment{name}") for name in names]
    return Case(lambda x: [f(data=x, segment_ids=ids) for f in ops], data, **options)


test_sorted = table(
    {
        "arithmetic": make_sorted_case(SORTED_IDS, [*ARITHMETIC, "Mean"], DATA, dtypes=NUMBERS),
        "extremes": make_sorted_case(SORTED_IDS, EXTREMES, DATA, dtypes=REALS),
        "edge-values": make_sorted_case([0, 0, 1, 1, 2, 3], EXTREMES, EDGE_VALUES, modes=DIRECT),
        "no-rows": make_sorted_case(i32([]), ["Mean", "Max"], normal(0, 2), modes=DIRECT),
        "ids-known-at-run-time": op("SegmentSum", data=DATA, segment_ids=SORTED_IDS, modes=DIRECT),
        "ids-decrease": op(
            "SegmentSum", data=DATA, segment_ids=SORTED_IDS[::-1], raises="increasing"
        ),
        "id-negative": op("SegmentMax", data=DATA, segment_ids=SORTED_IDS - 2, raises=">= 0"),
        "too-few-ids": op("SegmentSum", data=DATA, segment_ids=i32([0]), raises="same size"),
    }
)

ROW_INDICES = i32([4, 0, 4, 2, 0])


def make_sparse_case(suffix, input_name="data", indices=ROW_INDICES, inputs=(), **options):
    ops = [getattr(raw, f"SparseSegment{name}{suffix}") for name in ("Sum", "Mean", "SqrtN")]

    def reduce_rows(x, indices):
        return [
            f(**{input_name: x}, indices=indices, segment_ids=SORTED_IDS, **dict(inputs))
            for f in ops
        ]

    return Case(reduce_rows, DATA, indices, **options)


test_sparse = table(
    {
        "count-inferred-from-ids": make_sparse_case("", dtypes=FLOATS),
        "with-a-count": make_sparse_case("WithNumSegments", inputs={"num_segments": 7}),
        "count-too-small": make_sparse_case(
            "WithNumSegments", inputs={"num_segments": 4}, raises="< num_"
        ),
        "index-out-of-range": make_sparse_case(
            "", indices=ROW_INDICES + 1, raises=r"indices\[0\] = 5"
        ),
        "gradient": make_sparse_case("Grad", "grad", inputs={"output_dim0": 6}, dtypes=FLOATS),
        "gradient-of-a-missing-row": make_sparse_case(
            "Grad", "grad", inputs={"output_dim0": 4}, raises=True
        ),
        "gradient-by-row": make_sparse_case(
            "GradV2", "grad", inputs={"dense_output_dim0": 6}, modes=DIRECT
        ),
    }
)

VALUES, NO_WEIGHTS = i32([[1, 5, 1], [0, 2, 3]]), const(f32([]))
SPARSE_VALUES = {"indices": i64([[0, 0], [0, 2], [2, 1]]), "dense_shape": [3, 3], "size": 3}

test_binning = table(
    {
        "bucketize": op("Bucketize", input=f32([0, 1, 2, 3]), boundaries=[1, 2, 2], dtypes=REALS),
        "bucketize-edges": op("Bucketize", input=EDGE_VALUES, boundaries=[0, 1], modes=DIRECT),
        "many-boundaries": op("Bucketize", input=9 * DATA, boundaries=list(range(-20, 20))),
        "no-boundaries": op("Bucketize", input=DATA, boundaries=[], modes=DIRECT),
        "unsorted-boundaries": op("Bucketize", input=DATA, boundaries=[2, 1], raises="sorted"),
        "histogram": op(
            "HistogramFixedWidth", values=DATA, value_range=f32([1, 4]), nbins=3, dtypes=REALS
        ),
        "histogram-of-nan": op(
            "HistogramFixedWidth",
            values=EDGE_VALUES,
            value_range=f32([0, 4]),
            nbins=3,
            raises="NaN",
        ),
        "histogram-bin-edges": op(
            "HistogramFixedWidth",
            values=np.arange(0, 1, 0.01),
            value_range=np.float64([0.1, 0.9]),
            nbins=40,
            modes=DIRECT,
        ),
        "histogram-infinite-range": op(
            "HistogramFixedWidth", values=DATA, value_range=f32([0, inf]), nbins=3, raises="finite"
        ),
        "histogram-range-is-reversed": op(
            "HistogramFixedWidth", values=DATA, value_range=f32([4, 0]), nbins=3, raises="range"
        ),
        "bincount": op("Bincount", weights=3 * normal(2, 3), arr=VALUES, size=3, dtypes=NUMBERS),
        "bincount-sized-at-run-time": op(
            "Bincount", arr=VALUES, size=i32(7), weights=NO_WEIGHTS, modes=DIRECT
        ),
        "bincount-negative": op("Bincount", arr=-VALUES, size=3, weights=NO_WEIGHTS, raises="neg"),
        "dense-by-row": op("DenseBincount", input=VALUES, size=3, weights=normal(2, 3)),
        "dense-binary": op(
            "DenseBincount",
            input=VALUES[0],
            size=3,
            weights=NO_WEIGHTS,
            binary_output=True,
            modes=DIRECT,
        ),
        "sparse": op("SparseBincount", **SPARSE_VALUES, values=VALUES[0], weights=normal(3)),
        "ragged-flattens-weights-and-accepts-decreasing-splits": op(
            "RaggedBincount",
            splits=i64([0, 4, 1, 6]),
            values=VALUES.ravel(),
            size=3,
            weights=normal(2, 4),
            modes=DIRECT,
        ),
        "bincount-too-many-weights": op(
            "Bincount", arr=VALUES, size=3, weights=normal(7), raises="weights"
        ),
        "ragged": op(
            "RaggedBincount", splits=i64([0, 0, 2, 3]), values=VALUES[0], size=3, weights=NO_WEIGHTS
        ),
    }
)
