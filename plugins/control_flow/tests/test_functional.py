import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

import graphlax
from graphlax.testing import Calls, Case, assert_same, normal, op, table

raw = tf.raw_ops
f32, i32 = np.float32, np.int32
DIRECT = ["direct"]


def trace_function(function, *args):
    specs = [tf.TensorSpec(None, arg.dtype) for arg in args]
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def call_raw_if(predicate, x, kernel=raw.If):
    then, otherwise = trace_function(tf.sin, x), trace_function(tf.negative, x)
    return kernel(
        cond=predicate, input=[x], Tout=[x.dtype], then_branch=then, else_branch=otherwise
    )


def call_raw_case(index, x, kernel=raw.StatelessCase):
    branches = [trace_function(function, x) for function in (tf.sin, tf.negative, tf.square)]
    return kernel(branch_index=index, input=[x], Tout=[x.dtype], branches=branches)


def halve_input_in_loop(x, kernel):
    condition = trace_function(lambda x: tf.reduce_max(x) > 1, x)
    return kernel(input=[x], cond=condition, body=trace_function(lambda x: x * 0.5, x))


def iterate_sine(n, x):
    return tf.while_loop(lambda i, _: i < n, lambda i, h: (i + 1, tf.sin(h) * x), [0, x])


def make_variable_writer(statement):
    total = tf.Variable([1.0, 2.0])

    def write_and_read_variable(n, x):
        statement(n, lambda: total.assign_add(x).op)
        return total * 1

    return write_and_read_variable


def write_variable_in_loop(n, write):
    def run_body(i):
        write()
        return [i + 1]

    tf.while_loop(lambda i: i < n, run_body, [0])


def select_branch_by_device(x):
    index = raw.DeviceIndex(device_names=["GPU", "CPU"])
    return index, raw.DeviceIndex(device_names=["TPU"]), call_raw_case(index, x)


def skip_fake_param(flag, x):
    def return_fake_param():
        return x, raw.FakeParam(dtype=x.dtype, shape=[2])

    y, saved = tf.cond(flag, lambda: (x * 2, x * 3), return_fake_param)
    return tf.cond(flag, lambda: y + saved, lambda: y)


def call_raw_for(bounds, x):
    body = trace_function(lambda i, x: [tf.sin(x) + tf.cast(i, x.dtype)], i32(0), x)
    return raw.For(start=bounds[0], limit=bounds[1], delta=bounds[2], input=[x], body=body)


CASES = {
    "for-with-constant-bounds": Case(
        lambda x: call_raw_for([1, 6, 2], x), normal(2), modes=["direct", "vmap"]
    ),
    "for-with-run-time-bounds": Calls(
        call_raw_for, [(i32(bounds), normal(2)) for bounds in ([5, 0, -2], [3, 3, 0], [0, 4, -1])]
    ),
    "batch-function": Case(
        lambda x: tf.nondifferentiable_batch_function(1, 8, 10)(tf.sin)(x), normal(3), modes=DIRECT
    ),
    "while-with-counter": Case(iterate_sine, i32(3), normal(2)),
    "while-writes-a-variable": Case(
        make_variable_writer(write_variable_in_loop), i32(3), normal(2), modes=DIRECT
    ),
    "while-with-data-dependent-trip-count": Case(
        lambda x: halve_input_in_loop(x, raw.StatelessWhile), f32([9, 2]), modes=["direct", "vmap"]
    ),
    "if": Case(lambda p, x: tf.cond(p, lambda: x * x, lambda: -x), True, normal(2)),
    "if-writes-a-variable": Case(
        make_variable_writer(lambda n, write: tf.cond(n > 0, write, tf.no_op)),
        i32(1),
        normal(2),
        modes=DIRECT,
    ),
    "if-converts-predicate-to-bool": Case(
        lambda x, *predicates: [call_raw_if(p, x) for p in predicates],
        *(normal(2), f32(0), f32(np.nan), i32(-2), f32([0]), f32([]), [False, False]),
        modes=DIRECT,
    ),
    "case-out-of-range-indices-select-the-last-branch": Case(
        lambda indices, x: [call_raw_case(index, x) for index in tf.unstack(indices)],
        *(i32([0, 1, -1, 3]), normal(2)),
        modes=["direct", "vmap", "export"],
    ),
    "case-stateful": Case(
        lambda i, x: call_raw_case(i, x, raw.Case), i32(1), normal(2), modes=DIRECT
    ),
    "case-index-must-be-scalar": Case(
        lambda i, x: call_raw_case(i, x), i32([0, 1]), normal(2), raises="must be a scalar"
    ),
    "to-bool": op("ToBool", input=f32(2), dtypes=[np.float64, i32, np.uint8, np.int64, bool]),
    "to-bool-of-strings-and-tensors": Case(
        lambda *xs: [raw.ToBool(input=x) for x in (*xs, "", "a", [""])],
        *(f32(0), f32([0]), normal(2, 0)),
        modes=DIRECT,
    ),
    "device-index-is-the-cpu": Case(select_branch_by_device, normal(2), modes=DIRECT),
    "fake-param-is-replaced-by-the-other-branch": Case(
        skip_fake_param, True, normal(2), modes=["direct", "vmap"]
    ),
}
test_matches_tensorflow = table(CASES)


class XlaCase(Case):
    """TensorFlow runs these ops only through its XLA bridge."""

    def check(self):
        expected = tf.function(self.function, jit_compile=True)(*self.args)
        assert_same(graphlax.convert(self.function)(*self.args), expected)


def call_xla_if(cond, input, **attributes):
    outputs = gen_xla_ops.xla_if(cond, input, **attributes)
    # The bridge requires an attribute that the op's definition lacks.
    outputs[0].op._set_shape_list_attr("output_shapes", [])
    return outputs


test_matches_the_xla_bridge = table(
    {
        "xla-while": XlaCase(lambda x: halve_input_in_loop(x, gen_xla_ops.xla_while), f32([9, 2])),
        "xla-if": XlaCase(lambda p, x: call_raw_if(p, x, call_xla_if), False, normal(2)),
    }
)


def test_fake_param_as_an_operand_raises():
    function = graphlax.convert(lambda x: x + raw.FakeParam(dtype=x.dtype, shape=[2]))
    with pytest.raises(graphlax.InvalidArgumentError, match="did not run"):
        function(normal(2))
