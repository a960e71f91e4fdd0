"""Sizes that depend on values work under `jit`, `vmap` and `grad`, where no graph break can."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

import graphlax
from graphlax.testing import assert_same, normal

ROW_COUNT = 5
ROWS, WEIGHTS = normal(ROW_COUNT, 3) ** 2 + np.float32(0.5), normal(3, 3, seed=1)
# What the excluded rows contain. The logarithm, root or reciprocal of each is not finite.
INVALID_ROWS = np.resize(np.float32([0, -1, np.nan, np.inf]), ROWS.shape)
COUNTS = np.arange(ROW_COUNT + 1)
SELECTIONS = {
    "mask": (tf.boolean_mask, np.int32([3, 0, 4, 1, 2]) < COUNTS[:, None]),
    "prefix": (
        lambda x, mask: x[: tf.math.count_nonzero(mask, dtype=tf.int32)],
        np.arange(ROW_COUNT) < COUNTS[:, None],
    ),
}


@tf.custom_gradient
def scale_gradient(x):
    return tf.identity(x), lambda dy: dy * tf.reduce_sum(x, 0)


def compute_gramian(x):
    return tf.matmul(x, x, transpose_b=True) / 8 + tf.eye(tf.shape(x)[0])


LOSSES = {
    "sum-of-log": lambda x, w: tf.reduce_sum(tf.math.log(x * w[0] ** 2)),
    "mean-of-sqrt": lambda x, w: tf.reduce_mean(tf.sqrt(x) * w[0]),
    "max-of-reciprocal": lambda x, w: tf.reduce_max(w[0] / x + tf.math.reciprocal(x)),
    "logsumexp-of-relu": lambda x, w: tf.reduce_logsumexp(tf.nn.relu(x @ w)),
    "softmax-over-rows": lambda x, w: tf.reduce_sum(tf.nn.softmax(w @ tf.transpose(x)) @ x),
    "norm": lambda x, w: tf.norm(x @ w) + tf.reduce_sum(tf.math.reduce_euclidean_norm(x, 0)),
    "variance": lambda x, w: tf.reduce_sum(tf.math.reduce_variance(tf.maximum(x @ w, 0.1), 0)),
    "cross-entropy": lambda x, w: tf.reduce_sum(
        tf.nn.sparse_softmax_cross_entropy_with_logits(tf.argmax(x, 1), x @ w)
    ),
    "segments": lambda x, w: tf.reduce_sum(
        tf.math.unsorted_segment_prod(tf.cumsum(x @ w), tf.argmax(x, 1), 3)
    ),
    "solve": lambda x, w: tf.reduce_sum(tf.linalg.solve(compute_gramian(x), x @ w)),
    "determinant": lambda x, w: tf.linalg.det(compute_gramian(x @ w)),
    "custom-gradient": lambda x, w: tf.reduce_sum(tf.sin(scale_gradient(x @ w))),
}


def fill_excluded_rows(masks):
    return np.where(masks[..., None], ROWS, INVALID_ROWS)


@pytest.mark.parametrize(
    ("loss", "selection"),
    [
        *((name, "mask") for name in LOSSES),
        ("sum-of-log", "prefix"),
        ("softmax-over-rows", "prefix"),
    ],
)
def test_values_and_gradients_match_tensorflow(loss, selection):
    select_rows, masks = SELECTIONS[selection]

    def compute_loss(x, w, mask):
        return LOSSES[loss](select_rows(x, mask), w)

    def compute_expected(x, mask):
        x, w = tf.constant(x), tf.constant(WEIGHTS)
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            value = compute_loss(x, w, mask)
        gradients = tape.gradient(value, (x, w))
        return value.numpy(), tuple(tf.convert_to_tensor(dx).numpy() for dx in gradients)

    inputs = fill_excluded_rows(masks)
    expected = list(map(compute_expected, inputs, masks))
    converted = graphlax.convert(tf.function(compute_loss, autograph=False))
    value_and_grad = jax.jit(jax.value_and_grad(converted, (0, 1)))
    actual = [value_and_grad(x, WEIGHTS, mask) for x, mask in zip(inputs, masks, strict=True)]
    assert_same(actual, expected, tolerance=1e-5)
    values = jax.jit(jax.vmap(converted, (0, None, 0)))(inputs, WEIGHTS, masks)
    assert_same(values, np.stack([value for value, _ in expected]), tolerance=1e-5)


def test_batched_second_derivative_ignores_padding():
    masks = SELECTIONS["mask"][1]
    converted = graphlax.convert(lambda x, mask: tf.reduce_sum(tf.sqrt(tf.boolean_mask(x, mask))))
    compute_curvature = jax.grad(lambda x, mask: jax.grad(converted)(x, mask).sum())
    actual = jax.jit(jax.vmap(compute_curvature))(fill_excluded_rows(masks), masks)
    assert_same(actual, np.where(masks[..., None], -(ROWS**-1.5) / 4, 0), tolerance=1e-5)


def scan_rows(x):
    def run_step(state, row):
        return state * jnp.log(row) + x.mean(0), state / x.shape[0]

    last, outputs = lax.scan(run_step, jnp.ones(3, x.dtype), x, reverse=True)
    return outputs + last


def scan_columns(x):
    return lax.scan(lambda total, column: (total.sum() / column,) * 2, x[:, 0], x.T)[1].T


def branch_on_row_count(x):
    return lax.cond(x.sum() > 6, lambda: x[::-1], lambda: jnp.log(x) * x.shape[0])


def halve_rows_until_small(x):
    def count_halvings(row):
        return lax.while_loop(
            lambda scale: ~(row.sum() * scale < 1), lambda s: s / 2, np.float32(1)
        )

    return x * jax.vmap(count_halvings)(lax.stop_gradient(x))[:, None]


def reduce_tiled_rows(x):
    tiled = lax.tile(x, (2, 2)) * lax.iota(x.dtype, 2 * x.shape[0])[:, None]
    return x * lax.reduce(lax.stop_gradient(tiled), np.float32(1), lambda a, b: a + b, [0])[3:]


@jax.custom_vjp
def center_gradient(x):
    return jnp.log(x)


center_gradient.defvjp(lambda x: (jnp.log(x), x), lambda x, dy: (dy / x - dy.mean(0),))


def convert_kernel(function):
    """Return a function that applies `function`, as a kernel, to the masked rows."""
    family = graphlax.OpFamily("test")
    family.kernel("Softsign", override=True)(lambda ctx: function(ctx.input("features")))
    return graphlax.convert(
        lambda x, mask: tf.reduce_sum(tf.sin(tf.nn.softsign(tf.boolean_mask(x, mask)))),
        families=[family],
    )


@pytest.mark.parametrize(
    "function",
    [
        scan_rows,
        scan_columns,
        branch_on_row_count,
        halve_rows_until_small,
        reduce_tiled_rows,
        center_gradient,
    ],
)
def test_kernel_with_nested_jaxpr_is_padded(function):
    converted = convert_kernel(function)
    value_and_grad = jax.jit(jax.value_and_grad(converted))
    reference = jax.jit(jax.value_and_grad(lambda x: jnp.sin(function(x)).sum()))
    for mask in SELECTIONS["mask"][1][[1, 4]]:
        x, (value, row_gradients) = fill_excluded_rows(mask), reference(ROWS[mask])
        gradient = np.zeros_like(ROWS)
        gradient[mask] = row_gradients
        assert_same(value_and_grad(x, mask), (np.asarray(value), gradient), tolerance=1e-4)
        assert_same(converted(x, mask), np.asarray(value), tolerance=1e-4)
    assert not converted.lower(x, mask).graph_breaks


def test_derivative_that_assumes_a_size_is_rejected():
    function = jax.custom_jvp(jnp.sin)
    function.defjvps(lambda dx, _, x: dx if x.shape[0] > 2 else -dx)
    with pytest.raises(graphlax.DynamicShapeError, match=r"the derivative of .* assumes"):
        jax.jit(jax.grad(convert_kernel(function)))(ROWS, np.ones(ROW_COUNT, bool))
