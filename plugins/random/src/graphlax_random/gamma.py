"""The gamma sampler, and its derivative with respect to the concentration."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import XlaOpKernelContext
from graphlax_random.philox import Stream, select_value_by_parity
from graphlax_random.registry import family
from graphlax_random.rejection import draw_samples_by_rejection
from graphlax_random.sample_layout import read_sample_layout
from graphlax_random.sources import BLOCKS_PER_OUTPUT, open_stream
from graphlax_random.variates import draw_normal_variates, draw_uniform_variates


@family.kernel("RandomGamma", "StatelessRandomGammaV2", "StatelessRandomGammaV3")
def lower_random_gamma(ctx: XlaOpKernelContext) -> Array:
    alpha = ctx.input("alpha")
    layout = read_sample_layout(ctx, alpha)
    streams = open_stream(ctx, layout.size).skip_blocks(
        layout.compute_output_indices() * BLOCKS_PER_OUTPUT
    )
    return _draw_gamma_samples(streams, alpha.astype(np.float64)).astype(alpha.dtype)


@family.kernel("RandomGammaGrad")
def lower_random_gamma_grad(ctx: XlaOpKernelContext) -> Array:
    return lax.random_gamma_grad(*jnp.broadcast_arrays(ctx.input("alpha"), ctx.input("sample")))


@jax.custom_jvp
def _draw_gamma_samples(streams: Stream, alpha: Array) -> Array:
    """Draw gamma samples by the method of Marsaglia and Tsang (2000).

    Where `alpha < 1`, a sample is drawn for `alpha + 1` and then scaled down.
    """
    d = alpha + jnp.where(alpha < 1, 2 / 3, -1 / 3)
    is_active = jnp.broadcast_to((d > 0) & (alpha != 1), streams.low.shape)
    default, state = (np.float64("nan"), np.uint64(1)), (np.uint64(0),) * 3
    sample, next_position = draw_samples_by_rejection(
        _propose_gamma_sample, [streams, d], is_active, default, state
    )
    next_uniform = draw_uniform_variates(streams, next_position)
    sample = jnp.where(alpha < 1, sample * lax.exp(lax.log(next_uniform) / alpha), sample)
    return jnp.where(alpha == 1, -lax.log1p(-next_uniform), sample)


@_draw_gamma_samples.defjvp
def _compute_gamma_sample_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    sample = _draw_gamma_samples(*primals)
    return sample, lax.random_gamma_grad(*jnp.broadcast_arrays(primals[1], sample)) * tangents[1]


def _propose_gamma_sample(_: Array, state: Any, streams: Stream, d: Array) -> Any:
    """Run one rejection attempt. The sample is paired with the position of the next uniform."""
    normal_position, uniform_position, block_count = state
    normal_position, block_count = _advance_position(normal_position, block_count)
    x = draw_normal_variates(streams, normal_position)
    v = (1 + x / (3 * lax.sqrt(d))) ** 3
    uniform_position, block_count = jax.tree.map(
        lambda new, old: lax.select(v > 0, new, old),
        _advance_position(uniform_position, block_count),
        (uniform_position, block_count),
    )
    u = draw_uniform_variates(streams, uniform_position)
    is_below_density = (u < 1 - 0.0331 * x**4) | (lax.log(u) < x * x / 2 + d * (1 - v + lax.log(v)))
    sample = d * v, _advance_position(uniform_position, block_count)[0]
    return (v > 0) & is_below_density, sample, (normal_position, uniform_position, block_count)


def _advance_position(position: Array, block_count: Array) -> tuple[Array, Array]:
    """Return the next variate position, and the updated `block_count`.

    Normals and uniforms each consume their own block in reverse order, then take the next unused
    one.
    """
    return select_value_by_parity(
        position, 2 * block_count + 1, position - 1
    ), select_value_by_parity(position, block_count + 1, block_count)
