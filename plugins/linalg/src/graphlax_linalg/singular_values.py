"""The singular value decomposition.

The vectors are unique only up to sign or phase, and the backend's choice need not be TensorFlow's.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from graphlax import XlaOpKernelContext
from graphlax_linalg.matrices import (
    SPECTRUM_REASON,
    compute_adjoint,
    compute_pairwise_differences,
    compute_safe_reciprocal,
    get_diagonal,
    is_known_empty,
    make_identity_matrices,
    mask_values_with_nan,
    read_matrices,
)
from graphlax_linalg.registry import family

SvdFactors = tuple[jax.Array, jax.Array, jax.Array]


@family.kernel("Svd", "BatchSvd", static_shape_reason=SPECTRUM_REASON)
def lower_svd(ctx: XlaOpKernelContext) -> SvdFactors:
    a, full_matrices = read_matrices(ctx, "input"), ctx.attr("full_matrices")
    if ctx.attr("compute_uv"):
        s, u, v = compute_svd(a, full_matrices)
    else:
        is_finite, finite_matrices = _zero_non_finite_matrices(a)
        s = mask_values_with_nan(
            is_finite, lax.linalg.svd(finite_matrices, full_matrices=False, compute_uv=False)
        )
        u = v = jnp.zeros((), a.dtype)  # TensorFlow also returns scalars.
    return s.astype(a.dtype), u, v


def compute_svd(a: jax.Array, full_matrices: bool) -> SvdFactors:
    """Return `s, u, v` with `a = u @ diag(s) @ v^H`. All are NaN unless `a` is finite."""
    batch_shape, matrix_shape = a.shape[:-2], a.shape[-2:]
    if is_known_empty(a):
        u, v = (
            make_identity_matrices(
                batch_shape, size, size if full_matrices else min(matrix_shape), a.dtype
            )
            for size in matrix_shape
        )
        return jnp.zeros((*batch_shape, min(matrix_shape)), a.real.dtype), u, v
    is_finite, finite_matrices = _zero_non_finite_matrices(a)
    s, u, v = (
        mask_values_with_nan(is_finite, x)
        for x in _compute_finite_svd(finite_matrices, full_matrices)
    )
    return s, u, v


def _zero_non_finite_matrices(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return a mask of the finite matrices, and `a` with the others zeroed: LAPACK may hang."""
    is_finite = jnp.isfinite(a).all((-2, -1))
    return is_finite, jnp.where(is_finite[..., None, None], a, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _compute_finite_svd(a: jax.Array, full_matrices: bool) -> SvdFactors:
    u, s, v_adjoint = lax.linalg.svd(a, full_matrices=full_matrices)
    return s, u, compute_adjoint(v_adjoint)


@_compute_finite_svd.defjvp
def _compute_finite_svd_jvp(
    full_matrices: bool, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[SvdFactors, SvdFactors]:
    """Return the SVD and its tangents.

    JAX's rule rejects `full_matrices`, and is not finite at repeated singular values.
    """
    s, full_u, full_v = _compute_finite_svd(*primals, full_matrices)
    (tangent,), rank = tangents, s.shape[-1]
    u, v = full_u[..., :rank], full_v[..., :rank]
    d_s = get_diagonal(compute_adjoint(u) @ tangent @ v)
    d_u, d_v = (
        _compute_vector_tangents(u, tangent @ v, s),
        _compute_vector_tangents(v, compute_adjoint(tangent) @ u, s),
    )
    if jnp.iscomplexobj(tangent):  # The phase derivative is assigned to the left vectors.
        d_u += u * (1j * d_s.imag * compute_safe_reciprocal(s))[..., None, :]
    return (s, full_u, full_v), (
        d_s.real,
        _extend_tangent_to_full_basis(full_u, d_u),
        _extend_tangent_to_full_basis(full_v, d_v),
    )


def _compute_vector_tangents(
    vectors: jax.Array, mapped_vectors: jax.Array, s: jax.Array
) -> jax.Array:
    """Return the tangent of the left or right singular `vectors`.

    `mapped_vectors` is the matrix tangent applied to the singular vectors of the other side.
    """
    coefficients = compute_adjoint(vectors) @ mapped_vectors
    scaled = coefficients * s[..., None, :]
    # With the differences of `s * s`, XLA would fuse one square into the subtraction and leave its
    # rounding error on the diagonal.
    squared_gaps = compute_pairwise_differences(s) * (s[..., None, :] + s[..., :, None])
    d_vectors = vectors @ (
        compute_safe_reciprocal(squared_gaps) * (scaled + compute_adjoint(scaled))
    )
    if vectors.shape[-2] == vectors.shape[-1]:
        return d_vectors
    return (
        d_vectors
        + (mapped_vectors - vectors @ coefficients) * compute_safe_reciprocal(s)[..., None, :]
    )


def _extend_tangent_to_full_basis(basis: jax.Array, d_vectors: jax.Array) -> jax.Array:
    """Extend `d_vectors` to all of `basis`, with the least rotation that keeps it orthogonal."""
    vectors, complement = jnp.split(basis, [d_vectors.shape[-1]], -1)
    return jnp.concatenate([d_vectors, -vectors @ (compute_adjoint(d_vectors) @ complement)], -1)
