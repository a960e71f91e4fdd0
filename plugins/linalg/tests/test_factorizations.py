import numpy as np

from graphlax.testing import assert_same, normal, op, table

DIRECT, EXTRA_DTYPES = ["direct"], [np.complex128]
SIZES = {"small": 4, "large": 12}
SINGULAR = np.float32([[1, 2, 3], [2, 4, 6], [1, 0, 1]])


def make_diagonally_dominant_matrices(size):
    """Return non-symmetric matrices whose lower triangles define positive definite matrices."""
    return normal(2, size, size) + np.float32(2 * size * np.eye(size))


def assert_same_lower_triangle(actual, expected):
    """Compare with the lower triangle. TensorFlow leaves the upper one uninitialized on failure."""
    assert_same(actual, np.tril(expected))


CASES = {
    "cholesky-1x1": op("Cholesky", input=np.float32([[4]]), modes=DIRECT),
    "cholesky-empty": op("Cholesky", input=normal(0, 0), modes=DIRECT),
    "cholesky-not-square": op("Cholesky", input=normal(2, 3), raises="square"),
    "cholesky-grad": op(
        "CholeskyGrad",
        l=make_diagonally_dominant_matrices(4),
        grad=normal(2, 4, 4),
        dtypes=[np.float64],
    ),
    "lu-int64-permutation": op("Lu", input=normal(3, 3), output_idx_type=np.int64, modes=DIRECT),
    "lu-empty": op("Lu", input=normal(2, 0, 0), modes=DIRECT),
    "lu-singular": op("Lu", input=SINGULAR, raises="not invertible"),
    "qr-tall": op("Qr", input=normal(2, 5, 3), dtypes=(np.float16, *EXTRA_DTYPES)),
    "qr-wide": op("Qr", input=normal(3, 5), full_matrices=True, modes=["direct", "grad"]),
    "qr-full": op("Qr", input=normal(5, 3), full_matrices=True, modes=DIRECT),
    "qr-empty": op("Qr", input=normal(2, 0), full_matrices=True, modes=DIRECT),
    "determinant-singular-has-a-gradient": op(
        "MatrixDeterminant", input=SINGULAR, modes=["direct", "grad"]
    ),
    "determinant-avoids-overflow": op(
        "MatrixDeterminant", input=np.diag(np.float32([1e30, 1e30, 1e-30, 1e-30])), modes=DIRECT
    ),
    "determinant-empty": op("MatrixDeterminant", input=normal(2, 0, 0), modes=DIRECT),
    "log-determinant-zero": op("LogMatrixDeterminant", input=normal(3, 3) * 0, modes=DIRECT),
}
for label, size in SIZES.items():
    square = normal(2, size, size)
    CASES |= {
        f"cholesky-{label}": op(
            "Cholesky", input=make_diagonally_dominant_matrices(size), dtypes=EXTRA_DTYPES
        ),
        f"cholesky-indefinite-is-nan-{label}": op(
            "Cholesky",
            input=np.stack([np.eye(size), np.diag(np.arange(size)[::-1])]),
            compare=assert_same_lower_triangle,
            modes=DIRECT,
        ),
        f"lu-{label}": op("Lu", input=square, dtypes=EXTRA_DTYPES),
        f"determinant-{label}": op(
            "MatrixDeterminant", input=square, dtypes=EXTRA_DTYPES, tolerance=1e-4
        ),
        f"log-determinant-{label}": op("LogMatrixDeterminant", input=square, dtypes=EXTRA_DTYPES),
    }
test_matches_tensorflow = table(CASES)
