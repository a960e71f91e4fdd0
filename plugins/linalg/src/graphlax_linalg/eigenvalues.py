"""Eigenvalues and eigenvectors.

The vectors are unique only up to sign or phase, and the backend's choice need not be TensorFlow's.
With `compute_v=False`, the vectors output is a scalar, as in TensorFlow.
"""

import jax
import jax.numpy as jnp
from jax import lax

from graphlax import UnsupportedOpError, XlaOpKernelContext
from graphlax_linalg.matrices import (
    SPECTRUM_REASON,
    compute_adjoint,
    compute_pairwise_differences,
    compute_safe_reciprocal,
    get_diagonal,
    is_known_empty,
    read_square_matrices,
)
from graphlax_linalg.registry import family


@family.kernel("SelfAdjointEigV2", "BatchSelfAdjointEigV2", static_shape_reason=SPECTRUM_REASON)
def lower_self_adjoint_eig_v2(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    values, vectors = _compute_input_eigendecomposition(ctx)
    return values, vectors if ctx.attr("compute_v") else jnp.zeros((), values.dtype)


@family.kernel("SelfAdjointEig", "BatchSelfAdjointEig", static_shape_reason=SPECTRUM_REASON)
def lower_self_adjoint_eig(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower SelfAdjointEig. The output is a row of eigenvalues above the eigenvectors."""
    values, vectors = _compute_input_eigendecomposition(ctx)
    return jnp.concatenate([values[..., None, :], vectors], -2)


@family.kernel("Eig", static_shape_reason=SPECTRUM_REASON)
def lower_eig(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    a = read_square_matrices(ctx, "input")
    dtype = ctx.attr("Tout")
    compute_v = ctx.attr("compute_v")
    if ctx.backend == "tpu":
        raise UnsupportedOpError(
            f"Eig requires a backend for which JAX lowers eig, got backend={ctx.backend!r}"
        )
    if is_known_empty(a):
        values, vectors = jnp.zeros(a.shape[:-1], dtype), [a]
    else:
        ctx.check(
            jnp.isfinite(a),
            "input must be finite for an eigendecomposition, got a NaN or infinite element "
            f"in shape {list(a.shape)}",
        )
        values, *vectors = lax.linalg.eig(
            a,
            compute_left_eigenvectors=False,
            compute_right_eigenvectors=compute_v,
            enable_eigvec_derivs=True,
        )
    return values.astype(dtype), vectors[0].astype(dtype) if compute_v else jnp.zeros((), dtype)


def _compute_input_eigendecomposition(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    a = read_square_matrices(ctx, "input")
    if is_known_empty(a):
        return jnp.zeros(a.shape[:-1], a.dtype), a
    lower = jnp.tril(a)
    if a.shape[-1] > 1:
        ctx.check(
            ~jnp.isnan(lower),
            "the lower triangle of input must not contain NaN for an eigendecomposition, got a "
            f"NaN element in shape {list(a.shape)}",
        )
    values, vectors = _compute_eigh(lower + compute_adjoint(jnp.tril(a, -1)))
    return values.astype(a.dtype), vectors


@jax.custom_jvp
def _compute_eigh(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    vectors, values = lax.linalg.eigh(a, symmetrize_input=False)
    return values, vectors


@_compute_eigh.defjvp
def _compute_eigh_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    values, vectors = _compute_eigh(*primals)
    eigenbasis_tangent = compute_adjoint(vectors) @ tangents[0] @ vectors
    return (values, vectors), (
        get_diagonal(eigenbasis_tangent).real,
        vectors
        @ (compute_safe_reciprocal(compute_pairwise_differences(values)) * eigenbasis_tangent),
    )
