"""Ops that round floats to quantised levels, with straight-through gradients."""

from collections.abc import Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_array.arguments import get_optional_attr, require_shape
from graphlax_array.quantization import (
    ROUNDING_FUNCTIONS,
    compute_bound_scales,
    read_channel_bounds,
)
from graphlax_array.registry import family


@jax.custom_jvp
def _attach_straight_through_gradient(
    value: jax.Array, sources: Sequence[Any], masks: Sequence[Any]
) -> jax.Array:
    """Return `value`, with derivative 1 for each of `sources` where its mask is true, else 0."""
    return value


@_attach_straight_through_gradient.defjvp
def _compute_straight_through_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    value, _, masks = primals
    _, source_tangents, _ = tangents
    output_tangent = sum(
        jnp.where(mask, tangent, 0) for mask, tangent in zip(masks, source_tangents, strict=True)
    )
    return _attach_straight_through_gradient(*primals), jnp.broadcast_to(
        output_tangent, value.shape
    )


@attrs.frozen
class NudgedRange:
    """A range, shifted by less than a step so that zero is one of its levels."""

    low: jax.Array
    high: jax.Array
    step: jax.Array
    steps_per_unit: jax.Array
    is_unset: jax.Array

    def round_values_to_levels(self, x: jax.Array) -> jax.Array:
        zero_point = lax.floor(-self.low * self.steps_per_unit + 0.5)
        levels = (jnp.clip(x, self.low, self.high) - self.low) * self.steps_per_unit
        return jnp.where(self.is_unset, 0, lax.floor(levels - zero_point + 0.5) * self.step)

    def compute_gradient_masks(self, x: jax.Array) -> list[jax.Array]:
        """Return the masks of the gradients for the input, the minimum and the maximum."""
        is_in_range = (x >= self.low) & (x <= self.high)
        return [is_in_range | self.is_unset, x < self.low, x > self.high]


def _read_quantization_bounds(ctx: XlaOpKernelContext) -> list[jax.Array]:
    if ctx.has_input("min"):
        shape = ctx.input_shape("inputs")[-1:] if "PerChannel" in ctx.op else ()
        return [require_shape(ctx, name, shape) for name in ("min", "max")]
    low, high = ctx.attr("min"), ctx.attr("max")
    if low >= high:
        raise InvalidArgumentError(f"min must be less than max, got min={low} and max={high}")
    return [jnp.float32(low), jnp.float32(high)]


def _compute_nudged_range(ctx: XlaOpKernelContext, low: jax.Array, high: jax.Array) -> NudgedRange:
    """Return the nudged range of [`low`, `high`].

    A range of [0, 0] has not been learned yet. Its fields are NaN, which compares as false.
    """
    if not 2 <= (bit_count := ctx.attr("num_bits")) <= 16:
        raise InvalidArgumentError(f"num_bits must be in [2, 16], got {bit_count}")
    min_level = float(ctx.attr("narrow_range"))
    max_level = 2.0**bit_count - 1
    step = jnp.divide(high - low, max_level - min_level)
    zero_point = lax.round(jnp.clip(min_level - jnp.divide(low, step), min_level, max_level))
    return NudgedRange(
        low=(min_level - zero_point) * step,
        high=(max_level - zero_point) * step,
        step=step,
        steps_per_unit=jnp.divide(max_level - min_level, high - low),
        is_unset=(low == 0) & (high == 0),
    )


FAKE_QUANT_OPS = [f"FakeQuantWithMinMax{kind}" for kind in ("Args", "Vars", "VarsPerChannel")]


@family.kernel(*FAKE_QUANT_OPS)
def lower_fake_quant(ctx: XlaOpKernelContext) -> jax.Array:
    sources = [ctx.input("inputs"), *_read_quantization_bounds(ctx)]
    x, low, high = lax.stop_gradient(sources)
    nudged = _compute_nudged_range(ctx, low, high)
    return _attach_straight_through_gradient(
        nudged.round_values_to_levels(x), sources, nudged.compute_gradient_masks(x)
    )


