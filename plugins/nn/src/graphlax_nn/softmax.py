"""Softmax and the losses."""

import jax
import jax.numpy as jnp
from jax import lax

from graphlax import XlaOpKernelContext, relaxed_numerics
from graphlax_nn.arrays import widen_float_dtype
from graphlax_nn.registry import family
from graphlax_nn.validation import check_argument, require_shape

Pair = tuple[jax.Array, jax.Array]


def sum_rows(x: jax.Array) -> jax.Array:
    return lax.reduce_sum(x, [x.ndim - 1])


def broadcast_row_values(values: jax.Array, reference: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(values, reference.shape, range(values.ndim))


def subtract_row_max(logits: jax.Array) -> jax.Array:
    """Subtract each row's maximum from `logits`, so that `exp` cannot overflow."""
    check_argument(logits.ndim >= 1, "logits must have at least 1 dimension, got shape []")
    with relaxed_numerics():  # The subtraction keeps a NaN that the maximum ignores.
        maxima = lax.reduce_max(lax.stop_gradient(logits), [logits.ndim - 1])
    return logits - broadcast_row_values(maxima, logits)


def exponentiate_shifted_logits(x: jax.Array) -> jax.Array:
    with relaxed_numerics():
        return lax.exp(x)


def compute_softmax(logits: jax.Array) -> jax.Array:
    weights = exponentiate_shifted_logits(subtract_row_max(logits))
    with relaxed_numerics():  # TensorFlow multiplies by the reciprocal too.
        return weights / broadcast_row_values(sum_rows(weights), weights)


def compute_log_softmax(logits: jax.Array) -> jax.Array:
    logits = subtract_row_max(logits)
    return logits - broadcast_row_values(
        lax.log(sum_rows(exponentiate_shifted_logits(logits))), logits
    )


@family.kernel("Softmax", "LogSoftmax")
def lower_softmax(ctx: XlaOpKernelContext) -> jax.Array:
    logits = ctx.input("logits")
    normalize = compute_softmax if ctx.op == "Softmax" else compute_log_softmax
    return normalize(widen_float_dtype(logits)).astype(logits.dtype)


@jax.custom_jvp
def compute_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return -sum_rows(labels * compute_log_softmax(logits))


@compute_cross_entropy.defjvp
def _compute_cross_entropy_jvp(primals: Pair, tangents: Pair) -> Pair:
    """Apply TensorFlow's derivative, which assumes that each row of `labels` sums to 1."""
    logits, labels = primals
    d_logits, d_labels = tangents
    tangent = (compute_softmax(logits) - labels) * d_logits - compute_log_softmax(logits) * d_labels
    return compute_cross_entropy(logits, labels), sum_rows(tangent)


@family.kernel("SoftmaxCrossEntropyWithLogits")
def lower_softmax_cross_entropy(ctx: XlaOpKernelContext) -> list[jax.Array]:
    logits, labels = jnp.broadcast_arrays(*map(widen_float_dtype, ctx.inputs()))
    check_argument(
        logits.ndim == 2,
        f"features and labels must broadcast to rank 2, got shape {list(logits.shape)}",
    )
    outputs = (
        compute_cross_entropy(logits, labels),
        compute_softmax(logits) - lax.stop_gradient(labels),
    )
    return [output.astype(ctx.input_dtype("features")) for output in outputs]


@family.kernel("SparseSoftmaxCrossEntropyWithLogits")
def lower_sparse_softmax_cross_entropy(ctx: XlaOpKernelContext) -> list[jax.Array]:
    logits = widen_float_dtype(ctx.input("features", rank=2))
    labels = require_shape(ctx.input("labels"), logits.shape[:1], "labels")
    check_argument(
        logits.shape[1] > 0, f"features.shape[1] must be positive, got shape {list(logits.shape)}"
    )
    ctx.check_indices(labels, logits.shape[1], "labels")
    is_label = lax.broadcasted_iota(labels.dtype, logits.shape, 1) == broadcast_row_values(
        labels, logits
    )
    loss = -sum_rows(jnp.where(is_label, compute_log_softmax(logits), 0))
    outputs = loss, compute_softmax(logits) - is_label.astype(logits.dtype)
    return [output.astype(ctx.input_dtype("features")) for output in outputs]


@family.kernel("L2Loss")
def lower_l2_loss(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("t")
    return (jnp.sum(lax.square(widen_float_dtype(x))) / 2).astype(x.dtype)
