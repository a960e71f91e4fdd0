"""A failing op raises if TensorFlow runs it, and it runs only what a result or an effect needs."""

import numpy as np
import tensorflow as tf

from graphlax.testing import Calls, table

counter = tf.Variable(0)


@tf.function
def increment_counter_and_inputs(a, b):
    counter.assign_add(1)
    return a + 1, b + 1


def run_loop(x, carried, update, has_effect=False):
    def run_body(i, x, carried):
        if has_effect:
            counter.assign_add(1)
        return i + 1, x + 1, update(carried)

    return tf.while_loop(lambda i, *_: i < 3, run_body, [0, x, carried])[1:]


def increment_input_after_op(operation, x):
    with tf.control_dependencies([operation]):
        return x + 1


def gather_argument_of_a_call(x, i):
    return increment_counter_and_inputs(x, tf.function(tf.gather)(x, i))[0]


def gather_argument_of_a_compiled_call(x, i):
    return tf.function(lambda a, _: a + 1, jit_compile=True)(x, x[i])


def gather_operand_of_a_branch(x, i):
    item = x[i]
    y = tf.cond(i > 0, lambda: (x, item), lambda: (-x, 0.0))[0]
    return tf.switch_case(
        i, [lambda: increment_counter_and_inputs(y, item)[0], lambda: y * 2, lambda: -y]
    )


def gather_operand_of_a_branch_not_taken(x, i):
    item = x[i]
    return tf.cond(i < 0, lambda: item, lambda: 0.0)


def gather_loop_variable(x, i):
    item = x[i]
    return run_loop(x, item, lambda total: total + item)[0]


def gather_loop_variable_that_is_overwritten(x, i):
    return run_loop(x, x[i], lambda _: 1.0)[1]


def gather_variable_of_a_loop_with_an_effect(x, i):
    return run_loop(x, 0.0, lambda total: total + x[i], has_effect=True)[0]


def gather_control_input(x, i):
    return increment_input_after_op(tf.sin(x[i]), tf.identity_n([x, x[i]])[0])


def gather_control_input_with_an_effect(x, i):
    return increment_input_after_op(tf.debugging.check_numerics(x[i], "item"), x)


FUNCTIONS = [
    gather_argument_of_a_call,
    gather_argument_of_a_compiled_call,
    gather_operand_of_a_branch,
    gather_operand_of_a_branch_not_taken,
    gather_loop_variable,
    gather_loop_variable_that_is_overwritten,
    gather_variable_of_a_loop_with_an_effect,
    gather_control_input,
    gather_control_input_with_an_effect,
]
IN_AND_OUT_OF_RANGE = [(np.float32([1, 2]), np.int32(i)) for i in (1, 5)]
test_raises_where_tensorflow_does = table(
    {
        f.__name__.removeprefix("gather_").replace("_", "-"): Calls(f, IN_AND_OUT_OF_RANGE)
        for f in FUNCTIONS
    }
)
