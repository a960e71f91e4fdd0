"""Functions of a matrix: the principal square root, the logarithm and the exponential."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import XlaOpKernelContext
from graphlax_linalg.matrices import (
    SPECTRUM_REASON,
    compute_adjoint,
    get_diagonal,
    is_known_empty,
    make_identity_matrices_like,
    map_batch_axes,
    mask_values_with_nan,
    read_square_matrices,
)
from graphlax_linalg.registry import family

# Takes one square matrix and the backend name.
MatrixFunction = Callable[[jax.Array, str], jax.Array]

NEWTON_ITERATION_COUNT = 24
MAX_SCALING_STEPS = 64
# Within this distance of the identity, this many quadrature nodes compute the logarithm to float64
# precision.
MAX_IDENTITY_DISTANCE, QUADRATURE_NODE_COUNT = 0.3, 8


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def compute_square_root(a: jax.Array, backend: str) -> jax.Array:
    """Return the principal square root of `a`, or NaN if `a` is real and its root is not.

    JAX implements the Schur decomposition only on the CPU.
    """
    return _compute_root_by_schur_form(a) if backend == "cpu" else _compute_root_by_iteration(a)


@compute_square_root.defjvp
def _compute_square_root_jvp(
    backend: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Return the root, and the solution `x` of `root @ x + x @ root = tangent`."""
    root = compute_square_root(*primals, backend)
    eye = make_identity_matrices_like(root)
    sylvester = jnp.kron(root, eye) + jnp.kron(eye, root.T)
    return root, jnp.linalg.solve(sylvester, tangents[0].ravel()).reshape(root.shape)


def compute_logarithm(a: jax.Array, backend: str) -> jax.Array:
    """Return the logarithm of `a` by inverse scaling and squaring.

    Take square roots until near the identity, where `log(1 + x) = integral of x / (1 + t x) dt`.
    """
    eye = make_identity_matrices_like(a)

    def is_far_from_identity(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        root, root_count = state
        return (jnp.linalg.norm(root - eye, 1) > MAX_IDENTITY_DISTANCE) & (
            root_count < MAX_SCALING_STEPS
        )

    root, root_count = lax.while_loop(
        is_far_from_identity,
        lambda state: (compute_square_root(state[0], backend), state[1] + 1),
        (a, jnp.int32(0)),
    )
    nodes, weights = np.polynomial.legendre.leggauss(QUADRATURE_NODE_COUNT)
    unit_nodes, unit_weights = (
        x.astype(a.dtype)[:, None, None] for x in ((nodes + 1) / 2, weights / 2)
    )
    integral = (unit_weights * jnp.linalg.solve(eye + unit_nodes * (root - eye), root - eye)).sum(0)
    return mask_values_with_nan(
        root_count < MAX_SCALING_STEPS, integral * jnp.exp2(root_count.astype(a.real.dtype))
    )


def compute_exponential(a: jax.Array, backend: str) -> jax.Array:
    return jax.scipy.linalg.expm(a, max_squarings=MAX_SCALING_STEPS)


def _compute_root_by_schur_form(a: jax.Array) -> jax.Array:
    triangle, basis = lax.linalg.schur(a.astype(np.promote_types(a.dtype, np.complex64)))
    root = basis @ _compute_triangular_root(triangle) @ compute_adjoint(basis)
    if jnp.iscomplexobj(a):
        return root
    return mask_values_with_nan(_is_error_negligible(root.imag, root), root.real)


def _compute_triangular_root(triangle: jax.Array) -> jax.Array:
    """Return the square root of the upper triangular matrix `triangle`.

    Above the diagonal, column `j` solves `(root[:j, :j] + root[j, j]) @ x = triangle[:j, j]`.
    """
    roots = lax.sqrt(get_diagonal(triangle))
    eye = make_identity_matrices_like(triangle)
    index = lax.iota(np.int32, len(roots))

    def fill_column(root: jax.Array, j: jax.Array) -> tuple[jax.Array, None]:
        is_above_diagonal = index < j
        system = jnp.where(is_above_diagonal, root + roots[j] * eye, eye)
        column = jax.scipy.linalg.solve_triangular(
            system, jnp.where(is_above_diagonal, triangle[:, j], 0)
        )
        return root.at[:, j].add(column), None

    return lax.scan(fill_column, roots * eye, index)[0]


def _compute_root_by_iteration(a: jax.Array) -> jax.Array:
    """Return the square root of `a` by the Denman-Beavers coupled Newton iteration.

    Scaling by the determinants accelerates convergence.
    """

    def apply_newton_step(_: jax.Array, pair: jax.Array) -> jax.Array:
        pair *= lax.exp(-jnp.linalg.slogdet(pair).logabsdet.mean() / len(a))
        return (pair + jnp.linalg.inv(pair)[::-1]) / 2

    root, _ = lax.fori_loop(
        0, NEWTON_ITERATION_COUNT, apply_newton_step, jnp.stack([a, make_identity_matrices_like(a)])
    )
    return mask_values_with_nan(_is_error_negligible(root @ root - a, a), root)


def _is_error_negligible(error: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.abs(error).max() <= np.sqrt(np.finfo(x.dtype).eps) * jnp.abs(x).max()


MATRIX_FUNCTIONS: dict[str, MatrixFunction] = {
    "MatrixSquareRoot": compute_square_root,
    "MatrixLogarithm": compute_logarithm,
    "MatrixExponential": compute_exponential,
}


@family.kernel(*MATRIX_FUNCTIONS, static_shape_reason=SPECTRUM_REASON)
def lower_matrix_function(ctx: XlaOpKernelContext) -> jax.Array:
    a = read_square_matrices(ctx, "input")
    function = MATRIX_FUNCTIONS[ctx.op]
    return (
        a if is_known_empty(a) else map_batch_axes(lambda matrix: function(matrix, ctx.backend), a)
    )
