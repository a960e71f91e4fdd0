import numpy as np

from graphlax.testing import op, table

f32, i32, i64 = np.float32, np.int32, np.int64
VALUES, NO_WEIGHTS = i64([[5, 1, 5], [0, 2**40, 1]]), i64([])
WEIGHTS = f32([[0.5, 2, -0.5], [1, 3, 4]])


def make_count_case(name, values, weights=NO_WEIGHTS, binary_output=False, **keywords):
    return op(
        f"{name}CountSparseOutput",
        values=values,
        weights=weights,
        binary_output=binary_output,
        modes=["direct"],
        **keywords,
    )


def make_sparse_case(indices, shape, **keywords):
    values = i32([3, 3, 1])[: len(indices)]
    return make_count_case(
        "Sparse", values, indices=i64(indices), dense_shape=i64(shape), **keywords
    )


test_count_matches_tensorflow = table(
    {
        "matrix": make_count_case("Dense", VALUES),
        "vector": make_count_case("Dense", i32([3, 1, 3]), minlength=9),
        "weights": make_count_case("Dense", VALUES, WEIGHTS, maxlength=6),
        "binary": make_count_case("Dense", VALUES, f32([]), True, minlength=9, maxlength=2),
        "maxlength-zero": make_count_case("Dense", VALUES, maxlength=0),
        "empty-vector": make_count_case("Dense", i64([])),
        "empty-rows": make_count_case("Dense", VALUES[:, :0]),
        "no-rows": make_count_case("Dense", VALUES[:0], raises="at least 1 row"),
        "negative": make_count_case("Dense", -VALUES, raises="non-negative"),
        "wrong-weights": make_count_case("Dense", VALUES, WEIGHTS[0], raises="weights must"),
        "rank-3": make_count_case("Dense", VALUES[None], raises="rank 1 or 2"),
        "ragged": make_count_case("Ragged", VALUES[0], WEIGHTS[0], splits=i64([0, 0, 3, 3])),
        "ragged-empty": make_count_case("Ragged", i64([]), splits=i64([0, 0]), minlength=2),
        "ragged-no-rows": make_count_case("Ragged", i64([]), splits=i64([0]), raises="splits"),
        "ragged-short": make_count_case("Ragged", VALUES[0], splits=i64([0, 2]), raises="splits"),
        "sparse-matrix": make_sparse_case([[2, 0], [2, 1], [0, 1]], [4, 2]),
        "sparse-vector": make_sparse_case([[0], [4]], [5], binary_output=True),
        "sparse-out-of-range": make_sparse_case([[4, 0]], [4, 2], raises="within dense_shape"),
    }
)
