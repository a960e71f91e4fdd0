"""Ops that change the shape or the order of a tensor's elements."""

import math

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError
from graphlax_strings.arrays import (
    check_indices,
    get_int_input,
    get_vector_input,
    require_min_rank,
    require_shape,
)
from graphlax_strings.registry import family


@family.host_kernel("Reshape")
def reshape_tensor(ctx: HostKernelContext) -> np.ndarray:
    x, shape = ctx.input("tensor"), get_vector_input(ctx, "shape")
    if min(shape, default=0) < -1:
        raise InvalidArgumentError(f"shape must be non-negative except for one -1, got {shape}")
    if -1 in shape and 0 in shape:  # TensorFlow infers the size from the non-zero sizes.
        element_count = math.prod(filter(None, x.shape))
        shape[shape.index(-1)] = element_count // abs(math.prod(filter(None, shape)))
    return x.reshape(shape)


@family.host_kernel("ExpandDims")
def expand_dims(ctx: HostKernelContext) -> np.ndarray:
    return np.expand_dims(ctx.input("input"), get_int_input(ctx, "dim"))


@family.host_kernel("Squeeze", attributes=["squeeze_dims"])
def squeeze_dims(ctx: HostKernelContext) -> np.ndarray:
    x = ctx.input("input")
    axes = {axis + x.ndim if -x.ndim <= axis < 0 else axis for axis in ctx.attr("squeeze_dims")}
    return x.squeeze(tuple(axes) or None)


@family.host_kernel("Transpose", "ConjugateTranspose")
def transpose_tensor(ctx: HostKernelContext) -> np.ndarray:
    return ctx.input("x").transpose(get_vector_input(ctx, "perm"))


@family.host_kernel("Reverse", "ReverseV2")
def reverse_axes(ctx: HostKernelContext) -> np.ndarray:
    x = ctx.input("tensor")
    if x.ndim == 0:
        return x
    if ctx.has_input("dims"):
        return np.flip(x, tuple(np.flatnonzero(require_shape(ctx, "dims", (x.ndim,)))))
    return np.flip(x, tuple(get_vector_input(ctx, "axis")))


@family.host_kernel("ReverseSequence", attributes=["seq_dim", "batch_dim"])
def reverse_sequences(ctx: HostKernelContext) -> np.ndarray:
    axes = ctx.attr("batch_dim"), ctx.attr("seq_dim")
    if min(axes) < 0:
        raise InvalidArgumentError(f"batch_dim and seq_dim must be non-negative, got {axes}")
    x = np.moveaxis(ctx.input("input"), axes, (0, 1))
    lengths = require_shape(ctx, "seq_lengths", x.shape[:1])
    check_indices(lengths, x.shape[1] + 1, "seq_lengths")
    steps, ends = np.arange(x.shape[1]), lengths[:, None]
    source_steps = np.where(steps < ends, ends - 1 - steps, steps)
    return np.moveaxis(x[np.arange(len(x))[:, None], source_steps], (0, 1), axes)


@family.host_kernel("Roll")
def roll_axes(ctx: HostKernelContext) -> np.ndarray:
    require_shape(ctx, "shift", ctx.input_shape("axis"))
    shifts, axes = get_vector_input(ctx, "shift"), get_vector_input(ctx, "axis")
    return np.roll(require_min_rank(ctx, "input", 1), shifts, axes)
