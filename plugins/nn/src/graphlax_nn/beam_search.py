"""CTC decoding by prefix beam search.

TensorFlow inserts one extension at a time into the beam, and which prefixes it evicts depends on
that order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import XlaOpKernelContext
from graphlax_nn.ctc import (
    build_sparse_labels,
    compute_active_frame_mask,
    compute_repeat_mask,
    read_logits_and_lengths,
)
from graphlax_nn.registry import family
from graphlax_nn.softmax import compute_log_softmax
from graphlax_nn.validation import check_argument

NO_LABEL = -1
# Loop conditions are reduced over this `vmap` axis, so that all sequences share one trip count.
BATCH_AXIS = "sequences"


class Beam(NamedTuple):
    """Prefixes, best first, and their log probabilities.

    The first `occupied_count` slots are occupied. A prefix keeps its slot when its log
    probability falls to -inf, which is also the value in an empty slot.
    """

    labels: jax.Array
    log_prob: jax.Array
    blank_log_prob: jax.Array
    label_log_prob: jax.Array
    occupied_count: jax.Array


class BeamUpdate(NamedTuple):
    """The next beam: each slot has a prefix of the previous beam and the label appended to it."""

    source_slot: jax.Array
    appended_label: jax.Array
    log_prob: jax.Array
    # The prefixes of the previous beam that must not be extended.
    is_dropped: jax.Array


def run_beam_search(scores: jax.Array, is_active: jax.Array, beam_width: int) -> Beam:
    """Return the final beam for `scores`, one sequence's `[time, classes]` log probabilities."""

    def process_frame(beam: Beam, frame: tuple[jax.Array, jax.Array]) -> tuple[Beam, None]:
        frame_scores, is_in_sequence = frame
        next_beam = advance_beam(beam, frame_scores)
        return jax.tree.map(
            lambda new, old: jnp.where(is_in_sequence, new, old), next_beam, beam
        ), None

    log_zero = jnp.full(beam_width, -np.inf, scores.dtype)
    labels = jnp.full((beam_width, scores.shape[0]), NO_LABEL, np.int32)
    initial_state = Beam(
        labels, log_zero.at[0].set(0), log_zero.at[0].set(0), log_zero, jnp.int32(1)
    )
    return lax.scan(process_frame, initial_state, (scores, is_active))[0]


def advance_beam(beam: Beam, scores: jax.Array) -> Beam:
    is_last_label = (
        lax.iota(np.int32, beam.labels.shape[1]) == _count_labels(beam.labels)[:, None] - 1
    )
    last_label = jnp.where(is_last_label, beam.labels, NO_LABEL).max(1)
    is_occupied = lax.iota(np.int32, len(beam.log_prob)) < beam.occupied_count
    # `is_child[i, j]` is true if prefix `j` is prefix `i` with one more label.
    is_child = (beam.labels[:, None] == jnp.where(is_last_label, NO_LABEL, beam.labels)).all(2)
    is_child &= is_occupied[:, None] & is_occupied & (last_label != NO_LABEL)

    is_repeat = last_label[:, None] == lax.iota(np.int32, scores.shape[0] - 1)
    extension_log_prob = (
        jnp.where(is_repeat, beam.blank_log_prob[:, None], beam.log_prob[:, None]) + scores[:-1]
    )
    parent_log_prob = jnp.where(
        is_child, jnp.append(extension_log_prob, beam.log_prob[:, None], 1)[:, last_label], -np.inf
    )
    parent_log_prob = parent_log_prob.max(0)
    blank_log_prob, repeat_log_prob = (
        beam.log_prob + scores[-1],
        beam.label_log_prob + scores[last_label],
    )
    has_own_path = (blank_log_prob > -np.inf) | (repeat_log_prob > -np.inf)
    parent_log_prob = _mask_skipped_parent_log_probs(parent_log_prob, has_own_path, is_child)

    # TensorFlow updates a prefix once for each slot that refers to it.
    is_same_prefix = (
        (beam.labels[:, None] == beam.labels).all(2) & is_occupied[:, None] & is_occupied
    )
    slot_counts = jnp.sum(is_same_prefix, 0, np.int32)

    def update_label_log_prob(iteration: jax.Array, label_log_prob: jax.Array) -> jax.Array:
        updated = jnp.logaddexp(label_log_prob + scores[last_label], parent_log_prob)
        return jnp.where(iteration < slot_counts, updated, label_log_prob)

    max_slot_count = lax.pmax(slot_counts.max(), BATCH_AXIS)
    label_log_prob = lax.fori_loop(
        np.int32(0), max_slot_count, update_label_log_prob, beam.label_log_prob
    )

    prefix_log_prob = jnp.where(is_occupied, jnp.logaddexp(blank_log_prob, label_log_prob), -np.inf)
    previous_log_prob = jnp.where(jnp.triu(is_same_prefix, 1).any(0), -np.inf, beam.log_prob)
    update = _insert_extensions(
        prefix_log_prob, is_occupied, previous_log_prob, extension_log_prob, is_child, last_label
    )
    is_empty = ~is_occupied & (update.appended_label == NO_LABEL)
    _, _, source_slot, appended_label, log_prob = lax.sort(
        (is_empty, -update.log_prob, update.source_slot, update.appended_label, update.log_prob),
        num_keys=2,
    )
    is_extended, labels = appended_label != NO_LABEL, beam.labels[source_slot]
    is_append_index = lax.iota(np.int32, labels.shape[1]) == _count_labels(labels)[:, None]
    return Beam(
        jnp.where(is_append_index, appended_label[:, None], labels),
        log_prob,
        jnp.where(is_extended, -np.inf, blank_log_prob[source_slot]),
        jnp.where(is_extended, log_prob, label_log_prob[source_slot]),
        jnp.sum(~is_empty, dtype=np.int32),
    )


