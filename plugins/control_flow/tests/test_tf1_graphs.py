"""Graphs with Switch and Merge, run in a session and through `graphlax.load`."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_library

from graphlax.testing import GraphCalls, assert_same, load_session, table

raw, v1 = tf.raw_ops, tf.compat.v1
f32, i32 = np.float32, np.int32
X = f32([0.5, -1.5])
ONE_PREDICATE_CALLS = [(True, X), (False, X)]
TWO_PREDICATE_CALLS = [(p, q, X) for p in (True, False) for q in (True, False)]
LOOP_CALLS = [(i32(3), X), (i32(0), X), (i32(2), -X)]
CASES = {}


def register_case(calls):
    def register_function(function):
        CASES[function.__name__.removeprefix("build_").replace("_", "-")] = GraphCalls(
            function, calls
        )

    return register_function


def add_loop(n, step, x):
    return tf.while_loop(lambda i, _: i < n, lambda i, h: (i + 1, step(i, h)), [0, x])[1]


def add_switch(x, predicate):
    return raw.Switch(data=x, pred=predicate)


def add_merge(*inputs):
    return raw.Merge(inputs=inputs)


def add_control_dependency(operation, x):
    with tf.control_dependencies([operation]):
        return tf.identity(x)


@register_case(TWO_PREDICATE_CALLS)
def build_nested_conds_and_their_gradient(p, q, x):
    y = tf.cond(p, lambda: tf.cond(q, lambda: tf.exp(x) * x, lambda: x), lambda: tf.ones_like(x))
    y = tf.cond(p, lambda: tf.sin(y), lambda: y * x)
    return y, tf.gradients(y * y, x)


@register_case(ONE_PREDICATE_CALLS)
def build_branch_that_can_never_run(p, x):
    return tf.cond(
        p, lambda: tf.cond(p, lambda: x, lambda: add_loop(2, lambda _, h: -h, x)), lambda: 2 * x
    )


@register_case(ONE_PREDICATE_CALLS)
def build_constant_predicate(p, x):
    y = tf.cond(tf.constant(False), lambda: tf.reshape(x, [7]), lambda: tf.exp(x) * x)
    return y, tf.gradients(y, x)


@register_case(TWO_PREDICATE_CALLS)
def build_merge_of_three_with_its_index(p, q, x):
    otherwise, then = add_switch(x, p)
    return add_merge(add_switch(then, q)[1] * 2, otherwise, -add_switch(add_switch(x, q)[0], p)[1])


@register_case([(True, False, X), (False, True, X), (False, False, X)])
def build_merge_that_may_be_dead(p, q, x):
    merged, index = add_merge(add_switch(x, p)[1], add_switch(-x, q)[1])
    return merged + 1, index


@register_case([(True, False, X), (False, True, X)])
def build_distinct_predicates_with_opposite_values(p, q, x):
    y = add_merge(tf.exp(add_switch(x, p)[1]), tf.sin(add_switch(x, q)[1]))[0]
    return add_merge(y, add_switch(x, p | q)[0])[0]


@register_case(ONE_PREDICATE_CALLS)
def build_fetch_of_a_dead_tensor(p, x):
    return add_switch(x, p)[1] * 2


@register_case(ONE_PREDICATE_CALLS)
def build_dead_control_input(p, x):
    otherwise, then = map(tf.identity, add_switch(p, p))
    return add_merge(add_control_dependency(then, x * 2), add_control_dependency(otherwise, x * 3))


@register_case([([True], X), ([True, False], X)])
def build_non_scalar_predicate(p, x):
    otherwise, then = add_switch(x, v1.placeholder_with_default(p, None))
    return add_merge(otherwise * 2, then)[0]


@register_case([(i32(index), X) for index in (0, 1, 2, 7, -1)])
def build_switch_among_three(index, x):
    a, b, c = op_def_library.apply_op("_SwitchN", "switch", data=x, output_index=index, num_outs=3)
    return add_merge(a + 1, b * 2, -c)


@register_case([(True, X), (True, abs(X)), (False, X)])
def build_assertion_in_a_branch(p, x):
    return tf.cond(p, lambda: add_control_dependency(v1.assert_positive(x), x), lambda: -x)


@register_case([(i32(2), X), (i32(4), X), (i32(0), X)])
def build_assertion_in_a_loop(n, x):
    return add_loop(n, lambda i, h: add_control_dependency(v1.assert_less(i, 3), h * 2), x)


@register_case(LOOP_CALLS)
def build_gradient_of_conds_and_loops_in_each_other(n, x):
    def run_body(i, h):
        def run_inner_loop():
            return add_loop(i + 1, lambda j, g: tf.cond(j > 0, lambda: g * x, lambda: tf.sin(g)), h)

        return tf.cond(tf.equal(i % 2, 0), run_inner_loop, lambda: tf.tanh(h) * x)

    y = tf.cond(x[0] > 0, lambda: add_loop(n, run_body, x), lambda: x * x)
    return y, tf.gradients(y, x)


@register_case(LOOP_CALLS)
def build_gradient_of_a_cond_on_an_invariant(n, x):
    p = x[0] > 0
    y = add_loop(n, lambda _, h: tf.cond(p, lambda: h * x, lambda: tf.sin(h)), x)
    return tf.gradients(y, x)


@register_case(ONE_PREDICATE_CALLS)
def build_loop_with_dead_invariants(p, x):
    return tf.hessians(tf.reduce_sum(tf.cond(p, lambda: tf.sin(x), lambda: x**3)), x)


@register_case(LOOP_CALLS)
def build_loop_with_one_fetched_exit(n, x):
    def run_body(i, a, b, c):
        return i + 1, a + b, b * 2, tf.reshape(c[:1], tf.shape(c))

    return tf.while_loop(lambda i, *_: i < n, run_body, [0, x, x, x])[1]


def add_loop_with_shared_value(compute, n, x):
    """Build a loop whose body uses the value that `compute` returned in its condition."""
    shared = []

    def evaluate_condition(i, h):
        shared.append(compute(h))
        return add_control_dependency(shared[0], i < n)

    return tf.while_loop(evaluate_condition, lambda i, h: (i + 1, h + shared[0]), [0, x])[1]


@register_case(LOOP_CALLS)
def build_body_that_uses_a_value_of_the_condition(n, x):
    return add_loop_with_shared_value(lambda h: tf.cond(h[0] > 1, lambda: -h, lambda: h * h), n, x)


@register_case(LOOP_CALLS)
def build_write_in_the_loop_condition(n, x):
    count = v1.Variable(0.0, use_resource=True)
    y = add_loop_with_shared_value(lambda _: count.assign_add(1.0) * 1, n, x)
    with tf.control_dependencies([y]):
        return y, count.read_value()


@register_case(LOOP_CALLS)
def build_ref_variable_written_in_a_cond_in_a_loop(n, x):
    total = v1.Variable([1.0, 2.0], use_resource=False)

    def run_body(i, h):
        return h + tf.cond(i > 0, lambda: v1.assign_add(total, h) * 1, lambda: x)

    y = add_loop(n, run_body, x)
    return y, add_control_dependency(y, total._ref()) * 1


@register_case(LOOP_CALLS)
def build_ref_as_a_loop_variable(n, x):
    total = v1.Variable([1.0, 2.0], use_resource=False)
    entered = raw.RefEnter(data=total._ref(), frame_name="loop")
    ref = raw.RefMerge(inputs=[entered, entered]).output
    start = raw.Enter(data=n, frame_name="loop")
    remaining, value_index = add_merge(start, start)
    predicate = raw.LoopCond(input=remaining > remaining - remaining)
    finished, running = raw.RefSwitch(data=ref, pred=predicate)
    step = raw.Enter(data=x, frame_name="loop", is_constant=True)
    written = raw.AssignAdd(ref=running, value=step * tf.cast(value_index, tf.float32) + step)
    ref.op._update_input(1, raw.RefNextIteration(data=written))
    remaining.op._update_input(
        1, raw.NextIteration(data=add_switch(remaining, predicate)[1] - tf.sign(remaining))
    )
    return tf.identity(raw.RefExit(data=finished))


@register_case(LOOP_CALLS)
def build_control_edges_into_and_out_of_a_loop(n, x):
    total = v1.Variable([1.0, 2.0], use_resource=True)
    with tf.control_dependencies([total.assign(x)]):
        y = add_loop(n, lambda _, h: add_control_dependency(total.assign_add(h), h), x)
    with tf.control_dependencies([y]):
        return total.read_value()


@register_case(ONE_PREDICATE_CALLS)
def build_control_trigger_after_a_dead_branch(p, x):
    total = v1.Variable([1.0, 2.0], use_resource=True)
    write = raw.AssignAddVariableOp(resource=total.handle, value=add_switch(x, p)[1])
    with tf.control_dependencies([write]):
        trigger = raw.ControlTrigger()
    with tf.control_dependencies([trigger]):
        return total.read_value()


@register_case(LOOP_CALLS)
def build_gradient_of_an_array_that_a_branch_reads(n, x):
    rows = tf.TensorArray(x.dtype, 2, clear_after_read=False).unstack(x * x)

    def run_body(i, h):
        return tf.cond(i > 0, lambda: h * rows.read(i % 2), lambda: h + rows.read(1))

    return tf.gradients(add_loop(n, run_body, x), x)


@register_case(LOOP_CALLS[:1])
def build_gradient_of_an_array_created_in_a_loop(n, x):
    def run_body(i, h):
        empty = tf.TensorArray(x.dtype, 2, clear_after_read=False)
        rows = add_loop(2, lambda j, rows: rows.write(j, tf.sin(h * x[j])), empty)
        return tf.cond(i > 0, lambda: rows.read(0), lambda: h) * rows.read(1)

    return tf.gradients(add_loop(n, run_body, x), x)


@register_case(LOOP_CALLS[:1])
def build_gradients_of_an_array_local_to_branches(n, x):
    def pass_through_array(i, h):
        empty = tf.TensorArray(x.dtype, 2, clear_after_read=False)
        rows = tf.cond(i > 1, lambda: empty.unstack(h * x), lambda: empty.unstack(tf.sin(h)))
        return tf.cond(h[0] > 0, lambda: rows.read(0) * h, lambda: rows.read(1) * x + rows.read(0))

    y = add_loop(n, lambda i, h: tf.cond(i > 0, lambda: pass_through_array(i, h), lambda: h * x), x)
    return tf.gradients(y, x), tf.gradients(y * y, x)


@register_case(LOOP_CALLS)
def build_gradient_with_a_control_dependency_on_the_loss(n, x):
    y = add_loop(n, lambda i, h: tf.cond(i > 0, lambda: tf.sin(h * x), lambda: h), x)
    with tf.control_dependencies([y]):
        loss = tf.reduce_sum(add_loop(n, lambda _, h: h * x, y))
    with tf.control_dependencies([loss]):
        return tf.gradients(loss, x)


@register_case(ONE_PREDICATE_CALLS)
def build_read_ordered_after_a_write_across_a_graph_break(p, x):
    total = v1.Variable(0, use_resource=True)
    y = tf.cond(p, lambda: x, lambda: abs(x))
    with tf.control_dependencies([total.assign_add(tf.size(tf.where(y > 0)))]):
        return total.read_value()


@register_case(ONE_PREDICATE_CALLS)
def build_frame_without_a_back_edge(p, x):
    return raw.Exit(data=tf.sin(raw.Enter(data=x, frame_name="once")))


test_matches_a_session = table(CASES)


def test_a_tensor_inside_a_branch_can_be_fed():
    def build_graph(p, x):
        return tf.cond(p, lambda: tf.exp(x, name="inner") * x, lambda: -x)

    graph, inputs, outputs = GraphCalls(build_graph, ONE_PREDICATE_CALLS).build_graph()
    with v1.Session(graph=graph) as session:
        converted = load_session(
            session, [*inputs, graph.get_tensor_by_name("cond/inner:0")], outputs
        )
    assert_same([converted(p, X, 2 * X) for p in (True, False)], [2 * X * X, -X])
