"""Poisson and binomial samplers: event counting for a small mean, rejection for a large one."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import XlaOpKernelContext
from graphlax_random.philox import Stream
from graphlax_random.registry import family
from graphlax_random.rejection import draw_samples_by_rejection
from graphlax_random.sample_layout import read_sample_layout
from graphlax_random.sources import BLOCKS_PER_OUTPUT, open_stream
from graphlax_random.variates import draw_uniform_variates

MIN_REJECTION_MEAN = 10
BLOCKS_PER_SMALL_BINOMIAL = 42
ZERO, ONE, NAN = np.float64(0), np.float64(1), np.float64("nan")


@family.kernel("RandomPoisson", "RandomPoissonV2", "StatelessRandomPoisson")
def lower_random_poisson(ctx: XlaOpKernelContext) -> Array:
    rate, dtype = ctx.input("rate" if ctx.has_input("rate") else "lam"), ctx.attr("dtype")
    layout = read_sample_layout(ctx, rate)
    streams = open_stream(ctx, layout.size).skip_blocks(
        layout.compute_output_indices() * BLOCKS_PER_OUTPUT
    )
    rate = lax.stop_gradient(rate).astype(np.float64)
    max_value = np.float64((jnp.iinfo if dtype.kind == "i" else jnp.finfo)(dtype).max)
    # TensorFlow retries a sample that overflows, which would not end for a rate beyond `max_value`.
    is_small, is_large = (
        jnp.broadcast_to(mask, layout.shape)
        for mask in (rate < MIN_REJECTION_MEAN, (rate >= MIN_REJECTION_MEAN) & (rate <= max_value))
    )
    small = draw_samples_by_rejection(
        _run_knuth_poisson_step, [streams, lax.exp(-rate)], is_small, NAN, ONE
    )
    large = draw_samples_by_rejection(
        _propose_poisson_sample, [streams, rate, max_value], is_large, NAN
    )
    return jnp.where(is_small, small, jnp.where(is_large, large, rate)).astype(dtype)


@family.kernel("StatefulRandomBinomial", "StatelessRandomBinomial")
def lower_random_binomial(ctx: XlaOpKernelContext) -> Array:
    count, prob = (lax.stop_gradient(ctx.input(name)) for name in ("counts", "probs"))
    layout = read_sample_layout(ctx, count, prob)
    reserved_count = math.prod(layout.batch) * 50 * (math.prod(layout.samples) + 3)
    stream, order = open_stream(ctx, reserved_count), layout.compute_output_indices()

    # Count whichever of successes and failures is rarer.
    is_complemented = prob > 0.5
    probability = jnp.where(is_complemented, 1 - prob, prob)
    has_large_mean = jnp.broadcast_to(count * probability >= MIN_REJECTION_MEAN, layout.shape)
    count, probability = count.astype(np.float64), probability.astype(np.float64)
    is_random = (count > 0) & (probability > 0) & lax.is_finite(count)
    inputs = [stream.skip_blocks(order * BLOCKS_PER_SMALL_BINOMIAL), count, probability]
    small = draw_samples_by_rejection(
        _add_geometric_waiting_time, inputs, is_random & ~has_large_mean, NAN, ZERO
    )
    inputs = [stream.skip_blocks(order * BLOCKS_PER_OUTPUT), count, probability]
    large = draw_samples_by_rejection(
        _propose_binomial_sample, inputs, is_random & has_large_mean, NAN
    )
    event_count = jnp.where(probability <= 0, 0, jnp.where(has_large_mean, large, small))
    sample = jnp.where(count <= 0, 0, jnp.where(is_complemented, count - event_count, event_count))
    return sample.astype(ctx.attr("dtype"))


def _draw_nth_uniform_variate(streams: Stream, n: Array) -> Array:
    """Return uniform `n` of `streams`. These samplers consume each block in reverse order."""
    return draw_uniform_variates(streams, n ^ 1)


def _run_knuth_poisson_step(n: Array, product: Array, streams: Stream, threshold: Array) -> Any:
    """Run one step of Knuth's method: multiply uniforms until `product <= exp(-rate)`."""
    product = product * _draw_nth_uniform_variate(streams, n)
    return product <= threshold, n.astype(np.float64), product


def _add_geometric_waiting_time(
    n: Array, trials: Array, streams: Stream, count: Array, probability: Array
) -> Any:
    """Add one geometric waiting time to `trials`. The sample is complete once `trials > count`."""
    trials = trials + lax.ceil(
        lax.log(_draw_nth_uniform_variate(streams, n)) / lax.log1p(-probability)
    )
    return trials > count, n.astype(np.float64), trials


def _draw_hat_proposal(
    n: Array, streams: Stream, a: Array, b: Array, c: Array
) -> tuple[Array, ...]:
    """Draw a proposal by Hörmann's transformed rejection (1993).

    `a`, `b` and `c` are the paper's hat parameters. Return the proposal, the distance of its
    uniform from the nearer end of [0, 1], a second uniform, and the height of the point under the
    hat function.
    """
    u, v = (
        _draw_nth_uniform_variate(streams, 2 * n) - 0.5,
        _draw_nth_uniform_variate(streams, 2 * n + 1),
    )
    margin = 0.5 - abs(u)
    return lax.floor((2 * a / margin + b) * u + c), margin, v, v / (a / (margin * margin) + b)


def _propose_poisson_sample(
    n: Array, _: Any, streams: Stream, rate: Array, max_value: Array
) -> Any:
    b = 0.931 + 2.53 * lax.sqrt(rate)
    k, margin, v, height = _draw_hat_proposal(n, streams, 0.02483 * b - 0.059, b, rate + 0.43)
    is_in_squeeze = (margin >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
    is_candidate = (k >= 0) & ((margin >= 0.013) | (v <= margin))
    log_mass = k * lax.log(rate) - rate - lax.lgamma(k + 1)
    is_below_density = lax.log(height * (1.1239 + 1.1328 / (b - 3.4))) <= log_mass
    return (k <= max_value) & (is_in_squeeze | is_candidate & is_below_density), k, ()


def _propose_binomial_sample(
    n: Array, _: Any, streams: Stream, count: Array, probability: Array
) -> Any:
    def compute_log_weight(k: Array) -> Array:
        return (
            k * lax.log(probability / (1 - probability))
            - lax.lgamma(k + 1)
            - lax.lgamma(count - k + 1)
        )

    deviation = lax.sqrt(count * probability * (1 - probability))
    b = 1.15 + 2.53 * deviation
    a = 0.0248 * b + 0.01 * probability - 0.0873
    k, margin, v, height = _draw_hat_proposal(n, streams, a, b, count * probability + 0.5)
    is_in_squeeze = (margin >= 0.07) & (v <= 0.92 - 4.2 / b)
    log_mass = compute_log_weight(k) - compute_log_weight(lax.floor((count + 1) * probability))
    is_below_density = lax.log(height * (2.83 + 5.1 / b) * deviation) <= log_mass
    return is_in_squeeze | (k >= 0) & (k <= count) & is_below_density, k, ()
