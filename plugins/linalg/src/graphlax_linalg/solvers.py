"""Dense linear systems."""

import jax
import jax.numpy as jnp
import numpy as np

from graphlax import XlaOpKernelContext
from graphlax_linalg import elimination
from graphlax_linalg.matrices import (
    SPECTRUM_REASON,
    broadcast_batch_axes,
    compute_adjoint,
    is_known_empty,
    make_identity_matrices_like,
    read_matrices,
    read_rhs,
    read_square_matrices,
    require_same_batch_shape,
    widen_float16_array,
)
from graphlax_linalg.registry import family
from graphlax_linalg.singular_values import compute_svd


@family.kernel("MatrixSolve", "BatchMatrixSolve")
def lower_matrix_solve(ctx: XlaOpKernelContext) -> jax.Array:
    a = _read_coefficient_matrices(ctx, "matrix")
    b = read_rhs(ctx, a.shape[-2])
    require_same_batch_shape(matrix=a, rhs=b)
    return _solve_invertible_system(ctx, a, b, "matrix")


@family.kernel("MatrixInverse", "BatchMatrixInverse")
def lower_matrix_inverse(ctx: XlaOpKernelContext) -> jax.Array:
    a = widen_float16_array(_read_coefficient_matrices(ctx, "input"))
    inverse = _solve_invertible_system(ctx, a, make_identity_matrices_like(a), "input")
    return inverse.astype(ctx.input_dtype("input"))


@family.kernel("MatrixTriangularSolve", "BatchMatrixTriangularSolve")
def lower_matrix_triangular_solve(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower MatrixTriangularSolve. A zero on the diagonal yields inf or NaN and raises no error."""
    a = _read_coefficient_matrices(ctx, "matrix")
    a, b = broadcast_batch_axes(a, read_rhs(ctx, a.shape[-2]))
    lower = ctx.attr("lower") != ctx.attr("adjoint")
    return b if is_known_empty(b) else elimination.solve_triangular_system(a, b, lower, ctx.backend)


@family.kernel(
    "MatrixSolveLs", "BatchMatrixSolveLs", static_shape_reason=f"with fast=False, {SPECTRUM_REASON}"
)
def lower_matrix_solve_ls(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower MatrixSolveLs. `l2_regularizer` applies only with `fast=True`."""
    a = read_matrices(ctx, "matrix")
    regularizer = ctx.input("l2_regularizer", rank=0)
    is_fast = ctx.attr("fast")
    b = read_rhs(ctx, a.shape[-2])
    require_same_batch_shape(matrix=a, rhs=b)
    ctx.check(regularizer >= 0, "l2_regularizer must be >= 0, got {}", regularizer)
    if is_known_empty(a) or is_known_empty(b):
        return compute_adjoint(a) @ b
    if not is_fast:
        return _compute_minimum_norm_solution(a, b)
    if a.shape[-2] >= a.shape[-1]:
        return _solve_normal_equations(
            ctx, compute_adjoint(a) @ a, regularizer, compute_adjoint(a) @ b
        )
    return compute_adjoint(a) @ _solve_normal_equations(ctx, a @ compute_adjoint(a), regularizer, b)


def _read_coefficient_matrices(ctx: XlaOpKernelContext, name: str) -> jax.Array:
    a = read_square_matrices(ctx, name)
    return compute_adjoint(a) if ctx.attr("adjoint") else a


def _solve_invertible_system(
    ctx: XlaOpKernelContext, a: jax.Array, b: jax.Array, name: str
) -> jax.Array:
    if is_known_empty(b):
        return b
    x, pivots = elimination.solve_system(a, b, ctx.backend)
    elimination.require_invertible_matrix(ctx, a, pivots, name)
    return x


def _solve_normal_equations(
    ctx: XlaOpKernelContext, gramian: jax.Array, regularizer: jax.Array, b: jax.Array
) -> jax.Array:
    gramian += regularizer.astype(gramian.dtype) * make_identity_matrices_like(gramian)
    factor = elimination.compute_cholesky_factor(gramian, ctx.backend)
    ctx.check(
        ~jnp.isnan(factor[..., 0, 0]) | ~jnp.isfinite(gramian).all((-2, -1)),
        "matrix is rank deficient or ill-conditioned, so the Cholesky factorization of fast=True "
        "failed with l2_regularizer={}. Set fast=False or increase l2_regularizer.",
        regularizer,
    )
    intermediate = elimination.solve_triangular_system(factor, b, True, ctx.backend)
    return elimination.solve_triangular_system(
        compute_adjoint(factor), intermediate, False, ctx.backend
    )


def _compute_minimum_norm_solution(a: jax.Array, b: jax.Array) -> jax.Array:
    s, u, v = compute_svd(a, full_matrices=False)
    is_negligible = s <= s[..., :1] * np.finfo(s.dtype).eps * s.shape[-1]
    reciprocals = 1 / jnp.where(is_negligible, np.inf, s)
    return v @ (reciprocals[..., None] * (compute_adjoint(u) @ b))
