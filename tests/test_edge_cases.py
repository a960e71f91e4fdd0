"""Programs whose results a compiler's simplifications could change."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import Case, assert_same, normal, table

pytestmark = pytest.mark.usefixtures("llvm_optimizations")

f32, i32 = np.float32, np.int32
X = normal(4, 50)
MULTIPLES = 41 * np.arange(70, dtype=f32)


def make_direct_case(function, *args, **options):
    return Case(function, *args, modes=["direct"], **options)


def make_direct_and_vmap_case(function, *args):
    return Case(function, *args, modes=["direct", "vmap"])


def square_input_in_bfloat16(x):
    half = tf.cast(x, tf.bfloat16)
    return tf.cast(half * half + half, tf.float32)


def divide_input_by_constant_zero(x, is_taken):
    return tf.cond(is_taken, lambda: tf.size(x) // (tf.size(x) - 3), lambda: 0)


def divide_int_min_by_minus_one(x, is_taken):
    int_min, minus_one = tf.size(x) * 0 + tf.int32.min, 2 - tf.size(x)
    return tf.cond(is_taken, lambda: int_min % minus_one + int_min // minus_one, lambda: 0)


test_arithmetic = table(
    {
        "floor_division_by_a_scalar": Case(
            lambda x, y: (x // y, x // 41.0, MULTIPLES // y), MULTIPLES, f32(41)
        ),
        "truncated_quotient": make_direct_case(
            lambda x, y: tf.cast(x / y * 2, tf.int32), MULTIPLES, f32(41)
        ),
        "truncated_mean": make_direct_case(
            lambda x: tf.cast(tf.reduce_mean(x, 1), tf.int32), f32(np.indices((9, 41))[0])
        ),
        "truncated_mean_in_a_loop": make_direct_case(
            lambda x: tf.scan(lambda h, y: tf.floor(tf.reduce_mean(y * h, 0)), x, tf.ones(16)),
            np.ones((9, 41, 16), f32),
        ),
        "truncated_mean_of_an_image": make_direct_case(
            lambda x: tf.floor(tf.reduce_mean(x, [1, 2])), np.ones((2, 41, 41, 16), f32)
        ),
        "truncated_average_pool": make_direct_case(
            lambda x: tf.floor(tf.nn.avg_pool1d(x, 41, 1, "VALID")), np.ones((1, 50, 2), f32)
        ),
        "quotient_in_a_batched_loop": make_direct_case(
            lambda x, y: tf.map_fn(lambda v: tf.floor(v / y), x), MULTIPLES, f32(41)
        ),
        "overflow_between_inverse_functions": make_direct_case(
            lambda x: (
                tf.math.log(tf.exp(x)),
                tf.exp(x) * tf.exp(-x),
            ),
            f32([1, 100, -200]),
        ),
        "gradient_wrt_a_tiny_or_huge_divisor": Case(
            tf.divide, f32([0, 1e-20, 1e30]), f32([1e-20, 1e-20, 1e25]), modes=["grad"]
        ),
        "gradient_of_a_maximum_over_nan": Case(
            lambda x: tf.reduce_max(x, 1), f32([[np.nan, 1], [2, 2]]), modes=["grad"]
        ),
        "gradient_through_a_nan_numerator": Case(
            lambda x, y: (tf.reduce_mean(x, 1), x / y), f32([[np.nan, 1]]), f32(3), modes=["grad"]
        ),
        "gradient_through_a_float16_nan": Case(
            lambda x: tf.cast(tf.cast(x, tf.float16) + 1, x.dtype), f32([np.nan]), modes=["grad"]
        ),
        "chained_divisions_stay_in_range": make_direct_case(
            lambda x, y: x / y / y, f32([1e30]), f32([1e25])
        ),
        "bfloat16_is_rounded_after_each_op": make_direct_and_vmap_case(
            square_input_in_bfloat16, MULTIPLES
        ),
        "narrowing_casts_round": make_direct_and_vmap_case(
            lambda x: [tf.cast(tf.cast(x, t), x.dtype) - x for t in (tf.float32, tf.float16)],
            np.float64([0.1, 1e-7, 1e300]),
        ),
        "products_are_rounded_before_a_sum": make_direct_and_vmap_case(
            lambda x, y, z: (tf.sqrt(x * x - y * y), tf.sqrt(x * y - z)), X, X, X * X
        ),
        "masked_softmax_with_a_temperature": make_direct_and_vmap_case(
            lambda x, t: tf.nn.softmax((x - 1e9) / t), X, f32(0.07)
        ),
        "mask_propagates_nan": make_direct_and_vmap_case(
            lambda x, mask: (x * tf.cast(mask, x.dtype), x * tf.where(mask, 1.0, 0.0)),
            f32([np.nan, np.inf, 1]),
            np.array([False, False, True]),
        ),
        "square_root_of_an_overflowing_square": make_direct_and_vmap_case(
            lambda x: (tf.sqrt(x * x), tf.math.log(tf.sqrt(x * x))), f32([1e30, 1e-30])
        ),
        "wrapped_range_is_widened_after_wrapping": make_direct_case(
            lambda i: tf.cast(tf.range(100_000) * 100_003, tf.int64)[i], i32(99_999)
        ),
        "nan_is_not_non_negative": make_direct_case(
            lambda x: (tf.abs(x) >= 0, x * x >= 0, tf.exp(x) >= 0), f32([1, np.nan])
        ),
        "division_by_zero_in_a_branch_not_taken": Case(
            divide_input_by_constant_zero, np.ones(3, f32), np.False_
        ),
        "overflowing_quotient_in_a_branch_not_taken": make_direct_case(
            divide_int_min_by_minus_one, np.ones(3, f32), np.False_
        ),
        "division_by_zero_in_a_branch_taken": make_direct_case(
            divide_input_by_constant_zero, np.ones(3, f32), np.True_, raises=True
        ),
    }
)


def make_accumulator(update):
    return lambda a, b: tf.foldl(lambda total, rows: update(total, *rows), (a, b), 0.0)


LARGE_VALUES = f32(np.random.default_rng(0).uniform(1e6, 2e6, (2000, 2)))
ACCUMULATIONS = {
    "difference": lambda total, a, b: total + (a[0] - b[0]),
    "two_terms": lambda total, a, b: total + tf.sin(a[1]) * 0 + a[0] + tf.negative(b[0]),
    "row_sum": lambda total, a, b: total + tf.reduce_sum(tf.stack([a[0], -b[0]])),
    "dot_product": lambda total, a, b: (
        total + tf.tensordot(tf.stack([a[0], b[0]]), tf.sign(a) * [1, -1], 1)
    ),
}
test_loop_sums_add_no_cancellation = table(
    {
        name: make_direct_case(make_accumulator(f), LARGE_VALUES + 0.25, LARGE_VALUES)
        for name, f in ACCUMULATIONS.items()
    }
)


@pytest.mark.parametrize("value", [0.0, 0.5])
def test_uniform_matmul_before_large_reduction_is_correct(value):
    x, weights = normal(512, 64), np.full((64, 64), value, f32)
    f = graphlax.convert(tf.matmul)
    total = jax.jit(lambda x: f(x, weights).sum(1))(x)
    tangent = jax.jit(lambda x, w: jax.jvp(lambda w: f(x, w).sum(1), [w], [weights])[1])(x, x[:64])
    gradient = jax.jit(jax.grad(lambda bias, x: (f(x + bias, weights) * x).sum()))(x[0], x)
    np.testing.assert_allclose([total, tangent], [x.sum(1) * 64 * value] * 2, atol=1e-3)
    np.testing.assert_allclose(gradient, np.full(64, x.sum() * value), atol=1e-2)


KERNEL_BODIES = {
    "cond": lambda compute, x, y: jax.lax.cond(x[0, 0] < 9, compute, jax.lax.add, x, y),
    "map": lambda compute, x, y: jax.lax.map(lambda rows: compute(*rows), (x, y)),
}


@pytest.mark.parametrize("call", KERNEL_BODIES.values(), ids=KERNEL_BODIES)
def test_products_are_rounded_within_a_kernels_own_control_flow(call):
    family = graphlax.OpFamily("squares")
    family.kernel("Sub", override=True)(lambda ctx: call(lambda x, y: x * x - y * y, *ctx.inputs()))
    assert not graphlax.convert(tf.subtract, families=[family])(X, X.copy()).any()


def raise_error_in_unused_carry(x, n):
    _, count, _ = tf.while_loop(
        lambda i, *_: i < n, lambda i, count, total: (i + 1, count + 2, total + x[i]), (0, 0, 0.0)
    )
    return count


def raise_error_in_unused_branch_result(x, i):
    return tf.cond(i > 0, lambda: (x + 1, x[i]), lambda: (x, 0.0))[0]


def raise_error_in_unused_call_result(x, i):
    return tf.function(lambda x, i: (x + 1, x[i]))(x, i)[0]


def run_assertion_on_unused_carry(n):
    def run_body(i, total):
        tf.debugging.assert_less(total, 2.0)
        return i + 1, total + 1

    return tf.while_loop(lambda i, _: i < tf.reshape(n, []), run_body, (0, 0.0))[0]


test_unused_failing_ops_are_pruned = table(
    {
        "unused_carry": make_direct_case(raise_error_in_unused_carry, np.ones(3, f32), i32(5)),
        "unused_branch_result": make_direct_case(
            raise_error_in_unused_branch_result, np.ones(3, f32), i32(5)
        ),
        "unused_call_result": make_direct_case(
            raise_error_in_unused_call_result, np.ones(3, f32), i32(5)
        ),
        "assertion_is_kept": make_direct_case(run_assertion_on_unused_carry, i32(5), raises=True),
    }
)


def call_function_with_two_implementations(x):
    attributes = {"api_implements": "scale"}
    portable = tf.function(lambda x: x * 2, experimental_attributes=attributes)
    attributes = attributes | {"api_preferred_device": "CPU"}
    on_cpu = tf.function(lambda x: x * 3, experimental_attributes=attributes)
    on_cpu.get_concrete_function(x).add_to_graph()
    return portable(x)


def test_cpu_implementation_is_selected():
    x = f32([1, 2])
    np.testing.assert_array_equal(tf.function(call_function_with_two_implementations)(x), x * 3)
    np.testing.assert_array_equal(
        graphlax.convert(call_function_with_two_implementations)(x), x * 3
    )


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("step_count", [1, 9])
def test_max_gradient_locates_the_maximum_of_multiply_adds(step_count, axis):
    def compute_loss(weights):
        def update_state(state, _):
            return tf.sin(tf.reduce_max((state * 1.7)[:, None, :] + weights, axis))

        return tf.reduce_sum(tf.foldl(update_state, tf.range(step_count), weights[:4]))

    def compute_gradient(weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            value = compute_loss(weights)
        return tape.gradient(value, weights)

    weights = normal(24, 24)
    expected = compute_gradient(tf.constant(weights))
    assert_same(graphlax.convert(compute_gradient)(weights), expected)
    assert_same(jax.jit(jax.grad(graphlax.convert(compute_loss)))(weights), expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_constant_divisor_is_inverted_as_in_a_tensorflow_graph(dtype):
    function, x = tf.function(lambda x: x / 41.0), np.arange(2000).astype(dtype)
    np.testing.assert_array_equal(graphlax.convert(function)(x), function(x), strict=True)


def test_quotient_of_a_size_is_exact_after_the_size_has_varied():
    def take_rows(x):
        return x[: tf.cast(tf.shape(x)[0] / 49, tf.int32)]

    f = graphlax.convert(take_rows)
    for row_count in 3, 4, 2, 1:
        x = normal(49 * row_count)
        assert_same(f(x), tf.function(take_rows)(x))
