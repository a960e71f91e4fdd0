"""Ops that return shapes, or compute with them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_array.arguments import (
    normalize_axis,
    read_constant_scalar,
    replace_item,
)
from graphlax_array.registry import family


def get_shape(value: Any) -> tuple[int, ...]:
    """Return the shape of `value`. Lists and handles are scalars."""
    return tuple(getattr(value, "shape", ()))


@family.kernel("Shape", "ShapeN")
def lower_shape(ctx: XlaOpKernelContext) -> list[jax.Array]:
    return [jnp.array(get_shape(x), ctx.attr("out_type")) for x in ctx.inputs("input")]


@family.kernel("Size")
def lower_size(ctx: XlaOpKernelContext) -> jax.Array:
    return jnp.array(math.prod(get_shape(*ctx.inputs("input"))), ctx.attr("out_type"))


@family.kernel("Rank")
def lower_rank(ctx: XlaOpKernelContext) -> jax.Array:
    return jnp.array(len(get_shape(*ctx.inputs("input"))), np.int32)


@family.kernel("EnsureShape")
def lower_ensure_shape(ctx: XlaOpKernelContext) -> Any:
    actual, expected = ctx.input_shape("input"), ctx.attr("shape")
    if expected is not None and (
        len(actual) != len(expected)
        or any(b not in (None, a) for a, b in zip(actual, expected, strict=True))
    ):
        raise InvalidArgumentError(
            f"input.shape must be compatible with shape={list(expected)}, got {list(actual)}"
        )
    return ctx.input("input")


@family.kernel("ConcatOffset")
def lower_concat_offset(ctx: XlaOpKernelContext) -> list[jax.Array]:
    shapes = [tuple(ctx.constant(shape).tolist()) for shape in ctx.inputs("shape")]
    axis = validate_concat_axis(
        shapes, read_constant_scalar(ctx, "concat_dim"), "shape", "concat_dim"
    )
    offsets = itertools.accumulate((shape[axis] for shape in shapes[:-1]), initial=0)
    origin = (0,) * len(shapes[0])
    dtype = ctx.inputs("shape")[0].dtype
    return [jnp.array(replace_item(origin, axis, offset), dtype) for offset in offsets]


def validate_concat_axis(
    shapes: Sequence[tuple[int, ...]], axis: int, name: str, axis_name: str
) -> int:
    """Check that `shapes` differ only along `axis`, and return `axis` normalised."""
    axis = normalize_axis(axis, len(shapes[0]), axis_name)
    for index, shape in enumerate(shapes):
        if len(shape) != len(shapes[0]) or replace_item(shape, axis) != replace_item(
            shapes[0], axis
        ):
            raise InvalidArgumentError(
                f"{name}[{index}] must match {name}[0] in every dimension except "
                f"{axis_name}={axis}, got shapes {list(shape)} and {list(shapes[0])}"
            )
    return axis
