"""Batched Gaussian elimination, by the backend's library or, where faster, by explicit loops."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from graphlax import XlaOpKernelContext
from graphlax_linalg import small_matrices
from graphlax_linalg.matrices import compute_adjoint, get_diagonal, map_batch_axes

# The loops of `small_matrices` are faster than LAPACK for any batch of tiny matrices, and for a
# small batch of small ones.
MAX_ROWS_ANY_BATCH = 4
MAX_ROWS_SMALL_BATCH = 8
MAX_SMALL_BATCH_ELEMENTS = 128


def solve_system(a: jax.Array, b: jax.Array, backend: str) -> tuple[jax.Array, jax.Array]:
    """Return the solution of `a @ x = b`, and the pivots. A pivot is zero if `a` is singular."""
    if _is_small_system(backend, a, b):
        return small_matrices.solve_system_by_gauss_jordan(a, b)
    factors, _, permutation = lax.linalg.lu(lax.stop_gradient(a))

    def solve_factored_system(_: Any, rhs: jax.Array) -> jax.Array:
        rhs = map_batch_axes(
            lambda rows, permutation: rows.at[permutation].get(mode="promise_in_bounds"),
            rhs,
            permutation,
        )
        solve_triangle = functools.partial(lax.linalg.triangular_solve, factors, left_side=True)
        return solve_triangle(solve_triangle(rhs, lower=True, unit_diagonal=True), lower=False)

    def solve_transposed_factored_system(_: Any, rhs: jax.Array) -> jax.Array:
        return jax.linear_transpose(lambda rhs: solve_factored_system(None, rhs), b)(rhs)[0]

    # Derivatives reuse the factors, and do not differentiate the factorisation.
    x = lax.custom_linear_solve(
        lambda x: a @ x, b, solve_factored_system, solve_transposed_factored_system
    )
    return x, get_diagonal(factors)


def solve_triangular_system(a: jax.Array, b: jax.Array, lower: bool, backend: str) -> jax.Array:
    if _is_small_system(backend, a, b):
        return small_matrices.solve_triangular_system(a, b, lower)
    return lax.linalg.triangular_solve(a, b, left_side=True, lower=lower)


def compute_lu_factors(a: jax.Array, backend: str) -> tuple[jax.Array, jax.Array]:
    """Return L and U packed into one matrix, and the row index of each pivot."""
    if _is_small_system(backend, a):
        return small_matrices.compute_lu_factors(a)
    factors, pivot_indices, _ = lax.linalg.lu(a)
    return factors, pivot_indices


def require_invertible_matrix(
    ctx: XlaOpKernelContext, a: jax.Array, pivots: jax.Array, name: str
) -> None:
    """Check, as TensorFlow does, that no pivot is exactly zero and that `a[0, 0]` is not NaN."""
    ctx.check(
        (pivots != 0) & ~jnp.isnan(a[..., :1, :1]).any((-2, -1))[..., None],
        f"{name} of shape {list(a.shape)} is not invertible: an LU pivot is 0 or NaN",
    )


def compute_cholesky_factor(a: jax.Array, backend: str) -> jax.Array:
    """Return the Cholesky factor of `a`'s lower triangle, or all NaN if not positive definite."""
    a = _symmetrize_derivative(a)
    if _is_small_system(backend, a):
        return small_matrices.compute_cholesky_factor(a)
    return lax.linalg.cholesky(a, symmetrize_input=False)


@jax.custom_jvp
def _symmetrize_derivative(a: jax.Array) -> jax.Array:
    """Return `a`, with a Hermitian derivative.

    TensorFlow reads one triangle, but distributes the gradient over both.
    """
    return a


_symmetrize_derivative.defjvps(lambda tangent, *_: (tangent + compute_adjoint(tangent)) / 2)


def _is_small_system(backend: str, a: jax.Array, *others: jax.Array) -> bool:
    row_count = a.shape[-1]
    if backend != "cpu" or not isinstance(row_count, int):
        return False
    is_small_batch = all(
        isinstance(x.size, int) and x.size <= MAX_SMALL_BATCH_ELEMENTS for x in (a, *others)
    )
    return row_count <= (MAX_ROWS_SMALL_BATCH if is_small_batch else MAX_ROWS_ANY_BATCH)
