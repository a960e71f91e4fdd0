"""Linear resampling along one axis."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import is_known_at_least
from graphlax_image.pixels import COLUMN_AXIS, ROW_AXIS, gather_slices_in_bounds


@attrs.frozen(eq=False)
class Taps:
    """A sparse linear map along one axis.

    `output[i] = sum(weights[i, t] * input[indices[i, t]] for t in taps if is_used[i, t])`

    A used tap of weight 0 propagates a NaN in the input, as in TensorFlow. If `is_used` is None,
    all taps are used.
    """

    indices: Any
    weights: Any
    is_used: Any = None

    def resample_axis(self, x: jax.Array, axis: int) -> jax.Array:
        """Resample `x` along `axis`, in one pass per tap.

        On the CPU this is faster than a fused sum, and much faster than a dense matmul.
        """

        def add_tap(total: jax.Array, tap: tuple[Any, ...]) -> tuple[jax.Array, None]:
            indices, *factors = tap
            term = _apply_weights(gather_slices_in_bounds(x, indices, axis), axis, *factors)
            return total + term, None

        return self._accumulate_taps(add_tap, x, axis, self.indices.shape[0])

    def scatter_gradient(self, grads: jax.Array, axis: int, input_size: int) -> jax.Array:
        """Apply the transpose of `resample_axis`, for taps that are computed at run time."""

        def add_tap(total: jax.Array, tap: tuple[Any, ...]) -> tuple[jax.Array, None]:
            indices, *factors = tap
            term, key = _apply_weights(grads, axis, *factors), (*[slice(None)] * axis, indices)
            return total.at[key].add(term, wrap_negative_indices=False), None

        return self._accumulate_taps(add_tap, grads, axis, input_size)

    def _accumulate_taps(
        self, add_tap: Callable[..., Any], x: jax.Array, axis: int, size: int
    ) -> jax.Array:
        """Scan `add_tap` over the taps, from zeros like `x` that have `size` along `axis`."""
        shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
        is_used = None if self.is_used is None else self.is_used.T
        taps = self.indices.T.astype(np.int32), self.weights.T.astype(x.dtype), is_used
        return lax.scan(add_tap, jnp.zeros(shape, x.dtype), taps)[0]

    def build_transpose(self, input_size: int) -> "Taps":
        """Return the taps of the gradient, which avoids a scatter. Requires NumPy arrays."""
        outputs, taps = np.nonzero(
            np.ones_like(self.indices) if self.is_used is None else self.is_used
        )
        order = np.argsort(self.indices[outputs, taps], kind="stable")
        outputs, taps = outputs[order], taps[order]
        inputs = self.indices[outputs, taps].astype(np.int32)
        slots = np.arange(len(inputs)) - np.searchsorted(inputs, inputs)
        shape = input_size, slots.max(initial=0) + 1
        indices, weights = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        indices[inputs, slots] = outputs
        weights[inputs, slots] = self.weights[outputs, taps]
        return Taps(
            indices,
            weights,
            np.arange(shape[1]) < np.bincount(inputs, minlength=input_size)[:, None],
        )


def _apply_weights(x: jax.Array, axis: int, weights: jax.Array, is_used: Any) -> jax.Array:
    term = x * lax.broadcast_in_dim(weights, x.shape, [axis])
    if is_used is None:
        return term
    return jnp.where(lax.broadcast_in_dim(is_used, x.shape, [axis]), term, 0)


def compute_resampling_gradient(
    grads: jax.Array, taps: Sequence[Taps], input_size: Sequence[int]
) -> jax.Array:
    """Apply the transpose of `resample_images` with the row and column `taps` to `grads`."""
    if all(isinstance(axis_taps.indices, np.ndarray) for axis_taps in taps):
        return resample_images(grads, *map(Taps.build_transpose, taps, input_size))
    for axis, axis_taps, size in zip((ROW_AXIS, COLUMN_AXIS), taps, input_size, strict=True):
        grads = axis_taps.scatter_gradient(grads, axis, size)
    return grads


def resample_images(x: jax.Array, rows: Taps, columns: Taps) -> jax.Array:
    """Resample both axes of `x`. The slower column pass runs when there are fewer rows."""
    if not is_known_at_least(rows.indices.shape[0], x.shape[ROW_AXIS]):
        return columns.resample_axis(rows.resample_axis(x, ROW_AXIS), COLUMN_AXIS)
    return rows.resample_axis(columns.resample_axis(x, COLUMN_AXIS), ROW_AXIS)
