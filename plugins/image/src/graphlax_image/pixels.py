"""Reading pixels from a batch of images, and rounding coordinates as TensorFlow does."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphlax_image.sizes import are_static

ROW_AXIS, COLUMN_AXIS = 1, 2


def gather_slices_in_bounds(x: jax.Array, indices: Any, axis: int) -> jax.Array:
    """Gather from `x` along `axis` like `jnp.take`. `indices` must be in bounds."""
    key = (slice(None),) * axis + (indices,)
    return x.at[key].get(mode="promise_in_bounds", wrap_negative_indices=False)


def gather_pixels(
    x: jax.Array, batch_index: jax.Array, row: jax.Array, column: jax.Array
) -> jax.Array:
    """Return the pixels of `x` at the broadcast coordinates, which are cast to int and clamped."""
    batch_size, height, width, channel_count = x.shape
    batch_index, row, column = (
        jnp.clip(index.astype(np.int32), 0, size - 1)
        for index, size in ((batch_index, batch_size), (row, height), (column, width))
    )
    if not are_static(height, width):  # Merging padded axes would copy the images.
        return x.at[batch_index, row, column].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
    flat_pixels = x.reshape(batch_size * height * width, channel_count)
    return gather_slices_in_bounds(flat_pixels, (batch_index * height + row) * width + column, 0)


def interpolate_values(start: jax.Array, end: jax.Array, fraction: Any) -> jax.Array:
    """Interpolate from `start` to `end`.

    Unlike a weighted sum, this is exact in a constant region, so 255 stays 255 in a cast to uint8.
    """
    return start + (end - start) * fraction
