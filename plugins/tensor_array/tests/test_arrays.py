"""The TensorArray and Stack ops of TF1 graphs, in every version."""

import functools

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import GraphCalls, assert_same, normal, table

raw, i32, i64 = tf.raw_ops, np.int32, np.int64
ROWS, ROW = normal(4, 2), normal(2, seed=1)
# The last graph version that has all of the removed ops.
LEGACY_PRODUCER_VERSION = 15


class RawTensorArray:
    """Calls the raw ops of one version, ordered by `flow`."""

    def __init__(self, size, version="V3", **options):
        self.version = version
        outputs = self._get_op("")(size=size, dtype=tf.float32, clear_after_read=False, **options)
        self.handle, self.flow = outputs if version == "V3" else (outputs, tf.constant(0.0))

    def _get_op(self, name):
        return getattr(raw, f"TensorArray{name}{self.version}")

    def call_write_op(self, name, **inputs):
        self.flow = self._get_op(name)(handle=self.handle, flow_in=self.flow, **inputs)
        return self

    def call_read_op(self, name, **inputs):
        inputs |= {} if name == "Size" else {"dtype": tf.float32}
        return self._get_op(name)(handle=self.handle, flow_in=self.flow, **inputs)

    def write_element(self, index, value):
        return self.call_write_op("Write", index=index, value=value)

    def unstack_rows(self, rows):
        return self.call_write_op("Scatter", indices=tf.range(tf.shape(rows)[0]), value=rows)

    def stack_elements(self):
        return self.call_read_op("Gather", indices=tf.range(self.call_read_op("Size")))

    def get_gradient(self, source):
        outputs = self._get_op("Grad")(handle=self.handle, flow_in=self.flow, source=source)
        gradient = object.__new__(RawTensorArray)
        gradient.version = self.version
        gradient.handle, gradient.flow = outputs if self.version == "V3" else (outputs, self.flow)
        return gradient


def call_every_op(version, x, index):
    rows = RawTensorArray(5, version).unstack_rows(x).write_element(index, -x[0])
    split_array = RawTensorArray(2, version).call_write_op("Split", value=x, lengths=i64([3, 1]))
    results = [
        rows.call_read_op("Read", index=index),
        rows.stack_elements(),
        *split_array.call_read_op("Concat"),
    ]
    if version:  # The V1 gradient handle is not a ref tensor, which the other V1 ops require.
        results.append(
            rows.get_gradient("a")
            .write_element(1, x[0])
            .write_element(1, x[1])
            .call_read_op("Read", index=1)
        )
    else:
        results.append(tf.size(rows.get_gradient("a").handle) * 0)
    with tf.control_dependencies(results):
        close_op = rows._get_op("Close")(handle=rows.handle)
    with tf.control_dependencies([close_op]):
        return list(map(tf.identity, results))


def unpack_and_pack_rows(x):
    return RawTensorArray(4, "").call_write_op("Unpack", value=x).call_read_op("Pack")


def push_and_pop_stack(version, x, pop_count):
    options = {"max_size": 2} if version else {}
    handle = getattr(raw, f"Stack{version}")(elem_type=x.dtype, **options)
    push, pop, close = (
        getattr(raw, f"Stack{suffix}{version}") for suffix in ("Push", "Pop", "Close")
    )
    results = []
    for step in [x[0], x[1:], *[None] * pop_count]:
        with tf.control_dependencies(results):
            is_push = step is not None
            results.append(
                push(handle=handle, elem=step) if is_push else pop(handle=handle, elem_type=x.dtype)
            )
    with tf.control_dependencies(results):
        close_op = close(handle=handle)
    with tf.control_dependencies([close_op]):
        return list(map(tf.identity, results))


def write_gradients_by_source(x):
    rows = RawTensorArray(4).unstack_rows(x)
    gradient_a = (
        rows.get_gradient("a")
        .write_element(1, x[0])
        .call_write_op("Scatter", indices=[1, 3], value=x[:2])
    )
    rows.flow = gradient_a.flow
    gradient_b = rows.get_gradient("b").write_element(0, x[2])
    return rows.get_gradient("a").stack_elements(), gradient_b.stack_elements()


def write_gradient_with_shape(x):
    rows = RawTensorArray(4).unstack_rows(x)
    rows.handle, rows.flow = raw.TensorArrayGradWithShape(
        handle=rows.handle, flow_in=rows.flow, shape_to_prepend=[3], source="a"
    )
    return rows.write_element(1, x[:3]).stack_elements()


def differentiate_uneven_split(x, lengths):
    array = tf.TensorArray(x.dtype, 3, infer_shape=False, clear_after_read=False).split(x, lengths)
    return tf.gradients([array.read(1) ** 2, array.concat() ** 3], x)


def grow_array_in_loop(x):
    _, _, history = tf.while_loop(
        lambda i, y, _: tf.norm(y) < 10,
        lambda i, y, history: (i + 1, y * 1.05, history.write(i, y)),
        [0, x, tf.TensorArray(x.dtype, 0, dynamic_size=True, element_shape=[2])],
    )
    rows = history.stack()
    return rows, tf.gradients(rows**2, x)


def differentiate_nested_scans(x, lengths):
    def sum_scan_outputs(pair):
        return tf.reduce_sum(tf.scan(lambda h, v: tf.sin(h * v), pair[0][: pair[1]]))

    totals = tf.map_fn(sum_scan_outputs, (x, lengths), fn_output_signature=x.dtype)
    return totals, tf.gradients(totals**2, x)


WRITE_ARGUMENTS = [(ROWS, i32(index)) for index in (4, 3, 5, -1)]