@family.kernel(*(f"{op}Gradient" for op in FAKE_QUANT_OPS))
def lower_fake_quant_gradient(ctx: XlaOpKernelContext) -> list[jax.Array]:
    x = ctx.input("inputs")
    low, high = _read_quantization_bounds(ctx)
    gradient = require_shape(ctx, "gradients", x.shape)
    # A product, as in TensorFlow: a NaN in `gradients` propagates also where the mask is false.
    masks = _compute_nudged_range(ctx, low, high).compute_gradient_masks(x)
    input_gradient, *bound_gradients = (gradient * mask.astype(gradient.dtype) for mask in masks)
    sums = [part.sum(range(x.ndim - low.ndim)) for part in bound_gradients]
    return [input_gradient, *sums] if ctx.has_input("min") else [input_gradient]


def _compute_level_range(ctx: XlaOpKernelContext, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    is_signed = ctx.attr("signed_input")
    is_narrow = get_optional_attr(ctx, "narrow_range", False)
    bit_count = (
        require_shape(ctx, "num_bits", ()) if ctx.has_input("num_bits") else ctx.attr("num_bits")
    )
    bit_count = jnp.asarray(bit_count, np.int64)
    ctx.check(
        (bit_count > 0) & (bit_count < 63 - is_signed),
        f"num_bits must be in [1, {62 - is_signed}] for signed_input={is_signed}, got {{}}",
        bit_count,
    )
    level_count = 1 << (bit_count - is_signed)
    min_level = is_narrow - level_count if is_signed else jnp.zeros_like(level_count)
    return min_level.astype(dtype), (level_count - 1).astype(dtype)


def _read_input_range(ctx: XlaOpKernelContext, x: jax.Array) -> list[jax.Array]:
    if ctx.has_input("input_min"):
        return read_channel_bounds(ctx, x, "input_min", "input_max")
    return [jnp.asarray(ctx.attr(name), x.dtype) for name in ("input_min", "input_max")]


@family.kernel(
    *(f"QuantizeAndDequantize{version}" for version in ("", "V2", "V3", "V4")),
    ignore=["input_min", "input_max"],
)
def lower_quantize_and_dequantize(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower QuantizeAndDequantize.

    Zero maps to zero, so the side of the range that needs the larger step determines the scale.
    """
    source = ctx.input("input")
    x = lax.stop_gradient(source)
    min_level, max_level = _compute_level_range(ctx, source.dtype)
    if is_range_given := ctx.attr("range_given"):
        low, high = lax.stop_gradient(_read_input_range(ctx, x))
        ctx.check(
            low <= high,
            "input_min must not exceed input_max, got input_min={} and input_max={}",
            low,
            high,
        )
    else:
        reduced_axes = [
            axis for axis in range(x.ndim) if axis != get_optional_attr(ctx, "axis", -1)
        ]
        low, high = (f(x, reduced_axes, keepdims=True, initial=0) for f in (jnp.min, jnp.max))
    low_scale, high_scale = compute_bound_scales(low, high, min_level, max_level)
    step = jnp.where(
        low_scale < high_scale,
        jnp.divide(low, min_level),
        jnp.divide(high, max_level),
    )
    clipped = jnp.clip(x, min_level * step, max_level * step) if is_range_given else x
    rounding = ROUNDING_FUNCTIONS[get_optional_attr(ctx, "round_mode", "HALF_TO_EVEN")]
    rounded = rounding(clipped * jnp.minimum(low_scale, high_scale)) * step
    gradient_mask = (x >= low) & (x <= high) if ctx.op.endswith("V4") else True
    return _attach_straight_through_gradient(rounded, [source], [gradient_mask])


@family.kernel("QuantizeAndDequantizeV4Grad")
def lower_quantize_and_dequantize_grad(ctx: XlaOpKernelContext) -> list[jax.Array]:
    x = ctx.input("input")
    low, high = _read_input_range(ctx, x)
    gradient = jnp.where((x >= low) & (x <= high), require_shape(ctx, "gradients", x.shape), 0)
    return [gradient, *[jnp.zeros(low.shape[:1], x.dtype)] * 2]
