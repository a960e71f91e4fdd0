"""The While compiler: trip counts, carries, resources, and code that must not run."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import Calls, assert_same, normal, table

raw, f32, i32 = tf.raw_ops, np.float32, np.int32
INT32_MIN, INT32_MAX = np.iinfo(i32).min, np.iinfo(i32).max
SHAPE_INVARIANTS = [tf.TensorShape([]), tf.TensorShape([None])]


def count_iterations(condition, update, start, max_iterations=None):
    """Return the induction variable's final value and the trip count."""
    return tf.while_loop(
        lambda i, _: condition(i),
        lambda i, n: (update(i), n + 1),
        [start, 0],
        maximum_iterations=max_iterations,
    )


def count_iterations_with_dynamic_bounds(a, b):
    return [
        count_iterations(lambda i: i != b, lambda i: i + 1, a, 300),
        count_iterations(lambda i: i <= b, lambda i: i + 3, a, 300),
        count_iterations(lambda i: i > a, lambda i: i - 2, b, 300),
        count_iterations(lambda i: i * 2 < b, lambda i: i + 1, a, 300),
        count_iterations(lambda i: ~(i >= b), lambda i: i + 1, a, 300),
        count_iterations(
            lambda i: tf.cast(i, tf.int64) < tf.cast(b, tf.int64) + 5, lambda i: i + 1, a, 300
        ),
    ]


def count_iterations_with_overflow():
    return [
        count_iterations(lambda i: i > 0, lambda i: i + 1, tf.constant(120, tf.int8), 300),
        count_iterations(lambda i: i < 255, lambda i: i + 2, tf.constant(250, tf.uint8), 300),
        count_iterations(lambda i: i < INT32_MAX, lambda i: i + 2, INT32_MAX - 3, 300),
        count_iterations(
            lambda i: i > -(2**63), lambda i: i - 3, tf.constant(5 - 2**63, tf.int64), 300
        ),
        count_iterations(lambda i: i != 7, lambda i: i + 2, 0, 300),
    ]


def halve_length(x, n):
    def run_body(i, y):
        return i + 1, tf.reshape(y, [2, -1])[0]

    return tf.while_loop(lambda i, _: i < n, run_body, [0, x], SHAPE_INVARIANTS)[1]


