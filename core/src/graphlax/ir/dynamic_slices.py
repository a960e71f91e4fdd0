"""Dynamic slices at non-negative start indices, each of which traces to one primitive."""

from collections.abc import Sequence
from typing import Any

from jax import lax


def read_slice(array: Any, starts: Sequence[Any], shape: Sequence[int]) -> Any:
    """Return the slice of the JAX array `array` that has `shape` and begins at `starts`.

    Use it with `Builder.emit_call`. `starts` must not be negative, and XLA clamps them so that the
    slice is in bounds.
    """
    return lax.dynamic_slice(array, starts, shape, allow_negative_indices=False)


def write_slice(array: Any, update: Any, starts: Sequence[Any]) -> Any:
    """Return the JAX array `array` with `update` written at `starts`, as for `read_slice`."""
    return lax.dynamic_update_slice(array, update, starts, allow_negative_indices=False)
