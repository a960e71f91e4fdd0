"""Empty, and the ops that fill a tensor row by row."""

import jax.numpy as jnp
from jax import Array, lax

from graphlax import InvalidArgumentError, XlaOpKernelContext, indexing
from graphlax_empty.registry import family


@family.kernel("Empty", ignore=["init"])
def lower_empty(ctx: XlaOpKernelContext) -> Array:
    """Return zeros, even where TensorFlow leaves the memory uninitialised."""
    shape = ctx.constant_ints("shape", rank=1)
    if any(size < 0 for size in shape):
        raise InvalidArgumentError(f"shape must be non-negative, got {list(shape)}")
    return lax.full(shape, 0, ctx.attr("dtype"))


INPLACE_COMBINERS: dict[str, indexing.Combiner] = {
    "InplaceAdd": "add",
    "InplaceSub": "sub",
    "InplaceUpdate": "update",
}


@family.kernel(*INPLACE_COMBINERS)
def lower_inplace_op(ctx: XlaOpKernelContext) -> Array:
    """Return `x` with the rows at `i` updated. Indices wrap around, and `x` is not modified."""
    x, indices, rows = ctx.inputs()
    if x.ndim == 0 or indices.ndim != 1 or rows.shape != (*indices.shape, *x.shape[1:]):
        raise InvalidArgumentError(
            "i must be a vector and v.shape must equal i.shape + x.shape[1:], got "
            f"x.shape={list(x.shape)}, i.shape={list(indices.shape)} and "
            f"v.shape={list(rows.shape)}"
        )
    if x.size == 0:
        return x
    return indexing.scatter(ctx, x, jnp.mod(indices, x.shape[0]), rows, INPLACE_COMBINERS[ctx.op])


@family.kernel("ParallelConcat", ignore=["shape"])
def lower_parallel_concat(ctx: XlaOpKernelContext) -> Array:
    rows = ctx.inputs("values")
    if any(row.shape != (1, *rows[0].shape[1:]) for row in rows):
        shapes = ", ".join(str(list(row.shape)) for row in rows)
        raise InvalidArgumentError(
            f"values must all have shape {[1, *rows[0].shape[1:]]}, got shapes {shapes}"
        )
    return lax.concatenate(rows, 0)