def accumulate_failing_invariant(table, index, divisor, n):
    total = 1.0
    for _ in tf.range(n):
        total += tf.gather(table, index) * tf.cast(12 // divisor, tf.float32)
    return total


def make_loop_with_stateful_condition():
    condition_count = tf.Variable(0)

    def run_loop(n):
        step_count = tf.while_loop(
            lambda _: condition_count.assign_add(1) < n, lambda i: [i + 1], [0]
        )
        return step_count, condition_count.read_value()

    return run_loop


def make_loop_with_growing_variable():
    powers = tf.Variable([1.0], shape=tf.TensorShape([None]))

    def run_loop(n):
        for _ in tf.range(n):
            powers.assign(tf.concat([powers, powers[-1:] * 2], 0))
        return powers.read_value()

    return run_loop


def make_loop_with_resource_carries():
    first, second = tf.Variable(1.0), tf.Variable(2.0)

    def run_body(a, i, b):
        raw.AssignAddVariableOp(resource=a, value=raw.ReadVariableOp(resource=b, dtype=tf.float32))
        return a, i + 1, b

    def run_loop(n):
        tf.while_loop(lambda a, i, b: i < n, run_body, [first.handle, 0, second.handle])
        return first.read_value()

    return run_loop


def accumulate_sum_in_local_variable(x):
    anonymous_name = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
    handle = raw.VarHandleOp(dtype=x.dtype, shape=x.shape, shared_name=anonymous_name)
    raw.AssignVariableOp(resource=handle, value=x)
    for _ in tf.range(3):
        raw.AssignAddVariableOp(resource=handle, value=x)
    return raw.ReadVariableOp(resource=handle, dtype=x.dtype)


def make_calls(*trip_counts):
    return [[i32(n)] for n in trip_counts]


BOUNDS = (
    (0, 7),
    (5, 2),
    (INT32_MAX - 8, INT32_MAX),
    (INT32_MIN, INT32_MIN + 3),
    (2**30 - 3, INT32_MAX),
)
CASES = {
    "dynamic-bounds": Calls(
        count_iterations_with_dynamic_bounds, [(i32(a), i32(b)) for a, b in BOUNDS]
    ),
    "induction-variable-overflow": Calls(count_iterations_with_overflow, [()]),
    "later-iteration-fails": Calls(halve_length, [(normal(12), i32(n)) for n in (2, 3, 0)]),
    "failing-code-that-never-runs": Calls(
        accumulate_failing_invariant,
        [(normal(3), *map(i32, call)) for call in [(1, 4, 3), (9, 0, 0), (9, 1, 1), (2, 0, 1)]],
    ),
    "stateful-condition": Calls(make_loop_with_stateful_condition(), make_calls(4, 0, 9)),
    "variable-that-changes-shape": Calls(make_loop_with_growing_variable(), make_calls(2, 0, 3)),
    "resource-carries": Calls(make_loop_with_resource_carries(), make_calls(3, 0, 1)),
    "local-variable": Calls(accumulate_sum_in_local_variable, [[normal(2)], [normal(2, seed=1)]]),
}
test_matches_tensorflow = table(CASES)

STATIC_LOOPS = {
    "increasing": (lambda i: i < 10, lambda i: i + 3, i32(0), 4),
    "decreasing": (lambda i: i >= 0, lambda i: i - 2, i32(8), 5),
    "inclusive": (lambda i: i <= 10, lambda i: i + 5, np.int64(0), 3),
    "not-equal": (lambda i: i != 0, lambda i: i - 2, i32(12), 6),
    "negated": (lambda i: ~(i >= 7), lambda i: i + 1, i32(0), 7),
    "scaled": (lambda i: 2 * i + 1 < 10, lambda i: i + 1, i32(0), 5),
    "int8": (lambda i: i < 100, lambda i: i + 20, np.int8(0), 5),
    "near-int32-max": (lambda i: i < INT32_MAX, lambda i: i + 1, i32(INT32_MAX - 4), 4),
    "conjunction": (lambda i: (i < 9) & (i < 6), lambda i: i + 1, i32(0), 6),
    "condition-in-a-call": (tf.function(lambda i: i < 3), lambda i: i + 1, i32(0), 3),
}


@pytest.mark.parametrize("name", STATIC_LOOPS)
def test_static_trip_count_lowers_to_scan(name):
    condition, update, start, expected = STATIC_LOOPS[name]

    def run_loop(x):
        return tf.while_loop(
            lambda i, _: condition(i), lambda i, y: (update(i), tf.sin(y)), [start, x]
        )[1]

    assert f"length={expected}" in str(jax.make_jaxpr(graphlax.convert(run_loop))(normal(3)))


def build_raw_while(condition, body, *operands):
    functions = (tf.function(f).get_concrete_function(*operands) for f in (condition, body))
    return raw.While(input=operands, **dict(zip(("cond", "body"), functions, strict=True)))


def test_condition_must_be_a_scalar_bool():
    converted = graphlax.convert(lambda x: build_raw_while(lambda x: x > 0, lambda x: x - 1, x))
    with pytest.raises(graphlax.InvalidArgumentError, match=r"scalar bool, not bool\[2\]"):
        converted(normal(2))


def test_error_names_a_carry_that_changes_dtype():
    def run_loop(x):
        return build_raw_while(lambda level: level < 9, lambda level: tf.cast(level, tf.int32), x)

    with pytest.raises(graphlax.InvalidArgumentError, match=r"'level' .*float32.* got int32"):
        graphlax.convert(run_loop)(f32(1))


def double_length(x, n):
    def run_body(i, wave):
        return i + 1, tf.concat([wave, -wave], 0)

    return tf.while_loop(lambda i, _: i < n, run_body, [0, x], SHAPE_INVARIANTS)[1]


def test_carry_may_grow_under_jit_with_a_static_trip_count():
    converted = graphlax.convert(lambda x: double_length(x, 3))
    assert_same(jax.jit(converted)(normal(2)), double_length(normal(2), 3).numpy())


def test_growing_carry_with_a_dynamic_trip_count_raises_under_jit():
    with pytest.raises(graphlax.DynamicShapeError, match=r"(?s)\[2\] across .*\[4\].*While"):
        jax.jit(graphlax.convert(double_length))(normal(2), i32(3))


def test_the_innermost_body_is_not_lowered_exponentially_often():
    def run_nested_loops(depth, y):
        if not depth:
            return tf.sin(y)
        return tf.while_loop(
            lambda i, _: i < 2, lambda i, y: (i + 1, run_nested_loops(depth - 1, y)), [0, y]
        )[1]

    x = normal(2)
    expected = x
    for _ in range(2**14):
        expected = np.sin(expected)
    assert_same(graphlax.convert(lambda y: run_nested_loops(14, y))(x), expected, tolerance=1e-3)
