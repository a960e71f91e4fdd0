"""Ops that pad a tensor."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext, is_known_equal, slicing
from graphlax_array.arguments import read_constant_axis_pairs, require_shape
from graphlax_array.registry import family

Paddings = Sequence[tuple[int, int]]


def apply_zero_padding(x: jax.Array, pairs: Paddings) -> jax.Array:
    return lax.pad(x, np.zeros((), x.dtype), [(*pair, 0) for pair in pairs])


@family.kernel("Pad", "PadV2")
def lower_pad(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("input")
    paddings = require_shape(ctx, "paddings", (x.ndim, 2))
    value = require_shape(ctx, "constant_values", ()) if ctx.op == "PadV2" else x.dtype.type(0)
    if ctx.try_constant(paddings) is not None:
        return lax.pad(
            x, value, [(*pair, 0) for pair in read_constant_axis_pairs(ctx, "paddings", x.ndim)]
        )
    # In the gradient of a Slice at a run-time position, only the totals are constant.
    before, after = (lax.index_in_dim(paddings, side, 1, keepdims=False) for side in (0, 1))
    totals = ctx.constant(before + after).tolist()
    if any(total < 0 for total in totals):
        raise InvalidArgumentError(f"paddings must be non-negative, got per-axis sums {totals}")
    ctx.check(paddings >= 0, "paddings must be non-negative, got {}", paddings)
    padded = lax.broadcast(value, [n + total for n, total in zip(x.shape, totals, strict=True)])
    entries = slicing.Entries(ctx, before)
    starts = [0 if is_known_equal(total, 0) else entries[axis] for axis, total in enumerate(totals)]
    return slicing.update_block(padded, x, starts)


def _apply_mirror_padding(x: jax.Array, pairs: Paddings, mode: str) -> jax.Array:
    edge_offset = int(mode == "REFLECT")  # A reflection does not repeat the edge.
    for axis, (before, after) in enumerate(pairs):
        size = x.shape[axis]
        if before > size - edge_offset or after > size - edge_offset:
            raise InvalidArgumentError(
                f"paddings[{axis}] must be less than {size - edge_offset + 1} for mode={mode!r} "
                f"and input size {size}, got [{before}, {after}]"
            )
        head = lax.slice_in_dim(x, edge_offset, edge_offset + before, axis=axis)
        tail = lax.slice_in_dim(x, size - edge_offset - after, size - edge_offset, axis=axis)
        if not is_known_equal(before + after, 0):
            x = lax.concatenate([lax.rev(head, [axis]), x, lax.rev(tail, [axis])], axis)
    return x


@family.kernel("MirrorPad")
def lower_mirror_pad(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("input")
    return _apply_mirror_padding(
        x, read_constant_axis_pairs(ctx, "paddings", x.ndim), ctx.attr("mode")
    )


@family.kernel("MirrorPadGrad")
def lower_mirror_pad_grad(ctx: XlaOpKernelContext) -> list[jax.Array]:
    gradient, mode = ctx.input("input"), ctx.attr("mode")
    pairs = read_constant_axis_pairs(ctx, "paddings", gradient.ndim)
    unpadded_shape = [size - sum(pair) for size, pair in zip(gradient.shape, pairs, strict=True)]
    if any(size < 0 for size in unpadded_shape):
        raise InvalidArgumentError(
            f"the per-axis sums of paddings must not exceed input.shape={list(gradient.shape)}, "
            f"got paddings={pairs}"
        )
    unpadded = jax.ShapeDtypeStruct(unpadded_shape, gradient.dtype)
    return jax.linear_transpose(lambda x: _apply_mirror_padding(x, pairs, mode), unpadded)(gradient)
