"""Data formats: the position of the channel axis, and per-axis attributes."""

import itertools
from collections.abc import Sequence
from typing import Any, Self

import attrs
import jax
import jax.numpy as jnp

from graphlax import UnsupportedOpError, XlaOpKernelContext
from graphlax_nn.validation import check_argument
from graphlax_nn.windows import Padding

CHANNELS_FIRST = ("NCHW", "NCDHW", "CHANNELS_FIRST")


@attrs.frozen
class Layout:
    """An op's data format. Kernels compute channels-last, and XLA absorbs the transposes."""

    rank: int
    is_channels_first: bool

    @classmethod
    def from_node(cls, ctx: XlaOpKernelContext, rank: int | None = None) -> Self:
        """Return the node's layout. `rank` defaults to 5 if the op name contains "3D", else 4."""
        name = ctx.attr("data_format") if ctx.has_attr("data_format") else "NHWC"
        if name == "NCHW_VECT_C":
            raise UnsupportedOpError(
                "data_format must be a channels-first or channels-last format such as 'NCHW' or "
                f"'NHWC', got {name!r}"
            )
        return cls(rank or (5 if "3D" in ctx.op else 4), name in CHANNELS_FIRST)

    def read_input(self, ctx: XlaOpKernelContext, name: str) -> jax.Array:
        return self.move_channels_last(ctx.input(name, rank=self.rank))

    def move_channels_last(self, x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, 1, -1) if self.is_channels_first else x

    def restore_data_format(self, x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, -1, 1) if self.is_channels_first else x

    def reorder_axis_values(self, values: Sequence[Any], name: str) -> tuple[Any, ...]:
        """Return the per-axis `values` in channels-last order. `name` is used in errors."""
        check_argument(
            len(values) == self.rank, f"{name} must have length {self.rank}, got {list(values)}"
        )
        return (values[0], *values[2:], values[1]) if self.is_channels_first else tuple(values)

    def get_spatial_values(
        self, values: Sequence[Any], name: str, neutral: Any = 1
    ) -> tuple[Any, ...]:
        batch, *spatial, depth = self.reorder_axis_values(values, name)
        check_argument(
            batch == depth == neutral,
            f"{name} must be {neutral} in the batch and depth dimensions, got {batch} and {depth}",
        )
        return tuple(spatial)

    def read_padding(self, ctx: XlaOpKernelContext) -> Padding:
        if ctx.attr("padding") != "EXPLICIT":
            return ctx.attr("padding")
        paddings = ctx.attr("explicit_paddings")
        check_argument(
            min(paddings, default=0) >= 0,
            f"explicit_paddings must be non-negative, got {list(paddings)}",
        )
        return self.get_spatial_values(
            list(itertools.zip_longest(paddings[::2], paddings[1::2])), "explicit_paddings", (0, 0)
        )
