"""The linalg op family: solvers, decompositions and functions of matrices."""

from graphlax_linalg import (  # noqa: F401
    banded,
    eigenvalues,
    factorizations,
    matrix_functions,
    singular_values,
    solvers,
)
from graphlax_linalg.registry import family

__all__ = ["family"]
