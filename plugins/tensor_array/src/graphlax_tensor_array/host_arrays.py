"""The host kernels of TF1's TensorArrays and stacks, for strings and for loops on the host."""

from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from graphlax import (
    HostKernelContext,
    HostValue,
    InvalidArgumentError,
    Resource,
    TensorArray,
    UnsupportedOpError,
)
from graphlax_tensor_array.host_store import HostStore, split_rows, unstack_rows
from graphlax_tensor_array.registry import family


@attrs.frozen(eq=False)
class HostArray(HostValue):
    """The value of a TensorArray's resource."""

    store: HostStore
    is_dynamic: bool
    has_identical_shapes: bool


def _get_content(ctx: HostKernelContext, content_type: type) -> Any:
    if not isinstance(content := ctx.resource("handle").value, content_type):
        raise UnsupportedOpError(
            f"{ctx.op} runs on the host, so handle must contain a {content_type.__name__}, got "
            f"{type(content).__name__}"
        )
    return content


def _get_array_store(ctx: HostKernelContext) -> HostStore:
    store = _get_content(ctx, HostArray).store
    dtype_names = filter(ctx.has_attr, ("dtype", "T"))
    return store.require_dtype(next(map(ctx.attr, dtype_names), store.dtype))


def _write_elements(ctx: HostKernelContext, pairs: Iterable[tuple[int, Any]]) -> np.floating:
    array, store = _get_content(ctx, HostArray), _get_array_store(ctx)
    for index, element in pairs:
        if (index < store.length or not array.is_dynamic) and store.get_element(index) is not None:
            raise InvalidArgumentError(
                f"index must refer to an unwritten element, got {index}, which has already been "
                "written"
            )
        store = store.set_elements([(index, element)])
        if array.has_identical_shapes and store.element_shape != np.shape(element):
            store = attrs.evolve(store, element_shape=np.shape(element))
    ctx.resource("handle").value = attrs.evolve(array, store=store)
    return TensorArray.FLOW


@family.host_kernel(
    "TensorArrayV3",
    attributes=[
        "clear_after_read",
        "dtype",
        "dynamic_size",
        "element_shape",
        "identical_element_shapes",
        "tensor_array_name",
    ],
)
def create_array(ctx: HostKernelContext) -> tuple[Resource, np.floating]:
    store = HostStore(ctx.attr("dtype"), ctx.attr("element_shape"))
    store = store.set_length(ctx.input("size", rank=0).item())
    array = HostArray(store, ctx.attr("dynamic_size"), ctx.attr("identical_element_shapes"))
    return Resource(array), TensorArray.FLOW


@family.host_kernel("TensorArraySizeV3")
def get_array_size(ctx: HostKernelContext) -> Any:
    return ctx.make_shape_output(_get_array_store(ctx).length, np.int32)


@family.host_kernel("TensorArrayReadV3")
def read_array_element(ctx: HostKernelContext) -> list[Any]:
    return [_get_array_store(ctx).read_element(ctx.input("index", rank=0).item())]


@family.host_kernel("TensorArrayWriteV3")
def write_array_element(ctx: HostKernelContext) -> np.floating:
    return _write_elements(ctx, [(ctx.input("index", rank=0).item(), ctx.input("value"))])


@family.host_kernel("TensorArrayGatherV3", attributes=["element_shape"])
def gather_array_elements(ctx: HostKernelContext) -> np.ndarray:
    indices = ctx.input("indices", rank=1).tolist()
    return _get_array_store(ctx).gather_elements(indices, ctx.attr("element_shape"))


@family.host_kernel("TensorArrayScatterV3")
def scatter_array_elements(ctx: HostKernelContext) -> np.floating:
    indices = ctx.input("indices", rank=1).tolist()
    rows = unstack_rows(ctx.input("value"), len(indices))
    return _write_elements(ctx, zip(indices, rows, strict=True))


@family.host_kernel("TensorArraySplitV3")
def split_tensor_to_array(ctx: HostKernelContext) -> np.floating:
    array, lengths = _get_content(ctx, HostArray), ctx.input("lengths", rank=1)
    if not array.is_dynamic and len(lengths) != array.store.length:
        raise InvalidArgumentError(
            f"len(lengths) must equal TensorArray size={array.store.length}, got {len(lengths)}"
        )
    return _write_elements(ctx, enumerate(split_rows(ctx.input("value"), lengths)))


@family.host_kernel("TensorArrayConcatV3", attributes=["element_shape_except0"])
def concatenate_array_elements(ctx: HostKernelContext) -> list[np.ndarray]:
    row_shape = ctx.attr("element_shape_except0")
    return _get_array_store(ctx).concat_elements(None if row_shape is None else (None, *row_shape))


@family.host_kernel("TensorArrayCloseV3", "StackCloseV2")
def close_handle(ctx: HostKernelContext) -> None:
    """Only validate the handle, since the elements are freed with their last reference."""
    ctx.resource("handle")


@family.host_kernel("StackV2", attributes=["elem_type", "stack_name"])
def create_stack(ctx: HostKernelContext) -> Resource:
    max_length = ctx.input("max_size", rank=0).item()
    return Resource(HostStore(ctx.attr("elem_type"), None, max_length=max_length))


@family.host_kernel("StackPushV2", attributes=["swap_memory"])
def push_stack_element(ctx: HostKernelContext) -> list[Any]:
    store = _get_content(ctx, HostStore).require_dtype(ctx.attr("T"))
    ctx.resource("handle").value = store.push_element(*ctx.inputs("elem"))
    return ctx.inputs("elem")


@family.host_kernel("StackPopV2")
def pop_stack_element(ctx: HostKernelContext) -> list[Any]:
    store = _get_content(ctx, HostStore).require_dtype(ctx.attr("elem_type"))
    ctx.resource("handle").value, element = store.pop_element()
    return [element]
