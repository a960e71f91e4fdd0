"""Ops that read or write at a tensor of indices."""

import jax
from jax import lax

from graphlax import XlaOpKernelContext, indexing
from graphlax_array.arguments import read_constant_scalar, read_constant_shape
from graphlax_array.registry import family

TENSOR_SCATTER_COMBINERS: dict[str, indexing.Combiner] = {
    "ScatterNdNonAliasingAdd": "add",
    "TensorScatterAdd": "add",
    "TensorScatterMax": "max",
    "TensorScatterMin": "min",
    "TensorScatterSub": "sub",
    "TensorScatterUpdate": "tensor_update",
}


@family.kernel("Gather", ignore=["validate_indices"])  # TensorFlow validates them regardless.
def lower_gather(ctx: XlaOpKernelContext) -> jax.Array:
    return indexing.gather(ctx, ctx.input("params"), ctx.input("indices"))


@family.kernel("GatherV2")
def lower_gather_v2(ctx: XlaOpKernelContext) -> jax.Array:
    axis = read_constant_scalar(ctx, "axis")
    batch_dims = ctx.attr("batch_dims")
    return indexing.gather(ctx, ctx.input("params"), ctx.input("indices"), axis, batch_dims)


@family.kernel("GatherNd")
def lower_gather_nd(ctx: XlaOpKernelContext) -> jax.Array:
    return indexing.gather_nd(ctx, ctx.input("params"), ctx.input("indices"))


@family.kernel("ScatterNd")
def lower_scatter_nd(ctx: XlaOpKernelContext) -> jax.Array:
    updates = ctx.input("updates")
    zeros = lax.full(read_constant_shape(ctx, "shape"), 0, updates.dtype)
    return indexing.scatter_nd(ctx, zeros, ctx.input("indices"), updates, "add")


@family.kernel(*TENSOR_SCATTER_COMBINERS)
def lower_tensor_scatter(ctx: XlaOpKernelContext) -> jax.Array:
    tensor, indices, updates = ctx.inputs()
    return indexing.scatter_nd(ctx, tensor, indices, updates, TENSOR_SCATTER_COMBINERS[ctx.op])
