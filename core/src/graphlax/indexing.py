"""Gathers and scatters with TensorFlow's checks, for the kernels of tensors and of variables."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.context import XlaOpKernelContext
from graphlax.dimensions.scope import is_known_at_least, is_known_equal
from graphlax.errors import InvalidArgumentError, UnsupportedOpError
from graphlax.node_context import NodeContext
from graphlax.slicing import (
    at_least_int32,
    index_dtype,
    is_known_empty,
    read_block,
    specialize_last_axis,
    update_block,
)

# With repeated indices, the last update wins in both "update" and "tensor_update". Only that one
# gets a gradient in "update". All of them do in "tensor_update", which is TensorFlow's rule for
# TensorScatterUpdate, SparseToDense and TensorListScatter.
Combiner = Literal["update", "tensor_update", "add", "sub", "min", "max"]

# Up to this many rows for each index, a table of all rows finds duplicates faster than a sort does.
MAX_TABLE_ROWS_PER_INDEX = 256

# For each combiner: the function that applies a single update, and the scatter that applies many.
_COMBINERS = {
    "update": (lambda _, update: update, lax.scatter),
    "tensor_update": (lambda _, update: update, lax.scatter),
    "add": (lax.add, lax.scatter_add),
    "sub": (lax.sub, lax.scatter_sub),
    "min": (lax.min, lax.scatter_min),
    "max": (lax.max, lax.scatter_max),
}


def gather(
    ctx: XlaOpKernelContext,
    params: jax.Array,
    indices: jax.Array,
    axis: int | None = None,
    batch_dims: int = 0,
) -> jax.Array:
    """Compute `tf.gather`. By default, `axis` is the first axis after the batch dimensions."""
    axis, batch_dims = normalize_gather_axes(params, indices, axis, batch_dims)
    outer_shape, inner_shape = params.shape[:axis], params.shape[axis + 1 :]
    shape = (*outer_shape, *indices.shape[batch_dims:], *inner_shape)
    indices = at_least_int32(indices)
    _check_gather_indices(ctx, indices, params.shape[axis], math.prod(outer_shape + inner_shape))
    if is_known_empty(shape + params.shape):
        return lax.full(shape, 0, params.dtype)
    if is_known_equal(indices.size, 1):
        starts = [lax.reshape(indices, ()) if i == axis else 0 for i in range(params.ndim)]
        return lax.reshape(read_block(params, starts, (*outer_shape, 1, *inner_shape)), shape)
    batch_axes = tuple(range(batch_dims))
    dimension_numbers = lax.GatherDimensionNumbers(
        offset_dims=(*range(batch_dims, axis), *range(len(shape) - len(inner_shape), len(shape))),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        operand_batching_dims=batch_axes,
        start_indices_batching_dims=batch_axes,
    )
    sizes = (*(1,) * batch_dims, *outer_shape[batch_dims:], 1, *inner_shape)
    return lax.gather(
        params, _narrow_indices(indices, params)[..., None], dimension_numbers, sizes, mode="clip"
    )


def _check_gather_indices(
    ctx: XlaOpKernelContext, indices: jax.Array, limit: Any, slice_size: int
) -> None:
    """Check `indices` against `limit`. TensorFlow does not if `slice_size` is 0."""
    if not is_known_at_least(slice_size, 1):
        is_checked = jnp.asarray(slice_size) > 0
        indices, limit = jnp.where(is_checked, indices, 0), jnp.where(is_checked, limit, 1)
    ctx.check_indices(indices, limit)


def _require_nonempty_target(
    ctx: XlaOpKernelContext, x: jax.Array, index_count: int, message: str
) -> None:
    """Fail with `message` if `x` is empty and `index_count` is positive."""
    if is_known_empty(x.shape):
        raise InvalidArgumentError(message)
    if not is_known_at_least(x.size, 1):
        ctx.check((jnp.asarray(x.size) > 0) | (jnp.asarray(index_count) == 0), message)


def normalize_gather_axes(
    params: Any, indices: Any, axis: int | None, batch_dims: int
) -> tuple[int, int]:
    """Validate `axis` and `batch_dims` of `tf.gather`, and return them as non-negative numbers."""
    if not -indices.ndim <= batch_dims <= indices.ndim:
        raise InvalidArgumentError(
            f"batch_dims must be in [{-indices.ndim}, {indices.ndim}] for "
            f"indices.shape={list(indices.shape)}, got {batch_dims}"
        )
    batch_dims += indices.ndim if batch_dims < 0 else 0
    axis = batch_dims if axis is None else axis
    if not -params.ndim <= axis < params.ndim:
        min_rank = -axis if axis < 0 else axis + 1
        raise InvalidArgumentError(
            f"axis={axis} requires params of rank >= {min_rank}, got shape {list(params.shape)}"
        )
    axis %= params.ndim
    if axis < batch_dims:
        raise InvalidArgumentError(f"batch_dims must be <= axis={axis}, got {batch_dims}")
    if params.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise InvalidArgumentError(
            f"the first batch_dims={batch_dims} dimensions of params and indices must be equal, "
            f"got shapes {list(params.shape)} and {list(indices.shape)}"
        )
    return axis, batch_dims


def gather_nd(ctx: XlaOpKernelContext, params: jax.Array, indices: jax.Array) -> jax.Array:
    """Compute `tf.gather_nd`, following the node's `bad_indices_policy` if it has one."""
    if params.ndim < 1 or indices.ndim < 1:
        raise InvalidArgumentError(
            "params and indices must have rank >= 1, "
            f"got shapes {list(params.shape)} and {list(indices.shape)}"
        )
    indices = specialize_last_axis(indices)
    *batch_shape, depth = indices.shape
    if depth > params.ndim:
        raise InvalidArgumentError(
            f"indices.shape[-1] must be <= rank(params)={params.ndim}, "
            f"got shape {list(indices.shape)}"
        )
    shape = *batch_shape, *params.shape[depth:]
    ignores_bad_indices = should_ignore_bad_indices(ctx)
    if is_known_empty(batch_shape):
        return lax.full(shape, 0, params.dtype)
    _require_nonempty_target(
        ctx,
        params,
        math.prod(batch_shape),
        f"params must be non-empty for indices.shape={list(indices.shape)}, "
        f"got shape {list(params.shape)}",
    )
    if depth == 0:
        return lax.broadcast(params, batch_shape)
    indices = at_least_int32(indices)
    if not ignores_bad_indices:
        _check_coordinates(ctx, indices, params.shape, "param shape")
    if is_known_equal(math.prod(batch_shape), 1) and not ignores_bad_indices:
        sizes = (*(1,) * depth, *params.shape[depth:])
        return lax.reshape(
            read_block(params, _get_slice_starts(indices, params.ndim), sizes), shape
        )
    return _gather_slices(params, indices, "fill" if ignores_bad_indices else "clip")


