"""Philox-4x32-10 (Salmon et al., 2011), the generator behind all of TensorFlow's CPU samplers.

Everything here is elementwise: each output computes its own block and selects one word. That
repeats work, but XLA vectorizes it, which it does not do for four interleaved words.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

ROUND_COUNT = 10
WORDS_PER_BLOCK = 4
MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
KEY_INCREMENTS = 0x9E3779B9, 0xBB67AE85
WORD_BITS = np.uint64(32)
WORD_MASK = np.uint64(0xFFFFFFFF)

Position = Array | np.uint64


class Stream(NamedTuple):
    """An unbounded sequence of blocks of four 32-bit words, or an array of such sequences.

    The fields are uint64: the two halves of the counter, and the key. Positions are uint64 too.
    """

    low: Array
    high: Array
    key: Array

    def skip_blocks(self, block_count: Position) -> Self:
        low = self.low + block_count
        # TensorFlow takes the carry from the upper word alone, so a short negative skip rewinds.
        carry = _get_upper_word(low) < _get_upper_word(self.low)
        return self._replace(low=low, high=self.high + carry.astype(np.uint64))

    def read_block(self, position: Position) -> tuple[Array, ...]:
        words: tuple[Array, ...] = _encrypt_counter(*self.skip_blocks(position))
        return words

    def read_word_pair(self, position: Position) -> tuple[Array, Array]:
        """Return words `2 * position` and `2 * position + 1`."""
        a, b, c, d = self.read_block(position >> 1)
        return select_value_by_parity(position, a, c), select_value_by_parity(position, b, d)

    def read_word(self, position: Position) -> Array:
        return select_value_by_parity(position, *self.read_word_pair(position >> 1))


def count_blocks(word_count: int) -> int:
    """Return the number of blocks that `word_count` consecutive words occupy."""
    return (word_count + WORDS_PER_BLOCK - 1) // WORDS_PER_BLOCK


def select_value_by_parity(position: Position, if_even: Array, if_odd: Array) -> Array:
    return lax.select(position & 1 == 0, if_even, if_odd)


def join_words(low: Array, high: Array) -> Array:
    """Return the uint64 with the 32-bit halves `low` and `high`."""
    return low.astype(np.uint64) | high.astype(np.uint64) << WORD_BITS


def prevent_recomputation(x: Array) -> Array:
    """Return `x` through a reduction, which XLA does not duplicate into each consumer's fusion.

    Without it, the Philox rounds of a repeatedly split seed are compiled five times.
    `lax.optimization_barrier` does not prevent that in JAX 0.10.
    """
    is_first = lax.broadcasted_iota(np.int32, (2, *x.shape), 0) == 0
    return lax.reduce_sum(jnp.where(is_first, x, np.zeros((), x.dtype)), [0])


@jax.jit(inline=True)
def _encrypt_counter(low: Array, high: Array, key: Array) -> tuple[Array, ...]:
    """Return the four words of the block for the counter (`low`, `high`) and `key`.

    Words stay in the low halves of uint64s, so no round converts between widths.
    """
    a, b, c, d = low, _get_upper_word(low), high, _get_upper_word(high)
    keys = key, _get_upper_word(key)
    for index in range(ROUND_COUNT):
        first, second = (
            lax.add(word, np.uint64(increment * index))
            for word, increment in zip(keys, KEY_INCREMENTS, strict=True)
        )
        left, right = (
            lax.mul(lax.bitwise_and(word, WORD_MASK), multiplier)
            for word, multiplier in zip((a, c), MULTIPLIERS, strict=True)
        )
        a, b, c, d = _mix_words(right, b, first), right, _mix_words(left, d, second), left
    return tuple(lax.convert_element_type(word, np.uint32) for word in (a, b, c, d))


def _get_upper_word(x: Array) -> Array:
    return lax.shift_right_logical(x, WORD_BITS)


def _mix_words(product: Array, word: Array, key: Array) -> Array:
    return lax.bitwise_xor(lax.bitwise_xor(_get_upper_word(product), word), key)
