"""The kernels of the TensorList ops, which `tf.TensorArray` and the gradients of loops use."""

from typing import Any

from graphlax import InvalidArgumentError, TensorList, Variants, XlaOpKernelContext
from graphlax_tensor_array.registry import RAGGED_LIST_REASON, UNEVEN_SPLIT_REASON, family


def _get_list(ctx: XlaOpKernelContext) -> TensorList:
    return _validate_list(ctx, ctx.input("input_handle"), "input_handle")


def _validate_list(ctx: XlaOpKernelContext, value: Any, input_name: str) -> TensorList:
    """Return `value`. Raise unless it is a list with the node's `element_dtype`."""
    tensor_list = TensorList.from_value(value, input_name)
    if ctx.has_attr("element_dtype"):
        tensor_list.store.require_dtype(ctx.attr("element_dtype"))
    return tensor_list


def _create_list(ctx: XlaOpKernelContext, length: Any, max_length: Any = -1) -> TensorList:
    dtype, element_shape = ctx.attr("element_dtype"), ctx.input("element_shape")
    return TensorList.from_length(ctx, length, dtype, element_shape, max_length=max_length)


@family.kernel("EmptyTensorList")
def lower_empty_tensor_list(ctx: XlaOpKernelContext) -> TensorList:
    return _create_list(ctx, 0, ctx.input("max_num_elements", rank=0))


@family.kernel("TensorListReserve")
def lower_tensor_list_reserve(ctx: XlaOpKernelContext) -> TensorList:
    return _create_list(ctx, ctx.input("num_elements", rank=0))


@family.kernel("TensorListFromTensor")
def lower_tensor_list_from_tensor(ctx: XlaOpKernelContext) -> TensorList:
    tensor, element_shape = ctx.input("tensor"), ctx.input("element_shape")
    return TensorList.from_tensor(ctx, tensor, element_shape, dtype=ctx.attr("element_dtype"))


@family.kernel("TensorListLength")
def lower_tensor_list_length(ctx: XlaOpKernelContext) -> Any:
    return _get_list(ctx).length


@family.kernel("TensorListElementShape")
def lower_tensor_list_element_shape(ctx: XlaOpKernelContext) -> Any:
    return _get_list(ctx).get_shape_tensor(ctx.attr("shape_type"))


@family.kernel("TensorListPushBack")
def lower_tensor_list_push_back(ctx: XlaOpKernelContext) -> TensorList:
    return _get_list(ctx).push_element(ctx, *ctx.inputs("tensor"))


@family.kernel("TensorListPushBackBatch")
def lower_tensor_list_push_back_batch(ctx: XlaOpKernelContext) -> Variants:
    handles, rows = Variants.from_value(ctx.input("input_handles")), ctx.input("tensor")
    if len(handles.shape) != 1 or rows.shape[:1] != handles.shape:
        raise InvalidArgumentError(
            "input_handles must be a vector with one list for each row of tensor, "
            f"got shapes {list(handles.shape)} and {list(rows.shape)}"
        )
    results = (
        _validate_list(ctx, handle, "input_handles").push_element(ctx, rows[index])
        for index, handle in enumerate(handles.items)
    )
    return Variants(results, handles.shape)


@family.kernel(
    "TensorListConcatLists",
    static_shape_reason="each element of the result is a separate value in the program",
)
def lower_tensor_list_concat_lists(ctx: XlaOpKernelContext) -> Any:
    input_a, input_b = map(Variants.from_value, ctx.inputs())
    if input_a.shape != input_b.shape:
        raise InvalidArgumentError(
            "input_a and input_b must have equal shapes, "
            f"got {list(input_a.shape)} and {list(input_b.shape)}"
        )
    results = (
        _validate_list(ctx, a, "input_a").append_elements(ctx, _validate_list(ctx, b, "input_b"))
        for a, b in zip(input_a.items, input_b.items, strict=True)
    )
    return Variants(results, input_a.shape).unwrap_scalar()


@family.kernel("TensorListPopBack")
def lower_tensor_list_pop_back(ctx: XlaOpKernelContext) -> tuple[TensorList, Any]:
    return _get_list(ctx).pop_element(ctx, ctx.input("element_shape"))


@family.kernel("TensorListGetItem")
def lower_tensor_list_get_item(ctx: XlaOpKernelContext) -> list[Any]:
    return [
        _get_list(ctx).read_element(ctx, ctx.input("index", rank=0), ctx.input("element_shape"))
    ]


@family.kernel("TensorListSetItem")
def lower_tensor_list_set_item(ctx: XlaOpKernelContext) -> TensorList:
    index, can_grow = ctx.input("index", rank=0), ctx.attr("resize_if_index_out_of_bounds")
    return _get_list(ctx).write_element(ctx, index, ctx.input("item"), can_grow=can_grow)


@family.kernel("TensorListResize")
def lower_tensor_list_resize(ctx: XlaOpKernelContext) -> TensorList:
    return _get_list(ctx).set_length(ctx, ctx.input("size", rank=0))


@family.kernel("TensorListStack")
def lower_tensor_list_stack(ctx: XlaOpKernelContext) -> Any:
    length = None if ctx.attr("num_elements") == -1 else ctx.attr("num_elements")
    return _get_list(ctx).stack_elements(ctx, ctx.input("element_shape"), length=length)


@family.kernel("TensorListGather")
def lower_tensor_list_gather(ctx: XlaOpKernelContext) -> Any:
    return _get_list(ctx).gather_elements(
        ctx, ctx.input("indices", rank=1), ctx.input("element_shape")
    )


@family.kernel("TensorListScatter", "TensorListScatterV2", "TensorListScatterIntoExistingList")
def lower_tensor_list_scatter(ctx: XlaOpKernelContext) -> TensorList:
    indices = ctx.input("indices", rank=1)
    length = ctx.input("num_elements", rank=0) if ctx.has_input("num_elements") else None
    tensor_list = _get_list(ctx) if ctx.has_input("input_handle") else _create_list(ctx, 0)
    return tensor_list.scatter_elements(ctx, indices, ctx.input("tensor"), length=length)


@family.kernel("TensorListSplit", static_shape_reason=UNEVEN_SPLIT_REASON)
def lower_tensor_list_split(ctx: XlaOpKernelContext) -> TensorList:
    lengths = ctx.input("lengths")
    return TensorList.from_split(ctx, ctx.input("tensor"), lengths, ctx.input("element_shape"))


@family.kernel("TensorListConcat")
def lower_tensor_list_concat(ctx: XlaOpKernelContext) -> tuple[Any, Any]:
    shape = ctx.attr("element_shape")
    return _get_list(ctx).store.concat_elements(ctx, None if shape is None else shape[1:])


@family.kernel("TensorListConcatV2", static_shape_reason=RAGGED_LIST_REASON)
def lower_tensor_list_concat_v2(ctx: XlaOpKernelContext) -> tuple[Any, Any]:
    return _get_list(ctx).concat_elements(
        ctx, ctx.input("element_shape"), ctx.constant_ints("leading_dims")
    )
