"""Range and LinSpace: an iota, scaled and shifted."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_sequence.registry import family


def get_scalar_input(ctx: XlaOpKernelContext, name: str) -> Any:
    value = ctx.input(name)
    # Old graphs pass one-element vectors to Range, and TensorFlow still accepts them.
    if value.shape != () and (ctx.op, value.shape) != ("Range", (1,)):
        raise InvalidArgumentError(f"{name} must be a scalar, got shape {list(value.shape)}")
    return value.reshape(())


def compute_integer_range_length(start: Array, limit: Array, delta: Array) -> Array:
    """Return the range's length as an unsigned integer, in which the distance cannot overflow.

    For an increasing range, range analysis bounds it from an upper bound of `limit` alone.
    """
    unsigned = np.dtype(f"uint{8 * start.dtype.itemsize}")
    distance = lax.select(
        delta > 0, lax.max(start, limit) - start, start - lax.min(start, limit)
    ).astype(unsigned)
    step = jnp.abs(delta).astype(unsigned)
    return lax.div(distance, step) + (lax.rem(distance, step) != 0).astype(unsigned)


def compute_float_range_length(
    ctx: XlaOpKernelContext, start: Array, limit: Array, delta: Array
) -> Array:
    length = lax.ceil(lax.abs((limit - start) / delta))
    is_representable = length.astype(np.float32) < 2.0**63
    ctx.check(
        is_representable,
        "abs((limit - start) / delta) must be finite and less than 2**63, got start={}, "
        "limit={} and delta={}",
        start,
        limit,
        delta,
    )
    return jnp.where(is_representable, length, 0).astype(np.int64)


def infer_static_length(ctx: XlaOpKernelContext, start: Array, limit: Array, delta: Array) -> Any:
    """Return the length of the range if it is a compile-time constant, and otherwise None.

    The length of `range(i, i + 3)` is constant although its bounds are not.
    """
    span, step = ctx.try_constant(limit - start), ctx.try_constant(delta)
    if span is None or step is None or step == 0:
        return None
    distance = span.item() if step > 0 else -span.item()
    return -(-distance // abs(step.item())) if distance >= 0 else None


@family.kernel("Range")
def lower_range(ctx: XlaOpKernelContext) -> Array:
    start, limit, delta = (get_scalar_input(ctx, name) for name in ("start", "limit", "delta"))
    is_ascending, is_descending = (delta > 0) & (start <= limit), (delta < 0) & (start >= limit)
    ctx.check(delta != 0, "delta must be non-zero, got delta=0")
    ctx.check(
        is_ascending | is_descending,
        "Range requires start <= limit if delta > 0 and start >= limit if delta < 0, got "
        "start={}, limit={} and delta={}",
        start,
        limit,
        delta,
    )
    is_integer = jnp.issubdtype(start.dtype, np.integer)
    length = infer_static_length(ctx, start, limit, delta) if is_integer else None
    if length is None:
        if is_integer:
            count = compute_integer_range_length(start, limit, delta)
        else:
            count = compute_float_range_length(ctx, start, limit, delta)
        length = ctx.constant(jnp.where(is_ascending | is_descending, count, 0)).item()
    return start + lax.iota(start.dtype, length) * delta


@family.kernel("LinSpace")
def lower_linspace(ctx: XlaOpKernelContext) -> Array:
    start, stop, _ = (get_scalar_input(ctx, name) for name in ("start", "stop", "num"))
    (num,) = ctx.constant_ints("num")
    if num <= 0:
        raise InvalidArgumentError(f"num must be positive, got {num}")
    last_index, indices = jnp.asarray(num - 1, np.int64), lax.iota(np.int64, num)
    step = (stop - start) / jnp.maximum(last_index, 1).astype(start.dtype)
    # Both endpoints are exact even if `step` is not finite.
    values = jnp.where(indices == last_index, stop, start + indices.astype(start.dtype) * step)
    return jnp.where(indices == 0, start, values)
