"""An iteration that accesses a few rows of a large table does not traverse the table."""

import re

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax

ROW_COUNT, STEP_COUNT = 4099, 9
RNG = np.random.default_rng(0)
TABLE = RNG.standard_normal((ROW_COUNT, 16), np.float32)
# Few distinct indices, so that they recur within an iteration and across iterations.
INDICES = RNG.integers(0, 5, (STEP_COUNT, 4)).astype(np.int32)
INPUTS = RNG.standard_normal((STEP_COUNT, 4, 16), np.float32)

# These ops return their operand's buffer, or the result of a computation that is also inspected.
IN_PLACE_OPCODES = {"parameter", "get-tuple-element", "bitcast", "fusion", "call", "conditional"}
IN_PLACE_OPCODES |= {"scatter", "dynamic-update-slice"}


def update_rows(table, indices, rows):
    return tf.tensor_scatter_nd_update(table, indices[:, None], rows)


def add_rows(table, indices, rows):
    return tf.tensor_scatter_nd_add(table, indices[:, None], rows)


def update_in_both_branches(table, state, indices, x):
    if x[0, 0] > 0:
        table = update_rows(table, indices, tf.tanh(tf.gather(table, indices + 1)))
    else:
        table = add_rows(table, indices[:1], state[:1])
    return table, state + x


def update_in_nested_branch(table, state, indices, x):
    if x[0, 0] > 0:
        state = tf.sin(state)
        if x[0, 1] > 0:
            table = update_rows(table, indices[:1], state[:1] * x[:1])
            state += tf.gather(table, indices)
    return table, state + x


def gather_in_branch(table, state, indices, x):
    if x[0, 0] > 0:
        state *= tf.gather(table, indices)
    return table, state + x


# Each takes the table, the state, and one iteration's indices and inputs.
STEPS = {
    "update": lambda t, h, i, x: (update_rows(t, i, h), h + x),
    "subtract": lambda t, h, i, x: (tf.tensor_scatter_nd_sub(t, i[:, None], h), h + x),
    "maximum": lambda t, h, i, x: (tf.tensor_scatter_nd_max(t, i[:, None], h * x), h + x),
    "read-then-update": lambda t, h, i, x: (update_rows(t, i, tf.gather(t, i + 1) * x), h),
    "independent-read": lambda t, h, i, x: (add_rows(t, i, h), tf.gather(t, i + 1) * x + h),
    "single-row": lambda t, h, i, x: (add_rows(t, i[:1], h[:1]), t[i[0] + 1] * x + h),
    "both-branches": update_in_both_branches,
    "nested-branch": update_in_nested_branch,
    "gather-in-branch": gather_in_branch,
}


def make_loop(name, has_static_trip_count):
    @tf.function
    def run_loop(table, inputs, count):
        state = inputs[0]
        for step in tf.range(STEP_COUNT if has_static_trip_count else count):
            table, state = STEPS[name](table, state, tf.gather(INDICES, step), inputs[step])
            state = tf.tanh(state)
        return tf.reduce_sum(tf.sin(table[:8])) + tf.reduce_sum(state)

    return run_loop


def find_table_traversals(hlo):
    """Return the instructions in the innermost loops of `hlo` that fill a table-sized buffer."""
    computations = dict(re.findall(r"^(%\S+) \(.*?\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL))

    def inline_callees(name):
        callees = set(re.findall(r"%[\w.-]+", computations[name])) & computations.keys()
        return "".join([computations[name], *map(inline_callees, callees)])

    bodies = map(inline_callees, re.findall(r"body=(%[\w.-]+)", hlo))
    text = "".join(body for body in bodies if " while(" not in body)
    assert text
    instructions = re.findall(rf"(\S+) = \w+\[[\d,]*\b{ROW_COUNT}\b\S* ([\w-]+)\(", text)
    return [name for name, opcode in instructions if opcode not in IN_PLACE_OPCODES]


def run_without_traversals(function, *args):
    compiled = jax.jit(function).lower(*args).compile()
    assert not find_table_traversals(compiled.as_text())
    return compiled(*args)


parametrize_loop = pytest.mark.parametrize("is_static", [True, False], ids=["scan", "while"])


@parametrize_loop
@pytest.mark.parametrize("name", STEPS)
def test_gradient_accesses_only_indexed_rows(name, is_static):
    loop, count = make_loop(name, is_static), np.int32(STEP_COUNT - 1)
    sources = [tf.constant(TABLE), tf.constant(INPUTS)]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        loss = loop(*sources, count)
    expected = map(tf.convert_to_tensor, tape.gradient(loss, sources))
    actual = run_without_traversals(jax.grad(graphlax.convert(loop), (0, 1)), TABLE, INPUTS, count)
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5)


@parametrize_loop
@pytest.mark.parametrize("name", ["update", "single-row", "both-branches", "nested-branch"])
def test_vmap_accesses_only_indexed_rows(name, is_static):
    loop, inputs = make_loop(name, is_static), np.stack([INPUTS, -INPUTS, INPUTS[::-1]])
    counts = np.int32([STEP_COUNT, 2, 0])
    batched = jax.vmap(graphlax.convert(loop), (None, 0, 0))
    actual = run_without_traversals(batched, TABLE, inputs, counts)
    expected = [loop(TABLE, *pair) for pair in zip(inputs, counts, strict=True)]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_vmap_of_list_write_in_branch_accesses_only_one_element():
    @tf.function
    def collect_positive_rows(x):
        rows, count = tf.TensorArray(tf.float32, ROW_COUNT, element_shape=[16]), 0
        for row in x:
            if row[0] > 0:
                rows = rows.write(count, row)
                count += 1
        return rows.stack()

    batch = np.stack([TABLE, -TABLE])
    actual = run_without_traversals(jax.vmap(graphlax.convert(collect_positive_rows)), batch)
    np.testing.assert_array_equal(actual, list(map(collect_positive_rows, batch)))


@pytest.mark.parametrize("name", ["maximum", "both-branches"])
def test_composed_transformations_match_those_of_the_first_derivative(name):
    f, count = graphlax.convert(make_loop(name, has_static_trip_count=True)), np.int32(0)
    compute_gradient = jax.jit(jax.grad(lambda inputs: f(TABLE, inputs, count)))
    gradient, direction = compute_gradient(INPUTS), INPUTS[::-1]
    _, tangent = jax.jvp(lambda inputs: f(TABLE, inputs, count), [INPUTS], [direction])
    np.testing.assert_allclose(tangent, np.vdot(gradient, direction), rtol=1e-3)
    batched = jax.vmap(compute_gradient)(np.stack([INPUTS, direction]))
    np.testing.assert_allclose(batched, [gradient, compute_gradient(direction)], atol=1e-4)
    _, forward = jax.jvp(compute_gradient, [INPUTS], [direction])
    [reverse] = jax.vjp(compute_gradient, INPUTS)[1](direction)
    np.testing.assert_allclose(forward, reverse, rtol=1e-3, atol=1e-4)


def test_hoisted_write_raises_only_if_its_branch_runs():
    def update_if_positive(table, indices, inputs):
        for step in tf.range(STEP_COUNT):
            if inputs[step, 0, 0] > 0:
                table = add_rows(table, indices[step], inputs[step])
        return table

    f, invalid_indices = graphlax.convert(update_if_positive), INDICES + ROW_COUNT
    np.testing.assert_array_equal(f(TABLE, invalid_indices, -abs(INPUTS)), TABLE)
    with pytest.raises(graphlax.InvalidArgumentError, match="does not index into"):
        f(TABLE, invalid_indices, abs(INPUTS))
