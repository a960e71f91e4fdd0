"""XLA's counter-based generators of random bits."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from graphlax import InvalidArgumentError, UnsupportedOpError

# The default algorithm depends on the backend. The CPU's default is the reference.
ALGORITHMS = {
    "DEFAULT": lax.RandomAlgorithm.RNG_PHILOX,
    "THREE_FRY": lax.RandomAlgorithm.RNG_THREE_FRY,
    "PHILOX": lax.RandomAlgorithm.RNG_PHILOX,
}


def generate_random_bits(
    algorithm: str, state: jax.Array, shape: Sequence[int], dtype: Any
) -> tuple[jax.Array, jax.Array]:
    """Return the next state, and random bits of `shape` and `dtype`."""
    if state.ndim != 1 or state.size < 2:
        raise InvalidArgumentError(
            "initial_state must be a vector that contains a key and a counter, "
            f"got shape {list(state.shape)}"
        )
    if state.size > 2:
        raise UnsupportedOpError(
            f"initial_state must have exactly 2 elements in JAX, got shape {list(state.shape)}"
        )
    unsigned = np.dtype(f"u{np.dtype(dtype).itemsize}")

    @sequential_vmap  # JAX's batching rule draws a whole batch from the first state.
    def generate_bits(state: jax.Array) -> tuple[jax.Array, jax.Array]:
        return lax.rng_bit_generator(state, tuple(shape), unsigned, ALGORITHMS[algorithm])

    state, bits = generate_bits(state)
    return state, lax.bitcast_convert_type(bits, dtype)
