"""Connectionist temporal classification: the loss and greedy decoding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import XlaOpKernelContext
from graphlax_nn.registry import family
from graphlax_nn.softmax import compute_log_softmax, compute_softmax
from graphlax_nn.validation import check_argument, require_shape

# Represents log(0). It is finite so that gradients stay finite.
LOG_ZERO = -1e30


def read_logits_and_lengths(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    """Return the `[time, batch, classes]` logits and the length of each sequence."""
    logits = ctx.input("inputs", rank=3)
    check_argument(logits.size > 0, f"inputs must not be empty, got shape {list(logits.shape)}")
    lengths = require_shape(ctx.input("sequence_length"), logits.shape[1:2], "sequence_length")
    if "Decoder" in ctx.op:  # The decoders read no frame for a negative length.
        lengths = jnp.maximum(lengths, 0)
    ctx.check_indices(lengths, logits.shape[0] + 1, "sequence_length")
    return logits, lengths


def compute_repeat_mask(x: jax.Array) -> jax.Array:
    """Return whether each element of `x` equals its predecessor along the last axis."""
    return (x == jnp.roll(x, 1, -1)) & (lax.iota(np.int32, x.shape[-1]) > 0)


def read_dense_labels(
    ctx: XlaOpKernelContext, blank: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the labels padded with `blank`, and their counts after and before preprocessing."""
    frame_count, batch_size, class_count = ctx.input_shape("inputs")
    values = ctx.input("labels_values", rank=1)
    indices = require_shape(ctx.input("labels_indices"), (values.shape[0], 2), "labels_indices")
    ctx.check_indices(indices[:, 0], batch_size, "labels_indices[:, 0]")
    rows, columns = indices.astype(np.int32).T
    is_same_row = compute_repeat_mask(rows)
    is_ascending = jnp.where(is_same_row, columns > jnp.roll(columns, 1), rows > jnp.roll(rows, 1))
    ctx.check(
        is_ascending[1:],
        "a row of labels_indices is out of order or repeated: the rows must be strictly increasing "
        "in row-major order",
    )
    ctx.check(values >= 0, "labels_values contains a negative label, but each must be >= 0")
    label_limit = class_count - (ctx.op == "CTCLoss")
    is_kept = values < label_limit  # Any other label ends its sequence.
    ctx.check(
        ~(is_kept & is_same_row & ~jnp.roll(is_kept, 1)),
        f"labels_values contains a label < {label_limit} following a null label "
        f"(>= {label_limit}), which must end its sequence",
    )
    if ctx.attr("preprocess_collapse_repeated"):
        is_kept &= ~(is_same_row & compute_repeat_mask(values))
    label_counts = jnp.zeros(batch_size, np.int32).at[rows].add(is_kept.astype(np.int32))
    raw_label_counts = jnp.zeros(batch_size, np.int32).at[rows].add(1)
    ctx.check(
        raw_label_counts > 0,
        "labels_indices must have at least 1 label per batch element, got 0 for batch element {}",
        lax.argmin(raw_label_counts, 0, np.int32),
    )
    starts = jnp.cumsum(label_counts, dtype=np.int32) - label_counts
    # A row with more labels than frames has no alignment.
    width = jax.core.min_dim(values.shape[0], frame_count)
    columns = jnp.where(is_kept, jnp.cumsum(is_kept, dtype=np.int32) - 1 - starts[rows], width)
    labels = (
        jnp.full((batch_size, width), blank, np.int32).at[rows, columns].set(values, mode="drop")
    )
    return labels, label_counts, raw_label_counts


def compute_log_likelihood(
    logits: jax.Array,
    lengths: jax.Array,
    labels: jax.Array,
    label_counts: jax.Array,
    blank: int,
    merge_repeated: bool,
) -> jax.Array:
    """Return the log likelihood of `labels` by the forward algorithm.

    The states are the labels, with a blank before, between and after them.
    """
    batch_size, width = labels.shape[0], 2 * labels.shape[1] + 1
    states = jnp.full((batch_size, width), blank, np.int32).at[:, 1::2].set(labels)
    state_indices = lax.iota(np.int32, width)
    is_label = state_indices % 2 == 1
    can_stay = ~is_label | merge_repeated
    can_skip = is_label & ((states != jnp.roll(states, 2, 1)) | (not merge_repeated))
    emissions = jnp.take_along_axis(compute_log_softmax(logits), states[None], 2, mode="clip")
    log_zero = np.array(LOG_ZERO, logits.dtype)

    def advance_alpha(
        alpha: jax.Array, frame: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, None]:
        emission, is_active = frame
        shifted_by_one, shifted_by_two = (
            lax.pad(alpha, log_zero, [(0, 0, 0), (n, -n, 0)]) for n in (1, 2)
        )
        incoming = jnp.logaddexp(jnp.where(can_stay, alpha, log_zero), shifted_by_one)
        incoming = jnp.logaddexp(incoming, jnp.where(can_skip, shifted_by_two, log_zero))
        return jnp.where(
            is_active[:, None], jnp.maximum(incoming + emission, log_zero), alpha
        ), None

    initial_alpha = jnp.broadcast_to(jnp.where(state_indices == 0, 0, log_zero), states.shape)
    alpha, _ = lax.scan(
        advance_alpha, initial_alpha, (emissions, compute_active_frame_mask(logits, lengths))
    )
    is_final = (state_indices + 1) // 2 == label_counts[:, None]
    return jax.nn.logsumexp(jnp.where(is_final, alpha, log_zero), 1)


