"""Ops on the diagonals and bands of matrices."""

import math

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim, min_dim

from graphlax import InvalidArgumentError, XlaOpKernelContext, slicing, specialize_size
from graphlax_array.arguments import (
    get_optional_attr,
    read_constant_scalar,
    read_constant_vector,
    require_min_rank,
    require_shape,
)
from graphlax_array.padding import apply_zero_padding
from graphlax_array.registry import family


@attrs.frozen
class Band:
    """The diagonals `low` to `high` of a matrix. Superdiagonals have positive offsets.

    In packed form they are rows of equal length, highest first, or a vector if there is only one.
    `align` gives the alignment of shorter diagonals: first of superdiagonals, then of subdiagonals.
    """

    row_count: int
    column_count: int
    low: int = 0
    high: int = 0
    align: str = "LEFT_LEFT"

    @property
    def max_diagonal_length(self) -> int:
        return min_dim(self.row_count + min(self.high, 0), self.column_count - max(self.low, 0))

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return (
            (self.max_diagonal_length,)
            if self.low == self.high
            else (self.high - self.low + 1, self.max_diagonal_length)
        )

    def read_diagonals(self, x: jax.Array, padding: jax.Array) -> jax.Array:
        length = self.max_diagonal_length
        if slicing.is_known_empty(self.packed_shape):
            return lax.full((*x.shape[:-2], *self.packed_shape), 0, x.dtype)
        if self.low == self.high and all(isinstance(size, int) for size in x.shape[-2:]):
            start = max(self.low, 0) - min(self.low, 0) * self.column_count
            step = self.column_count + 1
            flat = lax.collapse(x, x.ndim - 2)
            return lax.slice_in_dim(flat, start, start + (length - 1) * step + 1, step, axis=-1)
        rows, columns = self._compute_coordinates()
        packed = x.at[..., rows, columns].get(mode="clip", wrap_negative_indices=False)
        return jnp.where(rows >= 0, packed, padding)

    def write_diagonals(self, x: jax.Array, packed: jax.Array) -> jax.Array:
        if self.low != self.high:
            rows, columns = self._compute_coordinates()
            return x.at[..., rows, columns].set(packed, mode="drop", wrap_negative_indices=False)
        batch_axes = list(range(x.ndim - 2))
        axis = x.ndim - 2 if self.low >= 0 else x.ndim - 1
        padded = apply_zero_padding(
            packed, [(0, 0)] * len(batch_axes) + [(0, x.shape[axis] - packed.shape[-1])]
        )
        broadcast = lax.broadcast_in_dim(padded, x.shape, [*batch_axes, axis])
        return lax.select(_compute_diagonal_offsets(x.shape, np.int32) == self.low, broadcast, x)

    def _compute_coordinates(self) -> tuple[jax.Array, jax.Array]:
        """Return each packed element's row and column in the matrix. Padding has row -1."""
        k = np.arange(self.high, self.low - 1, -1, dtype=np.int32)[:, None]
        row_count, column_count, max_length = (
            jnp.asarray(size, np.int32)
            for size in (self.row_count, self.column_count, self.max_diagonal_length)
        )
        lengths = jnp.minimum(row_count + np.minimum(k, 0), column_count - np.maximum(k, 0))
        right_aligns_upper, right_aligns_lower = (side == "RIGHT" for side in self.align.split("_"))
        is_right_aligned = np.where(k > 0, right_aligns_upper, right_aligns_lower)
        steps = lax.iota(np.int32, self.max_diagonal_length) - is_right_aligned * (
            max_length - lengths
        )
        rows = jnp.where((steps >= 0) & (steps < lengths), steps - np.minimum(k, 0), -1)
        columns = steps + np.maximum(k, 0)
        return rows.reshape(self.packed_shape), columns.reshape(self.packed_shape)


