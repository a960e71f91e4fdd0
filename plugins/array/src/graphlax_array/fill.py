"""Ops that create a tensor by repeating values."""

from typing import Any

import jax
import numpy as np
from jax import lax

from graphlax import (
    UNDEFINED,
    Composite,
    InvalidArgumentError,
    Resource,
    Undefined,
    XlaOpKernelContext,
    is_known_equal,
    slicing,
)
from graphlax_array.arguments import (
    normalize_axis,
    read_constant_scalar,
    read_constant_shape,
    require_shape,
)
from graphlax_array.registry import family


@family.kernel("Fill")
def lower_fill(ctx: XlaOpKernelContext) -> jax.Array:
    shape = read_constant_shape(ctx, "dims")
    value = ctx.input("value")
    if value.shape not in ((), (1,)):
        raise InvalidArgumentError(f"value must be a scalar, got shape {list(value.shape)}")
    return lax.broadcast(lax.reshape(value, ()), shape)


@family.kernel("ZerosLike", "OnesLike")
def lower_constant_like(ctx: XlaOpKernelContext) -> Any:
    (x,) = ctx.inputs("x")
    if isinstance(x, Composite):
        return x.zeros_like()
    if isinstance(x, Resource | Undefined):
        return UNDEFINED
    return lax.full(x.shape, int(ctx.op == "OnesLike"), x.dtype)


@family.kernel("BroadcastTo")
def lower_broadcast_to(ctx: XlaOpKernelContext) -> jax.Array:
    x, shape = ctx.input("input"), read_constant_shape(ctx, "shape")
    if not slicing.is_broadcastable(x.shape, shape):
        raise InvalidArgumentError(
            f"input must be broadcastable to shape={list(shape)}, got input.shape={list(x.shape)}"
        )
    return lax.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


@family.kernel("Tile")
def lower_tile(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("input")
    require_shape(ctx, "multiples", (x.ndim,))
    pairs = list(zip(read_constant_shape(ctx, "multiples"), x.shape, strict=True))
    shape = [multiple * size for multiple, size in pairs]
    if all(is_known_equal(multiple, 1) or is_known_equal(size, 1) for multiple, size in pairs):
        return lax.broadcast_in_dim(x, shape, range(x.ndim))
    copies = lax.broadcast_in_dim(x, sum(pairs, ()), range(1, 2 * x.ndim, 2))
    return lax.reshape(copies, shape)


@family.kernel("OneHot")
def lower_one_hot(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower OneHot. An index outside [0, depth) produces a row of `off_value`."""
    indices = slicing.at_least_int32(ctx.input("indices"))
    depth = read_constant_scalar(ctx, "depth")
    if depth < 0:
        raise InvalidArgumentError(f"depth must be non-negative, got {depth}")
    if ctx.attr("axis") < -1:
        raise InvalidArgumentError(f"axis must be >= -1, got {ctx.attr('axis')}")
    axis = normalize_axis(ctx.attr("axis"), indices.ndim + 1)
    shape = (*indices.shape[:axis], depth, *indices.shape[axis:])
    broadcast_indices = lax.broadcast_in_dim(
        indices, shape, np.delete(range(len(shape)), axis).tolist()
    )
    is_on = broadcast_indices == lax.broadcasted_iota(indices.dtype, shape, axis)
    on_value, off_value = (require_shape(ctx, name, ()) for name in ("on_value", "off_value"))
    return lax.select(is_on, lax.broadcast(on_value, shape), lax.broadcast(off_value, shape))
