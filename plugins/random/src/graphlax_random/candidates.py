"""Candidate sampling, as used by `tf.nn.sampled_softmax_loss` and `tf.nn.nce_loss`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_random.class_distributions import DISTRIBUTIONS, WORDS_PER_CANDIDATE, Distribution
from graphlax_random.philox import Stream
from graphlax_random.registry import family
from graphlax_random.sources import open_stream
from graphlax_random.variates import make_stream_positions

RESERVED_BLOCKS_PER_CANDIDATE = 512


@family.kernel(*DISTRIBUTIONS)
def lower_candidate_sampler(ctx: XlaOpKernelContext) -> list[Array]:
    """Return the candidates, and the expected counts of `true_classes` and of the candidates."""
    true_classes, count = _read_true_classes(ctx), ctx.attr("num_sampled")
    ctx.check_indices(true_classes, ctx.attr("range_max"), "true_classes")
    distribution = DISTRIBUTIONS[ctx.op](ctx)
    stream = open_stream(ctx, count, block_count=count * RESERVED_BLOCKS_PER_CANDIDATE)
    if not ctx.attr("unique"):
        sampled, draw_count = _draw_classes_with_replacement(distribution, stream, count), count
    elif count <= distribution.support_size:
        sampled, draw_count = _draw_classes_without_replacement(distribution, stream, count)
    else:
        raise InvalidArgumentError(
            f"unique=True requires num_sampled <= {distribution.support_size}, the number of "
            f"classes with a nonzero probability, got num_sampled={count}"
        )

    def compute_expected_count(classes: Array) -> Array:
        probability = distribution.probability(classes)
        at_least_once = -lax.expm1(draw_count * lax.log1p(-probability))
        return jnp.where(draw_count == count, probability * count, at_least_once).astype(np.float32)

    return [sampled, compute_expected_count(true_classes), compute_expected_count(sampled)]


def _draw_classes_with_replacement(distribution: Distribution, stream: Stream, count: int) -> Array:
    """Draw all candidates in parallel. A rejection, which is rare, shifts the later ones."""
    indices = lax.iota(np.int32, count)

    def draw_candidates(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, _, starts, skips = state
        sampled, is_accepted = distribution.draw(stream, starts, skips)
        first_rejected = jnp.where(is_accepted, count, indices).min()
        retry_words = np.uint64(distribution.words_per_retry)
        starts = jnp.where(indices > first_rejected, starts + retry_words, starts)
        skips = jnp.where(indices == first_rejected, skips + retry_words, skips)
        return first_rejected < count, sampled, starts, skips

    starts = make_stream_positions((count,)) * WORDS_PER_CANDIDATE
    initial: tuple[Array, ...] = (
        jnp.asarray(True),
        jnp.zeros(count, np.int64),
        starts,
        jnp.zeros_like(starts),
    )
    return lax.while_loop(lambda state: state[0], draw_candidates, initial)[1]


def _draw_classes_without_replacement(
    distribution: Distribution, stream: Stream, count: int
) -> tuple[Array, Any]:
    """Return `count` distinct classes, and the number of draws that they took."""

    def draw_candidate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        sampled, found_count, draw_count, start, skip = state
        candidate, is_accepted = distribution.draw(stream, start, skip)
        is_new = is_accepted & (sampled != candidate).all()
        return (
            sampled.at[found_count].set(jnp.where(is_new, candidate, -1)),
            found_count + is_new,
            draw_count + is_accepted,
            jnp.where(is_accepted, start + skip + WORDS_PER_CANDIDATE, start),
            jnp.where(is_accepted, 0, skip + distribution.words_per_retry),
        )

    initial = jnp.full(count, -1, np.int64), jnp.int32(0), *[jnp.uint64(0)] * 3
    sampled, _, draw_count, *_ = lax.while_loop(
        lambda state: state[1] < count, draw_candidate, initial
    )
    return sampled, draw_count.astype(np.float64)


@family.kernel("AllCandidateSampler", ignore=["unique", "seed", "seed2"])
def lower_all_candidate_sampler(ctx: XlaOpKernelContext) -> list[Array]:
    true_classes, count = _read_true_classes(ctx), ctx.attr("num_sampled")
    ctx.check_indices(true_classes, count, "true_classes")
    expected_counts = [jnp.ones(shape, np.float32) for shape in (true_classes.shape, count)]
    return [lax.iota(np.int64, count), *expected_counts]


@family.kernel("ComputeAccidentalHits", ignore=["seed", "seed2"])
def lower_compute_accidental_hits(ctx: XlaOpKernelContext) -> list[Array]:
    """Lower ComputeAccidentalHits.

    For each true class that was sampled, return its row, its last index in `sampled_candidates`,
    and the lowest float32 as a weight.
    """
    true_classes, sampled = _read_true_classes(ctx), ctx.input("sampled_candidates", rank=1)
    matches = true_classes.reshape(true_classes.size, 1) == sampled
    indices = jnp.where(matches, lax.iota(np.int64, sampled.size), -1).max(1, initial=-1)
    (hits,) = jnp.nonzero(indices >= 0, size=indices.size)
    hit_indices = (hits // true_classes.shape[1]).astype(np.int32), indices[hits]
    size, (rows, indices) = ctx.cut(jnp.sum(indices >= 0, dtype=np.int32), hit_indices)
    count = size.item()
    return [rows[:count], indices[:count], jnp.full(count, np.finfo(np.float32).min)]


def _read_true_classes(ctx: XlaOpKernelContext) -> Array:
    classes: Array = ctx.input("true_classes", rank=2)
    if classes.shape[1] != ctx.attr("num_true"):
        raise InvalidArgumentError(
            f"true_classes.shape[1] must equal num_true={ctx.attr('num_true')}, "
            f"got shape {list(classes.shape)}"
        )
    return classes
