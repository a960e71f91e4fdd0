import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import COMPLEX, assert_same, normal, op, table

DIRECT = ["direct"]
DIAGONALLY_DOMINANT = normal(2, 4, 4) + np.float32(4 * np.eye(4))
INDEFINITE = np.float32([[1, 2], [2, 1]])

CASES = {
    "root": op("MatrixSquareRoot", input=DIAGONALLY_DOMINANT, dtypes=[np.complex128]),
    "root-of-a-rotation": op("MatrixSquareRoot", input=np.float32([[0, -1], [1, 0]]), modes=DIRECT),
    "root-singular": op("MatrixSquareRoot", input=np.float32([[1, 2], [0, 0]]), modes=DIRECT),
    "root-not-real-is-nan": op("MatrixSquareRoot", input=INDEFINITE, modes=DIRECT),
    "root-empty": op("MatrixSquareRoot", input=normal(0, 0), modes=DIRECT),
    "logarithm": op(
        "MatrixLogarithm", input=normal(2, 4, 4) + 1j * DIAGONALLY_DOMINANT, dtypes=COMPLEX
    ),
    "logarithm-negative-eigenvalue": op(
        "MatrixLogarithm", input=np.complex64(INDEFINITE), modes=DIRECT
    ),
    "logarithm-singular-is-nan": op(
        "MatrixLogarithm", input=np.complex64([[0, 0], [0, 0]]), modes=DIRECT
    ),
}
test_matches_tensorflow = table(CASES)


@pytest.mark.parametrize("matrix", [DIAGONALLY_DOMINANT, DIAGONALLY_DOMINANT * 1e6, INDEFINITE])
def test_iterative_square_root_matches_tensorflow(matrix):
    root = graphlax.convert(tf.function(lambda a: tf.linalg.sqrtm(a))).with_options(backend="gpu")
    assert_same(root(matrix), tf.linalg.sqrtm(matrix))
