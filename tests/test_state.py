"""Variables, random streams, and buffer ownership."""

import copy
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphlax
from graphlax.testing import normal

ONE = np.float32(1)


@pytest.fixture
def total():
    return tf.Variable(0.0, name="total")


@pytest.fixture
def accumulator(total):
    return graphlax.convert(lambda x: total.assign_add(x))


def test_direct_calls_update_and_apply_does_not(accumulator):
    assert [accumulator(ONE), accumulator(ONE)] == [1, 2]
    for _ in range(2):
        assert accumulator.apply({"total": 10}, ONE) == (11, {"total": 11})
    assert accumulator.apply({}, ONE) == (3, {"total": 3})
    assert accumulator.variables == {"total": 2}


def test_scan_threads_variables_through_apply(accumulator):
    variables, sums = jax.lax.scan(
        lambda v, x: accumulator.apply(v, x)[::-1], accumulator.variables, jnp.ones(3)
    )
    assert (sums.tolist(), variables, accumulator.variables) == (
        [1, 2, 3],
        {"total": 3},
        {"total": 0},
    )


@pytest.mark.parametrize(
    "transform",
    [jax.jit, jax.grad, jax.checkpoint, functools.partial(jax.vmap, in_axes=None, axis_size=2)],
)
def test_write_under_a_transformation_raises_and_suggests_apply(accumulator, transform):
    accumulator(ONE)
    with pytest.raises(graphlax.TransformationError, match=r"writes the variable 'total'.*apply"):
        transform(accumulator)(ONE)
    assert accumulator.variables == {"total": 1}


def test_variables_are_a_snapshot(accumulator):
    first = accumulator.variables
    accumulator.variables = {"total": 5}
    second = accumulator.variables
    assert accumulator(ONE) == 6
    assert (first, second) == ({"total": 0}, {"total": 5})


MUTATIONS = {
    "set": lambda variables: variables.__setitem__("total", 1),
    "delete": lambda variables: variables.__delitem__("total"),
    "update": lambda variables: variables.update(total=1),
    "merge": lambda variables: variables.__ior__({"total": 1}),
    "pop": lambda variables: variables.pop("total"),
    "clear": lambda variables: variables.clear(),
}


@pytest.mark.parametrize("mutate", MUTATIONS.values(), ids=MUTATIONS)
def test_a_snapshot_is_read_only_and_its_copies_are_independent(accumulator, mutate):
    for snapshot in accumulator.variables, accumulator.trainable_variables:
        with pytest.raises(TypeError, match="read-only"):
            mutate(snapshot)
        copies = [snapshot.copy(), snapshot | {}, copy.deepcopy(snapshot)]
        copies += [accumulator.apply(snapshot, ONE)[1], jax.tree.map(jnp.sin, snapshot)]
        for duplicate in copies:
            assert jax.tree.structure(duplicate) == jax.tree.structure(snapshot)
            mutate(duplicate)
    assert accumulator(ONE) == 1


SETTERS = {
    "assignment": lambda accumulator, total: setattr(accumulator, "variables", {"total": 5}),
    "direct-call": lambda accumulator, total: accumulator(np.float32(5)),
    "tensorflow": lambda accumulator, total: (total.assign(5), accumulator.copy_from_tensorflow()),
}


@pytest.mark.parametrize("set_to_five", SETTERS.values(), ids=SETTERS)
def test_jitted_functions_use_the_current_values(accumulator, total, set_to_five, caplog):
    f = graphlax.convert(lambda x: total * x)
    jitted_functions = [
        jax.jit(f),
        jax.jit(jax.grad(f)),
        jax.jit(lambda x: f.apply({}, x)[0]),
        jax.jit(lambda x: f.apply(f.variables, x)[0]),
        jax.checkpoint(f),
    ]
    assert [function(ONE) for function in jitted_functions] == [0] * 5
    set_to_five(accumulator, total)
    assert [function(ONE) for function in jitted_functions] == [5] * 5
    assert caplog.text.count("caches are cleared") == 1


def test_variables_passed_as_arguments_invalidate_no_trace(accumulator, caplog):
    for value in range(3):
        accumulator.variables = {"total": value}
        assert jax.jit(accumulator.apply)(accumulator.variables, ONE)[0] == value + 1
    assert not caplog.records


