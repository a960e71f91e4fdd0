"""An array with run-time sizes, stored in a buffer of static capacity."""

from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from graphlax.values import pytree


@pytree
@attrs.frozen
class BoundedArray:
    """The array `data[:sizes[0], :sizes[1], ...]`.

    Attributes:
        data: The buffer. Its elements beyond `sizes` are zero.
        sizes: An integer scalar for each axis, or None for an axis that has no padding.
    """

    data: Any
    sizes: tuple[Any, ...] = attrs.field(converter=tuple[Any, ...])

    def compute_shape(self) -> jax.Array:
        """Return the shape of the array without its padding, as an int32 vector."""
        pairs = zip(self.sizes, self.data.shape, strict=True)
        return jnp.array([capacity if size is None else size for size, capacity in pairs], np.int32)

    def remove_padding(self) -> np.ndarray:
        """Return the array without its padding, in NumPy. `sizes` must be concrete scalars."""
        ends = (None if size is None else int(size) for size in self.sizes)
        return np.asarray(self.data)[tuple(map(slice, ends))]
