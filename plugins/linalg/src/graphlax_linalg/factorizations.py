"""Triangular factorizations, and the determinants computed from them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import XlaOpKernelContext
from graphlax_linalg import elimination, small_matrices
from graphlax_linalg.matrices import (
    get_diagonal,
    is_known_empty,
    make_identity_matrices,
    make_identity_matrices_like,
    read_matrices,
    read_square_matrices,
    require_same_batch_shape,
    widen_float16_array,
)
from graphlax_linalg.registry import family


@family.kernel("Cholesky", "BatchCholesky")
def lower_cholesky(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower Cholesky. A matrix that is not positive definite yields NaN and raises no error."""
    a = read_square_matrices(ctx, "input")
    return a if is_known_empty(a) else elimination.compute_cholesky_factor(a, ctx.backend)


@family.kernel("CholeskyGrad", "BatchCholeskyGrad")
def lower_cholesky_grad(ctx: XlaOpKernelContext) -> jax.Array:
    factor, grad = read_square_matrices(ctx, "l"), read_square_matrices(ctx, "grad")
    require_same_batch_shape(l=factor, grad=grad)
    if is_known_empty(factor):
        return factor
    eye = make_identity_matrices_like(factor)
    inverse = elimination.solve_triangular_system(factor, eye, True, ctx.backend)
    middle = jnp.tril(jnp.tril(factor).mT @ jnp.tril(grad)) * (1 - eye / 2)
    unsymmetrized = inverse.mT @ middle @ inverse
    return (unsymmetrized + unsymmetrized.mT) / 2


@family.kernel("Lu")
def lower_lu(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    a = read_square_matrices(ctx, "input")
    index_dtype = ctx.attr("output_idx_type")
    if is_known_empty(a):
        return a, jnp.zeros(a.shape[:-1], index_dtype)
    # TensorFlow selects a complex pivot by its modulus, and the backends' libraries by `|re| +
    # |im|`.
    factors, pivot_indices = (
        small_matrices.compute_lu_factors(a)
        if jnp.iscomplexobj(a)
        else elimination.compute_lu_factors(a, ctx.backend)
    )
    elimination.require_invertible_matrix(ctx, a, get_diagonal(factors), "input")
    return factors, lax.linalg.lu_pivots_to_permutation(pivot_indices, a.shape[-1]).astype(
        index_dtype
    )


@family.kernel("Qr")
def lower_qr(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    a = read_matrices(ctx, "input")
    batch_shape = a.shape[:-2]
    row_count, column_count = a.shape[-2:]
    # `full_matrices` affects only a tall matrix, and JAX cannot differentiate the full form.
    full_matrices = ctx.attr("full_matrices") and row_count > column_count
    if is_known_empty(a):
        inner_size = row_count if full_matrices else min(row_count, column_count)
        return make_identity_matrices(batch_shape, row_count, inner_size, a.dtype), jnp.zeros(
            (*batch_shape, inner_size, column_count), a.dtype
        )
    q, r = lax.linalg.qr(widen_float16_array(a), full_matrices=full_matrices)
    return q.astype(a.dtype), r.astype(a.dtype)


@family.kernel("LogMatrixDeterminant")
def lower_log_matrix_determinant(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    return _compute_sign_and_log_determinant(read_square_matrices(ctx, "input"), ctx.backend)


@family.kernel("MatrixDeterminant", "BatchMatrixDeterminant")
def lower_matrix_determinant(ctx: XlaOpKernelContext) -> jax.Array:
    return _compute_determinant(read_square_matrices(ctx, "input"), ctx.backend)


def _compute_sign_and_log_determinant(a: jax.Array, backend: str) -> tuple[jax.Array, jax.Array]:
    if is_known_empty(a):
        return jnp.ones(a.shape[:-2], a.dtype), jnp.zeros(a.shape[:-2], a.dtype)
    factors, pivot_indices = elimination.compute_lu_factors(a, backend)
    pivots = get_diagonal(factors)
    signs = jnp.where(pivot_indices == lax.iota(np.int32, a.shape[-1]), 1, -1) * lax.sign(pivots)
    return signs.prod(-1), lax.log(lax.abs(pivots)).sum(-1).astype(a.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _compute_determinant(a: jax.Array, backend: str) -> jax.Array:
    """Return the determinant of `a`, summing logarithms so that no partial product overflows."""
    sign, log_determinant = _compute_sign_and_log_determinant(a, backend)
    return sign * lax.exp(log_determinant)


@_compute_determinant.defjvp
def _compute_determinant_jvp(
    backend: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Apply JAX's rule, whose cofactors stay finite where the logarithm does not."""
    tangent = jax.jvp(lambda a: jnp.linalg.det(_extend_symbolic_size(a)), primals, tangents)[1]
    return _compute_determinant(*primals, backend), tangent


def _extend_symbolic_size(a: jax.Array) -> jax.Array:
    """Return `diag(a, 1)` for a symbolic size, which JAX's rule assumes to be at least 2."""
    if isinstance(a.shape[-1], int):
        return a
    extended = jnp.pad(a, [*[(0, 0)] * (a.ndim - 2), (0, 1), (0, 1)])
    is_last = lax.iota(np.int32, extended.shape[-1]) == jnp.asarray(a.shape[-1], np.int32)
    return jnp.where(is_last[:, None] & is_last, 1, extended)
