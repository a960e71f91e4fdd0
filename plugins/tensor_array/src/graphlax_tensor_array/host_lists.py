"""The host kernels of the TensorList ops, for lists of strings and for loops on the host."""

from typing import Any

import attrs
import numpy as np

from graphlax import (
    HostKernelContext,
    InvalidArgumentError,
    PartialShape,
    TensorList,
    partial_shapes,
)
from graphlax_tensor_array.host_store import HostStore, split_rows, unstack_rows
from graphlax_tensor_array.registry import family


def _register_kernel(*ops: str, attributes: tuple[str, ...] = ()) -> Any:
    return family.host_kernel(*ops, attributes=("element_dtype", *attributes))


def _get_list(ctx: HostKernelContext, name: str = "input_handle") -> HostStore:
    store = ctx.input(name)
    if not isinstance(store, HostStore):  # From a branch or a loop body without host ops.
        compiled = TensorList.from_value(store, name)
        max_length = -1 if compiled.max_length is None else compiled.max_length
        store = HostStore(compiled.element_dtype, compiled.element_shape, max_length=max_length)
        store = store.set_elements(enumerate(compiled.unpack_on_host()))
    return (
        store.require_dtype(ctx.attr("element_dtype")) if ctx.has_attr("element_dtype") else store
    )


def _get_element_shape(ctx: HostKernelContext) -> PartialShape:
    return partial_shapes.decode_shape(ctx.input("element_shape"))


def _create_list(ctx: HostKernelContext) -> HostStore:
    return HostStore(ctx.attr("element_dtype"), _get_element_shape(ctx))


@_register_kernel("EmptyTensorList")
def create_empty_list(ctx: HostKernelContext) -> HostStore:
    return attrs.evolve(_create_list(ctx), max_length=ctx.input("max_num_elements", rank=0).item())


@_register_kernel("TensorListReserve")
def reserve_list(ctx: HostKernelContext) -> HostStore:
    return _create_list(ctx).set_length(ctx.input("num_elements", rank=0).item())


@_register_kernel("TensorListFromTensor")
def convert_tensor_to_list(ctx: HostKernelContext) -> HostStore:
    return _create_list(ctx).set_elements(enumerate(unstack_rows(ctx.input("tensor"))))


@_register_kernel("TensorListSplit")
def split_tensor_to_list(ctx: HostKernelContext) -> HostStore:
    slices = split_rows(ctx.input("tensor"), ctx.input("lengths", rank=1))
    return _create_list(ctx).set_elements(enumerate(slices))


@_register_kernel("TensorListLength")
def get_list_length(ctx: HostKernelContext) -> Any:
    return ctx.make_shape_output(_get_list(ctx).length, np.int32)


@_register_kernel("TensorListElementShape")
def get_list_element_shape(ctx: HostKernelContext) -> Any:
    sizes = partial_shapes.encode_shape(_get_list(ctx).element_shape)
    return ctx.make_shape_output(sizes, ctx.attr("shape_type"))


@_register_kernel("TensorListPushBack")
def push_list_element(ctx: HostKernelContext) -> HostStore:
    return _get_list(ctx).push_element(*ctx.inputs("tensor"))


@_register_kernel("TensorListPopBack")
def pop_list_element(ctx: HostKernelContext) -> tuple[HostStore, Any]:
    return _get_list(ctx).pop_element(_get_element_shape(ctx))


@_register_kernel("TensorListGetItem")
def read_list_element(ctx: HostKernelContext) -> list[Any]:
    return [_get_list(ctx).read_element(ctx.input("index").item(), _get_element_shape(ctx))]


@_register_kernel("TensorListSetItem", attributes=("resize_if_index_out_of_bounds",))
def write_list_element(ctx: HostKernelContext) -> HostStore:
    store, index = _get_list(ctx), ctx.input("index").item()
    if not ctx.attr("resize_if_index_out_of_bounds"):
        store.check_index(index)
    return store.set_elements([(index, ctx.input("item"))])


@_register_kernel("TensorListResize")
def resize_list(ctx: HostKernelContext) -> HostStore:
    return _get_list(ctx).set_length(ctx.input("size", rank=0).item())


@_register_kernel("TensorListStack", attributes=("num_elements",))
def stack_list_elements(ctx: HostKernelContext) -> np.ndarray:
    store = _get_list(ctx)
    if (length := ctx.attr("num_elements")) not in (-1, store.length):
        raise InvalidArgumentError(
            f"TensorList length must equal num_elements={length}, got {store.length}"
        )
    return store.gather_elements(range(store.length), _get_element_shape(ctx))


@_register_kernel("TensorListGather")
def gather_list_elements(ctx: HostKernelContext) -> np.ndarray:
    indices = ctx.input("indices", rank=1).tolist()
    return _get_list(ctx).gather_elements(indices, _get_element_shape(ctx))


@_register_kernel("TensorListScatter", "TensorListScatterV2", "TensorListScatterIntoExistingList")
def scatter_list_elements(ctx: HostKernelContext) -> HostStore:
    indices = ctx.input("indices", rank=1).tolist()
    store = _get_list(ctx) if ctx.has_input("input_handle") else _create_list(ctx)
    if ctx.has_input("num_elements") and (length := ctx.input("num_elements").item()) != -1:
        store = store.set_length(length)
        if indices:
            store.check_index(max(indices))
    rows = unstack_rows(ctx.input("tensor"), len(indices))
    return store.set_elements(zip(indices, rows, strict=True))


@_register_kernel("TensorListConcat", "TensorListConcatV2", attributes=("element_shape",))
def concatenate_list_elements(ctx: HostKernelContext) -> list[np.ndarray]:
    if ctx.op == "TensorListConcatV2":
        leading_sizes = ctx.input("leading_dims").ravel().tolist()
        return _get_list(ctx).concat_elements(_get_element_shape(ctx), leading_sizes)
    shape = ctx.attr("element_shape")
    return _get_list(ctx).concat_elements(shape and (None, *shape[1:]))