def test_donation_leaves_the_variables_intact():
    donate = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)
    state, weight = (tf.Variable(tf.ones(4), name=name) for name in ("state", "weight"))
    f = graphlax.convert(lambda x: (state.assign(x), weight.value(), state.assign_add(weight)))
    store = graphlax.convert(lambda x: [state.assign(x)][:0])
    for _ in range(2):
        donate(f(jnp.ones(4)))
        donate(f.apply({}, jnp.ones(4)))
        donate(f.variables)
        assert jax.tree.map(jnp.sum, dict(f.variables)) == {"state": 8, "weight": 4}
        store(argument := jnp.ones(4))
        f.variables = assigned = {"weight": jnp.ones(4)}
        donate([argument, assigned])
        assert jax.tree.map(jnp.sum, dict(f.variables)) == {"state": 4, "weight": 4}


def test_copy_to_tensorflow_writes_only_changed_variables(total):
    read, rewritten = tf.Variable(2.0, name="read"), tf.Variable(3.0, name="rewritten")
    f = graphlax.convert(lambda x: total.assign_add(read * rewritten.assign(rewritten * x)))
    f(ONE)
    f.variables = jax.device_get(f.variables)
    read.assign(8), rewritten.assign(9)
    f.copy_to_tensorflow()
    assert [variable.numpy() for variable in (total, read, rewritten)] == [6, 8, 9]


def test_functions_share_a_variable(accumulator, total):
    read = graphlax.convert(lambda: total + 0)
    assert [accumulator(ONE), read(), read()] == [1, 1, 1]
    accumulator.variables = {"total": 4}
    assert read() == 4
    read.copy_to_tensorflow()
    assert total.assign_add(1).numpy() == 5
    accumulator.copy_from_tensorflow()
    assert read() == 5


def test_a_variable_may_change_its_shape():
    history = tf.Variable([0.0], shape=[None])
    f = graphlax.convert(lambda x: history.assign(tf.concat([history, [x]], 0)))
    assert [len(f(ONE)) for _ in range(3)] == [2, 3, 4]


INVALID_VARIABLES = {
    "did you mean 'total'": {"totl": 1.0},
    "must have dtype float32": {"total": 1j},
    "must be a dict": [1.0],
}


@pytest.mark.parametrize("message", INVALID_VARIABLES)
def test_invalid_variables_are_rejected(accumulator, message):
    with pytest.raises(graphlax.InvalidArgumentError, match=message):
        accumulator.apply(INVALID_VARIABLES[message], ONE)


def test_failed_call_leaves_variables_unchanged(total):
    f = graphlax.convert(lambda i: tf.gather([1.0], i) + total.assign_add(1))
    assert f(np.int32(0)) == 2
    with pytest.raises(graphlax.InvalidArgumentError):
        f(np.int32(1))
    assert f(np.int32(0)) == 3


class Scaler:
    def __init__(self, weight):
        self.parts = {"weights": [weight]}
        self.unrelated = tf.Variable(0.0)

    def __call__(self, x):
        return self.scale_input(x)

    def scale_input(self, x):
        return x * self.parts["weights"][0]


def capture_variable_in_module(weight):
    module = tf.Module()
    module.weight = weight
    return lambda x: x * module.weight


CAPTURES = {
    "closure": lambda w: tf.function(lambda x: x * w),
    "global": lambda w: types.FunctionType((lambda x: x * ONE).__code__, {"ONE": w}),
    "default": lambda w: lambda x, w=w: x * w,
    "partial": lambda w: functools.partial(tf.multiply, w),
    "object": Scaler,
    "method": lambda w: tf.function(Scaler(w).scale_input),
    "module": capture_variable_in_module,
}


@pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)
def test_variables_are_found_before_the_first_call(capture):
    f = graphlax.convert(capture(tf.Variable(2.0, name="w")))
    assert jax.grad(lambda v: f.apply(v, 3 * ONE)[0])(f.variables) == {"w": 3}


def test_a_train_step_is_scanned_before_its_first_call():
    weight, optimizer = tf.keras.Variable(3.0), tf.keras.optimizers.SGD(0.25, momentum=0.5)
    optimizer.build([weight])

    def run_train_step():
        optimizer.apply([2 * weight], [weight])
        return weight + 0

    f = graphlax.convert(run_train_step)
    _, weights = jax.lax.scan(lambda variables, _: f.apply(variables)[::-1], f.variables, length=2)
    assert weights.tolist() == [f(), f()] == [1.5, 0]


def test_assignment_must_match_the_declared_shape(accumulator):
    with pytest.raises(graphlax.InvalidArgumentError, match=r"float32\[\], got shape"):
        accumulator.variables = {"total": np.ones(2)}


def make_unbuilt_model(*known_variables):
    """Return a loss of the variables and its Function, for a layer that has no weights yet."""
    layer = tf_keras.layers.Dense(1)
    f = graphlax.convert(lambda x: tf.reduce_sum(layer(x)) + sum(known_variables))
    return lambda variables: f.apply(variables, normal(1, 2))[0], f


