"""Generates the inputs that the user does not pass."""

import math

import jax.numpy as jnp
import numpy as np

import graphlax
from graphlax.cli.arrays import Dimensions
from graphlax.cli.console import CommandError, format_flag
from graphlax.extend import TensorSpec

# The sizes to try for every dynamic dimension. Some models run only with a batch size of 1.
DYNAMIC_DIMENSION_SIZES = (3, 1)
WORDS = ("the", "a", "of", "is", "not", "good", "Model", "café", "42", "end.")
WORDS_PER_TEXT = 5


def generate_input(
    spec: TensorSpec, shape: Dimensions | None, dynamic_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a random array for `spec`, of `shape` if that is not None.

    Integers are small enough to be ids and lengths. Bools, such as `training`, are false. Strings
    are plain text.
    """
    dimensions = require_known_rank(spec) if shape is None else shape
    sizes = tuple(size if isinstance(size, int) else dynamic_size for size in dimensions)
    if spec.dtype is graphlax.Opaque.STRING:
        texts = (" ".join(rng.choice(WORDS, WORDS_PER_TEXT)) for _ in range(math.prod(sizes)))
        return graphlax.make_string_array(map(str.encode, texts), sizes)
    assert isinstance(spec.dtype, np.dtype)
    if jnp.issubdtype(spec.dtype, jnp.inexact):
        return np.asarray(rng.standard_normal(sizes)).astype(spec.dtype)
    if jnp.issubdtype(spec.dtype, jnp.integer):
        return np.asarray(rng.integers(dynamic_size // 2, dynamic_size, sizes), spec.dtype)
    return np.zeros(sizes, spec.dtype)


def require_known_rank(spec: TensorSpec) -> tuple[int | None, ...]:
    """Return the shape of `spec`, or raise if its rank is unknown."""
    if spec.shape is None:
        raise CommandError(
            f"input {spec.name!r} must have a known rank, got {spec.type}: "
            "pass a value with --input, or a shape such as "
            f"{format_flag('shape', spec.name, '8,10')} (for a scalar, "
            f"{format_flag('shape', spec.name, '')})"
        )
    return spec.shape
