"""JAX's derivatives of converted functions, compared with TensorFlow's."""

import functools

import jax
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras.src.layers.rnn import legacy_cells

import graphlax
from graphlax.codegen import checkpoint_schedule
from graphlax.testing import assert_same, load_session, normal, tf1_graph

assert_arrays_close = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-5)


def compute_tape_gradient(function, *args):
    tensors = list(map(tf.constant, args))
    with tf.GradientTape() as tape:
        tape.watch(tensors[0])
        total = tf.reduce_sum(function(*tensors))
    gradient = tape.gradient(total, tensors[0], unconnected_gradients="zero")
    return tf.convert_to_tensor(gradient).numpy()


def compute_tape_hessian(function, x):
    def compute_directional_gradient(x, direction):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = tf.reduce_sum(function(x))
        return tape.gradient(total, x, unconnected_gradients="zero") * direction

    return np.stack(
        [
            compute_tape_gradient(compute_directional_gradient, x, row)
            for row in np.eye(len(x), dtype=x.dtype)
        ]
    )


# Tests that use one function share its compiled programs.
convert = functools.cache(graphlax.convert)


def make_summed_function(function):
    return lambda *args: convert(function)(*args).sum()


def run_loop_with_static_trip_count(x):
    for _ in tf.range(5):
        x = tf.sin(x) * x[0]
    return x


def run_loop_with_dynamic_trip_count(x):
    y = x
    for _ in tf.range(tf.cast(x[0] * 2, tf.int32)):
        y = tf.sin(y) + x
    return y


def iterate_newton_sqrt(x):
    root = x
    while tf.reduce_max(tf.abs(root * root - x)) > 1e-3:
        root = (root + x / root) / 2
    return root


def run_nested_loops(x):
    total = x
    while tf.reduce_sum(total) < 9:
        term = total
        while term[0] > 0.5:
            term = term / 2 if term[1] > 1 else tf.sin(term) * 0.7
        total += term * x + 1
    return total


def run_loop_with_nan_past_exit(x):
    while x[0] > 1.5:
        x = tf.sqrt(x - 1.5)
    return x * x


def select_branch_by_sign(x):
    return tf.sqrt(x - 1.5) if x[0] > 1.5 else tf.math.log(1.5 - x)


LOOPS = [
    run_loop_with_static_trip_count,
    run_loop_with_dynamic_trip_count,
    iterate_newton_sqrt,
    run_nested_loops,
    run_loop_with_nan_past_exit,
    select_branch_by_sign,
]
# For the last row, `run_loop_with_nan_past_exit` runs no iteration and `select_branch_by_sign`
# takes its else branch.
BATCH = np.float32([[2.5, 3], [30, 41], [1.2, 0.7]])


@pytest.mark.parametrize("function", LOOPS)
def test_vmap_of_grad_matches_gradient_tape(function):
    f, expected = (
        make_summed_function(function),
        [compute_tape_gradient(function, row) for row in BATCH],
    )
    assert_arrays_close(jax.jit(jax.vmap(jax.grad(f)))(BATCH), expected)


@pytest.mark.parametrize("function", [run_loop_with_nan_past_exit, select_branch_by_sign])
def test_grad_of_vmap_matches_gradient_tape(function):
    f, expected = (
        make_summed_function(function),
        [compute_tape_gradient(function, row) for row in BATCH],
    )
    assert_arrays_close([jax.grad(f)(row) for row in BATCH], expected)
    assert_arrays_close(jax.grad(lambda rows: jax.vmap(jax.jit(f))(rows).sum())(BATCH), expected)


@pytest.mark.parametrize("function", [iterate_newton_sqrt, run_loop_with_nan_past_exit])
def test_forward_mode_matches_gradient_tape(function):
    expected = [compute_tape_gradient(function, row) for row in BATCH]
    assert_arrays_close(jax.vmap(jax.jacfwd(make_summed_function(function)))(BATCH), expected)


