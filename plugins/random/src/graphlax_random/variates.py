"""The uniform and normal variates at given positions of a stream, as TensorFlow lays them out.

A 64-bit variate takes two words, and any narrower one takes a whole word.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax_random.philox import (
    Position,
    Stream,
    join_words,
    prevent_recomputation,
    select_value_by_parity,
)

MIN_RADIAL_UNIFORM = 1e-7


def count_variates_per_block(dtype: Any) -> int:
    return 2 if np.dtype(dtype).itemsize == 8 else 4


def make_stream_positions(shape: tuple[int, ...]) -> Array:
    """Return the row-major index of each element, which does not depend on any padding."""
    if all(isinstance(size, int) for size in shape[1:]):
        return lax.iota(np.uint64, math.prod(shape)).reshape(shape)
    # A reshape to padded inner axes would be a gather.
    positions = lax.broadcasted_iota(np.uint64, shape, 0)
    for axis, size in enumerate(shape[1:], 1):
        indices = lax.broadcasted_iota(np.uint64, shape, axis)
        positions = positions * jnp.asarray(size, np.uint64) + indices
    return positions


def draw_bits(stream: Stream, position: Position, dtype: Any) -> Array:
    """Return unsigned random integers of the width of `dtype`."""
    is_wide = count_variates_per_block(dtype) == 2
    return prevent_recomputation(
        join_words(*stream.read_word_pair(position)) if is_wide else stream.read_word(position)
    )


def draw_uniform_variates(stream: Stream, position: Position, dtype: Any = np.float64) -> Array:
    """Return the uniform variate in [0, 1) at `position`."""
    if dtype == np.float64:
        return _convert_word_pair_to_unit_interval(*stream.read_word_pair(position))
    return _convert_word_to_unit_interval(draw_bits(stream, position, dtype), dtype)


def draw_normal_variates(stream: Stream, position: Position, dtype: Any = np.float64) -> Array:
    """Return the normal variate at `position`. Box-Muller maps two uniforms to two neighbours."""
    if dtype == np.float64:
        a, b, c, d = stream.read_block(position >> 1)
        radial, turns = (
            _convert_word_pair_to_unit_interval(a, b),
            _convert_word_pair_to_unit_interval(c, d),
        )
    else:
        radial, turns = (
            _convert_word_to_unit_interval(word, np.float32)
            for word in stream.read_word_pair(position >> 1)
        )
    radius = lax.sqrt(-2 * lax.log(jnp.maximum(radial, MIN_RADIAL_UNIFORM)))
    angle = (2 * math.pi * turns.astype(np.float64)).astype(turns.dtype).astype(np.float64)
    quarter_turn = (position & 1).astype(np.int32).astype(np.float64) * (math.pi / 2)
    return (radius * _compute_sine(angle + quarter_turn, radius.dtype)).astype(dtype)


def _compute_sine(angle: Array, dtype: Any) -> Array:
    """Return the sine of a small float64 `angle` by its Taylor series.

    XLA's sine is not vectorized on the CPU.
    """
    half_turns = lax.floor(angle / math.pi + 0.5)
    x = (angle - half_turns * math.pi).astype(dtype)
    series = jnp.ones_like(x)
    for power in range(21 if dtype == np.float64 else 13, 1, -2):
        series = 1 - series * (x * x) * (1 / (power * (power - 1)))
    return select_value_by_parity(half_turns.astype(np.int32), x, -x) * series


def _convert_word_to_unit_interval(word: Array, dtype: Any) -> Array:
    mantissa_bits = jnp.finfo(dtype).nmant
    mantissa = (word & (2**mantissa_bits - 1)).astype(np.int32)
    return (mantissa.astype(np.float32) * 2.0**-mantissa_bits).astype(dtype)


def _convert_word_pair_to_unit_interval(high: Array, low: Array) -> Array:
    mantissa = (join_words(low, high) & (2**52 - 1)).astype(np.int64)
    return mantissa.astype(np.float64) * 2.0**-52
