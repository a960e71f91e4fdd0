"""The ops that reduce 32-bit accumulators to eight bits."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import XlaOpKernelContext
from graphlax_quantized.arguments import (
    QINT32,
    QUINT8,
    read_first_element,
    read_quantized_input,
    read_range,
    require_dtype,
    require_output_dtype,
)
from graphlax_quantized.ranges import (
    INT32,
    QuantizedTensor,
    Range,
    divide_in_dtype,
    saturate_levels,
    widen_levels,
)
from graphlax_quantized.registry import family

FRACTION_BITS = 16


def requantize_accumulator(x: QuantizedTensor, target: Range) -> Array:
    """Return the uint8 levels in `target` of the int32 `x`, computed in fixed point."""

    def convert_to_output_levels(value: Array) -> Array:
        quotient = divide_in_dtype(value.astype(np.float64) * 255, target.width, np.float64)
        return jnp.where(target.width == 0, 0, quotient)

    unit = 1 << FRACTION_BITS
    levels_per_unit = convert_to_output_levels(jnp.ones((), np.float32)).astype(np.float32)
    multiplier = (convert_to_output_levels(x.range.width) * unit).astype(np.int64)
    center = ((x.range.low + x.range.high) / 2 * levels_per_unit * unit).astype(np.int64)
    origin = lax.round(convert_to_output_levels(target.low) * unit).astype(np.int64)
    scaled = (widen_levels(x.levels, np.int64) * multiplier) >> INT32.bits
    return saturate_levels((scaled + (center - origin + unit // 2)) >> FRACTION_BITS, QUINT8)


def compute_used_range(x: QuantizedTensor) -> Range:
    """Return the range of the values in `x`, extended downward to include 0."""
    low = x.range.dequantize_in_float64(x.levels.min(initial=INT32.max))
    high = x.range.dequantize_in_float64(x.levels.max(initial=INT32.min))
    return Range(jnp.where(low < 0, low, 0), high)


def _read_accumulator(ctx: XlaOpKernelContext) -> QuantizedTensor:
    require_output_dtype(ctx, QUINT8)
    return read_quantized_input(ctx, "input", "{name}_{bound}", dtypes=[QINT32])


@family.kernel("RequantizationRange")
def lower_requantization_range(ctx: XlaOpKernelContext) -> list[Array]:
    require_dtype("input", ctx.input_dtype("input"), [QINT32])
    bounds = (read_first_element(ctx.input(name), name) for name in ("input_min", "input_max"))
    return [*compute_used_range(QuantizedTensor(ctx.input("input"), Range(*bounds)))]


@family.kernel("Requantize")
def lower_requantize(ctx: XlaOpKernelContext) -> list[Array]:
    x = _read_accumulator(ctx)
    low, high = target = read_range(ctx, "requested_output_min", "requested_output_max")
    ctx.check(low <= 0, "requested_output_min must be <= 0, got {}", low)
    ctx.check(
        high >= low,
        "requested_output_max must be >= requested_output_min, got {} and {}",
        high,
        low,
    )
    return [requantize_accumulator(x, target), *target]


@family.kernel("QuantizeDownAndShrinkRange")
def lower_quantize_down_and_shrink_range(ctx: XlaOpKernelContext) -> list[Array]:
    x = _read_accumulator(ctx)
    target = compute_used_range(x)
    return [requantize_accumulator(x, target), *target]