SECOND_ORDER = {
    "forward-over-reverse": jax.hessian,
    "reverse-over-reverse": lambda f: jax.jacrev(jax.grad(f)),
    "reverse-over-forward": lambda f: jax.jacrev(jax.jacfwd(f)),
}


@pytest.mark.parametrize("hessian", SECOND_ORDER.values(), ids=SECOND_ORDER)
def test_hessian_matches_gradient_tape(hessian):
    assert_arrays_close(
        jax.jit(hessian(make_summed_function(iterate_newton_sqrt)))(BATCH[0]),
        compute_tape_hessian(iterate_newton_sqrt, BATCH[0]),
    )


def test_loop_gradient_under_scan_and_checkpoint_matches_gradient_tape():
    f = jax.checkpoint(graphlax.convert(iterate_newton_sqrt))
    gradient_of_three_calls = jax.grad(
        lambda x: jax.lax.scan(lambda y, _: (f(y), None), x, length=3)[0].sum()
    )
    expected = compute_tape_gradient(
        lambda x: iterate_newton_sqrt(iterate_newton_sqrt(iterate_newton_sqrt(x))), BATCH[1]
    )
    assert_arrays_close(gradient_of_three_calls(BATCH[1]), expected)


def rotate_vector(angle, step_count):
    x, y, iteration = tf.ones_like(angle), tf.zeros_like(angle), tf.zeros_like(angle)
    while iteration < step_count:
        x, y = x * tf.cos(angle) - y * tf.sin(angle), x * tf.sin(angle) + y * tf.cos(angle)
        iteration += 1
    return y


def test_reverse_mode_is_exact_for_any_trip_count(monkeypatch):
    monkeypatch.setattr(checkpoint_schedule, "CHUNK_LENGTHS", (3, 3))
    monkeypatch.setattr(checkpoint_schedule, "SLOT_COUNTS", (4, 4))
    step_counts = np.float64([0, 1, 2, 3, 4, 11, 12, 13, 30, 31, 1000])
    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(graphlax.convert(rotate_vector)))
        unbatched = [gradient(0.01, count) for count in step_counts]
        batched = jax.vmap(gradient, (None, 0))(0.01, step_counts)
    np.testing.assert_allclose(
        [unbatched, batched], [step_counts * np.cos(step_counts * 0.01)] * 2, 1e-10
    )


def test_reverse_mode_runs_a_million_iterations_in_constant_memory():
    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(graphlax.convert(rotate_vector))).lower(1e-6, 1e6).compile()
        np.testing.assert_allclose(gradient(1e-6, 1e6), 1e6 * np.cos(1), 1e-8)
    assert gradient.memory_analysis().temp_size_in_bytes < 2**18


def test_unused_result_with_an_infinite_gradient_produces_no_nan():
    def compute_fixpoint(x):
        y, change = x, tf.constant(1.0)
        while change > 0:
            y, change = tf.minimum(2 * y, 8 * x), tf.norm(tf.minimum(2 * y, 8 * x) - y)
        return y, change

    f = graphlax.convert(compute_fixpoint)
    assert_arrays_close(jax.grad(lambda x: f(x)[0].sum())(BATCH[0]), [8, 8])


def test_masked_batch_element_skips_a_non_terminating_loop():
    def count_steps_to_zero(n):
        step_count = 0.0
        if n >= 0:
            while n != 0:
                n, step_count = n - 1, step_count + 1
        return step_count

    assert_arrays_close(
        jax.vmap(graphlax.convert(count_steps_to_zero))(np.float32([3, -1, 0])), [3, 0, 0]
    )


def read_and_write_list(table):
    sums, i = tf.TensorArray(tf.float32, len(table)).write(0, table[0]), 0
    while tf.reduce_sum(tf.abs(sums.read(i))) < 1e4 and i < len(table) - 1:
        sums, i = sums.write(i + 1, tf.tanh(sums.read(i)) + table[i + 1] * table[0]), i + 1
    return sums.stack()


def read_rows_in_branch(table):
    state, i = table[0], 0
    while tf.reduce_sum(state) < 7 and i < len(table):
        state, i = tf.tanh(state + table[i]) if state[0] > 0 else -state, i + 1
    return state