def scatter(
    ctx: XlaOpKernelContext, x: jax.Array, indices: jax.Array, updates: jax.Array, how: Combiner
) -> jax.Array:
    """Combine `updates`, or one scalar, with the rows of `x` at `indices`.

    Updates of one row all take effect. With "update", the last one wins.
    """
    indices, rows = validate_row_updates(ctx, x, indices, updates)
    return _apply_updates(
        ctx, x, lax.expand_dims(indices, [-1]), rows, how, ignores_bad_indices=False
    )


def validate_row_updates(
    ctx: XlaOpKernelContext, x: jax.Array, indices: jax.Array, updates: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Check the operands of `scatter`. Return `indices`, and `updates` with one row for each."""
    shape = (*indices.shape, *x.shape[1:])
    if x.ndim < 1:
        raise InvalidArgumentError("the scatter target x must have rank >= 1, got shape []")
    if updates.shape not in ((), shape):
        raise InvalidArgumentError(
            "updates.shape must be [] or indices.shape + x.shape[1:] for the scatter target x, "
            f"got updates.shape={list(updates.shape)}, indices.shape={list(indices.shape)}, "
            f"x.shape={list(x.shape)}"
        )
    indices = at_least_int32(indices)
    ctx.check_indices(indices, x.shape[0])
    return indices, jnp.broadcast_to(updates, shape)


def scatter_nd(
    ctx: XlaOpKernelContext, x: jax.Array, indices: jax.Array, updates: jax.Array, how: Combiner
) -> jax.Array:
    """Like `scatter`, combine `updates` with `x`, at the coordinates in the last axis of `indices`.

    Follows the node's `bad_indices_policy`, if it has one.
    """
    ignores_bad_indices = should_ignore_bad_indices(ctx)
    if x.ndim < 1 or indices.ndim < 1:
        raise InvalidArgumentError(
            "the scatter target x and indices must have rank >= 1, "
            f"got shapes {list(x.shape)} and {list(indices.shape)}"
        )
    if is_known_empty(indices.shape) and is_known_empty(updates.shape):
        return x
    _require_nonempty_target(
        ctx,
        x,
        indices.size + updates.size,
        f"indices and updates must be empty for the scatter target x.shape={list(x.shape)}, "
        f"got shapes {list(indices.shape)} and {list(updates.shape)}",
    )
    indices = at_least_int32(lax.expand_dims(indices, [1]) if indices.ndim == 1 else indices)
    indices = specialize_last_axis(indices)
    *batch_shape, depth = indices.shape
    if not 0 < depth <= x.ndim or updates.shape != (*batch_shape, *x.shape[depth:]):
        raise InvalidArgumentError(
            f"indices.shape[-1] must be in [1, {x.ndim}] and updates.shape must equal "
            "indices.shape[:-1] + x.shape[indices.shape[-1]:] for the scatter target x, "
            f"got updates.shape={list(updates.shape)}, indices.shape={list(indices.shape)}, "
            f"x.shape={list(x.shape)}"
        )
    if not ignores_bad_indices:
        _check_coordinates(ctx, indices, x.shape, "shape")
    return _apply_updates(ctx, x, indices, updates, how, ignores_bad_indices)


def _apply_updates(
    ctx: XlaOpKernelContext,
    x: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    combiner: Combiner,
    ignores_bad_indices: bool,
) -> jax.Array:
    if is_known_empty(updates.shape + x.shape):
        return x
    if combiner in ("min", "max") and jnp.issubdtype(x.dtype, jnp.floating):
        # TensorFlow skips a NaN in `updates`, and keeps a NaN in `x`.
        updates = jnp.where(jnp.isnan(updates), np.inf if combiner == "min" else -np.inf, updates)
    combiner = "max" if combiner == "add" and x.dtype == bool else combiner
    *batch_shape, depth = indices.shape
    if is_known_equal(math.prod(batch_shape), 1) and not ignores_bad_indices:
        starts = _get_slice_starts(indices, x.ndim)
        block = updates.reshape((1,) * depth + x.shape[depth:])
        combined = _COMBINERS[combiner][0](read_block(x, starts, block.shape), block)
        return update_block(x, combined, starts)
    if combiner not in ("update", "tensor_update"):
        return _scatter_slices(x, indices, updates, combiner)
    indices = _narrow_indices(indices, x)
    if combiner == "tensor_update" and jnp.issubdtype(x.dtype, jnp.inexact):
        updates = _share_gradient(x.shape, updates, indices)
    # Only the CPU applies updates in order.
    if ctx.backend != "cpu" and not are_known_unique(ctx, indices):
        indices = jnp.where(mark_last_occurrences(indices, x.shape)[..., None], indices, -1)
    return _scatter_slices(x, indices, updates, combiner)


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def _share_gradient(shape: tuple[int, ...], updates: jax.Array, indices: jax.Array) -> jax.Array:
    """Return `updates`, each of which gets the gradient of the last one with equal `indices`."""
    return updates


@_share_gradient.defjvp
def _sum_tangents_by_coordinate(shape: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    updates, indices = primals
    with jax.enable_x64(True):
        positions = find_last_occurrences(indices, shape)
        zeros = lax.full((positions.size, *updates.shape[positions.ndim :]), 0, updates.dtype)
        sums = _scatter_slices(zeros, positions[..., None], tangents[0], "add")
        return _share_gradient(shape, updates, indices), sums.reshape(updates.shape)


def _gather_slices(x: jax.Array, indices: jax.Array, mode: str) -> jax.Array:
    *batch_shape, depth = indices.shape
    indexed_axes = tuple(range(depth))
    slice_axes = tuple(range(len(batch_shape), len(batch_shape) + x.ndim - depth))
    dimension_numbers = lax.GatherDimensionNumbers(slice_axes, indexed_axes, indexed_axes)
    sizes = (1,) * depth + x.shape[depth:]
    return lax.gather(
        x, _narrow_indices(indices, x), dimension_numbers, sizes, mode=mode, fill_value=0
    )


def _scatter_slices(
    x: jax.Array, indices: jax.Array, updates: jax.Array, combiner: Combiner
) -> jax.Array:
    indexed_axes = tuple(range(indices.shape[-1]))
    slice_axes = tuple(range(indices.ndim - 1, updates.ndim))
    dimension_numbers = lax.ScatterDimensionNumbers(slice_axes, indexed_axes, indexed_axes)
    return _COMBINERS[combiner][1](
        x, _narrow_indices(indices, x), updates, dimension_numbers, mode="drop"
    )


def _narrow_indices(indices: jax.Array, x: jax.Array) -> jax.Array:
    """Convert `indices` to the index dtype of `x`. Out-of-range indices stay out of range."""
    dtype = index_dtype(x)
    if indices.dtype.itemsize > dtype.itemsize:
        indices = jnp.clip(indices, -1, np.iinfo(dtype).max)
    return indices.astype(dtype)


def are_known_unique(ctx: XlaOpKernelContext, indices: jax.Array) -> bool:
    """Return whether the coordinates in the last axis of `indices` are distinct constants."""
    constant = ctx.try_constant(indices)
    if constant is None or constant.dtype == object:  # Symbolic sizes cannot be sorted.
        return False
    coordinates = constant.reshape(-1, constant.shape[-1])
    return len(np.unique(coordinates, axis=0)) == len(coordinates)


def mark_last_occurrences(indices: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Return a mask of the coordinates that no later coordinate equals.

    The coordinates lie in the last axis of `indices`, and index into `shape`.
    """
    return find_last_occurrences(indices, shape) == enumerate_coordinates(indices)


def enumerate_coordinates(indices: jax.Array) -> jax.Array:
    """Return the row-major position of each coordinate in the last axis of `indices`."""
    return lax.iota(np.int32, math.prod(indices.shape[:-1])).reshape(indices.shape[:-1])


def find_last_occurrences(indices: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Return, for each coordinate, the position of the last one that equals it.

    The arguments are those of `mark_last_occurrences`. An out-of-range coordinate may be
    treated as unique.
    """
    order, depth = enumerate_coordinates(indices), indices.shape[-1]
    row_count = math.prod(shape[:depth])
    is_static = isinstance(row_count, int) and isinstance(order.size, int)
    if is_static and row_count > MAX_TABLE_ROWS_PER_INDEX * order.size > 0:
        return _find_last_occurrences_by_sorting(indices.reshape(-1, depth)).reshape(order.shape)
    table = _scatter_slices(lax.full(shape[:depth], 0, np.int32), indices, order, "max")
    return lax.max(_gather_slices(table, indices, "fill"), order)


def _find_last_occurrences_by_sorting(coordinates: jax.Array) -> jax.Array:
    count, depth = coordinates.shape
    positions = lax.iota(np.int32, count)
    *columns, order = lax.sort([*coordinates.T, positions], num_keys=depth)
    differs = functools.reduce(lax.bitwise_or, (x[:-1] != x[1:] for x in columns))
    ends = lax.cummin(jnp.where(jnp.append(differs, True), positions, count), reverse=True)
    return _scatter_slices(
        positions, order[:, None], _gather_slices(order, ends[:, None], "clip"), "update"
    )


def _get_slice_starts(indices: jax.Array, rank: int) -> list[jax.Array | int]:
    """Return the `rank` start indices of the slice that the one coordinate in `indices` selects."""
    flat = indices.ravel()
    coordinates = [lax.index_in_dim(flat, axis, keepdims=False) for axis in range(flat.size)]
    return [*coordinates, *[0] * (rank - flat.size)]


def should_ignore_bad_indices(ctx: NodeContext) -> bool:
    """Return whether the node's `bad_indices_policy` is "IGNORE"."""
    policy = ctx.attr("bad_indices_policy") if ctx.has_attr("bad_indices_policy") else ""
    if policy not in ("", "DEFAULT", "ERROR", "IGNORE"):
        raise UnsupportedOpError(
            f"bad_indices_policy must be '', 'DEFAULT', 'ERROR' or 'IGNORE', got {policy!r}"
        )
    return policy == "IGNORE"


def _check_coordinates(
    ctx: XlaOpKernelContext, indices: jax.Array, shape: tuple[int, ...], shape_name: str
) -> None:
    *batch_shape, depth = indices.shape
    rows = indices.reshape(math.prod(batch_shape), depth)
    is_in_range = (rows >= 0) & (rows < jnp.array([shape[:depth]], rows.dtype))

    def format_message(position: np.ndarray, row: np.ndarray) -> str:
        subscript = (
            f"[{','.join(map(str, np.unravel_index(position, batch_shape)))}]"
            if batch_shape
            else ""
        )
        return f"indices{subscript} = {row.tolist()} does not index into {shape_name} {list(shape)}"

    first_invalid = (
        0 if is_known_equal(rows.shape[0], 1) else lax.argmin(is_in_range.all(axis=1), 0, np.int32)
    )
    row = read_block(rows, [first_invalid, 0], [1, depth]).ravel()
    ctx.check(is_in_range, format_message, jnp.asarray(first_invalid, np.int32), row)
