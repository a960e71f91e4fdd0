"""Ops that create a tensor by repeating values, or that pad one."""

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError, Opaque, UnsupportedOpError
from graphlax_strings.arrays import (
    EMPTY_STRING,
    get_scalar_input,
    get_vector_input,
    make_filled_array,
    require_shape,
    validate_output_shape,
)
from graphlax_strings.registry import family


@family.host_kernel("Fill")
def fill_tensor(ctx: HostKernelContext) -> np.ndarray:
    value = ctx.input("value")
    if value.shape not in ((), (1,)):
        raise InvalidArgumentError(f"value must be a scalar, got shape {list(value.shape)}")
    return make_filled_array(get_vector_input(ctx, "dims"), value.reshape(()))


@family.host_kernel("ZerosLike")
def make_empty_strings_like(ctx: HostKernelContext) -> np.ndarray:
    if ctx.output_dtype() is not Opaque.STRING:
        raise UnsupportedOpError(f"ZerosLike on the host requires T=string, got {ctx.attr('T')}")
    return make_filled_array(ctx.input_shape("x"))


@family.host_kernel("Empty", attributes=["init"])
def make_empty_strings(ctx: HostKernelContext) -> np.ndarray:
    return make_filled_array(ctx.input("shape", rank=1).tolist())


@family.host_kernel("BroadcastTo")
def broadcast_tensor(ctx: HostKernelContext) -> np.ndarray:
    validate_output_shape(shape := get_vector_input(ctx, "shape"))
    return np.broadcast_to(ctx.input("input"), shape).copy()


@family.host_kernel("Tile")
def tile_tensor(ctx: HostKernelContext) -> np.ndarray:
    x = ctx.input("input")
    multiples = require_shape(ctx, "multiples", (x.ndim,)).tolist()
    validate_output_shape([*multiples, *x.shape])
    return np.tile(x, multiples)


@family.host_kernel("OneHot", attributes=["axis"])
def encode_one_hot(ctx: HostKernelContext) -> np.ndarray:
    indices, depth = ctx.input("indices"), get_scalar_input(ctx, "depth")
    if (axis := ctx.attr("axis")) < -1:
        raise InvalidArgumentError(f"axis must be >= -1, got {axis}")
    rows = make_filled_array((*indices.shape, depth), ctx.input("off_value", rank=0))
    rows[indices[..., None] == np.arange(depth)] = ctx.input("on_value", rank=0)
    return np.moveaxis(rows, -1, axis)


def _get_paddings(ctx: HostKernelContext) -> list[tuple[int, int, int]]:
    """Return for each axis of the input: the padding before it, its size, and the padding after."""
    shape = ctx.input_shape("input")
    paddings = require_shape(ctx, "paddings", (len(shape), 2))
    if (paddings < 0).any():
        raise InvalidArgumentError(f"paddings must be non-negative, got {paddings.tolist()}")
    return [(x[0], size, x[1]) for x, size in zip(paddings.tolist(), shape, strict=True)]


@family.host_kernel("Pad", "PadV2")
def pad_with_constant(ctx: HostKernelContext) -> np.ndarray:
    value = ctx.input("constant_values", rank=0) if ctx.op == "PadV2" else EMPTY_STRING
    paddings = _get_paddings(ctx)
    padded = make_filled_array(list(map(sum, paddings)), value)
    window = tuple(slice(before, before + size) for before, size, _ in paddings)
    padded[window or ...] = ctx.input("input")
    return padded


@family.host_kernel("MirrorPad", attributes=["mode"])
def pad_with_mirror_image(ctx: HostKernelContext) -> np.ndarray:
    x, mode = ctx.input("input"), ctx.attr("mode")
    for axis, (before, size, after) in enumerate(_get_paddings(ctx)):
        if max(before, after) > (max_padding := size - (mode == "REFLECT")):
            raise InvalidArgumentError(
                f"paddings[{axis}] must be at most {max_padding} for mode={mode!r} and input size "
                f"{size}, got [{before}, {after}]"
            )
        x = x.take(np.pad(np.arange(size), (before, after), mode.lower()), axis)
    return x
