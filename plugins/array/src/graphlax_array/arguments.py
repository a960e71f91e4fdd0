"""Reading and validating the arguments that many array ops share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphlax import InvalidArgumentError, XlaOpKernelContext, specialize_size
from graphlax.slicing import specialize_last_axis


def normalize_axis(axis: int, rank: int, name: str = "axis") -> int:
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"{name} must be in [{-rank}, {rank}), got {axis}")
    return specialize_size(axis) % rank


def read_constant_int(ctx: XlaOpKernelContext, name: str) -> int:
    """Return the scalar input `name`. As in most TensorFlow kernels, shape [1] is accepted too."""
    values = ctx.constant_ints(name)
    if len(values) != 1:
        shape = list(ctx.input_shape(name))
        raise InvalidArgumentError(f"{name} must be a scalar, got shape {shape}")
    return values[0]


def read_constant_scalar(ctx: XlaOpKernelContext, name: str) -> int:
    """Return the integer input `name`, which must have rank 0."""
    return ctx.constant_ints(name, rank=0)[0]


def read_constant_vector(ctx: XlaOpKernelContext, name: str) -> tuple[int, ...]:
    if len(shape := ctx.input_shape(name)) > 1:
        raise InvalidArgumentError(f"{name} must be a vector or scalar, got shape {list(shape)}")
    return ctx.constant_ints(name)


def read_constant_shape(ctx: XlaOpKernelContext, name: str) -> tuple[int, ...]:
    shape = read_constant_vector(ctx, name)
    if any(size < 0 for size in shape):
        raise InvalidArgumentError(f"{name} must be non-negative, got {list(shape)}")
    return shape


def read_constant_axis_pairs(
    ctx: XlaOpKernelContext, name: str, axis_count: int
) -> list[tuple[int, int]]:
    """Return the input `name` as one non-negative (before, after) pair per axis."""
    require_shape(ctx, name, (axis_count, 2))
    amounts = ctx.constant_ints(name)
    if any(amount < 0 for amount in amounts):
        raise InvalidArgumentError(f"{name} must be non-negative, got {list(amounts)}")
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def read_bounded_size(ctx: XlaOpKernelContext, size: jax.Array, max_size: int) -> int:
    """Return the scalar `size` as a dimension. Padding uses `max_size` as its capacity."""
    return ctx.constant(jnp.clip(size.astype(np.int64), 0, max_size)).item()


def require_shape(ctx: XlaOpKernelContext, name: str, shape: tuple[int, ...]) -> jax.Array:
    if (actual := ctx.input_shape(name)) != shape:
        raise InvalidArgumentError(f"{name} must have shape {list(shape)}, got {list(actual)}")
    return ctx.input(name)


def require_min_rank(ctx: XlaOpKernelContext, name: str, rank: int) -> jax.Array:
    if len(shape := ctx.input_shape(name)) < rank:
        raise InvalidArgumentError(f"{name} must have rank >= {rank}, got shape {list(shape)}")
    return ctx.input(name)


def get_sparse_indices(ctx: XlaOpKernelContext, name: str) -> jax.Array:
    """Return the matrix input `name`. Its column count is a rank, so it is static."""
    return specialize_last_axis(ctx.input(name, rank=2))


def get_sparse_input(
    ctx: XlaOpKernelContext, prefix: str = "", shape_name: str = "shape"
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the indices, values and dense shape from the inputs whose names have `prefix`."""
    indices = get_sparse_indices(ctx, f"{prefix}indices")
    entry_count, rank = indices.shape
    values = require_shape(ctx, f"{prefix}values", (entry_count,))
    shape = require_shape(ctx, prefix + shape_name, (rank,))
    return indices, values, specialize_last_axis(shape)


def get_sparse_inputs(ctx: XlaOpKernelContext) -> list[tuple[jax.Array, jax.Array, jax.Array]]:
    """Return the sparse tensors in the list inputs `indices`, `values` and `shapes`."""
    tensors = list(zip(*map(ctx.inputs, ("indices", "values", "shapes")), strict=True))
    for position, (indices, values, shape) in enumerate(tensors):
        if values.ndim != 1 or shape.ndim != 1 or indices.shape != values.shape + shape.shape:
            raise InvalidArgumentError(
                f"indices[{position}], values[{position}] and shapes[{position}] must have shapes "
                f"[N, rank], [N] and [rank], got {list(indices.shape)}, {list(values.shape)} and "
                f"{list(shape.shape)}"
            )
    return [
        (specialize_last_axis(indices), values, specialize_last_axis(shape))
        for indices, values, shape in tensors
    ]


def check_dense_shape(ctx: XlaOpKernelContext, shape: jax.Array, name: str) -> None:
    ctx.check(shape >= 0, f"{name} must be non-negative, got {{}}", shape)


def get_optional_attr(ctx: XlaOpKernelContext, name: str, default: Any) -> Any:
    """Return the attribute `name`, or `default` if this version of the op does not have it."""
    return ctx.attr(name) if ctx.has_attr(name) else default


def replace_item(items: tuple[int, ...], axis: int, *replacements: int) -> tuple[int, ...]:
    """Return `items` with the item at `axis` replaced by any number of `replacements`."""
    return (*items[:axis], *replacements, *items[axis + 1 :])
