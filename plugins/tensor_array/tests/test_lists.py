"""Differential tests of each TensorList op."""

import numpy as np
import tensorflow as tf

from graphlax.testing import ALL, Calls, Case, normal, table

raw, i32, i64 = tf.raw_ops, np.int32, np.int64
ROWS, ROW = normal(3, 2), normal(2, seed=1)


def make_list(x, shape=-1):
    return raw.TensorListFromTensor(tensor=x, element_shape=shape)


def create_empty_list(dtype=tf.float32, shape=-1, max_length=-1):
    return raw.EmptyTensorList(
        element_shape=shape, max_num_elements=max_length, element_dtype=dtype
    )


def reserve_list(count, shape=-1):
    return raw.TensorListReserve(element_shape=shape, num_elements=count, element_dtype=tf.float32)


def stack_list(items, dtype=tf.float32, shape=-1, **options):
    return raw.TensorListStack(
        input_handle=items, element_shape=shape, element_dtype=dtype, **options
    )


def get_item(items, index, dtype=tf.float32, shape=-1):
    return raw.TensorListGetItem(
        input_handle=items, index=index, element_shape=shape, element_dtype=dtype
    )


def set_item(items, index, item, **options):
    return raw.TensorListSetItem(input_handle=items, index=index, item=item, **options)


def push_item(items, item):
    return raw.TensorListPushBack(input_handle=items, tensor=item)


def pop_item(items, dtype=tf.float32):
    return raw.TensorListPopBack(input_handle=items, element_shape=-1, element_dtype=dtype)


def resize_list(items, size):
    return raw.TensorListResize(input_handle=items, size=size)


def gather_items(items, indices):
    return raw.TensorListGather(
        input_handle=items, indices=indices, element_shape=-1, element_dtype=tf.float32
    )


def split_tensor(x, lengths):
    return raw.TensorListSplit(tensor=x, element_shape=[-1, 2], lengths=lengths)


def concat_items(items, leading_dims=()):
    return raw.TensorListConcatV2(
        input_handle=items,
        element_shape=[-1, 2],
        leading_dims=tf.constant(leading_dims, tf.int64),
        element_dtype=tf.float32,
    )


def move_row(x, source, target):
    items = make_list(x)
    return stack_list(set_item(items, target, get_item(items, source, x.dtype)), x.dtype)


def push_and_pop_items(x):
    items, last = pop_item(
        push_item(push_item(push_item(create_empty_list(x.dtype), x[0]), x[1]), x[2]), x.dtype
    )
    return (
        stack_list(push_item(items, x[0]), x.dtype),
        last,
        raw.TensorListLength(input_handle=items),
    )


def scatter_rows_with_every_op(x, indices):
    options = {"tensor": x, "indices": indices}
    return [
        stack_list(raw.TensorListScatter(element_shape=[2], **options)),
        stack_list(raw.TensorListScatterV2(element_shape=[2], num_elements=5, **options)),
        stack_list(
            raw.TensorListScatterIntoExistingList(input_handle=reserve_list(5, [2]), **options)
        ),
    ]


def get_element_shapes(x):
    lists = create_empty_list(), create_empty_list(shape=[-1, 2]), make_list(x, [2])
    return [raw.TensorListElementShape(input_handle=x, shape_type=tf.int64) for x in lists]


def concat_list_batches(x):
    batch = tf.stack([make_list(x, [2]), create_empty_list(shape=[2])])
    batch = raw.TensorListPushBackBatch(input_handles=batch, tensor=x[:2])
    concatenated = raw.TensorListConcatLists(
        input_a=batch, input_b=batch[::-1], element_dtype=x.dtype
    )
    return [stack_list(items) for items in tf.unstack(concatenated, 2)]


def tile_list(x):
    copies = tf.tile(tf.reshape(make_list(x), [1]), [3])
    return stack_list(tf.gather(copies, 2)), tf.shape(copies)


