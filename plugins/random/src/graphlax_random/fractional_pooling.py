"""Fractional pooling (Graham, 2014): cells of two sizes, in a random order along each axis."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import InvalidArgumentError, UnsupportedOpError, XlaOpKernelContext
from graphlax_random.categorical import draw_permutation
from graphlax_random.philox import Stream, count_blocks
from graphlax_random.registry import family
from graphlax_random.sources import has_seed_attributes, make_seeded_stream, open_stream
from graphlax_random.variates import draw_uniform_variates

SPATIAL_AXES = 1, 2

# Indexed by offset within a cell, then by cell along one axis: the pixel index, and whether the
# offset is inside the cell.
Cells = tuple[Array, Array]


def _compute_max_pool(x: Array, rows: Cells, columns: Cells) -> Array:
    """Return the maximum of each cell.

    Columns are reduced first, so the gradient of a tie goes to the first pixel in row-major order.
    """
    limits = jnp.finfo if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo
    for axis, (pixels, _) in (2, columns), (1, rows):
        taps = [x.take(indices, axis, mode="clip") for indices in pixels]
        x = jnp.full_like(taps[0], limits(x.dtype).min)
        for tap in taps:
            x = lax.select(tap > x, tap, x)
    return x


def _compute_average_pool(x: Array, rows: Cells, columns: Cells) -> Array:
    for axis, (pixels, is_inside) in (2, columns), (1, rows):
        masks = lax.expand_dims(is_inside, range(2, 5 - axis))
        taps = (x.take(indices, axis, mode="clip") for indices in pixels)
        x = functools.reduce(
            lax.add, (jnp.where(*pair, 0) for pair in zip(masks, taps, strict=True))
        )
    heights, widths = (is_inside.sum(0, x.dtype) for _, is_inside in (rows, columns))
    return lax.div(x, jnp.broadcast_to(jnp.outer(heights, widths)[..., None], x.shape))


POOLS: dict[str, Callable[[Array, Cells, Cells], Array]] = {
    "FractionalAvgPool": _compute_average_pool,
    "FractionalMaxPool": _compute_max_pool,
}


@family.kernel(
    *POOLS, static_shape_reason="the cell boundaries are computed from a static height and width"
)
def lower_fractional_pool(ctx: XlaOpKernelContext) -> list[Array]:
    x = ctx.input("value", rank=4)
    stream, boundaries = _open_pooling_stream(ctx), []
    for axis, cell_count in zip(
        SPATIAL_AXES, _compute_output_spatial_shape(ctx, x.shape), strict=True
    ):
        draw_boundaries = (
            _draw_pseudo_random_boundaries if ctx.attr("pseudo_random") else _draw_random_boundaries
        )
        drawn, stream = draw_boundaries(ctx, stream, x.shape[axis], cell_count)
        boundaries.append(drawn)
    return [POOLS[ctx.op](x, *_compute_pooling_cells(ctx, boundaries, x.shape)), *boundaries]


@family.kernel(
    *(f"{op}Grad" for op in POOLS),
    static_shape_reason="the cell size depends on the height and width, and is unrolled",
)
def lower_fractional_pool_grad(ctx: XlaOpKernelContext) -> Array:
    out_backprop = ctx.input("out_backprop", rank=4)
    if ctx.has_input("orig_input"):
        x = lax.stop_gradient(ctx.input("orig_input", rank=4))
    else:
        x = jnp.zeros(ctx.constant_ints("orig_input_tensor_shape", rank=1), out_backprop.dtype)
    boundaries = [ctx.input(f"{name}_pooling_sequence", rank=1) for name in ("row", "col")]
    if (
        x.ndim != 4
        or out_backprop.shape != (x.shape[0], *(b.size - 1 for b in boundaries), x.shape[-1])
        or 0 in out_backprop.shape
    ):
        raise InvalidArgumentError(
            "out_backprop must have the non-empty shape [batch, len(row_pooling_sequence) - 1, "
            "len(col_pooling_sequence) - 1, depth] for a rank-4 original input, got shape "
            f"{list(out_backprop.shape)}, sequence lengths {[b.size for b in boundaries]} and "
            f"original input shape {list(x.shape)}"
        )
    pool, cells = (
        POOLS[ctx.op.removesuffix("Grad")],
        _compute_pooling_cells(ctx, boundaries, x.shape),
    )
    dtype = out_backprop.dtype if jnp.issubdtype(out_backprop.dtype, jnp.floating) else np.float64
    _, pullback = jax.vjp(lambda x: pool(x, *cells), x.astype(dtype))
    return pullback(out_backprop.astype(dtype))[0].astype(out_backprop.dtype)


def _compute_output_spatial_shape(ctx: XlaOpKernelContext, shape: tuple[int, ...]) -> list[int]:
    ratios = ctx.attr("pooling_ratio")
    if len(ratios) != 4 or not all(1 <= r <= size for r, size in zip(ratios, shape, strict=True)):
        raise InvalidArgumentError(
            f"pooling_ratio must be 4 numbers between 1 and value.shape={list(shape)}, "
            f"got {list(ratios)}"
        )
    if (ratios[0], ratios[3]) != (1, 1):
        raise UnsupportedOpError(
            "fractional pooling of the batch or depth dimension is not implemented: "
            f"pooling_ratio must start and end with 1, got {list(ratios)}"
        )
    return [int(np.float32(shape[axis]) / np.float32(ratios[axis])) for axis in SPATIAL_AXES]


def _open_pooling_stream(ctx: XlaOpKernelContext) -> Stream:
    """Return the op's stream. With `deterministic`, every call restarts it at block 0."""
    if ctx.attr("deterministic"):
        return make_seeded_stream(ctx, jnp.zeros((), np.uint64))
    if has_seed_attributes(ctx):
        raise InvalidArgumentError(
            "seed and seed2 must be 0 if deterministic=False, "
            f"got seed={ctx.attr('seed')} and seed2={ctx.attr('seed2')}"
        )
    return open_stream(ctx, 0)


