"""The loop of a rejection sampler, vectorized over all outputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# In a large batch, a few outputs need many attempts. Once at most 1 / `COMPACTION_RATIO` of the
# outputs are pending, they are gathered and finished in a second loop.
MIN_COMPACTED_OUTPUTS = 2**14
COMPACTION_RATIO = 16

Attempt = Callable[..., tuple[Array, Any, Any]]


class SamplerState(NamedTuple):
    is_pending: Array
    sample: Any
    state: Any


def draw_samples_by_rejection(
    attempt: Attempt, inputs: Sequence[Any], is_active: Array, default: Any, state: Any = ()
) -> Any:
    """Return the result of this loop for each output where `is_active`, and else `default`.

        for attempt_index in count():
            is_accepted, sample, state = attempt(attempt_index, state, *inputs)
            if is_accepted:
                return sample

    `attempt` is elementwise. `default` and `state` are pytrees of scalars, and `inputs` broadcast.
    """
    filled = jax.tree.map(lambda scalar: lax.broadcast(scalar, is_active.shape), (default, state))
    start = np.uint64(0), SamplerState(is_active, *filled)
    if not isinstance(is_active.size, int) or is_active.size < MIN_COMPACTED_OUTPUTS:
        return _run_rejection_loop(attempt, inputs, start)[1].sample

    capacity = is_active.size // COMPACTION_RATIO
    attempt_index, sampler_state = _run_rejection_loop(
        attempt, inputs, start, max_pending_count=capacity
    )
    indices = _find_true_indices(sampler_state.is_pending.ravel(), capacity)

    def gather_pending_elements(x: Array) -> Array:
        return (
            jnp.broadcast_to(x, is_active.shape).ravel().at[indices].get(mode="clip")
            if x.ndim
            else x
        )

    def scatter_pending_elements(x: Array, update: Array) -> Array:
        return x.ravel().at[indices].set(update, mode="drop").reshape(x.shape)

    inputs, compacted = jax.tree.map(gather_pending_elements, (inputs, sampler_state))
    _, compacted = _run_rejection_loop(attempt, inputs, (attempt_index, compacted))
    return jax.tree.map(scatter_pending_elements, sampler_state.sample, compacted.sample)


def _run_rejection_loop(
    attempt: Attempt, inputs: Sequence[Any], start: Any, max_pending_count: int = 0
) -> Any:
    """Run `attempt` until at most `max_pending_count` outputs are pending."""

    def run_attempt(carry: Any) -> Any:
        attempt_index, (is_pending, previous_sample, state) = carry
        is_accepted, sample, state = attempt(attempt_index, state, *inputs)
        sample = jax.tree.map(
            lambda new, old: jnp.where(is_pending, new, old), sample, previous_sample
        )
        return attempt_index + 1, SamplerState(is_pending & ~is_accepted, sample, state)

    return lax.while_loop(
        lambda carry: carry[1].is_pending.sum(dtype=np.int32) > max_pending_count,
        run_attempt,
        start,
    )


def _find_true_indices(mask: Array, capacity: int) -> Array:
    """Return the indices where `mask` is true, padded to `capacity` with an out-of-range index."""
    slots = jnp.where(mask, lax.cumsum(mask.astype(np.int32)) - 1, capacity)
    padding = jnp.full(capacity, mask.size, np.int32)
    return padding.at[slots].set(lax.iota(np.int32, mask.size), mode="drop")
