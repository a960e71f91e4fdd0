"""Ops that consume a fixed number of random words per output."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import XlaOpKernelContext
from graphlax_random import variates
from graphlax_random.philox import Stream
from graphlax_random.registry import family
from graphlax_random.sample_layout import read_shape
from graphlax_random.sources import open_stream


def _open_stream_with_positions(ctx: XlaOpKernelContext) -> tuple[Stream, Array]:
    shape = read_shape(ctx)
    return open_stream(ctx, math.prod(shape)), variates.make_stream_positions(shape)


@family.kernel(
    "RandomUniform", "StatefulUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"
)
def lower_random_uniform(ctx: XlaOpKernelContext) -> Array:
    return variates.draw_uniform_variates(*_open_stream_with_positions(ctx), ctx.output_dtype())


@family.kernel(
    "RandomStandardNormal",
    "StatefulStandardNormalV2",
    "StatelessRandomNormal",
    "StatelessRandomNormalV2",
)
def lower_random_normal(ctx: XlaOpKernelContext) -> Array:
    return variates.draw_normal_variates(*_open_stream_with_positions(ctx), ctx.output_dtype())


@family.kernel(
    "NonDeterministicInts",
    "StatefulUniformFullInt",
    "StatelessRandomUniformFullInt",
    "StatelessRandomUniformFullIntV2",
)
def lower_uniform_full_int(ctx: XlaOpKernelContext) -> Array:
    dtype = ctx.attr("dtype")
    return variates.draw_bits(*_open_stream_with_positions(ctx), dtype).astype(dtype)


@family.kernel(
    "RandomUniformInt",
    "StatefulUniformInt",
    "StatelessRandomUniformInt",
    "StatelessRandomUniformIntV2",
)
def lower_uniform_int(ctx: XlaOpKernelContext) -> Array:
    low, high = ctx.input("minval", rank=0), ctx.input("maxval", rank=0)
    bits = variates.draw_bits(*_open_stream_with_positions(ctx), low.dtype)
    ctx.check(
        (low < high) | (jnp.asarray(bits.size) == 0),
        "minval must be less than maxval, got minval={} and maxval={}",
        low,
        high,
    )
    return low + lax.rem(bits, (high - low).astype(bits.dtype)).astype(low.dtype)


@family.kernel("StochasticCastToInt")
def lower_stochastic_cast(ctx: XlaOpKernelContext) -> Array:
    """Lower StochasticCastToInt: round up with a probability equal to the fractional part.

    The conversion saturates, and maps NaN to 0.
    """
    x = ctx.input("input")
    x = x.astype(jnp.promote_types(x.dtype, np.float32))
    noise = variates.draw_uniform_variates(
        open_stream(ctx, x.size), variates.make_stream_positions(x.shape), x.dtype
    )
    rounded_down = lax.floor(x)
    return lax.convert_element_type(rounded_down + (noise < x - rounded_down), ctx.attr("Tout"))
