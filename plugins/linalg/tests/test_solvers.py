import functools

import numpy as np

from graphlax.testing import COMPLEX, const, normal, op, table

DIRECT, EXTRA_DTYPES = ["direct"], (np.float64, *COMPLEX)
# One size on each side of the limit above which the CPU lowering calls LAPACK.
SIZES = {"small": 4, "large": 12}
SINGULAR = np.float32([[1, 2], [2, 4]])
NEEDS_PIVOTING = np.float32([[0, 1, 2], [1e-9, 0, 1], [3, 1, 0]])


def make_system(size):
    return {
        "matrix": normal(2, size, size) + np.float32(4 * np.eye(size)),
        "rhs": normal(2, size, 3),
    }


make_least_squares_case = functools.partial(
    op, "MatrixSolveLs", l2_regularizer=const(0.25), tolerance=1e-4
)

CASES = {
    "solve-pivots": op("MatrixSolve", matrix=NEEDS_PIVOTING, rhs=normal(3, 1)),
    "solve-singular": op("MatrixSolve", matrix=SINGULAR, rhs=normal(2, 1), raises="not invertible"),
    "solve-duplicate-rows": op(
        "MatrixSolve", matrix=np.float32([[0.1, 0.3]] * 2), rhs=normal(2, 1), raises=True
    ),
    "solve-propagates-nan": op(
        "MatrixSolve", matrix=np.float32([[1, 2], [np.nan, 1]]), rhs=normal(2, 1), modes=DIRECT
    ),
    "solve-leading-nan": op("MatrixSolve", matrix=SINGULAR * np.nan, rhs=normal(2, 1), raises=True),
    "solve-empty-rhs-does-not-raise": op(
        "MatrixSolve", matrix=SINGULAR, rhs=normal(2, 0), modes=DIRECT
    ),
    "solve-does-not-broadcast": op(
        "MatrixSolve", matrix=normal(1, 2, 2), rhs=normal(3, 2, 1), raises="batch dimensions"
    ),
    "solve-not-square": op("MatrixSolve", matrix=normal(2, 3), rhs=normal(2, 1), raises="square"),
    "solve-row-count-mismatch": op(
        "MatrixSolve", matrix=normal(2, 2), rhs=normal(3, 1), raises="rows"
    ),
    "inverse-float16": op("MatrixInverse", input=np.float16([[2, 1], [1, 3]]), modes=DIRECT),
    "inverse-1x1": op("MatrixInverse", input=normal(3, 1, 1), modes=DIRECT),
    "inverse-empty": op("MatrixInverse", input=normal(2, 0, 0), modes=DIRECT),
    "inverse-singular-small": op("MatrixInverse", input=SINGULAR, raises="not invertible"),
    "inverse-singular-large": op("MatrixInverse", input=np.diag(np.arange(12.0)), raises=True),
    "inverse-of-a-vector": op("MatrixInverse", input=normal(2), raises="rank >= 2"),
    "triangular-broadcasts": op(
        "MatrixTriangularSolve",
        matrix=make_system(4)["matrix"],
        rhs=normal(3, 1, 4, 1),
        modes=["direct", "grad"],
    ),
    "triangular-upper": op("MatrixTriangularSolve", **make_system(4), lower=False, modes=DIRECT),
    "triangular-singular-is-infinite": op(
        "MatrixTriangularSolve", matrix=np.float32([[1, 0], [2, 0]]), rhs=normal(2, 2), modes=DIRECT
    ),
    "triangular-ignores-other-triangle": op(
        "MatrixTriangularSolve",
        matrix=np.float32([[1, np.nan], [2, 3]]),
        rhs=normal(2, 2),
        modes=DIRECT,
    ),
    "least-squares-tall": make_least_squares_case(
        matrix=normal(2, 6, 3), rhs=normal(2, 6, 2), dtypes=[np.complex64]
    ),
    "least-squares-wide": make_least_squares_case(
        matrix=normal(10, 14), rhs=normal(10, 2), modes=DIRECT
    ),
    "least-squares-minimum-norm": make_least_squares_case(
        matrix=np.float32([[1, 2, 0], [2, 4, 0]]),
        rhs=normal(2, 1),
        fast=False,
        modes=["direct", "export"],
    ),
    "least-squares-complex-slow": make_least_squares_case(
        matrix=normal(4, 3) + 1j * normal(4, 3, seed=1),
        rhs=normal(4, 1) * 1j,
        fast=False,
        modes=DIRECT,
    ),
    "least-squares-rank-deficient": make_least_squares_case(
        matrix=np.float32([[1, 0], [2, 0]]),
        rhs=normal(2, 1),
        l2_regularizer=0.0,
        raises="rank deficient",
    ),
    "least-squares-negative-regularizer": make_least_squares_case(
        matrix=normal(2, 2), rhs=normal(2, 1), l2_regularizer=np.float64(-1), raises=">= 0"
    ),
}
for label, size in SIZES.items():
    CASES |= {
        f"solve-{label}": op("MatrixSolve", **make_system(size), adjoint=True, dtypes=EXTRA_DTYPES),
        f"inverse-{label}": op("MatrixInverse", input=make_system(size)["matrix"]),
        f"triangular-{label}": op(
            "MatrixTriangularSolve",
            **make_system(size),
            lower=False,
            adjoint=True,
            dtypes=EXTRA_DTYPES,
        ),
    }
test_matches_tensorflow = table(CASES)