GRADIENTS = {
    "grad": (jax.grad, 0),
    "jit-of-grad": (lambda f: jax.jit(jax.grad(f)), 0),
    "grad-of-jit": (lambda f: jax.grad(jax.jit(f)), 0),
    "grad-of-jit-with-one-known": (lambda f: jax.grad(jax.jit(f)), 1),
}


@pytest.mark.parametrize(("gradient", "known_count"), GRADIENTS.values(), ids=GRADIENTS)
def test_gradient_raises_if_it_would_omit_late_created_variables(gradient, known_count):
    compute_loss, f = make_unbuilt_model(*(tf.Variable(1.0) for _ in range(known_count)))
    with pytest.raises(graphlax.TransformationError, match="trace"):
        gradient(compute_loss)(f.variables)
    assert len(gradient(compute_loss)(f.variables)) == known_count + 2


@pytest.mark.parametrize("known_count", [0, 1])
def test_forward_pass_accepts_late_created_variables(known_count):
    compute_loss, f = make_unbuilt_model(*(tf.Variable(1.0) for _ in range(known_count)))
    np.testing.assert_allclose(jax.jit(compute_loss)(f.variables), compute_loss({}), rtol=1e-6)


def draw_noise():
    return tf.map_fn(lambda _: tf.random.normal([]), tf.zeros(3))


def test_direct_calls_draw_from_a_stream():
    f, same_seed = graphlax.convert(draw_noise, seed=1), graphlax.convert(draw_noise, seed=1)
    draws = np.array([f() for _ in range(3)])
    assert len(np.unique(draws)) == 9
    np.testing.assert_array_equal([same_seed() for _ in range(3)], draws)


@pytest.mark.parametrize(
    "make_key", [jax.random.key, jax.random.PRNGKey, functools.partial(jax.random.key, impl="rbg")]
)
def test_apply_draws_from_rng(make_key):
    f = graphlax.convert(draw_noise)

    def draw_noise_with_key(key):
        return f.apply({}, rng=key)[0]

    first, second = draw_noise_with_key(make_key(0)), draw_noise_with_key(make_key(1))
    assert not np.isin(first, second).any()
    np.testing.assert_allclose(jax.jit(draw_noise_with_key)(make_key(1)), second, rtol=1e-6)


def test_missing_or_invalid_rng_raises():
    f = graphlax.convert(draw_noise)
    f()
    for call in lambda: f.apply({}), jax.jit(f):
        with pytest.raises(graphlax.TransformationError, match="rng="):
            call()
    with pytest.raises(graphlax.InvalidArgumentError, match="one JAX key"):
        f.apply({}, rng=0)


def make_aligned_array(*shape):
    """Return a 64-byte aligned array, whose memory JAX aliases instead of copying."""
    buffer = np.ones(np.prod(shape) + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + np.prod(shape)].reshape(shape)


def test_results_do_not_alias_a_numpy_argument():
    stored = tf.Variable(tf.zeros([256, 256]), name="stored")
    f = graphlax.convert(
        lambda x: (x, tf.stop_gradient(x), stored.assign(x), x @ x @ x / 256**2 * x)
    )
    for _ in range(3):
        x = make_aligned_array(256, 256)
        results = f(x)
        x[:] = 0
        np.testing.assert_array_equal([*results, f.variables["stored"]], 1)


def test_a_constant_result_may_be_donated():
    start = graphlax.convert(lambda: tf.zeros(4))
    step = jax.jit(lambda state: state + 1, donate_argnums=0)
    assert [step(start()).sum() for _ in range(3)] == [4, 4, 4]


def test_vjp_residuals_do_not_alias_a_numpy_argument():
    f, y = graphlax.convert(tf.multiply), make_aligned_array(64)
    _, pullback = jax.vjp(lambda x: f(x, y), jnp.ones(64))
    y[:] = 0
    np.testing.assert_array_equal(pullback(jnp.ones(64))[0], 1)


def test_dispatch_cache_distinguishes_arguments():
    f = graphlax.convert(lambda x, y, zero=0.0: (x - y) / tf.constant(zero))
    two = np.float32(2)
    for _ in range(2):
        assert np.isnan(f(two, two))
        assert [f(two, ONE), f(y=two, x=ONE), f(two, ONE, 0.0), f(two, ONE, -0.0)] == [
            np.inf,
            -np.inf,
        ] * 2


def test_default_argument_outside_the_input_signature_is_accepted():
    inner = tf.function(lambda x, y=None: x + 1)
    f = graphlax.convert(tf.function(inner, input_signature=[tf.TensorSpec(None)]))
    assert [f(1), f(2.5), f(tf.constant(3.0))] == [2, 3.5, 4]
