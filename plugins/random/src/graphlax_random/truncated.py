"""Truncated normal samplers."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr

from graphlax import InvalidArgumentError, XlaOpKernelContext, is_known_equal
from graphlax_random.philox import Stream
from graphlax_random.registry import family
from graphlax_random.rejection import draw_samples_by_rejection
from graphlax_random.sample_layout import SampleLayout, read_sample_layout, read_shape
from graphlax_random.sources import BLOCKS_PER_OUTPUT, has_seed_attributes, open_stream
from graphlax_random.variates import (
    count_variates_per_block,
    draw_normal_variates,
    draw_uniform_variates,
    make_stream_positions,
)

STANDARD_BOUND = 2
# Normal proposals are best if the interval contains the mean and extends this far on one side.
MIN_NORMAL_PROPOSAL_STDDEVS = 1.3
MAX_ATTEMPTS = 1000
# TensorFlow assigns each thread a run of outputs that share a stream. This is approximately the
# length of its shortest run.
RUN_LENGTH = 1024
# ParameterizedTruncatedNormal regroups outputs that share all parameters into rows of this length.
REGROUPED_ROW_LENGTH = 100


@family.kernel(
    "StatefulTruncatedNormal",
    "StatelessTruncatedNormal",
    "StatelessTruncatedNormalV2",
    "TruncatedNormal",
)
def lower_truncated_normal(ctx: XlaOpKernelContext) -> Array:
    """Lower the standard truncated normal ops.

    Outputs are grouped by the variate count of one block. Each group has its own stream, and takes
    the first normals of it that are within `STANDARD_BOUND`.
    """
    shape, dtype = read_shape(ctx), ctx.attr("dtype")
    size, width = math.prod(shape), count_variates_per_block(dtype)
    group_count, precision = -(-size // width), jnp.promote_types(dtype, np.float32)
    streams = open_stream(ctx, size).skip_blocks(
        make_stream_positions((group_count,)) * (width * BLOCKS_PER_OUTPUT // 4)
    )
    slots = (np.zeros((), precision),) * width
    state = np.int32(0), slots
    samples = draw_samples_by_rejection(
        _propose_standard_normal_sample, [streams], jnp.ones(group_count, bool), slots, state
    )
    return _reshape_prefix(jnp.stack(samples, axis=1), shape).astype(dtype)


def _reshape_prefix(samples: Array, shape: tuple[int, ...]) -> Array:
    """Return an array of `shape` that contains the first elements of `samples`."""
    return lax.slice(samples.ravel(), [0], [math.prod(shape)]).reshape(shape)


def _propose_standard_normal_sample(position: Array, state: Any, streams: Stream) -> Any:
    filled_count, slots = state
    x = draw_normal_variates(streams, position, slots[0].dtype)
    slots = tuple(jnp.where(filled_count == index, x, slot) for index, slot in enumerate(slots))
    filled_count = filled_count + (abs(x) < STANDARD_BOUND)
    return filled_count == len(slots), slots, (filled_count, slots)


class Parameters(NamedTuple):
    mean: Array
    stddev: Array
    low: Array
    high: Array


@family.kernel("StatelessParameterizedTruncatedNormal")
def lower_stateless_parameterized_truncated_normal(ctx: XlaOpKernelContext) -> Array:
    """Lower the stateless op, whose parameters broadcast against the last axes of `shape`."""
    inputs = [ctx.input(name) for name in ("means", "stddevs", "minvals", "maxvals")]
    layout = read_sample_layout(ctx, *inputs)
    return _draw_parameterized_samples(ctx, layout, inputs).T.reshape(layout.shape)


@family.kernel("ParameterizedTruncatedNormal")
def lower_parameterized_truncated_normal(ctx: XlaOpKernelContext) -> Array:
    """Lower the stateful op, whose parameters broadcast against the first axis of `shape`."""
    shape = read_shape(ctx)
    if not shape:
        raise InvalidArgumentError("shape must have at least 1 element, got shape=[]")
    names = "means", "stdevs", "minvals", "maxvals"
    for name in names:
        if not is_known_equal(ctx.input_shape(name), (1,)) and ctx.input_shape(name) not in [
            (),
            shape[:1],
            (1,),
        ]:
            actual_shape = list(ctx.input_shape(name))
            raise InvalidArgumentError(
                f"{name} must be a scalar or have length 1 or shape[0]={shape[0]}, "
                f"got shape {actual_shape}"
            )
    inputs = [ctx.input(name) for name in names]
    shapes = [x.shape for x in inputs]
    if (
        has_seed_attributes(ctx)
        and shapes[2:] == [(), ()]
        and all(x in ((), (1,)) for x in shapes[:2])
    ):
        size = math.prod(shape)
        layout = SampleLayout((REGROUPED_ROW_LENGTH,), (-(-size // REGROUPED_ROW_LENGTH),))
        return _reshape_prefix(_draw_parameterized_samples(ctx, layout, inputs), shape)
    return _draw_parameterized_samples(ctx, SampleLayout(shape[1:], shape[:1]), inputs).reshape(
        shape
    )


def _draw_parameterized_samples(
    ctx: XlaOpKernelContext, layout: SampleLayout, inputs: list[Array]
) -> Array:
    """Return one row of samples for each distribution in `layout.batch`."""
    shape = math.prod(layout.batch), math.prod(layout.samples)
    parameters = Parameters(
        *(jnp.broadcast_to(x, layout.batch).reshape(shape[0], 1) for x in inputs)
    )
    blocks_per_row = 2 * MAX_ATTEMPTS // 4 * (shape[1] + 3)
    stream = open_stream(ctx, layout.size, block_count=shape[0] * blocks_per_row)
    if is_known_equal(layout.size, 0):
        return jnp.zeros(shape, parameters.mean.dtype)
    is_bounded = lax.is_finite(parameters.low) | lax.is_finite(parameters.high)
    ctx.check(
        (parameters.stddev > 0) & (parameters.low < parameters.high) & is_bounded,
        "invalid parameters: every element must satisfy "
        f"{'stdevs' if ctx.has_input('stdevs') else 'stddevs'} > 0 "
        "and minvals < maxvals, with minvals or maxvals finite",
    )

    # Mirror where needed, so that `low` is finite and `high` is not below the mean.
    mean, stddev, low, high = lax.stop_gradient(parameters)
    is_mirrored = (low == -np.inf) | (high < mean)
    scale = jnp.where(is_mirrored, -stddev, stddev)
    low, high = jnp.where(is_mirrored, high, low), jnp.where(is_mirrored, low, high)
    low, high = (((bound - mean) / scale).ravel() for bound in (low, high))
    if has_seed_attributes(ctx):  # The stateful op never splits a row between threads.
        rows_per_run = -(-RUN_LENGTH // shape[1])
        run_length, blocks_per_run = rows_per_run * shape[1], rows_per_run * blocks_per_row
    else:
        run_length = RUN_LENGTH
        blocks_per_run = RUN_LENGTH * 2 * MAX_ATTEMPTS // count_variates_per_block(low.dtype)
    standard = _draw_standardized_samples(
        stream, low, high, shape[1], run_length, blocks_per_run
    ).reshape(shape)
    ctx.check(
        ~jnp.isnan(standard),
        "rejection sampling failed to accept a sample between minvals and maxvals in "
        f"MAX_ATTEMPTS={MAX_ATTEMPTS} attempts",
    )
    return _reparameterize_sample(standard * scale + mean, parameters)


def _draw_standardized_samples(
    stream: Stream, low: Array, high: Array, samples: int, run_length: int, blocks_per_run: int
) -> Array:
    """Return `samples` standardized samples per pair of bounds, or NaN where none was accepted.

    Runs of `run_length` outputs start `blocks_per_run` blocks apart. They advance in parallel, by
    one proposal per iteration.
    """
    size, width = low.size * samples, count_variates_per_block(low.dtype)
    run_indices = make_stream_positions((-(-size // run_length),))
    starts = run_indices * jnp.asarray(run_length, np.uint64)
    streams = stream.skip_blocks(run_indices * jnp.asarray(blocks_per_run, np.uint64))
    ends = jnp.minimum(starts.astype(np.int32) + run_length, size).astype(np.int32)

    def has_pending_outputs(carry: Any) -> Array:
        output, _, rejection_count, _ = carry
        return jnp.any(output < ends) & jnp.all(rejection_count < MAX_ATTEMPTS)

    def run_attempt(carry: Any) -> Any:
        output, position, rejection_count, result = carry
        distribution_index = lax.div(output, jnp.asarray(samples, np.int32))
        bounds = (bound.at[distribution_index].get(mode="clip") for bound in (low, high))
        z, is_accepted, variate_count, blocks_read = _propose_truncated_normal_sample(
            streams, position, *bounds
        )
        is_pending = output < ends
        result = result.at[jnp.where(is_pending & is_accepted, output, size)].set(z, mode="drop")
        output = output + (is_pending & is_accepted)
        # The remainder of a block is discarded when the next distribution starts.
        is_block_consumed = ((position + variate_count) % width == 0) | (
            output == (distribution_index + 1) * samples
        )
        next_block = (position // width + blocks_read) * width
        position = jnp.where(is_block_consumed, next_block, position + variate_count)
        return (
            output,
            position,
            jnp.where(is_pending & ~is_accepted, rejection_count + 1, 0),
            result,
        )

    first = starts.astype(np.int32)
    start = first, jnp.zeros_like(starts), jnp.zeros_like(first), jnp.full(size, np.nan, low.dtype)
    result: Array = lax.while_loop(has_pending_outputs, run_attempt, start)[3]
    return result


def _propose_truncated_normal_sample(
    streams: Stream, position: Array, low: Array, high: Array
) -> tuple[Array, ...]:
    """Draw a normal, uniform or exponential proposal, selected by the bounds (Robert, 1995).

    Return the proposal, whether it is accepted, the number of variates that it consumes from the
    current block, and the number of blocks that it reads.
    """
    root = lax.sqrt(low * low + 4)
    is_wide = (low < -MIN_NORMAL_PROPOSAL_STDDEVS) & (high >= 0) | (
        high > MIN_NORMAL_PROPOSAL_STDDEVS
    ) & (low <= 0)
    is_narrow = ~is_wide & (high - low < 2 * lax.exp(0.5 + low * (low - root) / 4) / (low + root))
    one, two = np.uint64(1), np.uint64(2)
    first = draw_uniform_variates(streams, position, low.dtype)
    gap = jnp.where(is_narrow, np.uint64(count_variates_per_block(low.dtype)), one)
    second = draw_uniform_variates(streams, position + gap, low.dtype)

    normal_proposal = draw_normal_variates(streams, position, low.dtype)
    uniform_proposal = first * (high - low) + low
    is_uniform_accepted = second <= lax.exp(
        (jnp.maximum(low, 0) ** 2 - uniform_proposal * uniform_proposal) / 2
    )
    rate = (low + root) / 2
    exponential_proposal = low - lax.log(first) / rate
    is_exponential_accepted = (second <= lax.exp(-((rate - exponential_proposal) ** 2) / 2)) & (
        exponential_proposal < high
    )

    def select_value_by_bounds(if_wide: Any, if_narrow: Any, otherwise: Any) -> Array:
        return jnp.where(is_wide, if_wide, jnp.where(is_narrow, if_narrow, otherwise))

    is_accepted = select_value_by_bounds(
        (normal_proposal >= low) & (normal_proposal <= high),
        is_uniform_accepted,
        is_exponential_accepted,
    )
    return (
        select_value_by_bounds(normal_proposal, uniform_proposal, exponential_proposal),
        is_accepted,
        select_value_by_bounds(one, one, two),
        select_value_by_bounds(one, two, one),
    )


@jax.custom_jvp
def _reparameterize_sample(sample: Array, parameters: Parameters) -> Array:
    return sample


@_reparameterize_sample.defjvp
def _compute_reparameterized_sample_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Apply TensorFlow's rule: a change of a bound keeps the sample's quantile constant."""
    sample, parameters = primals
    z, low, high = (
        (x - parameters.mean) / parameters.stddev for x in (sample, parameters.low, parameters.high)
    )
    limits = jnp.finfo(sample.dtype)
    quantile = (ndtr(z) - ndtr(low)) / (ndtr(high) - ndtr(low))
    quantile = jnp.clip(quantile, limits.tiny, 1 - limits.eps)
    low_derivative = lax.exp((z * z - low * low) / 2 + lax.log1p(-quantile))
    high_derivative = lax.exp((z * z - high * high) / 2 + lax.log(quantile))
    tangent = tangents[1]
    return (
        sample,
        tangent.mean
        + z * tangent.stddev
        + low_derivative * tangent.low
        + high_derivative * tangent.high,
    )
