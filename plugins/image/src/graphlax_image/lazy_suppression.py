"""Non-max suppression that rescores a box only when it is the best candidate, as TensorFlow does.

`select_boxes` rescores all boxes after each selection, which is faster. The two agree unless
rescoring can raise a score or round it coarsely: with negative or float16 scores in soft
suppression, and with NaN overlaps, which set a score to 0.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import is_known_equal
from graphlax_image.suppression import SUPPRESSED_SCORE, Overlaps, Selection

# The selection, each box's score, and the number of selected boxes that the score accounts for.
State = tuple[Selection, jax.Array, jax.Array]


def select_boxes_lazily(
    selection: Selection,
    scores: jax.Array,
    overlaps: Overlaps,
    limit: jax.Array,
    *,
    max_overlap: jax.Array,
    min_score: jax.Array,
    soft_nms_sigma: jax.Array | None = None,
) -> Selection:
    """Extend `selection` to at most `limit` boxes. The arguments are those of `select_boxes`.

    All arithmetic is in `scores.dtype`.
    """
    if is_known_equal(scores.size * selection.indices.size, 0):
        return selection
    scores, max_overlap, min_score, sigma = lax.stop_gradient(
        (
            scores,
            max_overlap,
            min_score,
            jnp.zeros_like(min_score) if soft_nms_sigma is None else soft_nms_sigma,
        )
    )
    is_soft = sigma > 0
    scale = jnp.where(is_soft, -0.5 / sigma, 0)

    def mask_low_scores(scores: jax.Array) -> jax.Array:
        return jnp.where(scores > min_score, scores, SUPPRESSED_SCORE)

    def has_candidates(state: State) -> jax.Array:
        selection, scores, _ = state
        return (selection.length < limit) & (scores.max() > SUPPRESSED_SCORE)

    def process_best_candidate(state: State) -> State:
        selection, scores, applied_counts = state
        best_index = lax.argmax(scores, 0, np.int32)
        overlap_with = overlaps(best_index[None])

        def rescore_box(reverse_index: jax.Array, score: jax.Array) -> jax.Array:
            overlap = overlap_with(selection.indices[selection.length - 1 - reverse_index])[0]
            decay = lax.exp(scale * overlap * overlap)
            weight = jnp.where(is_soft | (overlap <= max_overlap), decay, 0)
            is_suppressed = (score == SUPPRESSED_SCORE) | (~is_soft & (overlap > max_overlap))
            return jnp.where(is_suppressed, SUPPRESSED_SCORE, mask_low_scores(score * weight))

        pending_count = selection.length - applied_counts[best_index]
        score = lax.fori_loop(np.int32(0), pending_count, rescore_box, scores[best_index])
        is_selected = score == scores[best_index]
        extended = selection.append_box(best_index, score.astype(np.float32))
        return (
            jax.tree.map(lambda new, old: jnp.where(is_selected, new, old), extended, selection),
            scores.at[best_index].set(jnp.where(is_selected, SUPPRESSED_SCORE, score)),
            applied_counts.at[best_index].set(selection.length),
        )

    initial_state = selection, mask_low_scores(scores), jnp.zeros(scores.shape, np.int32)
    return lax.while_loop(has_candidates, process_best_candidate, initial_state)[0]
