"""The kernels of the TensorArray ops of TF1 graphs, in all three versions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from graphlax import TensorArray, XlaOpKernelContext
from graphlax_tensor_array.registry import UNEVEN_SPLIT_REASON, family


def _register_versioned_kernel(
    suffix: str, *other_ops: str, **options: Any
) -> Callable[[Any], Any]:
    """Register a kernel for every version of `TensorArray<suffix>`, and for `other_ops`."""
    ops = (f"TensorArray{suffix}{version}" for version in ("", "V2", "V3"))
    return family.kernel(*ops, *other_ops, **options)


def _get_array(ctx: XlaOpKernelContext) -> TensorArray:
    array = TensorArray.from_input(ctx, "handle")
    if ctx.has_attr("dtype"):
        array.store.require_dtype(ctx.attr("dtype"))
    return array


@_register_versioned_kernel("", ignore=["clear_after_read", "tensor_array_name"])
def lower_tensor_array(ctx: XlaOpKernelContext) -> Any:
    is_v3 = ctx.has_attr("identical_element_shapes")
    array = TensorArray.from_length(
        ctx,
        ctx.input("size", rank=0),
        ctx.attr("dtype"),
        ctx.attr("element_shape"),
        is_dynamic=ctx.attr("dynamic_size"),
        has_identical_shapes=is_v3 and ctx.attr("identical_element_shapes"),
    )
    return (array.handle, TensorArray.FLOW) if is_v3 else array.handle


@_register_versioned_kernel("Grad", "TensorArrayGradWithShape")
def lower_tensor_array_grad(ctx: XlaOpKernelContext) -> Any:
    shape_to_prepend = ctx.input("shape_to_prepend") if ctx.has_input("shape_to_prepend") else None
    handle = _get_array(ctx).get_gradient(ctx, ctx.attr("source"), shape_to_prepend).handle
    has_flow_output = ctx.op not in ("TensorArrayGrad", "TensorArrayGradV2")
    return (handle, TensorArray.FLOW) if has_flow_output else handle


@_register_versioned_kernel("Size")
def lower_tensor_array_size(ctx: XlaOpKernelContext) -> Any:
    return _get_array(ctx).length


@_register_versioned_kernel("Read")
def lower_tensor_array_read(ctx: XlaOpKernelContext) -> Any:
    return _get_array(ctx).read_element(ctx, ctx.input("index", rank=0))


@_register_versioned_kernel("Write")
def lower_tensor_array_write(ctx: XlaOpKernelContext) -> np.floating:
    _get_array(ctx).write_element(ctx, ctx.input("index", rank=0), ctx.input("value"))
    return TensorArray.FLOW


@_register_versioned_kernel("Gather")
def lower_tensor_array_gather(ctx: XlaOpKernelContext) -> Any:
    return _get_array(ctx).gather_elements(
        ctx, ctx.input("indices", rank=1), ctx.attr("element_shape")
    )


@_register_versioned_kernel("Scatter")
def lower_tensor_array_scatter(ctx: XlaOpKernelContext) -> np.floating:
    _get_array(ctx).scatter_elements(ctx, ctx.input("indices", rank=1), ctx.input("value"))
    return TensorArray.FLOW


@family.kernel("TensorArrayPack")
def lower_tensor_array_pack(ctx: XlaOpKernelContext) -> Any:
    return _get_array(ctx).stack_elements(ctx, ctx.attr("element_shape"))


@family.kernel("TensorArrayUnpack")
def lower_tensor_array_unpack(ctx: XlaOpKernelContext) -> np.floating:
    _get_array(ctx).unstack_tensor(ctx, ctx.input("value"))
    return TensorArray.FLOW


@_register_versioned_kernel("Split", static_shape_reason=UNEVEN_SPLIT_REASON)
def lower_tensor_array_split(ctx: XlaOpKernelContext) -> np.floating:
    _get_array(ctx).split_tensor(ctx, ctx.input("value"), ctx.input("lengths"))
    return TensorArray.FLOW


@_register_versioned_kernel("Concat")
def lower_tensor_array_concat(ctx: XlaOpKernelContext) -> Any:
    return _get_array(ctx).concat_elements(ctx, ctx.attr("element_shape_except0"))


@_register_versioned_kernel("Close")
def lower_tensor_array_close(ctx: XlaOpKernelContext) -> None:
    """Only validate the handle, since XLA frees a buffer after its last use."""
    _get_array(ctx)
