"""A third-party family exchanges TensorArrays and TensorLists with TensorFlow's own ops."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax import TensorArray, TensorList
from graphlax.testing import assert_same, raw_op

ROWS = np.float32([[1, 2], [3, 4], [5, 6]])
ARRAY_INPUTS = ["handle: resource", "flow_in: float"]

family = graphlax.OpFamily("containers")


def register_op(name, inputs, outputs, *, stateful=False):
    family.define_op(name, inputs=inputs, outputs=outputs, stateful=stateful)
    return family.kernel(name)


def call_op(name, **inputs):
    return raw_op(name, [family])(**inputs)


@register_op("SeedArray", ["x: float"], ["handle: resource", "flow: float"], stateful=True)
def lower_seed_array(ctx):
    array = TensorArray.from_length(ctx, 1, np.float32, (2,), is_dynamic=True)
    array.write_element(ctx, 0, ctx.input("x"))
    return array.handle, TensorArray.FLOW


@register_op("CopyInArray", [*ARRAY_INPUTS, "index: int32"], ["flow: float"], stateful=True)
def lower_copy_in_array(ctx):
    array, index = TensorArray.from_input(ctx, "handle"), ctx.input("index")
    array.write_element(ctx, index, 2 * array.read_element(ctx, index - 1))
    return TensorArray.FLOW


@register_op("DumpArray", ARRAY_INPUTS, ["rows: float", "length: int32"], stateful=True)
def lower_dump_array(ctx):
    array = TensorArray.from_input(ctx, "handle")
    return array.stack_elements(ctx), array.length


@register_op("SeedList", ["x: float"], ["handle: variant"])
def lower_seed_list(ctx):
    x = ctx.input("x")
    return TensorList.from_length(ctx, 1, x.dtype, x.shape).write_element(ctx, 0, x)


@register_op("CopyInList", ["handle: variant", "index: Index"], ["output: variant"])
def lower_copy_in_list(ctx):
    tensor_list = TensorList.from_input(ctx, "handle")
    return tensor_list.push_element(ctx, 2 * tensor_list.read_element(ctx, ctx.input("index")))


@register_op("DumpList", ["handle: variant"], ["rows: float", "length: int32"])
def lower_dump_list(ctx):
    tensor_list = TensorList.from_input(ctx, "handle")
    return tensor_list.stack_elements(ctx), tensor_list.length


def convert_function(function):
    return graphlax.convert(tf.function(function, autograph=False), families=[family])


def repeat_step(step, count, initial):
    """Apply `step(i, value)` for `i` in 1..`count`, inside a branch inside a loop."""

    def run_body(i, value):
        return i + 1, tf.cond(i > 0, lambda: step(i, value), lambda: value)

    invariants = [tf.TensorShape([]), tf.TensorShape(None)]
    return tf.while_loop(lambda i, _: i <= count, run_body, [0, initial], invariants)[1]


def create_tensorflow_array(rows):
    handle, flow = tf.raw_ops.TensorArrayV3(size=rows.shape[0] + 1, dtype=rows.dtype)
    return handle, tf.raw_ops.TensorArrayScatterV3(
        handle=handle, indices=tf.range(rows.shape[0]), value=rows, flow_in=flow
    )


def double_elements_in_custom_array(x, count):
    handle, flow = call_op("SeedArray", x=x)
    flow = repeat_step(
        lambda i, flow: call_op("CopyInArray", handle=handle, flow_in=flow, index=i), count, flow
    )
    indices = tf.range(tf.raw_ops.TensorArraySizeV3(handle=handle, flow_in=flow))
    return tf.raw_ops.TensorArrayGatherV3(
        handle=handle, indices=indices, flow_in=flow, dtype=x.dtype
    )


def double_elements_in_custom_list(x, count):
    handle = repeat_step(
        lambda i, handle: call_op("CopyInList", handle=handle, index=i - 1),
        count,
        call_op("SeedList", x=x),
    )
    return tf.raw_ops.TensorListStack(input_handle=handle, element_shape=-1, element_dtype=x.dtype)


def append_element_to_tensorflow_array(rows, index):
    handle, flow = create_tensorflow_array(rows)
    flow = call_op("CopyInArray", handle=handle, flow_in=flow, index=index + 1)
    return tuple(call_op("DumpArray", handle=handle, flow_in=flow))


def append_element_to_tensorflow_list(rows, index):
    handle = tf.raw_ops.TensorListFromTensor(tensor=rows, element_shape=[2])
    return tuple(call_op("DumpList", handle=call_op("CopyInList", handle=handle, index=index)))


@pytest.mark.parametrize(
    "function", [double_elements_in_custom_array, double_elements_in_custom_list]
)
def test_tensorflow_ops_read_a_container_that_custom_ops_fill_in_a_loop(function):
    converted = convert_function(function)
    for count in (3, 0):
        expected = ROWS[0] * 2 ** np.arange(count + 1, dtype=np.float32)[:, None]
        assert_same(converted(ROWS[0], np.int32(count)), expected)
    gradient = jax.grad(lambda x: converted(x, np.int32(3)).sum())(ROWS[0])
    assert_same(gradient, np.float32([15, 15]))


@pytest.mark.parametrize(
    "function", [append_element_to_tensorflow_array, append_element_to_tensorflow_list]
)
def test_custom_ops_modify_a_container_that_tensorflow_ops_create(function):
    expected = np.concatenate([ROWS, 2 * ROWS[2:]]), np.int32(4)
    assert_same(convert_function(function)(ROWS, np.int32(2)), expected)


def test_custom_writes_to_a_gradient_array_accumulate():
    def accumulate_gradient(rows):
        handle, flow = create_tensorflow_array(rows)
        handle, flow = tf.raw_ops.TensorArrayGradV3(handle=handle, flow_in=flow, source="loss")
        flow = tf.raw_ops.TensorArrayScatterV3(
            handle=handle, indices=[0, 1, 2], value=rows, flow_in=flow
        )
        flow = call_op("CopyInArray", handle=handle, flow_in=flow, index=1)
        return tf.raw_ops.TensorArrayReadV3(handle=handle, index=1, flow_in=flow, dtype=rows.dtype)

    assert_same(convert_function(accumulate_gradient)(ROWS), ROWS[1] + 2 * ROWS[0])


def dump_stack_as_array(rows, _):
    handle = tf.raw_ops.StackV2(max_size=-1, elem_type=rows.dtype)
    return call_op("DumpArray", handle=handle, flow_in=0.0)[0]


def dump_optional_as_list(rows, _):
    return call_op("DumpList", handle=tf.raw_ops.OptionalFromValue(components=[rows]))[0]


ERROR_CASES = {
    "array-second-write": (append_element_to_tensorflow_array, np.int32(0), "already been written"),
    "array-index-out-of-range": (
        append_element_to_tensorflow_array,
        np.int32(3),
        "write to index 4",
    ),
    "list-index-out-of-range": (append_element_to_tensorflow_list, np.int32(3), "access element 3"),
    "int64-index": (
        append_element_to_tensorflow_list,
        np.int64(2**32),
        "index must have dtype int32",
    ),
    "handle-is-not-an-array": (dump_stack_as_array, np.int32(0), "must be a TensorArray"),
    "variant-is-not-a-list": (dump_optional_as_list, np.int32(0), "must be a TensorList"),
}


@pytest.mark.parametrize("case", ERROR_CASES)
def test_invalid_access_raises_and_names_the_custom_op(case):
    function, index, message = ERROR_CASES[case]
    with pytest.raises(graphlax.InvalidArgumentError, match=message) as error:
        convert_function(function)(ROWS, index)
    assert "(CopyIn" in error.value.where or "(Dump" in error.value.where
