"""Gathers, scatters and slice assignments on a variable."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from graphlax import Resource, XlaOpKernelContext, indexing, slicing
from graphlax_variables.registry import family
from graphlax_variables.row_updates import update_rows
from graphlax_variables.state import (
    get_ref_output,
    get_variable,
    read_input_variable,
)

COMBINERS: list[indexing.Combiner] = ["update", "add", "sub", "min", "max"]


@family.kernel("ResourceGather", ignore=["validate_indices"])
def lower_gather(ctx: XlaOpKernelContext) -> jax.Array:
    params, indices = read_input_variable(ctx), ctx.input("indices")
    return indexing.gather(ctx, params, indices, batch_dims=ctx.attr("batch_dims"))


@family.kernel("ResourceGatherNd")
def lower_gather_nd(ctx: XlaOpKernelContext) -> jax.Array:
    return indexing.gather_nd(ctx, read_input_variable(ctx), ctx.input("indices"))


@family.kernel("ResourceStridedSliceAssign", "StridedSliceAssign")
def lower_strided_slice_assign(ctx: XlaOpKernelContext) -> Resource | None:
    variable = get_variable(ctx)
    old = read_input_variable(ctx)
    variable.value = slicing.strided_window(ctx, old.shape).write(old, ctx.input("value"))
    return get_ref_output(ctx, variable)


def divide_indexed_rows(
    ctx: XlaOpKernelContext, x: jax.Array, indices: jax.Array, updates: jax.Array
) -> jax.Array:
    """Divide once for each index: the product of the `updates` of one row may overflow."""
    indices, updates = indexing.validate_row_updates(ctx, x, indices, updates)
    if ctx.op == "ResourceScatterDiv" or jnp.issubdtype(x.dtype, jnp.integer):
        ctx.check(
            updates != 0,
            f"{updates.dtype} division by zero in {ctx.op}: updates must not contain 0",
        )
    return _combine_updates_in_order(lax.div, x, updates, indices)


def multiply_indexed_rows(
    ctx: XlaOpKernelContext, x: jax.Array, indices: jax.Array, updates: jax.Array
) -> jax.Array:
    indices, updates = indexing.validate_row_updates(ctx, x, indices, updates)
    return (
        x
        if slicing.is_known_empty(x.shape)
        else _multiply_rows(x, updates, indices.astype(slicing.index_dtype(x)))
    )


def _combine_updates_in_order(
    combine: Callable[..., jax.Array], x: jax.Array, updates: jax.Array, indices: jax.Array
) -> jax.Array:
    rows = updates.reshape(indices.size, *x.shape[1:])
    return update_rows(lambda old, row: (combine(old[0], row),), [x], indices.ravel(), rows)[0]


@jax.custom_jvp
def _multiply_rows(x: jax.Array, updates: jax.Array, indices: jax.Array) -> jax.Array:
    return x.at[indices].multiply(updates, wrap_negative_indices=False)


@_multiply_rows.defjvp
def _compute_multiply_rows_jvp(primals: Any, tangents: Any) -> Any:
    """Differentiate the sequential form. JAX's `scatter_mul` rule requires unique indices."""
    multiply = partial(_combine_updates_in_order, lax.mul, indices=primals[2])
    with jax.enable_x64(True):
        return jax.jvp(multiply, primals[:2], tangents[:2])


def register_scatter_kernel(op: str, scatter: Callable[..., jax.Array]) -> None:
    @family.kernel(op, f"Resource{op}", ignore=["use_locking"])
    def lower_scatter(ctx: XlaOpKernelContext) -> Resource | None:
        variable, indices, updates = get_variable(ctx), ctx.input("indices"), ctx.input("updates")
        variable.value = scatter(ctx, read_input_variable(ctx), indices, updates)
        return get_ref_output(ctx, variable)


register_scatter_kernel("ScatterDiv", divide_indexed_rows)
register_scatter_kernel("ScatterMul", multiply_indexed_rows)
for how in COMBINERS:
    register_scatter_kernel(f"Scatter{how.title()}", partial(indexing.scatter, how=how))
    register_scatter_kernel(f"ScatterNd{how.title()}", partial(indexing.scatter_nd, how=how))
