"""Ops that change the shape or the order of a tensor's elements."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import (
    InvalidArgumentError,
    XlaOpKernelContext,
    is_known_at_least,
    is_known_equal,
    slicing,
)
from graphlax_array.arguments import (
    normalize_axis,
    read_constant_int,
    read_constant_vector,
    replace_item,
    require_min_rank,
    require_shape,
)
from graphlax_array.registry import family


def _infer_missing_size(input_shape: tuple[int, ...], specified_sizes: tuple[int, ...]) -> int:
    """Return the size for the -1 of a Reshape. Zeros cancel, so an empty tensor has one too.

    Identical sizes are cancelled first, so that no guard depends on whether they are 0.
    """
    factors, divisors = list(input_shape), []
    for size in specified_sizes:
        matches = [i for i, factor in enumerate(factors) if is_known_equal(factor, size)]
        if matches:
            del factors[matches[0]]
        else:
            divisors.append(size)
    if not all(is_known_at_least(size, 1) for size in specified_sizes):
        factors = [size for size in factors if size != 0 or 0 not in specified_sizes]
    return math.prod(factors) // math.prod(size for size in divisors if size != 0)


@family.kernel("Reshape")
def lower_reshape(ctx: XlaOpKernelContext) -> jax.Array:
    input_shape = ctx.input_shape("tensor")
    requested_shape = read_constant_vector(ctx, "shape")
    if requested_shape.count(-1) > 1 or any(size < -1 for size in requested_shape):
        raise InvalidArgumentError(
            f"shape must be non-negative except for at most one -1, got {list(requested_shape)}"
        )
    shape = requested_shape
    if -1 in requested_shape:
        axis = requested_shape.index(-1)
        size = _infer_missing_size(input_shape, replace_item(requested_shape, axis))
        shape = replace_item(requested_shape, axis, size)
    if math.prod(shape) != math.prod(input_shape):
        raise InvalidArgumentError(
            f"shape must be compatible with the {math.prod(input_shape)} values of tensor (shape "
            f"{list(input_shape)}), got shape={list(requested_shape)}"
        )
    return lax.reshape(ctx.input("tensor"), shape)


@family.kernel("ExpandDims")
def lower_expand_dims(ctx: XlaOpKernelContext) -> jax.Array:
    shape = ctx.input_shape("input")
    axis = normalize_axis(read_constant_int(ctx, "dim"), len(shape) + 1, "dim")
    return lax.reshape(ctx.input("input"), (*shape[:axis], 1, *shape[axis:]))


@family.kernel("Squeeze")
def lower_squeeze(ctx: XlaOpKernelContext) -> jax.Array:
    shape = ctx.input_shape("input")
    axes = {normalize_axis(axis, len(shape), "squeeze_dims") for axis in ctx.attr("squeeze_dims")}
    for axis in axes:
        if shape[axis] != 1:
            raise InvalidArgumentError(
                f"input.shape[{axis}] must be 1 because squeeze_dims contains axis {axis}, got "
                f"shape {list(shape)}"
            )
    axes = axes or {axis for axis, size in enumerate(shape) if size == 1}
    kept_sizes = (size for axis, size in enumerate(shape) if axis not in axes)
    return lax.reshape(ctx.input("input"), tuple(kept_sizes))


@family.kernel("Transpose")
def lower_transpose(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("x")
    permutation = [
        normalize_axis(axis, x.ndim, "perm") for axis in read_constant_vector(ctx, "perm")
    ]
    if sorted(permutation) != list(range(x.ndim)):
        raise InvalidArgumentError(
            f"perm must be a permutation of the {x.ndim} axes of x, got {permutation}"
        )
    return lax.transpose(x, permutation)


@family.kernel("ConjugateTranspose")
def lower_conjugate_transpose(ctx: XlaOpKernelContext) -> jax.Array:
    return jnp.conj(lower_transpose(ctx))


@family.kernel("ReverseV2")
def lower_reverse_v2(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("tensor")
    if x.ndim == 0:
        return x
    axes = [normalize_axis(axis, x.ndim) for axis in read_constant_vector(ctx, "axis")]
    if len(set(axes)) != len(axes):
        raise InvalidArgumentError(f"axis must not contain duplicates, got {axes}")
    return lax.rev(x, axes)


@family.kernel("Reverse")
def lower_reverse(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("tensor")
    if x.ndim == 0:
        return x
    require_shape(ctx, "dims", (x.ndim,))
    return lax.rev(x, np.flatnonzero(ctx.constant_input("dims")).tolist())


@family.kernel("ReverseSequence")
def lower_reverse_sequence(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("input")
    time_axis = ctx.attr("seq_dim")
    batch_axis = ctx.attr("batch_dim")
    if time_axis == batch_axis or not (0 <= time_axis < x.ndim and 0 <= batch_axis < x.ndim):
        raise InvalidArgumentError(
            f"seq_dim and batch_dim must be distinct axes in [0, {x.ndim}), got "
            f"seq_dim={time_axis} and batch_dim={batch_axis}"
        )
    lengths = require_shape(ctx, "seq_lengths", (x.shape[batch_axis],))
    ctx.check_indices(lengths, x.shape[time_axis] + 1, "seq_lengths")
    axes = sorted([time_axis, batch_axis])
    grid_shape = [x.shape[axis] for axis in axes]
    steps = lax.broadcasted_iota(np.int32, grid_shape, axes.index(time_axis))
    ends = lax.broadcast_in_dim(lengths.astype(np.int32), grid_shape, [axes.index(batch_axis)])
    source_indices = lax.select(steps < ends, ends - 1 - steps, steps)
    dimension_numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(axis for axis in range(x.ndim) if axis not in (time_axis, batch_axis)),
        collapsed_slice_dims=(time_axis,),
        start_index_map=(time_axis,),
        operand_batching_dims=(batch_axis,),
        start_indices_batching_dims=(axes.index(batch_axis),),
    )
    sizes = replace_item(replace_item(x.shape, time_axis, 1), batch_axis, 1)
    if slicing.is_known_empty(x.shape):
        return x
    return lax.gather(x, source_indices[..., None], dimension_numbers, sizes, mode="clip")


@family.kernel("Roll")
def lower_roll(ctx: XlaOpKernelContext) -> jax.Array:
    x = require_min_rank(ctx, "input", 1)
    axes = [normalize_axis(axis, x.ndim) for axis in read_constant_vector(ctx, "axis")]
    shifts = slicing.Entries(ctx, require_shape(ctx, "shift", ctx.input_shape("axis")).ravel())
    for index, axis in enumerate(() if slicing.is_known_empty(x.shape) else axes):
        size = x.shape[axis]
        period = size if isinstance(size, int) else jnp.maximum(jnp.asarray(size), 1)
        split_index = -shifts[index] % period
        if slicing.is_traced(split_index):
            doubled = lax.concatenate([x, x], axis)
            x = slicing.read_block(doubled, replace_item((0,) * x.ndim, axis, split_index), x.shape)
        else:
            x = lax.concatenate(lax.split(x, [split_index, size - split_index], axis)[::-1], axis)
    return x


@family.kernel("Bitcast")
def lower_bitcast(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower Bitcast. XLA cannot bitcast complex numbers, so their float components are cast."""
    x, target_dtype = ctx.input("input"), ctx.attr("type")
    source_bytes, target_bytes = x.dtype.itemsize, target_dtype.itemsize
    if source_bytes < target_bytes and x.shape[-1:] != (target_bytes // source_bytes,):
        raise InvalidArgumentError(
            f"input.shape[-1] must be {target_bytes // source_bytes} to bitcast {x.dtype} to "
            f"type={target_dtype}, got shape {list(x.shape)}"
        )
    shape = x.shape[:-1] if source_bytes < target_bytes else x.shape
    if source_bytes > target_bytes:
        shape += (source_bytes // target_bytes,)
    if x.dtype.kind == "c":
        x = jnp.stack([lax.real(x), lax.imag(x)], axis=-1)
    component_dtype = np.finfo(target_dtype).dtype if target_dtype.kind == "c" else target_dtype
    if (ratio := component_dtype.itemsize // x.dtype.itemsize) > 1:
        x = x.reshape(x.size // ratio, ratio)
    components = lax.bitcast_convert_type(x, component_dtype)
    if target_dtype.kind != "c":
        return components.reshape(shape)
    pairs = components.reshape(*shape, 2)
    return lax.complex(pairs[..., 0], pairs[..., 1])
