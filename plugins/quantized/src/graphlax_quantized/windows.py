"""The geometry of a window that slides along one axis."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from graphlax import InvalidArgumentError, XlaOpKernelContext


class Window(NamedTuple):
    """`size` taps along `axis`, which has `length` elements, at `output_length` positions."""

    axis: int
    length: int
    size: int
    stride: int
    output_length: int
    # Negative if the first window starts inside the input.
    pad_before: int = 0

    @classmethod
    def from_padding(cls, axis: int, length: int, size: int, stride: int, padding: str) -> Self:
        """Return the window of TensorFlow's float ops, for `padding` "SAME" or "VALID"."""
        if padding == "SAME":
            window = cls(axis, length, size, stride, (length + stride - 1) // stride)
            return window._replace(pad_before=max_dim(window.total_padding, 0) // 2)
        if length - size <= -2 * stride:  # TensorFlow's division rounds toward zero.
            raise InvalidArgumentError(
                f"a window of size {size} with stride {stride} gives a negative output size in "
                f"axis {axis}, which has size {length}"
            )
        return cls(axis, length, size, stride, max_dim((length - size) // stride + 1, 0))

    @property
    def total_padding(self) -> int:
        """The extent of all windows minus `length`."""
        return (self.output_length - 1) * self.stride + self.size - self.length

    def extract_taps(self, x: Array, fill_value: Any) -> list[Array]:
        """Return, for each tap, the elements of `x` that it reads, with `fill_value` outside."""
        extent = max_dim((self.output_length - 1) * self.stride + 1, 0)
        pad_after = extent + self.size - 1 - self.length - self.pad_before
        amounts = [(0, 0, 0)] * x.ndim
        amounts[self.axis] = self.pad_before, pad_after, 0
        padded = lax.pad(x, jnp.asarray(fill_value, x.dtype), amounts)
        return [
            lax.slice_in_dim(padded, tap, tap + extent, self.stride, self.axis)
            for tap in range(self.size)
        ]


def read_window_attribute(ctx: XlaOpKernelContext, name: str) -> tuple[int, ...]:
    """Return the attribute `name`, which has a size or a stride for each axis of NHWC."""
    values = tuple(ctx.attr(name))
    if len(values) != 4 or min(values) < 1 or values[0] != 1:
        raise InvalidArgumentError(
            f"{name} must have 4 positive elements, of which the first is 1, got {list(values)}"
        )
    return values
