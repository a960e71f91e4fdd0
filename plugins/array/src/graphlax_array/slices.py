"""Ops that read or write a slice."""

import jax

from graphlax import InvalidArgumentError, XlaOpKernelContext, slicing
from graphlax_array.arguments import read_constant_shape, require_shape
from graphlax_array.registry import family


@family.kernel("StridedSlice")
def lower_strided_slice(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("input")
    return slicing.strided_window(ctx, x.shape).read(x)


@family.kernel("StridedSliceGrad")
def lower_strided_slice_grad(ctx: XlaOpKernelContext) -> jax.Array:
    shape = read_constant_shape(ctx, "shape")
    window = slicing.strided_window(ctx, shape)
    return window.embed(require_shape(ctx, "dy", window.shape), shape)


@family.kernel("TensorStridedSliceUpdate")
def lower_strided_slice_update(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("input")
    return slicing.strided_window(ctx, x.shape).write(x, ctx.input("value"))


@family.kernel("Slice")
def lower_slice(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower Slice. A size of -1 extends to the end. `begin` is neither wrapped nor clamped."""
    x = ctx.input("input")
    begins = slicing.Entries(ctx, require_shape(ctx, "begin", (x.ndim,)))
    require_shape(ctx, "size", (x.ndim,))
    starts, sizes = [], []
    for axis, (size, limit) in enumerate(zip(ctx.constant_ints("size"), x.shape, strict=True)):
        start = begins[axis]
        if size == -1:
            start = ctx.constant(start).item() if slicing.is_traced(start) else start
            size = limit - start
        if not 0 <= size <= limit:
            raise InvalidArgumentError(f"size[{axis}] must be in [0, {limit}], got {size}")
        message = f"begin[{axis}] must be in [0, {limit - size}], got {{}}"
        if slicing.is_traced(start):
            ctx.check((start >= 0) & (start <= limit - size), message, start)
        elif not 0 <= start <= limit - size:
            raise InvalidArgumentError(message.format(start))
        starts.append(start)
        sizes.append(size)
    return slicing.read_block(x, starts, sizes)
