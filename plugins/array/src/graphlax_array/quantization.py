"""Ops that convert between floats and quantised integers, and the arithmetic of quantising."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_array.arguments import normalize_axis
from graphlax_array.registry import family

ROUNDING_FUNCTIONS = {
    "HALF_AWAY_FROM_ZERO": lax.round,
    "HALF_TO_EVEN": jnp.rint,
    "HALF_UP": lambda x: lax.floor(x + 0.5),
}


def read_channel_bounds(ctx: XlaOpKernelContext, x: jax.Array, *names: str) -> list[jax.Array]:
    """Return the inputs `names`, per tensor or per slice along `axis`, broadcastable to `x`."""
    axis = ctx.attr("axis")
    shape = () if axis == -1 else (x.shape[normalize_axis(axis, x.ndim)],)
    for name in names:
        if (ctx.input_shape(name) or (1,)) != (shape or (1,)):
            raise InvalidArgumentError(
                f"{name} must have shape {list(shape)}, got {list(ctx.input_shape(name))}"
            )
    trailing_shape = () if axis == -1 else (1,) * len(x.shape[axis:][1:])
    return [ctx.input(name).reshape(shape + trailing_shape) for name in names]


def compute_bound_scales(
    low: jax.Array, high: jax.Array, min_level: Any, max_level: Any
) -> list[jax.Array]:
    """Return the scale factors that map `low` to `min_level`, and `high` to `max_level`."""
    max_scale = jnp.finfo(low.dtype).max
    return [
        jnp.where(level * bound > 0, jnp.divide(level, bound), max_scale)
        for level, bound in ((min_level, low), (max_level, high))
    ]


def _get_level_range(ctx: XlaOpKernelContext) -> tuple[float, float]:
    limits = np.iinfo(ctx.attr("T"))
    is_narrow = ctx.attr("narrow_range") and ctx.attr("mode") == "SCALED"
    return float(limits.min + is_narrow), float(limits.max)


@family.kernel("QuantizeV2")
def lower_quantize(ctx: XlaOpKernelContext) -> list[jax.Array]:
    x = ctx.input("input")
    mode = ctx.attr("mode")
    min_level, max_level = _get_level_range(ctx)
    rounding = ROUNDING_FUNCTIONS[ctx.attr("round_mode")]
    if mode != "SCALED" and ctx.attr("round_mode") == "HALF_TO_EVEN":
        raise InvalidArgumentError(
            f"round_mode='HALF_TO_EVEN' requires mode='SCALED', got mode={mode!r}"
        )
    low, high = read_channel_bounds(ctx, x, "min_range", "max_range")
    ctx.check(
        ~(high < low),
        "max_range must be >= min_range, got max_range={} and min_range={}",
        high,
        low,
    )
    min_width = jnp.maximum(jnp.maximum(abs(low), abs(high)), 1) * ctx.attr("ensure_minimum_range")
    low = jnp.minimum(low, 0)
    high = jnp.maximum(jnp.maximum(high, low + min_width), 0)
    if mode == "SCALED":
        scale = jnp.minimum(*compute_bound_scales(low, high, min_level, max_level))
        low, high = (
            jnp.divide(min_level, scale),
            jnp.divide(max_level, scale),
        )
        levels = rounding(jnp.clip(x, low, high) * scale)
    elif mode == "MIN_FIRST":
        scale = jnp.divide(max_level - min_level, high - low)
        levels = rounding(x * scale) - (rounding(low * scale) - min_level)
    else:
        scale = jnp.divide(max_level - min_level, high - low)
        levels = rounding((jnp.clip(x, low, high) - low) * scale + min_level)
    bounds_shape = () if low.shape[:1] == (1,) else low.shape[:1]  # Scalars for one channel.
    bounds = (bound.reshape(bounds_shape) for bound in (low, high))
    return [jnp.clip(levels, min_level, max_level).astype(ctx.attr("T")), *bounds]


@family.kernel("Dequantize")
def lower_dequantize(ctx: XlaOpKernelContext) -> jax.Array:
    levels = ctx.input("input").astype(np.float32)
    mode = ctx.attr("mode")
    min_level, max_level = _get_level_range(ctx)
    low, high = read_channel_bounds(ctx, levels, "min_range", "max_range")
    step = jnp.divide(high - low, max_level - min_level)
    if mode == "SCALED":
        step = high / max_level
        x = levels * (jnp.maximum(low / min_level, step) if min_level < 0 else step)
    elif mode == "MIN_FIRST":
        origin = jnp.where(low == high, low, lax.round(jnp.divide(low, step)) * step)
        x = levels * step + (origin - min_level * step)  # `levels - min_level` rounds a qint32.
    else:
        x = (levels - min_level) * step + low
    return x.astype(ctx.attr("dtype"))
