"""Greedy box selection: select the highest score, suppress the boxes it overlaps, and repeat.

Each iteration compares one box with a vector of candidates, so no n-by-n array is built.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import is_known_at_least, is_known_equal
from graphlax_image.pixels import gather_slices_in_bounds

# From `MIN_POOLED_BOX_COUNT` boxes on, an iteration considers only this many top-scoring ones.
POOL_SIZE = 256
MIN_POOLED_BOX_COUNT = 2 * POOL_SIZE + 1
# The score of a box that can no longer be selected.
SUPPRESSED_SCORE = -np.inf

# Takes candidate indices, and returns a function from a box index to their overlaps with that box.
Overlaps = Callable[[jax.Array], Callable[[jax.Array], jax.Array]]


class Selection(NamedTuple):
    """The selected boxes. The first `length` entries are valid, and the others are zero."""

    indices: jax.Array
    scores: jax.Array
    length: jax.Array

    @classmethod
    def create_empty_selection(cls, capacity: int) -> "Selection":
        zeros = jnp.zeros(capacity, np.int32)
        return cls(zeros, zeros.astype(np.float32), jnp.zeros((), np.int32))

    def append_box(self, index: jax.Array, score: jax.Array) -> "Selection":
        indices, scores, length = self
        return Selection(
            _set_element(indices, length, index), _set_element(scores, length, score), length + 1
        )


def make_iou_overlap_function(boxes: jax.Array) -> Overlaps:
    """Return the overlaps of `boxes`, computed in float32 and rounded to `boxes.dtype`."""
    extents = _compute_box_extents(boxes)

    def bind_candidates(candidates: jax.Array) -> Callable[[jax.Array], jax.Array]:
        candidate_extents = gather_slices_in_bounds(extents, candidates, 1)
        return lambda index: _compute_iou(
            candidate_extents, _get_element(extents, index, 1)
        ).astype(boxes.dtype)

    return bind_candidates


def make_precomputed_overlap_function(matrix: jax.Array) -> Overlaps:
    matrix = lax.stop_gradient(matrix)
    return lambda candidates: (
        lambda index: gather_slices_in_bounds(_get_element(matrix, index, 1), candidates, 0)
    )


def select_boxes(
    scores: jax.Array,
    overlaps: Overlaps,
    limit: jax.Array,
    capacity: int,
    *,
    max_overlap: jax.Array,
    min_score: jax.Array,
    soft_nms_sigma: jax.Array | None = None,
) -> Selection:
    """Select at most `limit` boxes above `min_score`, by descending score and then by index.

    A box is dropped if it overlaps a selected one by more than `max_overlap`. With a positive
    `soft_nms_sigma`, its score instead decays by a Gaussian of the overlap.
    """
    selection, box_count = Selection.create_empty_selection(capacity), scores.size
    if is_known_equal(box_count * capacity, 0):
        return selection
    scores, max_overlap, min_score, soft_nms_sigma = lax.stop_gradient(
        (scores.astype(np.float32), max_overlap, min_score, soft_nms_sigma)
    )

    def mask_low_scores(scores: jax.Array) -> jax.Array:
        return jnp.where(scores > min_score, scores, SUPPRESSED_SCORE)

    def suppress_scores(scores: jax.Array, overlap: jax.Array) -> jax.Array:
        hard_scores = jnp.where(overlap > max_overlap, SUPPRESSED_SCORE, scores)
        if soft_nms_sigma is None:
            return hard_scores
        decay = lax.exp(-0.5 / soft_nms_sigma * overlap * overlap)
        return jnp.where(soft_nms_sigma > 0, mask_low_scores(scores * decay), hard_scores)

    def has_selectable_box(
        state: tuple[Any, ...], score_bound: Any = SUPPRESSED_SCORE
    ) -> jax.Array:
        selection, scores, *_ = state
        max_score = scores.max()
        return (
            (selection.length < limit) & (max_score > SUPPRESSED_SCORE) & (max_score >= score_bound)
        )

    def select_boxes_from_candidates(
        selection: Selection,
        scores: jax.Array,
        candidates: jax.Array,
        score_bound: Any = SUPPRESSED_SCORE,
    ) -> tuple[Selection, jax.Array]:
        """Select from `candidates` while the maximum score is at least `score_bound`.

        `scores` must reflect every box in `selection`.
        """
        overlap_with = overlaps(candidates)
        positions = lax.iota(np.int32, candidates.size)

        def select_best_box(state: tuple[Selection, jax.Array]) -> tuple[Selection, jax.Array]:
            selection, scores = state
            best_index = lax.argmax(scores, 0, np.int32)
            index = _get_element(candidates, best_index)
            remaining = jnp.where(
                positions == best_index,
                SUPPRESSED_SCORE,
                suppress_scores(scores, overlap_with(index)),
            )
            return selection.append_box(index, _get_element(scores, best_index)), remaining

        return lax.while_loop(
            lambda state: has_selectable_box(state, score_bound),
            select_best_box,
            (selection, scores),
        )

    def select_boxes_from_pool(state: tuple[Any, ...]) -> tuple[Any, ...]:
        """Select from the `POOL_SIZE` highest scores.

        A score reflects the first `applied_counts` selected boxes. Later ones can only lower it.
        """
        selection, scores, applied_counts = state
        pool_scores, pool_indices = lax.top_k(scores, POOL_SIZE)
        overlap_with = overlaps(pool_indices)
        pool_applied_counts = gather_slices_in_bounds(applied_counts, pool_indices, 0)

        def apply_pending_suppression(i: jax.Array, pool_scores: jax.Array) -> jax.Array:
            suppressed = suppress_scores(
                pool_scores, overlap_with(_get_element(selection.indices, i))
            )
            return jnp.where(i >= pool_applied_counts, suppressed, pool_scores)

        current_scores = lax.fori_loop(
            np.int32(0), selection.length, apply_pending_suppression, pool_scores
        )
        selection, remaining_scores = select_boxes_from_candidates(
            selection, current_scores, pool_indices, score_bound=pool_scores.min()
        )
        return (
            selection,
            scores.at[pool_indices].set(remaining_scores),
            applied_counts.at[pool_indices].set(selection.length),
        )

    if not is_known_at_least(box_count, MIN_POOLED_BOX_COUNT):
        return select_boxes_from_candidates(
            selection, mask_low_scores(scores), lax.iota(np.int32, box_count)
        )[0]
    initial_state = selection, mask_low_scores(scores), jnp.zeros(box_count, np.int32)
    return lax.while_loop(has_selectable_box, select_boxes_from_pool, initial_state)[0]


def select_boxes_across_classes(
    scores: jax.Array,
    boxes: jax.Array,
    max_total: int,
    max_per_class: int,
    *,
    max_overlap: jax.Array,
    min_score: jax.Array,
) -> Selection:
    """Return the top `max_total` of the per-class selections, as indices into the flat `scores`.

    `scores` is [classes, n], and `boxes` is [classes or 1, n, 4]. Each iteration advances only the
    class with the highest score, so there are `max_total` iterations for any number of classes.
    """
    class_count, box_count = scores.shape
    scores, max_overlap = lax.stop_gradient(
        (jnp.where(scores > min_score, scores, SUPPRESSED_SCORE), max_overlap)
    )
    extents, positions = _compute_box_extents(boxes), lax.iota(np.int32, box_count)

    def has_selectable_box(state: tuple[Any, ...]) -> jax.Array:
        selection, _, class_maxima, _ = state
        return (selection.length < max_total) & (class_maxima.max() > SUPPRESSED_SCORE)

    def select_best_box(state: tuple[Any, ...]) -> tuple[Any, ...]:
        selection, scores, class_maxima, counts = state
        label = lax.argmax(class_maxima, 0, np.int32)
        row, count = _get_element(scores, label), _get_element(counts, label) + 1
        best_index = lax.argmax(row, 0, np.int32)
        candidate_extents = _get_element(extents, label % boxes.shape[0], 1)
        overlap = _compute_iou(candidate_extents, _get_element(candidate_extents, best_index, 1))
        row = jnp.where(
            (positions == best_index) | (overlap > max_overlap) | (count >= max_per_class),
            SUPPRESSED_SCORE,
            row,
        )
        return (
            selection.append_box(label * box_count + best_index, _get_element(class_maxima, label)),
            _set_element(scores, label, row),
            _set_element(class_maxima, label, row.max()),
            _set_element(counts, label, count),
        )

    initial_state = (
        Selection.create_empty_selection(max_total),
        scores,
        scores.max(1),
        jnp.zeros(class_count, np.int32),
    )
    return lax.while_loop(has_selectable_box, select_best_box, initial_state)[0]


def _compute_box_extents(boxes: jax.Array) -> jax.Array:
    """Stack top, left, bottom, right and area on a new axis 0, from any two opposite corners."""
    y0, x0, y1, x1 = jnp.unstack(lax.stop_gradient(boxes).astype(np.float32), axis=-1)
    # As in TensorFlow, a NaN propagates from the first corner and is ignored in the second.
    top, left = jnp.where(y1 < y0, y1, y0), jnp.where(x1 < x0, x1, x0)
    bottom, right = jnp.where(y1 > y0, y1, y0), jnp.where(x1 > x0, x1, x0)
    return jnp.stack([top, left, bottom, right, (bottom - top) * (right - left)])


def _compute_iou(candidate_extents: jax.Array, box_extents: jax.Array) -> jax.Array:
    """Return the intersection over union of the extents. It is 0 for a box with zero area."""
    tops, lefts, bottoms, rights, areas = candidate_extents
    top, left, bottom, right, area = box_extents
    height = jnp.maximum(jnp.minimum(bottoms, bottom) - jnp.maximum(tops, top), 0)
    width = jnp.maximum(jnp.minimum(rights, right) - jnp.maximum(lefts, left), 0)
    intersection = height * width
    return jnp.where((areas <= 0) | (area <= 0), 0, intersection / (areas + area - intersection))


def _get_element(x: jax.Array, index: jax.Array, axis: int = 0) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, axis, keepdims=False, allow_negative_indices=False)


def _set_element(x: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(x, value, index, 0, allow_negative_indices=False)
