"""Ops that return the shape of their input, or the input itself."""

import math
from typing import Any

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError, UnsupportedOpError, partial_shapes
from graphlax_strings.registry import family


@family.host_kernel("Shape", "ShapeN")
def compute_shapes(ctx: HostKernelContext) -> list[Any]:
    dtype = ctx.attr("out_type")
    return [ctx.make_shape_output(getattr(x, "shape", ()), dtype) for x in ctx.inputs()]


@family.host_kernel("Size")
def compute_size(ctx: HostKernelContext) -> Any:
    return ctx.make_shape_output(math.prod(ctx.input_shape("input")), ctx.attr("out_type"))


@family.host_kernel("Rank")
def compute_rank(ctx: HostKernelContext) -> Any:
    return ctx.make_shape_output(len(ctx.input_shape("input")), np.int32)


@family.host_kernel("EnsureShape", attributes=["shape"])
def ensure_shape(ctx: HostKernelContext) -> list[Any]:
    actual, expected = ctx.input_shape("input"), ctx.attr("shape")
    if not partial_shapes.are_shapes_compatible(actual, expected):
        raise InvalidArgumentError(
            f"input.shape must be compatible with shape={list(expected)}, got {list(actual)}"
        )
    return ctx.inputs()


@family.host_kernel(
    "DeepCopy",
    "GuaranteeConst",
    "PreventGradient",
    "Snapshot",
    "StopGradient",
    attributes=["message"],
)
def forward_input(ctx: HostKernelContext) -> list[Any]:
    return ctx.inputs()


@family.host_kernel("Cast", attributes=["Truncate"])
def cast_strings(ctx: HostKernelContext) -> list[Any]:
    if ctx.attr("SrcT") is not ctx.attr("DstT"):
        raise UnsupportedOpError(
            f"a Cast of strings requires SrcT == DstT, got SrcT={ctx.attr('SrcT')} and "
            f"DstT={ctx.attr('DstT')}. Use tf.strings.to_number or tf.strings.as_string."
        )
    return ctx.inputs()
