"""Lists and arrays of strings, and those of numbers in a loop on the host."""

import numpy as np
import tensorflow as tf

from graphlax import Opaque
from graphlax.testing import Calls, GraphCalls, make_strings, table
from graphlax_tensor_array.host_store import HostStore

raw, i32 = tf.raw_ops, np.int32

TEXTS = make_strings([["a", b"b\0"], ["", "d"], ["e", "f"]])
STRING = {"element_dtype": tf.string}


def map_rows(texts, numbers):
    def label_row(row):
        text, number = row
        return tf.strings.join([text, tf.as_string(number)]), number * 2

    return tf.map_fn(label_row, (texts, numbers))


MAP_CALLS = [(TEXTS, np.float32([1, 2, 3])), (TEXTS[:1], np.float32([4]))]


def collect_conditionally(text, count):
    """The branch that writes `numbers` has no host op, so it returns a compiled list."""
    numbers = tf.TensorArray(tf.int32, 0, dynamic_size=True, element_shape=[])
    if count > 1:
        numbers = numbers.write(0, count).write(2, -count)
    else:
        text = tf.strings.join([text, "!"])
    for i in tf.range(count):
        if i % 2 == 1:
            text = tf.strings.join([text, tf.as_string(i)])
            numbers = numbers.write(numbers.size(), i)
    return text, numbers.stack()


def edit_list(texts, index):
    original = raw.TensorListFromTensor(tensor=texts, element_shape=[2])
    row = raw.TensorListGetItem(input_handle=original, index=index, element_shape=-1, **STRING)
    shorter, last = raw.TensorListPopBack(input_handle=original, element_shape=-1, **STRING)
    empty = raw.EmptyTensorList(element_shape=-1, max_num_elements=1, **STRING)
    scatter_arguments = {"tensor": texts, "indices": [2, 0, index]}
    lists = [
        original,
        raw.TensorListSetItem(input_handle=original, index=0, item=row),
        raw.TensorListResize(input_handle=shorter, size=4),
        raw.TensorListPushBack(input_handle=empty, tensor=last),
        raw.TensorListScatterV2(**scatter_arguments, element_shape=-1, num_elements=6),
        raw.TensorListScatterIntoExistingList(input_handle=shorter, **scatter_arguments),
    ]
    split = raw.TensorListSplit(tensor=texts, element_shape=[-1, 2], lengths=np.int64([1, 0, 2]))
    return [
        *(raw.TensorListStack(input_handle=x, element_shape=-1, **STRING) for x in lists),
        raw.TensorListGather(input_handle=lists[4], indices=[5, 2], element_shape=-1, **STRING),
        raw.TensorListConcat(input_handle=split, **STRING),
        raw.TensorListConcatV2(input_handle=lists[2], element_shape=-1, leading_dims=[], **STRING),
        raw.TensorListLength(input_handle=shorter),
        raw.TensorListElementShape(input_handle=split, shape_type=tf.int64),
    ]


def edit_array(texts, index):
    array = tf.TensorArray(
        tf.string, 2, dynamic_size=True, infer_shape=False, clear_after_read=False
    )
    array = array.split(texts, [1, 2]).write(index, texts)
    stack = raw.StackV2(max_size=1, elem_type=tf.string)
    with tf.control_dependencies([raw.StackPushV2(handle=stack, elem=texts)]):
        popped = raw.StackPopV2(handle=stack, elem_type=tf.string)
    return array.concat(), array.read(1), array.size(), popped


CASES = {
    "map": Calls(map_rows, MAP_CALLS),
    "map-tf1": GraphCalls(map_rows, MAP_CALLS),
    "branches": Calls(collect_conditionally, [(make_strings("a"), i32(n)) for n in (4, 1, 0)]),
    "list-ops": Calls(edit_list, [(TEXTS, i32(index)) for index in (1, 3, -1)]),
    "array-ops": GraphCalls(edit_array, [(TEXTS, i32(index)) for index in (2, 1)]),
}
test_matches_tensorflow = table(CASES)


def test_write_shares_storage_and_preserves_the_original():
    element = make_strings("a")
    original = HostStore(Opaque.STRING, ()).set_elements((i, element) for i in range(10_000))
    updated = original.set_elements([(0, make_strings("b"))])
    assert (original.read_element(0), updated.read_element(0)) == (b"a", b"b")
    assert updated.trie[0][1] is original.trie[0][1]
