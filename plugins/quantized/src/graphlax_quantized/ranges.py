"""Conversions between real values and levels, the integers of a quantized tensor.

TensorFlow's kernels use two conversions that round differently, one in float64 and one in float32.
Each step here has the precision that it has there, since one rounding can change a level.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

INT32 = np.iinfo(np.int32)
# The largest float32 below 2**31.
MAX_FLOAT32_LEVEL = 2**31 - 128


def divide_in_dtype(a: Any, b: Any, dtype: Any) -> Array:
    """Return `a / b` in `dtype`."""
    return jnp.asarray(a, dtype) / jnp.asarray(b, dtype)


class Range(NamedTuple):
    """The float32 scalars that the lowest and the highest level of a dtype represent."""

    low: Array
    high: Array

    @property
    def width(self) -> Array:
        return self.high - self.low

    def compute_step(self, dtype: Any) -> Array:
        """Return the float32 difference between two adjacent levels of `dtype`."""
        return divide_in_dtype(self.width, _count_levels(dtype) - 1, np.float64).astype(np.float32)

    def quantize_unclamped(self, x: Any, dtype: Any) -> Array:
        """Return the int64 level of `x`, which may be outside `dtype`, computed in float64."""
        scale = divide_in_dtype(_count_levels(dtype), self._compute_full_width(dtype), np.float64)
        level, origin = (lax.round(jnp.asarray(y, np.float64) * scale) for y in (x, self.low))
        offset = jnp.where(self.low == self.high, 0, level - origin)
        return offset.astype(np.int64) + np.iinfo(dtype).min

    def quantize_in_float64(self, x: Any, dtype: Any) -> Array:
        return saturate_levels(self.quantize_unclamped(x, dtype), dtype)

    def dequantize_in_float64(self, levels: Array) -> Array:
        """Return the float32 values of `levels`."""
        step = self._compute_full_width(levels.dtype) / _count_levels(levels.dtype)
        origin = self._round_low_to_step(step.astype(np.float32)).astype(np.float64)
        offsets = widen_levels(levels, np.float64) - np.iinfo(levels.dtype).min
        return (origin + offsets * step).astype(np.float32)

    def quantize_in_float32(self, x: Array, dtype: Any) -> Array:
        limits = np.iinfo(dtype)
        scale = divide_in_dtype(_count_levels(dtype) - 1, self.width, np.float64)
        scale = jnp.where(self.low == self.high, 0, scale.astype(np.float32))
        # Without the barrier, XLA would move the constant to the outer subtraction.
        origin = lax.optimization_barrier(lax.round(self.low * scale) - np.float32(limits.min))
        bounds = np.array([limits.min, min(limits.max, MAX_FLOAT32_LEVEL)], np.float32)
        return jnp.clip(lax.round(x * scale) - origin, *bounds).astype(dtype)

    def dequantize_in_float32(self, levels: Array) -> Array:
        step = self.compute_step(levels.dtype)
        origin = self._round_low_to_step(step) - np.float32(np.iinfo(levels.dtype).min) * step
        return origin + levels.astype(np.float32) * step

    def _compute_full_width(self, dtype: Any) -> Array:
        """Return `width` plus one step, in float64."""
        level_count = _count_levels(dtype)
        return self.width.astype(np.float64) * (level_count / (level_count - 1))

    def _round_low_to_step(self, step: Array) -> Array:
        rounded = lax.round(divide_in_dtype(self.low, step, np.float32)) * step
        return jnp.where(self.low == self.high, self.low, rounded)


class QuantizedTensor(NamedTuple):
    levels: Array
    range: Range

    @property
    def zero_point(self) -> Array:
        """The int32 level of 0. It is outside the dtype of `levels` if `range` excludes 0."""
        return self.range.quantize_unclamped(0, self.levels.dtype).astype(np.int32)

    def requantize_in_float32(self, target: Range, dtype: Any) -> Array:
        return target.quantize_in_float32(self.range.dequantize_in_float32(self.levels), dtype)

    def requantize_in_float64(self, target: Range, dtype: Any) -> Array:
        return target.quantize_in_float64(self.range.dequantize_in_float64(self.levels), dtype)


def widen_levels(levels: Array, dtype: Any) -> Array:
    """Convert `levels` to `dtype` as TensorFlow does, which rounds a qint32 to float32 first."""
    return (levels.astype(np.float32) if levels.dtype == np.int32 else levels).astype(dtype)


def saturate_levels(levels: Array, dtype: Any) -> Array:
    return jnp.clip(levels, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def compute_product_range(a: QuantizedTensor, b: QuantizedTensor) -> Range:
    """Return the int32 range whose step is the product of the steps of `a` and `b`."""
    step = a.range.compute_step(a.levels.dtype) * b.range.compute_step(b.levels.dtype)
    return Range(step * np.float32(INT32.min), step * np.float32(INT32.max))


def _count_levels(dtype: Any) -> float:
    return 2.0 ** np.iinfo(dtype).bits