def nest_lists(x):
    outer = push_item(
        push_item(create_empty_list(tf.variant), push_item(create_empty_list(), x[0])), make_list(x)
    )
    outer, last = pop_item(outer, tf.variant)
    return stack_list(last), stack_list(get_item(outer, 0, tf.variant))


def add_partially_written_lists(x):
    total = tf.add_n(
        [set_item(reserve_list(3, [-1, 2]), 0, x), set_item(reserve_list(3, [-1, 2]), 2, x[:1])]
    )
    return concat_items(total, [3, 4, 1])


def select_list(use_first, shape):
    return stack_list(
        tf.cond(use_first, lambda: reserve_list(2, shape), lambda: reserve_list(2, [3]))
    )


def concat_partially_written_lists(x, leading_dims):
    lists = [
        resize_list(make_list(x), 5),
        set_item(make_list(x), 4, x[0], resize_if_index_out_of_bounds=True),
        raw.TensorListScatter(tensor=x, indices=[0, 1, 4], element_shape=-1),
    ]
    options = {"element_shape": -1, "leading_dims": leading_dims, "element_dtype": x.dtype}
    return [raw.TensorListConcatV2(input_handle=items, **options) for items in lists]


def gather_and_scatter_repeated_indices(x, indices):
    scattered = raw.TensorListScatterIntoExistingList(
        input_handle=make_list(x, [2]), tensor=x * x, indices=[1, 1, 0]
    )
    return gather_items(make_list(x, [2]), indices), stack_list(scattered)


