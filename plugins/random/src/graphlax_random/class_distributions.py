"""The distributions of the candidate samplers, which consume a stream as TensorFlow's do."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_random.philox import Stream
from graphlax_random.variates import draw_bits, draw_uniform_variates

WORDS_PER_CANDIDATE = 2


class Distribution(NamedTuple):
    """A distribution over the classes below `range_max`, of which `support_size` can be drawn.

    `draw(stream, start, skip)` returns the class for the words at position `start`, and whether it
    is accepted. After a rejection it is called again, with `skip` increased by `words_per_retry`.
    """

    support_size: int
    draw: Callable[[Stream, Array, Array], tuple[Array, Array]]
    words_per_retry: int
    probability: Callable[[Array], Array]


def _reduce_bits_to_range(random_bits: Array, size: int) -> tuple[Array, Array]:
    """Return `random_bits % size`, and False for the lowest values, which would bias it."""
    scalar_type = random_bits.dtype.type
    rejected_count = 2 ** (8 * random_bits.dtype.itemsize) % size
    remainder = lax.rem(random_bits, scalar_type(size)).astype(np.int64)
    return remainder, random_bits >= scalar_type(rejected_count)


def _make_uniform_distribution(ctx: XlaOpKernelContext) -> Distribution:
    size = ctx.attr("range_max")

    def draw_class(stream: Stream, start: Array, skip: Array) -> tuple[Array, Array]:
        return _reduce_bits_to_range(draw_bits(stream, (start + skip) >> 1, np.uint64), size)

    return Distribution(size, draw_class, 2, lambda x: jnp.full(x.shape, 1 / size, np.float64))


def _make_log_uniform_distribution(ctx: XlaOpKernelContext) -> Distribution:
    size = ctx.attr("range_max")
    log_range = math.log1p(size)

    def draw_class(stream: Stream, start: Array, _: Array) -> tuple[Array, Array]:
        drawn = (
            lax.exp(draw_uniform_variates(stream, start >> 1) * log_range).astype(np.int64) - 1
        ) % size
        return drawn, jnp.ones(drawn.shape, bool)

    return Distribution(
        size, draw_class, 0, lambda x: lax.log1p(1 / (x.astype(np.float64) + 1)) / log_range
    )


def _make_unigram_distribution(ctx: XlaOpKernelContext) -> Distribution:
    """Return the distribution of `unigrams`, preceded by `num_reserved_ids` classes of weight 0."""
    counts = (np.array(ctx.attr("unigrams")) ** ctx.attr("distortion")).astype(np.float32)
    weights = np.pad(counts, (ctx.attr("num_reserved_ids"), 0))
    if len(weights) != ctx.attr("range_max") or not weights.sum() > 0:
        raise InvalidArgumentError(
            f"unigrams, with num_reserved_ids={ctx.attr('num_reserved_ids')} leading zeros, must "
            f"have range_max={ctx.attr('range_max')} weights and a positive sum, got length "
            f"{len(weights)} and sum {weights.sum()}"
        )
    thresholds, aliases = map(jnp.asarray, _build_alias_table(weights))
    # TensorFlow sums the weights sequentially, in float32.
    probabilities = (weights / np.cumsum(weights)[-1]).astype(np.float64)

    def draw_class(stream: Stream, start: Array, skip: Array) -> tuple[Array, Array]:
        index, is_accepted = _reduce_bits_to_range(stream.read_word(start + 1 + skip), len(weights))
        is_kept = draw_uniform_variates(stream, start, np.float32) < thresholds[index]
        return jnp.where(is_kept, index, aliases[index]), is_accepted

    support_size = int(np.count_nonzero(weights))
    return Distribution(support_size, draw_class, 1, lambda x: jnp.asarray(probabilities)[x])


def _build_alias_table(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `thresholds` and `aliases` by Vose's alias method.

    Class `i` is kept with probability `thresholds[i]`, and is otherwise replaced by `aliases[i]`.
    """
    size, total = len(weights), np.cumsum(weights, dtype=np.float64)[-1]
    masses = ((weights * np.float32(size)).astype(np.float64) / total).tolist()
    thresholds, aliases = np.ones(size, np.float32), np.arange(size, dtype=np.int64)
    underfull = [index for index, mass in enumerate(masses) if mass < 1]
    overfull = [index for index, mass in enumerate(masses) if mass >= 1]
    while underfull and overfull:
        receiver, donor = underfull.pop(), overfull.pop()
        thresholds[receiver], aliases[receiver] = masses[receiver], donor
        masses[donor] -= 1 - masses[receiver]
        (underfull if masses[donor] < 1 else overfull).append(donor)
    return thresholds, aliases


DISTRIBUTIONS = {
    "FixedUnigramCandidateSampler": _make_unigram_distribution,
    "LogUniformCandidateSampler": _make_log_uniform_distribution,
    "UniformCandidateSampler": _make_uniform_distribution,
}
