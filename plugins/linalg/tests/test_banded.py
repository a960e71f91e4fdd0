import functools

import numpy as np

from graphlax.testing import normal, op, table, uniform

DIRECT, EXTRA_DTYPES = ["direct"], [np.complex128]
RHS = normal(2, 5, 3)
DIAGONALLY_DOMINANT = normal(2, 3, 5) + np.float32([[0], [5], [0]])
SINGULAR = np.float32([[1, 0], [1, 1], [0, 1]])
ZERO_FIRST_PIVOT = np.float32([[1, np.nan], [0, 1], [np.nan, 1]])

make_banded_case = functools.partial(
    op, "BandedTriangularSolve", matrix=uniform(1, 2, 2, 3, 5), rhs=RHS
)
make_tridiagonal_case = functools.partial(op, "TridiagonalSolve", modes=DIRECT)


def make_diagonals(size):
    names = ("superdiag", "maindiag", "subdiag")
    return {name: normal(2, 1, size, seed=seed) for seed, name in enumerate(names)}


CASES = {
    "matmul": op("TridiagonalMatMul", **make_diagonals(5), rhs=RHS, dtypes=EXTRA_DTYPES),
    "matmul-one-row": op("TridiagonalMatMul", **make_diagonals(1), rhs=RHS[:, :1], modes=DIRECT),
    "matmul-length-mismatch": op(
        "TridiagonalMatMul", **make_diagonals(4), rhs=RHS, raises="superdiag"
    ),
    "tridiagonal": op(
        "TridiagonalSolve", diagonals=DIAGONALLY_DOMINANT, rhs=RHS, dtypes=EXTRA_DTYPES
    ),
    "thomas": op(
        "TridiagonalSolve",
        diagonals=DIAGONALLY_DOMINANT,
        rhs=RHS,
        partial_pivoting=False,
        dtypes=EXTRA_DTYPES,
    ),
    "tridiagonal-pivots": make_tridiagonal_case(diagonals=ZERO_FIRST_PIVOT, rhs=normal(2, 1)),
    "thomas-zero-pivot-is-nan": make_tridiagonal_case(
        diagonals=ZERO_FIRST_PIVOT, rhs=normal(2, 1), partial_pivoting=False
    ),
    "tridiagonal-singular-is-nan": make_tridiagonal_case(diagonals=SINGULAR, rhs=normal(2, 1)),
    "tridiagonal-perturbs": make_tridiagonal_case(
        diagonals=SINGULAR, rhs=normal(2, 1), perturb_singular=True
    ),
    "tridiagonal-one-row": make_tridiagonal_case(diagonals=normal(3, 1), rhs=normal(1, 2)),
    "tridiagonal-two-diagonals": make_tridiagonal_case(
        diagonals=normal(2, 2), rhs=normal(2, 1), raises="3 rows"
    ),
    "banded-lower": make_banded_case(),
    "banded-upper": make_banded_case(lower=False, modes=DIRECT),
    "banded-lower-adjoint": make_banded_case(adjoint=True, modes=DIRECT, dtypes=EXTRA_DTYPES),
    "banded-upper-adjoint": make_banded_case(lower=False, adjoint=True, modes=DIRECT),
    "banded-diagonal-broadcasts": make_banded_case(matrix=uniform(1, 2, 1, 5), modes=DIRECT),
    "banded-singular": make_banded_case(
        matrix=np.float32([[1, 0, 1, 1, 1]]), raises="not invertible"
    ),
}
test_matches_tensorflow = table(CASES)
