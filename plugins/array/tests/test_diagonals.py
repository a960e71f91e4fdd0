import numpy as np
import tensorflow as tf

from graphlax.testing import ALL, NUMBERS, Case, normal, op, table

X = normal(2, 3, 5)
PADDING_VALUE = np.float32(9)
DIRECT = ["direct"]
BANDS = [
    (-2, "LEFT_LEFT"),
    (3, "RIGHT_RIGHT"),
    ((-2, 4), "RIGHT_LEFT"),
    ((-1, 3), "LEFT_RIGHT"),
    ((2, 4), "RIGHT_RIGHT"),
    ((-2, -1), "LEFT_LEFT"),
]


def transform_bands(x):
    results = []
    for k, align in BANDS:
        packed = tf.linalg.diag_part(x, k=k, align=align, padding_value=9.0)
        results += [packed, tf.linalg.set_diag(x, -packed, k=k, align=align)]
        results.append(tf.linalg.diag(packed, k=k, align=align))
    return results


def transform_empty_matrices(x):
    packed = tf.linalg.diag_part(x)
    return packed, tf.linalg.diag(packed), tf.linalg.set_diag(x, packed)


def make_matrix_diag_case(name, **options):
    defaults = {"k": [-1, 1], "num_rows": -1, "num_cols": 7, "padding_value": PADDING_VALUE}
    return op(name, diagonal=X, **{**defaults, **options})


CASES = {
    "diag": op("Diag", diagonal=normal(2, 3), dtypes=NUMBERS),
    "diag-part": op("DiagPart", input=normal(2, 3, 2, 3), dtypes=NUMBERS),
    "diag-part-not-square": op("DiagPart", input=normal(2, 3), raises="shape"),
    "matrix-diag": op("MatrixDiag", diagonal=X, dtypes=ALL),
    "matrix-diag-v2": make_matrix_diag_case("MatrixDiagV2", modes=DIRECT),
    "matrix-diag-v3": make_matrix_diag_case("MatrixDiagV3"),
    "matrix-diag-too-large": make_matrix_diag_case(
        "MatrixDiagV3", num_rows=7, raises="got num_rows=7"
    ),
    "matrix-diag-part": op("MatrixDiagPart", input=X, dtypes=ALL),
    "matrix-diag-part-v2": op(
        "MatrixDiagPartV2", input=X, k=[-2, 3], padding_value=PADDING_VALUE, modes=DIRECT
    ),
    "matrix-diag-part-v3": op("MatrixDiagPartV3", input=X, k=[-1, 3], padding_value=PADDING_VALUE),
    "matrix-diag-part-out-of-range": op(
        "MatrixDiagPartV3", input=X, k=5, padding_value=PADDING_VALUE, raises="k must be in"
    ),
    "set-diag": op("MatrixSetDiag", input=X, diagonal=normal(2, 3), dtypes=ALL),
    "set-diag-v2": op("MatrixSetDiagV2", input=X, diagonal=normal(2, 2), k=-1, modes=DIRECT),
    "set-diag-v3": op("MatrixSetDiagV3", input=X, diagonal=normal(2, 2, 3), k=[-1, 0]),
    "set-diag-wrong-length": op("MatrixSetDiag", input=X, diagonal=normal(2, 5), raises="shape"),
    "every-band": Case(transform_bands, X, modes=DIRECT),
    "empty-matrices": Case(transform_empty_matrices, X[:, :0], modes=DIRECT),
    "band-part": op("MatrixBandPart", input=X, num_lower=-1, num_upper=1, dtypes=ALL),
    "band-part-at-run-time": op(
        "MatrixBandPart", input=X, num_lower=np.int64(1), num_upper=np.int64(-1), modes=["jit"]
    ),
    "band-part-too-wide": op(
        "MatrixBandPart", input=X, num_lower=np.int32(4), num_upper=0, raises="num_lower"
    ),
}
test_matches_tensorflow = table(CASES)
