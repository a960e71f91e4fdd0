"""The geometry of a window that slides over the spatial axes of a channels-last array."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from graphlax import is_known_equal, specialize_size
from graphlax_nn.arrays import Shape, are_static, is_known_empty
from graphlax_nn.validation import check_argument

# "SAME", "VALID", or the (before, after) padding of each spatial axis.
Padding = str | tuple[tuple[int, int], ...]


class Axis(NamedTuple):
    """The geometry of a window of `size` taps along one input axis of `length` elements."""

    length: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    pad_before: int = 0
    pad_after: int = 0

    @property
    def dilated_size(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def max_offset(self) -> int:
        """The largest start offset of the window. It is negative if the window does not fit."""
        return self.pad_before + self.length + self.pad_after - self.dilated_size

    @property
    def output_length(self) -> int:
        return max_dim(self.max_offset // self.stride + 1, 0)

    @property
    def tap_extent(self) -> int:
        """The length of the input range that one tap reads over all output positions."""
        return max_dim((self.output_length - 1) * self.stride + 1, 0)

    @property
    def has_static_padding(self) -> bool:
        """Whether the padding of this axis, and that of its transpose, is static."""
        return are_static((self.pad_before, self.pad_after)) and (
            self.stride == 1 or are_static([self.length])
        )

    def trim_to_last_window(self) -> "Axis":
        """Set `pad_after`, which may become negative, so that the last window ends with it."""
        extent = (self.output_length - 1) * self.stride + self.dilated_size
        return self._replace(pad_after=max_dim(extent, 0) - self.pad_before - self.length)

    def apply_same_padding(self) -> "Axis":
        last_start = (self.length - 1) // self.stride * self.stride
        total_padding = last_start + self.dilated_size - self.length
        if self.size == 1:
            total_padding = 0
        # An empty filter needs negative padding to keep the output length.
        elif self.size > 0 and self.dilated_size < self.stride:
            total_padding = max_dim(total_padding, 0)
        return self._replace(
            pad_before=total_padding // 2, pad_after=total_padding - total_padding // 2
        )

    def round_size_to_stride_multiple(self) -> "Axis":
        """Round `size` up to a multiple of `stride`, keeping the output length."""
        extra = -self.size % self.stride
        return self._replace(
            size=self.size + extra, pad_after=self.pad_after + extra * self.dilation
        )

    def build_transpose(self) -> "Axis":
        """Return the axis that maps the output, dilated by `stride`, back to the input."""
        before = self.dilated_size - 1 - self.pad_before
        after = self.pad_before + self.length - self.tap_extent
        return Axis(self.tap_extent, self.size, 1, self.dilation, before, after)

    def swap_taps_and_outputs(self) -> "Axis":
        """Return the axis of the filter gradient, in which taps and output positions swap roles."""
        after = self.trim_to_last_window().pad_after
        return Axis(
            self.length, self.output_length, self.dilation, self.stride, self.pad_before, after
        )


@attrs.frozen(init=False)
class Window:
    axes: tuple[Axis, ...]

    def __init__(self, axes: Iterable[Axis]) -> None:
        object.__setattr__(self, "axes", tuple(axes))

    @classmethod
    def from_shape(
        cls, shape: Shape, sizes: Shape, strides: Shape, padding: Padding, dilations: Shape = ()
    ) -> Self:
        """Return a window over an input of `shape`. The other arguments cover spatial axes only."""
        sizes, strides = tuple(map(specialize_size, sizes)), tuple(map(specialize_size, strides))
        dilations = dilations or (1,) * len(sizes)
        check_argument(min(strides) > 0, f"strides must be positive, got {list(strides)}")
        check_argument(min(dilations) > 0, f"dilations must be positive, got {list(dilations)}")
        axes = list(map(Axis, shape[1:-1], sizes, strides, dilations))
        if padding == "SAME":
            axes = [axis.apply_same_padding() for axis in axes]
        elif not isinstance(padding, str):
            axes = [
                axis._replace(pad_before=before, pad_after=after)
                for axis, (before, after) in zip(axes, padding, strict=True)
            ]
        for index, axis in enumerate(axes):
            check_argument(
                # TensorFlow's division rounds toward zero.
                padding == "SAME" or axis.max_offset > -2 * axis.stride,
                f"the window (filter or ksize) has dilated size {axis.dilated_size} in spatial "
                f"axis {index}, which gives a negative output size for input size {axis.length}, "
                f"strides={list(strides)} and padding={padding!r}",
            )
        return cls(axes)

    @property
    def input_lengths(self) -> Shape:
        return tuple(axis.length for axis in self.axes)

    @property
    def sizes(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    @property
    def strides(self) -> Shape:
        return tuple(axis.stride for axis in self.axes)

    @property
    def dilations(self) -> Shape:
        return tuple(axis.dilation for axis in self.axes)

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        return tuple((axis.pad_before, axis.pad_after) for axis in self.axes)

    @property
    def output_lengths(self) -> Shape:
        return tuple(axis.output_length for axis in self.axes)

    @property
    def tap_count(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_tiling(self) -> bool:
        """Whether each window starts exactly where the previous one ends."""
        return all(axis.size == axis.dilated_size == axis.stride for axis in self.axes)

    @property
    def is_stride_aligned(self) -> bool:
        return all(
            axis.size == axis.dilated_size and axis.size % axis.stride == 0 for axis in self.axes
        )

    def get_input_shape(self, y: jax.Array) -> Shape:
        return (y.shape[0], *self.input_lengths, y.shape[-1])

    def get_output_shape(self, x: jax.Array) -> Shape:
        return (x.shape[0], *self.output_lengths, x.shape[-1])

    def get_tiled_shape(self, x: jax.Array) -> Shape:
        """Return the shape of `x` with each spatial axis split into (tile, offset in tile)."""
        spatial = itertools.chain(*zip(self.output_lengths, self.sizes, strict=True))
        return (x.shape[0], *spatial, x.shape[-1])

    def pad_input(self, x: jax.Array, fill: Any = 0) -> jax.Array:
        return pad_spatial_axes(x, fill, [(*ends, 0) for ends in self.padding])

    def extract_taps(self, x: jax.Array, fill: Any = 0) -> list[jax.Array]:
        """Return the strided slice of `x` that each tap reads, in row-major tap order."""
        if is_known_empty(self.output_lengths):
            return [lax.full(self.get_output_shape(x), fill, x.dtype)] * self.tap_count
        x = self.pad_input(x, fill)
        if self.tap_count > 1:
            # Without the barrier, XLA recomputes the padding and the producer of `x` for every tap.
            x = lax.optimization_barrier(x)
        return self.slice_taps(x)

    def slice_taps(self, x: jax.Array) -> list[jax.Array]:
        """Return `extract_taps` of an `x` that is already padded, for a nonempty output."""
        taps = []
        for starts in itertools.product(*(range(0, a.dilated_size, a.dilation) for a in self.axes)):
            ends = (start + axis.tap_extent for start, axis in zip(starts, self.axes, strict=True))
            limits = (x.shape[0], *ends, x.shape[-1])
            taps.append(lax.slice(x, (0, *starts, 0), limits, (1, *self.strides, 1)))
        return taps

    def split_into_row_bands(self, x: jax.Array, count: int) -> tuple["Window", jax.Array]:
        """Split each image into `count` overlapping images, with equal shares of the output rows.

        Return the window over them, and them as one batch.
        """
        rows, *other_axes = self.axes
        step = rows.output_length // count * rows.stride
        length = step - rows.stride + rows.dilated_size
        padded = Window([rows, *(Axis(axis.length) for axis in other_axes)]).pad_input(x)
        bands = jnp.stack([padded[:, i * step : i * step + length] for i in range(count)], 1)
        band_rows = rows._replace(length=length, pad_before=0, pad_after=0)
        return Window([band_rows, *other_axes]), lax.collapse(bands, 0, 2)

    def slice_first_elements(self, x: jax.Array) -> jax.Array:
        """Return the element of `x` at each window's start, clamped to the first row and column."""
        if is_known_empty(self.output_lengths):
            return lax.full(self.get_output_shape(x), 0, x.dtype)
        for index, axis in enumerate(self.axes, start=1):
            edge_shape = (*x.shape[:index], axis.pad_before, *x.shape[index + 1 :])
            edge = jnp.broadcast_to(lax.slice_in_dim(x, 0, 1, axis=index), edge_shape)
            x = lax.slice_in_dim(
                lax.concatenate([edge, x], index), 0, axis.tap_extent, axis.stride, index
            )
        return x

    def extract_patches(self, x: jax.Array) -> jax.Array:
        """Return the windows of `x`, with shape `[batch, *output_lengths, tap_count * depth]`."""
        if self.tap_count == 1 or not self.is_tiling:
            return lax.concatenate(self.extract_taps(x), x.ndim - 1)
        channel_axis = 2 * len(self.axes) + 1
        covered = self.pad_input(x)[
            :, *(slice(axis.output_length * axis.size) for axis in self.axes)
        ]
        permutation = (0, *range(1, channel_axis, 2), *range(2, channel_axis, 2), channel_axis)
        shape = (x.shape[0], *self.output_lengths, self.tap_count * x.shape[-1])
        return lax.reshape(covered.reshape(self.get_tiled_shape(x)), shape, permutation)

    def round_size_to_stride_multiple(self) -> "Window":
        return Window(axis.round_size_to_stride_multiple() for axis in self.axes)

    def build_transpose(self) -> "Window":
        """Return the window, with reversed taps, that maps `dilate_output(y)` back to the input."""
        return Window(axis.build_transpose() for axis in self.axes)

    def dilate_output(self, y: jax.Array, fill: Any = 0) -> jax.Array:
        return pad_spatial_axes(y, fill, [(0, 0, stride - 1) for stride in self.strides])

    def gather_covering_windows(self, y: jax.Array, fill: Any = 0) -> list[jax.Array]:
        """Return input-shaped arrays that together contain `y` of every window over each pixel."""
        if not self.is_stride_aligned:
            return self.build_transpose().extract_taps(self.dilate_output(y, fill), fill)
        blocks, inner = self.split_input_into_blocks()
        return [
            blocks.repeat_values_over_tiles(tap)
            for tap in inner.build_transpose().extract_taps(y, fill)
        ]

    def split_input_into_blocks(self) -> tuple["Window", "Window"]:
        """Return a tiling into stride-sized blocks, and this window in units of those blocks."""
        blocks, inner = [], []
        for length, size, stride, _, before, after in self.axes:
            extent = before + length + after
            block_count = (extent + stride - 1) // stride
            block_padding = block_count * stride - before - length
            blocks.append(Axis(length, stride, stride, 1, before, block_padding))
            # No window overlaps an incomplete last block.
            inner.append(
                Axis(block_count, size // stride, pad_after=extent // stride - block_count)
            )
        return Window(blocks), Window(inner)

    def repeat_values_over_tiles(self, y: jax.Array) -> jax.Array:
        """Repeat each element of `y` over its tile. The tiles must cover the whole input."""
        shape = self.get_tiled_shape(y)
        return self._merge_tiles(lax.broadcast_in_dim(y, shape, (0, *range(1, len(shape), 2))))

    def tile_pattern(self, pattern: jax.Array, reference: jax.Array) -> jax.Array:
        """Copy `pattern`, zero-padded, into each tile. The tiles must cover all of `reference`."""
        sizes = zip((*self.sizes, reference.shape[-1]), pattern.shape, strict=True)
        pattern = jnp.pad(pattern, [(0, tile_size - size) for tile_size, size in sizes])
        shape = self.get_tiled_shape(reference)
        pattern_axes = (*range(2, len(shape), 2), len(shape) - 1)
        return self._merge_tiles(lax.broadcast_in_dim(pattern, shape, pattern_axes))

    def _merge_tiles(self, tiled: jax.Array) -> jax.Array:
        lengths = (axis.output_length * axis.size for axis in self.axes)
        padded = tiled.reshape(tiled.shape[0], *lengths, tiled.shape[-1])
        return pad_spatial_axes(
            padded, 0, [(-axis.pad_before, -axis.pad_after, 0) for axis in self.axes]
        )

    def split_window_by_axis(self) -> list["Window"]:
        """Return one single-axis window per axis, last axis first, that compose to this window."""
        input_axes, output_axes = (
            list(map(Axis, self.input_lengths)),
            list(map(Axis, self.output_lengths)),
        )
        return [
            Window([*input_axes[:i], self.axes[i], *output_axes[i + 1 :]])
            for i in reversed(range(len(self.axes)))
            if not is_known_equal(self.axes[i], input_axes[i])
        ]

    def reduce_windows(self, x: jax.Array, identity: np.ndarray, reducer: Any) -> jax.Array:
        sizes = 1, *self.sizes, 1
        strides = 1, *self.strides, 1
        padding = self.padding
        return lax.reduce_window(x, identity, reducer, sizes, strides, [(0, 0), *padding, (0, 0)])


def pad_spatial_axes(x: jax.Array, fill: Any, amounts: list[tuple[int, int, int]]) -> jax.Array:
    if all(is_known_equal(amount, (0, 0, 0)) for amount in amounts):
        return x
    return lax.pad(x, np.array(fill, x.dtype), [(0, 0, 0), *amounts, (0, 0, 0)])