def _compute_diagonal_offsets(shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> jax.Array:
    row, column = (
        lax.broadcasted_iota(dtype, shape, len(shape) - axis_from_end) for axis_from_end in (2, 1)
    )
    return column - row


def _read_diagonal_range(ctx: XlaOpKernelContext) -> tuple[int, int]:
    k = read_constant_vector(ctx, "k") if ctx.has_input("k") else (0,)
    if len(k) not in (1, 2) or k[0] > k[-1]:
        raise InvalidArgumentError(f"k must be a scalar or a pair with k[0] <= k[1], got {list(k)}")
    return specialize_size(k[0]), specialize_size(k[-1])


def _make_band(ctx: XlaOpKernelContext, row_count: int, column_count: int) -> Band:
    return Band(
        row_count,
        column_count,
        *_read_diagonal_range(ctx),
        get_optional_attr(ctx, "align", "LEFT_LEFT"),
    )


def _make_validated_band(ctx: XlaOpKernelContext, x: jax.Array) -> Band:
    row_count, column_count = x.shape[-2:]
    for k in _read_diagonal_range(ctx):
        if k != 0 and not -row_count < k < column_count:
            raise InvalidArgumentError(
                f"k must be in ({-row_count}, {column_count}) for input shape {list(x.shape)}, "
                f"got {k}"
            )
    return _make_band(ctx, row_count, column_count)


def _get_padding_value(ctx: XlaOpKernelContext, dtype: np.dtype) -> jax.Array:
    if ctx.has_input("padding_value"):
        return require_shape(ctx, "padding_value", ())
    return lax.full((), 0, dtype)


def _compute_matrix_shape(ctx: XlaOpKernelContext, length: int) -> tuple[int, int]:
    """Return the row and column counts of a matrix whose longest diagonal has `length`.

    A `num_rows` or `num_cols` of -1 means the minimum size. If both are -1, the matrix is square.
    """
    if not ctx.has_input("num_rows"):
        return length, length
    low, high = _read_diagonal_range(ctx)
    min_shape = length - min(high, 0), length + max(low, 0)
    row_count, column_count = (
        read_constant_scalar(ctx, "num_rows"),
        read_constant_scalar(ctx, "num_cols"),
    )
    if row_count == column_count == -1:
        return max_dim(*min_shape), max_dim(*min_shape)
    row_count = min_shape[0] if row_count == -1 else row_count
    column_count = min_shape[1] if column_count == -1 else column_count
    if min_dim(row_count - min_shape[0], column_count - min_shape[1]) != 0:
        raise InvalidArgumentError(
            f"num_rows must be >= {min_shape[0]} and num_cols >= {min_shape[1]}, with equality in "
            f"at least one, for k=[{low}, {high}] and diagonal.shape[-1]={length}, got "
            f"num_rows={row_count} and num_cols={column_count}"
        )
    return row_count, column_count


@family.kernel("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3", "BatchMatrixDiag")
def lower_matrix_diag(ctx: XlaOpKernelContext) -> jax.Array:
    packed = require_min_rank(ctx, "diagonal", 1)
    band = _make_band(ctx, *_compute_matrix_shape(ctx, packed.shape[-1]))
    batch_shape = packed.shape[: -len(band.packed_shape)]
    require_shape(ctx, "diagonal", (*batch_shape, *band.packed_shape))
    padding = lax.broadcast(
        _get_padding_value(ctx, packed.dtype), (*batch_shape, band.row_count, band.column_count)
    )
    return band.write_diagonals(padding, packed)


@family.kernel("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3", "BatchMatrixDiagPart")
def lower_matrix_diag_part(ctx: XlaOpKernelContext) -> jax.Array:
    x = require_min_rank(ctx, "input", 2)
    return _make_validated_band(ctx, x).read_diagonals(x, _get_padding_value(ctx, x.dtype))


@family.kernel("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3", "BatchMatrixSetDiag")
def lower_matrix_set_diag(ctx: XlaOpKernelContext) -> jax.Array:
    x = require_min_rank(ctx, "input", 2)
    band = _make_validated_band(ctx, x)
    return band.write_diagonals(
        x, require_shape(ctx, "diagonal", (*x.shape[:-2], *band.packed_shape))
    )


@family.kernel("MatrixBandPart", "BatchMatrixBandPart")
def lower_matrix_band_part(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower MatrixBandPart. A negative `num_lower` or `num_upper` keeps the whole triangle."""
    x = require_min_rank(ctx, "input", 2)
    lower, upper = (require_shape(ctx, name, ()) for name in ("num_lower", "num_upper"))
    ctx.check(
        lower <= x.shape[-2],
        f"num_lower must not exceed input.shape[-2]={x.shape[-2]}, got {{}}",
        lower,
    )
    ctx.check(
        upper <= x.shape[-1],
        f"num_upper must not exceed input.shape[-1]={x.shape[-1]}, got {{}}",
        upper,
    )
    k = _compute_diagonal_offsets(x.shape[-2:], lower.dtype)
    is_in_band = ((lower < 0) | (-k <= lower)) & ((upper < 0) | (k <= upper))
    return lax.select(lax.broadcast(is_in_band, x.shape[:-2]), x, lax.full_like(x, 0))


@family.kernel("Diag")
def lower_diag(ctx: XlaOpKernelContext) -> jax.Array:
    x = require_min_rank(ctx, "diagonal", 1)
    zeros = lax.full((x.size, x.size), 0, x.dtype)
    return Band(x.size, x.size).write_diagonals(zeros, x.ravel()).reshape(x.shape * 2)


@family.kernel("DiagPart")
def lower_diag_part(ctx: XlaOpKernelContext) -> jax.Array:
    x = require_min_rank(ctx, "input", 2)
    result_shape = x.shape[: x.ndim // 2]
    size = math.prod(result_shape)
    square = require_shape(ctx, "input", result_shape * 2).reshape(size, size)
    return (
        Band(size, size)
        .read_diagonals(square, _get_padding_value(ctx, x.dtype))
        .reshape(result_shape)
    )