def _mask_skipped_parent_log_probs(
    parent_log_prob: jax.Array, has_own_path: jax.Array, is_child: jax.Array
) -> jax.Array:
    """Return `parent_log_prob`, with -inf where TensorFlow does not add the parent's paths.

    TensorFlow updates the prefixes in rank order, and skips a parent whose probability became zero
    in this frame.
    """
    is_earlier_parent = jnp.triu(is_child)

    def mark_skipped_prefixes(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        is_skipped, _ = state
        is_impossible = ~has_own_path & (is_skipped | (parent_log_prob == -np.inf))
        updated = (is_earlier_parent & is_impossible[:, None]).any(0)
        return updated, lax.pmax(jnp.sum(updated != is_skipped, dtype=np.int32), BATCH_AXIS) > 0

    initial_state = jnp.zeros_like(has_own_path), jnp.bool_(True)
    is_skipped, _ = lax.while_loop(lambda state: state[1], mark_skipped_prefixes, initial_state)
    return jnp.where(is_skipped, -np.inf, parent_log_prob)


def _insert_extensions(
    prefix_log_prob: jax.Array,
    is_occupied: jax.Array,
    previous_log_prob: jax.Array,
    extension_log_prob: jax.Array,
    is_child: jax.Array,
    last_label: jax.Array,
) -> BeamUpdate:
    """Insert each extension that is not in the beam, if it outscores the worst prefix there."""
    slot_indices = lax.iota(np.int32, len(prefix_log_prob))

    def extend_prefix(update: BeamUpdate, parent_slot: jax.Array) -> tuple[BeamUpdate, None]:
        is_expandable = ~update.is_dropped[parent_slot] & (
            previous_log_prob[parent_slot] > update.log_prob.min()
        )

        def insert_extension(update: BeamUpdate, label: jax.Array) -> tuple[BeamUpdate, None]:
            is_same_extension = is_child[parent_slot] & (last_label == label)
            is_present = is_same_extension & (update.appended_label == NO_LABEL)
            is_candidate = is_expandable & ~(is_present & (update.log_prob != -np.inf)).any()
            score = extension_log_prob[parent_slot, label]
            is_empty = ~is_occupied & (update.appended_label == NO_LABEL)
            # Empty slots come first, and `argmin` treats NaN as the minimum.
            worst_slot = lax.argmin(jnp.where(is_empty, np.nan, update.log_prob), 0, np.int32)
            # A zero-probability prefix that is inserted again keeps its slot and takes a second
            # one.
            has_higher_score = (score > update.log_prob[worst_slot]) & ~is_present[worst_slot]
            is_overwritten = (
                is_candidate & has_higher_score & (is_present | (slot_indices == worst_slot))
            )
            return BeamUpdate(
                jnp.where(is_overwritten, parent_slot, update.source_slot),
                jnp.where(is_overwritten, label, update.appended_label),
                jnp.where(is_overwritten, score, update.log_prob),
                update.is_dropped | (is_candidate & ~has_higher_score & is_same_extension),
            ), None

        return lax.scan(insert_extension, update, lax.iota(np.int32, extension_log_prob.shape[1]))

    initial_state = BeamUpdate(
        slot_indices,
        jnp.full_like(slot_indices, NO_LABEL),
        prefix_log_prob,
        jnp.zeros(len(prefix_log_prob), bool),
    )
    return lax.scan(extend_prefix, initial_state, slot_indices)[0]


def _count_labels(labels: jax.Array) -> jax.Array:
    return jnp.sum(labels != NO_LABEL, -1, np.int32)


@family.kernel("CTCBeamSearchDecoder")
def lower_ctc_beam_search_decoder(ctx: XlaOpKernelContext) -> list[jax.Array]:
    logits, lengths = read_logits_and_lengths(ctx)
    beam_width, path_count = ctx.attr("beam_width"), ctx.attr("top_paths")
    check_argument(
        path_count <= beam_width,
        f"top_paths must not exceed beam_width={beam_width}, got {path_count}",
    )
    scores = compute_log_softmax(lax.stop_gradient(logits))
    if scores.shape[2] == 1:  # The search indexes at least one label, so add an impossible one.
        scores = jnp.concatenate([jnp.full_like(scores, -np.inf), scores], 2)
    is_active = compute_active_frame_mask(logits, lengths)
    beam = jax.vmap(run_beam_search, (1, 1, None), axis_name=BATCH_AXIS)(
        scores, is_active, beam_width
    )
    labels = beam.labels[:, :path_count].swapaxes(0, 1)
    log_prob = beam.log_prob[:, :path_count]
    ctx.check(
        beam.occupied_count >= path_count,
        f"top_paths must not exceed the leaf counts {{}} of the beam search, got {path_count}",
        beam.occupied_count,
    )
    is_emitted = labels != NO_LABEL
    if ctx.attr("merge_repeated"):
        is_emitted &= ~compute_repeat_mask(labels)
    sparse_paths = [build_sparse_labels(*path) for path in zip(labels, is_emitted, strict=True)]
    emitted_counts, (sparse_paths, log_prob) = ctx.cut(
        is_emitted.sum((1, 2), np.int32), (sparse_paths, log_prob)
    )
    indices, values, shapes = zip(*sparse_paths, strict=True)

    def trim_padding(padded_paths: Sequence[jax.Array]) -> list[jax.Array]:
        return [
            path[:count] for path, count in zip(padded_paths, emitted_counts.tolist(), strict=True)
        ]

    return [*trim_padding(indices), *trim_padding(values), *shapes, log_prob]