CASES = {
    "run-time-element-shape-is-returned-and-checked": Calls(
        lambda x, shape: raw.TensorListElementShape(
            input_handle=make_list(x, shape), shape_type=tf.int64
        ),
        [(ROWS, i32([size])) for size in (2, -1, 3, -2)],
    ),
    "run-time-element-shape-determines-zeros-after-a-branch": Calls(
        select_list, [(True, i32([4])), (False, i32([4])), (True, i32([-1]))]
    ),
    "run-time-shape-of-an-unwritten-element": Calls(
        lambda x, shape: get_item(set_item(reserve_list(2), 0, x), 1, shape=shape),
        [(ROW, i32([size])) for size in (2, 3)],
    ),
    "run-time-element-shape-must-match-the-reading-op": Calls(
        lambda shape: get_item(reserve_list(2, shape), 0, shape=[3]),
        [[i32([size])] for size in (-1, 2)],
    ),
    "run-time-max-num-elements": Calls(
        lambda x, limit: stack_list(
            push_item(push_item(create_empty_list(max_length=limit), x), x)
        ),
        [(ROW, i32(limit)) for limit in (2, 1, -1, 2**31 - 1)],
    ),
    "concat-with-short-leading-dims": Case(
        lambda x: concat_partially_written_lists(x, i64([2, 2, 3, 1])), ROWS, modes=["direct"]
    ),
    "gradients-with-repeated-indices": Case(
        gather_and_scatter_repeated_indices, ROWS, i32([2, 0, 2]), modes=["direct", "grad"]
    ),
    "empty-gather-requires-an-element-shape": Case(
        lambda x, i: gather_items(make_list(x), i), ROWS, i32([]), raises="fully defined"
    ),
    "get-and-set": Case(move_row, ROWS, i32(2), i32(0), dtypes=ALL),
    "get-and-set-check-the-index": Calls(
        move_row, [(ROWS, i32(a), i32(b)) for a, b in [(0, 1), (3, 0), (-1, 0), (0, 3), (0, -1)]]
    ),
    "push-and-pop": Case(push_and_pop_items, ROWS, dtypes=ALL),
    "set-may-grow-the-list": Calls(
        lambda x, i: stack_list(
            set_item(make_list(x), i, -x[0], resize_if_index_out_of_bounds=True)
        ),
        [(ROWS, i32(i)) for i in (1, 3, 200)],
    ),
    "unwritten-elements-are-zeros": Case(
        lambda x, i: stack_list(set_item(reserve_list(3), i, x)), ROW, i32(1)
    ),
    "reading-op-determines-the-shape-of-an-unwritten-element": Case(
        lambda x: [
            get_item(reserve_list(2), 0, shape=[3]),
            get_item(set_item(reserve_list(2), 0, x), 1, shape=[4, 1]),
        ],
        ROW,
    ),
    "run-time-size": Calls(
        lambda x, n: stack_list(set_item(reserve_list(n), 0, x)),
        [(ROW, i32(n)) for n in (2, 0, -1, 300)],
    ),
    "resize-does-not-restore-truncated-elements": Calls(
        lambda x, n: stack_list(resize_list(resize_list(pop_item(make_list(x, [2]))[0], n), 4)),
        [(ROWS, i32(n)) for n in (1, 3, 0, -1)],
    ),
    "gather": Case(lambda x, i: gather_items(make_list(x), i), ROWS, i32([2, 0])),
    "gather-a-prefix": Case(lambda x: gather_items(make_list(x), [0, 1]), ROWS),
    "scatter": Calls(
        scatter_rows_with_every_op,
        [(ROWS, i32(i)) for i in ([4, 0, 2], [1, 1, 0], [0, 5, 1], [0, -1, 1])],
    ),
    "split-and-concat": Calls(
        lambda x, lengths: (
            concat_items(split_tensor(x, lengths)),
            get_item(split_tensor(x, lengths), 1),
        ),
        [(ROWS, i64(lengths)) for lengths in ([1, 1, 1], [2, 0, 1], [1, 1, 2], [4, -1, 0])],
    ),
    "concat-v1": Case(
        lambda x: raw.TensorListConcat(input_handle=split_tensor(x, [2, 1]), element_dtype=x.dtype),
        ROWS,
    ),
    "element-shapes": Case(get_element_shapes, ROWS, modes=["direct"]),
    "batch-of-lists": Case(concat_list_batches, ROWS, modes=["direct", "vmap"]),
    "tiled-list": Case(tile_list, ROWS, modes=["direct", "vmap"]),
    "list-of-lists": Case(nest_lists, ROWS, modes=["direct", "vmap"]),
    "zeros-like-and-add-n": Case(
        lambda x: stack_list(
            tf.add_n([make_list(x), raw.ZerosLike(x=make_list(x)), make_list(x * x)])
        ),
        ROWS,
        modes=["direct", "vmap"],
    ),
    "add-n-with-unwritten-elements-of-any-shape": Case(
        add_partially_written_lists, ROWS, modes=["direct"]
    ),
    "pop-from-an-empty-list": Case(
        lambda x: pop_item(make_list(x))[1], ROWS[:0], raises="empty list"
    ),
    "push-into-a-full-list": Case(
        lambda x: stack_list(push_item(push_item(create_empty_list(max_length=1), x), x)),
        ROW,
        raises="full list",
    ),
    "wrong-element-shape": Case(
        lambda x: stack_list(push_item(create_empty_list(shape=[3]), x)),
        ROW,
        raises="incompatible element shapes",
    ),
    "stack-of-unequal-shapes": Case(
        lambda x: stack_list(push_item(push_item(create_empty_list(), x), x[:1])),
        ROW,
        raises="unequal shapes",
    ),
    "stack-with-wrong-num-elements": Case(
        lambda x: stack_list(make_list(x), num_elements=2), ROWS, raises="num_elements=2, got 3"
    ),
    "empty-stack-requires-an-element-shape": Case(
        lambda x: stack_list(make_list(x)), ROWS[:0], raises="fully defined"
    ),
    "gather-out-of-range": Case(
        lambda x, i: gather_items(make_list(x), i), ROWS, i32([0, 3]), raises=r"indices\[1\] = 3"
    ),
}
test_matches_tensorflow = table(CASES)


def double_sparse_rows(x):
    return tf.sparse.to_dense(tf.map_fn(lambda row: row * 2.0, tf.sparse.from_dense(x)))


def test_an_element_may_be_a_vector_of_variants():
    Case(double_sparse_rows, np.float32([[0, 1, 2], [0, 0, 0]]), modes=["direct"]).check()
