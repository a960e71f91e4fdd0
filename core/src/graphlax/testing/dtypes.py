"""Groups of dtypes to test over, and seeded arrays to test with."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from graphlax.host_values import convert_to_string_array


def _make_dtypes(*types: Any) -> tuple[np.dtype[Any], ...]:
    return tuple(map(np.dtype, types))


FLOATS = _make_dtypes(np.float16, jnp.bfloat16, np.float32, np.float64)
COMPLEX = _make_dtypes(np.complex64, np.complex128)
SIGNED = _make_dtypes(np.int8, np.int16, np.int32, np.int64)
UNSIGNED = _make_dtypes(np.uint8, np.uint16, np.uint32, np.uint64)
INTEGERS = SIGNED + UNSIGNED
INEXACT = FLOATS + COMPLEX
REALS = FLOATS + INTEGERS
NUMBERS = REALS + COMPLEX
ALL = NUMBERS + _make_dtypes(np.bool_)


def make_strings(value: Any) -> np.ndarray:
    """Return a string tensor for `bytes`, `str` or nested lists of them."""
    return convert_to_string_array(value, "value")


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    """Return standard normal float32 samples, determined by `shape` and `seed`."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), np.float32)


def uniform(low: float, high: float, *shape: int, seed: int = 0) -> np.ndarray:
    """Return uniform float32 samples in [low, high)."""
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(low, high, shape), np.float32)


def integers(low: int, high: int, *shape: int, seed: int = 0) -> np.ndarray:
    """Return uniform int32 samples in [low, high)."""
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape), np.int32)


def cast_sample(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Cast `array` to valid test data of `dtype`. Complex results get an imaginary part."""
    if dtype.kind == "c" and array.dtype.kind != "c":
        array = array + 0.5j * np.roll(np.nan_to_num(array, posinf=0, neginf=0), 1)
    elif dtype.kind in "iub":
        array = np.nan_to_num(array.real, posinf=100, neginf=-100)
        array = np.abs(array) if dtype.kind == "u" else array
        array = array > 0 if dtype.kind == "b" else array
    return np.asarray(array).astype(dtype)