def sum_ragged_rows(values, lengths):
    rows = tf.RaggedTensor.from_row_lengths(values, lengths)
    return tf.map_fn(lambda row: tf.reduce_sum(row, 0), rows, fn_output_signature=values.dtype)


CASES = {
    **{
        f"every-op-of-version-{version or 'V1'}": GraphCalls(
            functools.partial(call_every_op, version), WRITE_ARGUMENTS, LEGACY_PRODUCER_VERSION
        )
        for version in ("", "V2", "V3")
    },
    "pack-and-unpack": GraphCalls(
        unpack_and_pack_rows, [[ROWS], [normal(5, 2)]], LEGACY_PRODUCER_VERSION
    ),
    "stack": GraphCalls(functools.partial(push_and_pop_stack, "", pop_count=2), [[ROWS]]),
    "stack-v2": GraphCalls(functools.partial(push_and_pop_stack, "V2", pop_count=2), [[ROWS]]),
    "gradient-arrays-add-and-are-keyed-by-source": GraphCalls(write_gradients_by_source, [[ROWS]]),
    "gradient-with-shape": GraphCalls(write_gradient_with_shape, [[ROWS]]),
    "scatter-checks-its-indices": GraphCalls(
        lambda x, i: (
            RawTensorArray(5, element_shape=[2])
            .call_write_op("Scatter", indices=i, value=x)
            .stack_elements()
        ),
        [(ROWS, i32(i)) for i in ([4, 0, 2, 1], [0, 1, 1, 2], [0, 1, 2, 5], [0, 1, 2])],
    ),
    "dynamic-size": GraphCalls(
        lambda x, i: (
            RawTensorArray(1, dynamic_size=True, element_shape=[2])
            .write_element(i, x)
            .stack_elements()
        ),
        [(ROW, i32(i)) for i in (0, 500, 3)],
    ),
    "size-must-not-be-negative": GraphCalls(
        lambda n: RawTensorArray(n).call_read_op("Size"), [[i32(n)] for n in (3, -1, 0)]
    ),
    "element-shape-is-enforced": GraphCalls(
        lambda x: RawTensorArray(1, element_shape=[2]).write_element(0, x).stack_elements(),
        [[ROW], [normal(3)]],
    ),
    "identical-shapes-are-enforced": GraphCalls(
        lambda x, y: (
            RawTensorArray(2, identical_element_shapes=True)
            .write_element(0, x)
            .write_element(1, y)
            .call_read_op("Size")
        ),
        [(ROW, ROW), (ROW, normal(3))],
    ),
    "gradient-of-an-uneven-split": GraphCalls(
        differentiate_uneven_split,
        [(ROWS, i64(lengths)) for lengths in ([1, 2, 1], [4, 0, 0], [1, 1, 1])],
    ),
    "gradient-of-an-array-that-grows": GraphCalls(
        grow_array_in_loop, [[np.float32(start)] for start in ([5, 5], [0.002, 0.002])]
    ),
    "gradient-of-nested-loops-with-handles-on-stacks": GraphCalls(
        differentiate_nested_scans, [(ROWS, i32([1, 2, 2, 1]))]
    ),
    "variants-may-differ-in-shape": GraphCalls(sum_ragged_rows, [(ROWS, i64([1, 0, 3]))]),
}
test_matches_tensorflow = table(CASES)


def format_jaxpr(function, *args):
    return str(jax.make_jaxpr(graphlax.convert(tf.function(function), checks=False))(*args))


def test_without_checks_writes_add_and_indices_wrap():
    def write_index_twice(x, i):
        rows = RawTensorArray(3).write_element(i, x).write_element(1, x)
        return rows.stack_elements(), rows.call_read_op("Read", index=-2)

    converted = graphlax.convert(tf.function(write_index_twice), checks=False)
    assert_same(converted(ROW, i32(4)), (np.stack([0 * ROW, 2 * ROW, 0 * ROW]) + 0, 2 * ROW))


def test_unwritten_elements_read_as_zeros_and_second_read_is_allowed():
    def read_index_twice(x):
        handle, flow = raw.TensorArrayV3(size=2, dtype=x.dtype, clear_after_read=True)
        flow = raw.TensorArrayWriteV3(handle=handle, index=0, value=x, flow_in=flow)
        options = {"handle": handle, "flow_in": flow, "dtype": x.dtype}
        return [raw.TensorArrayReadV3(index=i, **options) for i in (0, 0, 1)]

    assert_same(
        graphlax.convert(tf.function(read_index_twice))(ROW), [ROW, ROW, np.zeros_like(ROW)]
    )


def test_prefix_indices_emit_no_gather_or_scatter():
    jaxpr = format_jaxpr(
        lambda x: RawTensorArray(6).unstack_rows(x).call_read_op("Gather", indices=[0, 1, 2]), ROWS
    )
    assert "gather[" not in jaxpr and "scatter" not in jaxpr


def test_run_time_indices_emit_one_gather_and_one_scatter():
    def permute_rows(x, i):
        return (
            RawTensorArray(6)
            .call_write_op("Scatter", indices=i, value=x)
            .call_read_op("Gather", indices=i[::-1])
        )

    jaxpr = format_jaxpr(permute_rows, ROWS, i32([5, 0, 2, 1]))
    assert jaxpr.count("gather[") == jaxpr.count("scatter-add[") == 1


def test_dtype_mismatch_error_names_both_dtypes():
    converted = graphlax.convert(tf.function(lambda x: RawTensorArray(1).write_element(0, x).flow))
    with pytest.raises(graphlax.InvalidArgumentError, match=r"float32.*int32"):
        converted(i32(1))