def compute_active_frame_mask(logits: jax.Array, lengths: jax.Array) -> jax.Array:
    return lax.iota(np.int32, logits.shape[0])[:, None] < lengths


@family.kernel("CTCLoss", "CTCLossV2")
def lower_ctc_loss(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    """Lower CTCLoss. Without a valid alignment, the loss is inf and the gradient is the softmax."""
    logits, lengths = read_logits_and_lengths(ctx)
    blank = 0 if ctx.op == "CTCLossV2" else logits.shape[2] - 1
    labels, label_counts, raw_label_counts = read_dense_labels(ctx, blank)
    is_scored = raw_label_counts <= lengths
    if not ctx.attr("ignore_longer_outputs_than_inputs"):
        ctx.check(
            is_scored,
            "sequence_length must be >= the label counts {} if "
            "ignore_longer_outputs_than_inputs=False, got {}",
            raw_label_counts,
            lengths,
        )
    is_active = (compute_active_frame_mask(logits, lengths) & is_scored)[..., None]
    logits = jnp.where(is_active, lax.stop_gradient(logits), 0)
    merge_repeated = ctx.attr("ctc_merge_repeated")
    loss, vjp = jax.vjp(
        lambda x: -compute_log_likelihood(x, lengths, labels, label_counts, blank, merge_repeated),
        logits,
    )
    (gradient,) = vjp(jnp.ones_like(loss))
    is_impossible = loss > -LOG_ZERO / 2
    gradient = jnp.where(is_impossible[:, None], compute_softmax(logits), gradient)
    loss = jnp.where(is_scored, jnp.where(is_impossible, np.inf, loss), 0)
    gradient = jnp.where(is_active, gradient, 0)
    return attach_gradient(ctx.input("inputs"), loss, gradient), gradient


@jax.custom_jvp
def attach_gradient(logits: jax.Array, loss: jax.Array, gradient: jax.Array) -> jax.Array:
    """Return `loss`, whose derivative with respect to `logits` is `gradient`."""
    return loss


@attach_gradient.defjvp
def _compute_attached_gradient_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return attach_gradient(*primals), (primals[2] * tangents[0]).sum((0, 2))


def build_sparse_labels(
    labels: jax.Array, is_emitted: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the `labels` marked in `is_emitted` as padded SparseTensor components."""
    label_counts = jnp.cumsum(is_emitted, 1, np.int64)
    rows, frames = jnp.nonzero(is_emitted, size=is_emitted.size)
    indices = jnp.stack([rows, label_counts[rows, frames] - 1], 1, dtype=np.int64)
    shape = jnp.stack([jnp.asarray(label_counts.shape[0], np.int64), label_counts.max()])
    return indices, labels[rows, frames].astype(np.int64), shape


@family.kernel("CTCGreedyDecoder")
def lower_ctc_greedy_decoder(ctx: XlaOpKernelContext) -> list[jax.Array]:
    logits, lengths = read_logits_and_lengths(ctx)
    class_count, blank = logits.shape[2], ctx.attr("blank_index")
    check_argument(
        -class_count <= blank < class_count,
        f"blank_index must be in [{-class_count}, {class_count}), got {blank}",
    )
    is_active = compute_active_frame_mask(logits, lengths).T
    # A NaN is the maximum only in the first class.
    is_ignored = jnp.isnan(logits) & (lax.iota(np.int32, class_count) > 0)
    logits = jnp.where(is_ignored, -np.inf, logits)
    best_labels = lax.argmax(logits, 2, np.int32).T
    is_emitted = is_active & (
        best_labels != jnp.asarray(blank + class_count * (blank < 0), np.int32)
    )
    if ctx.attr("merge_repeated"):
        is_emitted &= ~compute_repeat_mask(best_labels)
    score = jnp.where(is_active, logits.max(2).T, 0).sum(1, keepdims=True)
    outputs = *build_sparse_labels(best_labels, is_emitted), lax.stop_gradient(-score)
    emitted_count, (indices, labels, *others) = ctx.cut(is_emitted.sum(dtype=np.int32), outputs)
    return [indices[: emitted_count.item()], labels[: emitted_count.item()], *others]
