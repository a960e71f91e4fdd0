"""Banded matrices, stored by diagonal. Entry `i` of a diagonal is in row `i`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_linalg.matrices import (
    broadcast_batch_axes,
    is_known_empty,
    map_batch_axes,
    mask_values_with_nan,
    read_matrices,
    read_rhs,
    require_same_batch_shape,
)
from graphlax_linalg.registry import family

# The column offset of each diagonal from the main diagonal.
TRIDIAGONAL_OFFSETS = np.array([1, 0, -1], np.int32)


@family.kernel("TridiagonalMatMul")
def lower_tridiagonal_matmul(ctx: XlaOpKernelContext) -> jax.Array:
    x = read_matrices(ctx, "rhs")
    names = "superdiag", "maindiag", "subdiag"
    shape = *x.shape[:-2], 1, x.shape[-2]
    for name in names:
        if ctx.input_shape(name) != shape:
            actual_shape = list(ctx.input_shape(name))
            raise InvalidArgumentError(f"{name} must have shape {list(shape)}, got {actual_shape}")
    if is_known_empty(x):
        return x
    superdiagonal, main_diagonal, subdiagonal = (ctx.input(name).mT for name in names)
    batch_padding = [(0, 0)] * (x.ndim - 2)
    from_next = jnp.pad(
        superdiagonal[..., :-1, :] * x[..., 1:, :], [*batch_padding, (0, 1), (0, 0)]
    )
    from_previous = jnp.pad(
        subdiagonal[..., 1:, :] * x[..., :-1, :], [*batch_padding, (1, 0), (0, 0)]
    )
    return main_diagonal * x + from_next + from_previous


@family.kernel(
    "TridiagonalSolve",
    static_shape_reason="with perturb_singular=True, padded rows would change the perturbation",
)
def lower_tridiagonal_solve(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower TridiagonalSolve. A zero pivot yields NaN and raises no error."""
    diagonals = read_matrices(ctx, "diagonals")
    use_pivoting, should_perturb = ctx.attr("partial_pivoting"), ctx.attr("perturb_singular")
    if should_perturb and not use_pivoting:
        raise InvalidArgumentError(
            "perturb_singular=True requires partial_pivoting=True, got partial_pivoting=False"
        )
    if diagonals.shape[-2] != 3:
        raise InvalidArgumentError(f"diagonals must have 3 rows, got shape {list(diagonals.shape)}")
    b = read_rhs(ctx, diagonals.shape[-1])
    require_same_batch_shape(diagonals=diagonals, rhs=b)
    if is_known_empty(b):
        return b
    superdiagonal, main_diagonal, subdiagonal = jnp.unstack(
        _zero_band_padding(diagonals, TRIDIAGONAL_OFFSETS), axis=-2
    )
    if use_pivoting:
        return lax.linalg.tridiagonal_solve(
            subdiagonal, main_diagonal, superdiagonal, b, perturb_singular=should_perturb
        )
    return map_batch_axes(
        _solve_system_by_thomas_algorithm, b, subdiagonal, main_diagonal, superdiagonal
    )


@family.kernel("BandedTriangularSolve")
def lower_banded_triangular_solve(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower BandedTriangularSolve. The main diagonal is the first band if `lower`, else last."""
    bands = read_matrices(ctx, "matrix")
    lower = ctx.attr("lower")
    is_adjoint = ctx.attr("adjoint")
    bands, b = broadcast_batch_axes(bands, read_rhs(ctx, bands.shape[-1]))
    if is_known_empty(bands) or is_known_empty(b):
        raise InvalidArgumentError(
            "matrix and rhs must not be empty, got shapes "
            f"{list(ctx.input_shape('matrix'))} and {list(ctx.input_shape('rhs'))}"
        )
    bands = bands if lower else jnp.flip(bands, -2)
    offsets = lax.iota(np.int32, bands.shape[-2]) * (-1 if lower else 1)
    if is_adjoint:
        offsets, lower = -offsets, not lower
        bands = jnp.take_along_axis(
            jnp.conj(bands),
            jnp.broadcast_to(_compute_column_indices(bands, offsets), bands.shape),
            -1,
            mode="clip",
        )
    ctx.check(
        bands[..., 0, :] != 0,
        f"matrix of shape {list(ctx.input_shape('matrix'))} is not invertible: "
        "its main diagonal contains 0",
    )
    return map_batch_axes(
        functools.partial(_solve_banded_triangular_system, lower=lower),
        _zero_band_padding(bands, offsets),
        b,
    )


def _compute_column_indices(diagonals: jax.Array, offsets: jax.Array | np.ndarray) -> jax.Array:
    """Return the matrix column index of each entry of `diagonals`."""
    return lax.iota(np.int32, diagonals.shape[-1]) + offsets[:, None]


def _zero_band_padding(diagonals: jax.Array, offsets: jax.Array | np.ndarray) -> jax.Array:
    """Zero the entries of `diagonals` that are outside the matrix. Their values are arbitrary."""
    columns = _compute_column_indices(diagonals, offsets)
    return jnp.where((columns >= 0) & (columns < diagonals.shape[-1]), diagonals, 0)


def _solve_banded_triangular_system(bands: jax.Array, b: jax.Array, lower: bool) -> jax.Array:
    """Solve one triangular system, whose bands are listed from the main diagonal outward."""

    def solve_row(
        previous_rows: jax.Array, row: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, jax.Array]:
        entries, rhs = row
        x = (rhs - entries[1:] @ previous_rows) / entries[0]
        return jnp.concatenate([x[None], previous_rows])[:-1], x

    initial_rows = jnp.zeros((bands.shape[0] - 1, b.shape[1]), b.dtype)
    return lax.scan(solve_row, initial_rows, (bands.T, b), reverse=not lower)[1]


def _solve_system_by_thomas_algorithm(
    b: jax.Array, subdiagonal: jax.Array, main_diagonal: jax.Array, superdiagonal: jax.Array
) -> jax.Array:
    """Solve one tridiagonal system without pivoting, through its two bidiagonal factors."""

    def eliminate_subdiagonal_entry(
        ratio: jax.Array, row: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, jax.Array]:
        left, middle, right = row
        pivot = middle - left * ratio
        return right / pivot, pivot

    _, pivots = lax.scan(
        eliminate_subdiagonal_entry,
        jnp.zeros((), b.dtype),
        (subdiagonal, main_diagonal, superdiagonal),
    )
    intermediate = _solve_banded_triangular_system(jnp.stack([pivots, subdiagonal]), b, lower=True)
    x = _solve_banded_triangular_system(
        jnp.stack([jnp.ones_like(main_diagonal), superdiagonal / pivots]), intermediate, lower=False
    )
    return mask_values_with_nan(jnp.all(pivots != 0), x)