def _draw_random_boundaries(
    ctx: XlaOpKernelContext, stream: Stream, length: int, cell_count: int
) -> tuple[Array, Stream]:
    """Return the boundaries of `cell_count` cells in random order, and the advanced stream."""
    size, larger_cell_count = divmod(length, cell_count)
    sizes = size + (draw_permutation(stream, cell_count, ctx.backend) < larger_cell_count).astype(
        np.int64
    )
    return jnp.pad(lax.cumsum(sizes), (1, 0)), stream.skip_blocks(
        np.uint64(count_blocks(cell_count))
    )


def _draw_pseudo_random_boundaries(
    _: Any, stream: Stream, length: int, cell_count: int
) -> tuple[Array, Stream]:
    """Return evenly spaced boundaries with a random offset, and the advanced stream.

    The offset is bounded so that the outer cells have the same two sizes as the inner ones.
    """
    ratio, size = length / cell_count, length // cell_count
    max_offset = min((size + 2) / ratio - 1, (length + 1 - size) / ratio - (cell_count - 1))
    offset = draw_uniform_variates(stream, np.uint64(0)) * max_offset
    inner = lax.ceil(ratio * (np.arange(1.0, cell_count) + offset)).astype(np.int64) - 1
    return jnp.pad(inner, 1, constant_values=(0, length)), stream.skip_blocks(np.uint64(1))


def _compute_pooling_cells(
    ctx: XlaOpKernelContext, boundaries: Sequence[Array], shape: Sequence[int]
) -> list[Cells]:
    """Return the row cells and the column cells. Overlapping cells share their boundary pixel."""
    overlap, cells = int(ctx.attr("overlapping")), []
    for axis, axis_boundaries in zip(SPATIAL_AXES, boundaries, strict=True):
        starts = axis_boundaries[:-1].astype(np.int32)
        ends = jnp.minimum(axis_boundaries[1:] + overlap, shape[axis]).astype(np.int32)
        expected_size = shape[axis] // starts.size + 1 + overlap
        max_size = ctx.constant(
            jnp.maximum((ends - starts).max(), expected_size), speculate=expected_size
        ).item()
        pixels = starts + lax.iota(np.int32, max_size)[:, None]
        cells.append((jnp.minimum(pixels, ends - 1), pixels < ends))
    return cells
