"""Multinomial sampling and row shuffles."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import min_dim

from graphlax import InvalidArgumentError, XlaOpKernelContext, is_known_at_least, is_known_equal
from graphlax_random.philox import WORDS_PER_BLOCK, Stream, count_blocks
from graphlax_random.registry import family
from graphlax_random.sources import open_stream
from graphlax_random.variates import draw_uniform_variates, make_stream_positions

MAX_LINEAR_SEARCH_SAMPLES = 8  # Up to this count, a linear search beats a binary search.


@family.kernel("Multinomial", "StatelessMultinomial")
def lower_multinomial(ctx: XlaOpKernelContext) -> Array:
    """Sample by inverting each row's CDF. A class with a non-finite logit has probability 0."""
    logits = lax.stop_gradient(ctx.input("logits", rank=2))
    (row_count, class_count), count = logits.shape, ctx.constant_input("num_samples", rank=0).item()
    if count < 0:
        raise InvalidArgumentError(f"num_samples must be non-negative, got {count}")
    if class_count == 0:
        raise InvalidArgumentError(
            f"logits.shape[1] must be positive, got shape {list(logits.shape)}"
        )

    is_finite = lax.is_finite(logits)
    max_logits = jnp.where(is_finite, logits, -np.inf).max(1, keepdims=True)
    weights = lax.exp(logits.astype(np.float64) - max_logits.astype(np.float64))
    totals = lax.cumsum(jnp.where(is_finite, weights, 0), axis=1)
    # TensorFlow rounds each row up to whole blocks, and counts two outputs per float64 uniform.
    stream = open_stream(ctx, row_count * count_blocks(count) * WORDS_PER_BLOCK * 2)
    targets = draw_uniform_variates(
        stream, make_stream_positions((row_count, count))
    ) * lax.slice_in_dim(totals, class_count - 1, class_count, axis=1)
    if is_known_at_least(MAX_LINEAR_SEARCH_SAMPLES, count):
        samples = jnp.sum(totals[:, None] <= targets[..., None], axis=2, dtype=np.int32)
    else:
        samples = jax.vmap(_search_sorted_totals)(totals, targets)
    return samples.astype(ctx.attr("output_dtype"))


def _search_sorted_totals(totals: Array, targets: Array) -> Array:
    """Return the number of `totals` that are at most each of `targets`."""
    if isinstance(totals.size, int):
        return jnp.searchsorted(totals, targets, side="right")

    def bisect_bounds(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) >> 1
        is_above = (low < high) & (totals.at[middle].get(mode="clip") <= targets)
        return lax.select(is_above, middle + 1, low), lax.select(is_above, high, middle)

    # `jnp.searchsorted` computes its number of steps from a static size.
    size = jnp.asarray(totals.size, np.int32)
    bounds = jnp.zeros(targets.shape, np.int32), jnp.full(targets.shape, size)
    counts: Array = lax.fori_loop(0, 32 - lax.clz(size), bisect_bounds, bounds)[0]
    return counts


@family.kernel("RandomShuffle", "StatelessShuffle")
def lower_shuffle(ctx: XlaOpKernelContext) -> Array:
    value: Array = ctx.input("value")
    is_unchanged = value.ndim == 0 or is_known_equal(value.size, 0)
    # `value` may still be empty at run time.
    swap_count = 0 if is_unchanged else (value.shape[0] - 1) * min_dim(value.size, 1)
    stream = open_stream(ctx, value.size, block_count=count_blocks(swap_count))
    if is_unchanged:
        return value
    order = draw_permutation(stream, value.shape[0], ctx.backend)
    return value.at[order].get(mode="promise_in_bounds", unique_indices=True)


def draw_permutation(stream: Stream, count: int, backend: str) -> Array:
    """Return a Fisher-Yates permutation of `range(count)`.

    The swaps are `for i in range(count): swap(i, partners[i])`, where `partners[i] >= i`.
    """
    steps = lax.iota(np.uint32, count)
    partners = steps + lax.rem(
        stream.read_word(steps.astype(np.uint64)), jnp.asarray(count, np.uint32) - steps
    )
    apply_swaps = _apply_swaps_sequentially if backend == "cpu" else _apply_swaps_in_parallel
    return apply_swaps(partners.astype(np.int32))


def _apply_swaps_sequentially(partners: Array) -> Array:
    def read_element(order: Array, index: Any) -> Array:
        return lax.dynamic_slice(order, [index], [1], allow_negative_indices=False)

    def swap_elements(carry: Any, step: Any) -> Any:
        (order, current_value, partner_value), (index, partner, next_partner) = carry, step
        order = lax.dynamic_update_slice(
            order, current_value, [partner], allow_negative_indices=False
        )
        return (
            order,
            read_element(order, index + 1),
            read_element(order, next_partner),
        ), partner_value[0]

    # Each step reads the next step's operands after its own write, so XLA need not copy `order`.
    steps = lax.iota(np.int32, partners.size)
    start = steps, read_element(steps, np.int32(0)), read_element(partners, np.int32(0))
    next_partners = lax.pad(partners, np.int32(0), [(-1, 1, 0)])
    order: Array = lax.scan(swap_elements, start, (steps, partners, next_partners))[1]
    return order


def _apply_swaps_in_parallel(partners: Array) -> Array:
    """Return the permutation that the swaps with `partners` produce, without a sequential scan.

    Step `i` outputs the value that the previous step with the same partner wrote, or else
    `partners[i]`.
    """
    steps = lax.iota(np.int32, partners.size)
    # Find the value at index `i` before step `i`, by following its chain of writers to the first.
    writers = jnp.full_like(steps, -1).at[partners].max(jnp.where(partners > steps, steps, -1))
    source_indices = lax.while_loop(
        lambda origin: (origin[origin] != origin).any(),
        lambda origin: origin[origin],
        jnp.where(writers < 0, steps, writers),
    )
    targets, by_target = lax.sort_key_val(partners, steps)
    was_written = jnp.pad(targets[1:] == targets[:-1], (1, 0))
    permuted = jnp.where(was_written, source_indices[jnp.roll(by_target, 1)], targets)
    return steps.at[by_target].set(permuted, unique_indices=True)