def read_rows_in_static_loop(table):
    sums = tf.TensorArray(tf.float32, len(table)).write(0, table[0])
    for i in tf.range(1, len(table)):
        sums = sums.write(i, tf.tanh(sums.read(i // 2) + table[i]))
    return sums.stack()


def run_nested_map_fn(x):
    return tf.map_fn(lambda rows: tf.map_fn(lambda row: tf.tanh(row * rows[0]), rows), x)


def apply_mask_with_graph_breaks(x):
    return tf.boolean_mask(x, x > 0) ** 2 * tf.cast(tf.size(tf.unique(tf.round(x))[0]), x.dtype)


def grow_list(x):
    rows = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    while tf.reduce_sum(x * x) > 1e-3:
        rows, x = rows.write(rows.size(), tf.sin(x)), x * 0.97
    return rows.stack()


def run_loop_with_stop_gradient(x):
    while tf.reduce_sum(x * x) < 100:
        x = x * 2 + tf.stop_gradient(x * x)
    return x


@tf.custom_gradient
def square_input_with_clipped_gradient(x):
    return x * x, lambda dy: tf.clip_by_value(2 * x * dy, -1.5, 1.5)


def apply_custom_gradient_in_loops(x):
    for _ in tf.range(2):
        x = tf.sin(square_input_with_clipped_gradient(x))
    while tf.reduce_sum(x) < 20:
        x = square_input_with_clipped_gradient(x) + 1
    return x


PROGRAMS = {
    read_and_write_list: normal(200, 8),
    read_rows_in_branch: normal(200, 8),
    run_nested_map_fn: normal(3, 4, 2),
    apply_mask_with_graph_breaks: normal(6),
    grow_list: normal(3),
    run_loop_with_stop_gradient: normal(3),
    apply_custom_gradient_in_loops: normal(3),
}


@pytest.mark.parametrize("function", PROGRAMS)
def test_gradient_matches_gradient_tape(function):
    x = PROGRAMS[function]
    assert_arrays_close(
        jax.grad(make_summed_function(function))(x),
        compute_tape_gradient(tf.function(function), x),
        atol=2e-4,
    )


def test_row_reads_support_vmap_and_second_order():
    f, tables = make_summed_function(read_rows_in_static_loop), normal(2, 140, 8)
    batched_gradient = jax.jit(jax.vmap(jax.grad(f)))
    assert_arrays_close(
        batched_gradient(tables)[1],
        compute_tape_gradient(tf.function(read_rows_in_static_loop), tables[1]),
    )
    forward = jax.jvp(jax.grad(f), [tables[0]], [tables[1]])[1]
    assert_arrays_close(jax.vjp(jax.grad(f), tables[0])[1](tables[1])[0], forward, atol=1e-3)


def test_custom_gradient_supports_second_order():
    def compute_sine(x):
        return tf.sin(square_input_with_clipped_gradient(x))

    x = np.float32([0.3, 0.6])
    assert_arrays_close(
        jax.hessian(make_summed_function(compute_sine))(x), compute_tape_hessian(compute_sine, x)
    )


def test_lstm_variable_gradients_match_gradient_tape():
    layer, x = tf_keras.layers.LSTM(4, return_sequences=True), normal(2, 5, 3)
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(layer(x) ** 2)
    f = graphlax.convert(layer)
    actual = jax.grad(lambda variables: (f.apply(variables, x)[0] ** 2).sum())(f.variables)
    for name, expected_gradient in zip(
        f.variables, tape.gradient(total, layer.variables), strict=True
    ):
        assert_arrays_close(actual[name], expected_gradient)


@pytest.mark.parametrize("lengths", [None, [5, 2, 0]])
def test_tf1_dynamic_rnn_gradient_matches_tensorflow(lengths):
    v1, x = tf.compat.v1, normal(3, 5, 2)
    with tf1_graph(), v1.Session() as session:
        inputs = v1.placeholder(tf.float32, [None, None, 2], "x")
        cell = legacy_cells.GRUCell(4)
        outputs, state = v1.nn.dynamic_rnn(cell, inputs, lengths, dtype=tf.float32)
        total = tf.add(tf.reduce_sum(outputs**2), tf.reduce_sum(state), "total")
        f = load_session(session, [inputs], [total])
        names = [variable.op.name for variable in v1.global_variables()]
        expected = session.run(tf.gradients(total, [inputs, *v1.global_variables()]), {inputs: x})
    variable_gradients, input_gradient = jax.grad(lambda *args: f.apply(*args)[0][0], (0, 1))(
        f.variables, x
    )
    for actual_gradient, expected_gradient in zip(
        [input_gradient, *map(variable_gradients.get, names)], expected, strict=True
    ):
        assert_arrays_close(actual_gradient, expected_gradient)


@pytest.mark.parametrize("is_recorded", [True, False])
def test_saved_model_custom_gradient_applies_if_recorded(is_recorded, tmp_path):
    module, x = tf.Module(), normal(3)
    module.f = tf.function(apply_custom_gradient_in_loops, input_signature=[tf.TensorSpec([3])])
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=is_recorded)
    tf.saved_model.save(module, str(tmp_path), options=options)
    f = graphlax.load(tmp_path, function="f")
    assert_arrays_close(f(x), module.f(x))
    if is_recorded:
        assert_arrays_close(jax.grad(lambda x: f(x).sum())(x), compute_tape_gradient(module.f, x))
    else:
        with pytest.raises(graphlax.TransformationError, match="custom gradient"):
            jax.grad(lambda x: f(x).sum())(x)


def test_a_gradient_exports_with_a_symbolic_size():
    vector = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n,"), np.float32)
    exported = jax.export.export(jax.jit(jax.grad(make_summed_function(iterate_newton_sqrt))))(
        vector
    )
    assert_arrays_close(
        exported.call(BATCH[0]), compute_tape_gradient(iterate_newton_sqrt, BATCH[0])
    )


@pytest.mark.parametrize("to_real", [tf.math.real, tf.math.imag, tf.abs])
def test_a_gradient_passes_through_complex128_without_64_bit_mode(to_real):
    def compute_loss(x):
        wide = tf.cast(x, tf.complex128)
        return tf.cast(tf.reduce_sum(to_real(tf.exp(wide * (1 + 2j)) * wide)), tf.float32)

    x = tf.constant([0.0, 0.5, -1.0])
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = compute_loss(x)
    assert_same(jax.grad(graphlax.convert(compute_loss))(x.numpy()), tape.gradient(loss, x))


def scale_gradient(x, index):
    @tf.custom_gradient
    def copy_input(x):
        return x + 0, lambda dy: dy * tf.gather([1.0, 2.0], index)

    return tf.cond(x > 0, lambda: copy_input(x), lambda: 3 * x)


def test_gradient_check_is_masked_in_an_untaken_branch_under_vmap():
    def compute_root(x):
        return tf.cond(x > 0, lambda: tf.sqrt(tf.debugging.check_numerics(x, "x")), lambda: x)

    gradient = jax.vmap(jax.grad(graphlax.convert(compute_root)))
    assert gradient(np.float32([4, -1])).tolist() == [0.25, 1]


def test_custom_gradient_applies_in_vectorized_loop():
    @tf.custom_gradient
    def clip_gradient(x):
        return tf.sin(x), lambda dy: tf.minimum(dy, 0.5)

    f = graphlax.convert(lambda xs: tf.reduce_sum(tf.map_fn(clip_gradient, xs)))
    np.testing.assert_array_equal(jax.grad(f)(normal(9, 2)), np.full((9, 2), 0.5))


def test_custom_gradient_checks_run_only_in_the_taken_branch():
    gradient = jax.jit(jax.vmap(jax.grad(graphlax.convert(scale_gradient))))
    assert gradient(np.float32([1, -1]), np.int32([1, 7])).tolist() == [2, 3]
    with pytest.raises(jax.errors.JaxRuntimeError, match="7 is not in"):
        gradient(np.float32([1, 1]), np.int32([1, 7])).tolist()
