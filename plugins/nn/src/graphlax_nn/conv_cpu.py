"""CPU lowerings of convolutions. XLA's is fast only for large, dense float32 convolutions."""

import itertools
import math
from collections.abc import Callable

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import relaxed_numerics, specialize_size
from graphlax_nn.arrays import (
    apply_transpose,
    are_static,
    broadcast_vector_along_axis,
    collapse_pixel_axes,
    has_float_dtype,
    sum_arrays,
)
from graphlax_nn.conv_xla import Convolution, compute_xla_convolution
from graphlax_nn.windows import Axis, Window

# Limits on the size of unrolled code. The dense limit is lower, since XLA's dense convolution is a
# good alternative.
MAX_DENSE_TERMS = 32
MAX_GROUPED_TERMS = 128
MAX_PATCH_TAPS = 49
# XLA's filter gradient is slow with a stride, or with at most this many input channels.
MAX_SHALLOW_DEPTH = 4
# The patches of all layers may be live together, so larger ones would cause page faults.
MAX_PATCH_ELEMENTS = 2**20
# Up to this many output pixels, XLA spends more time repacking the filter than multiplying.
MAX_MATMUL_OUTPUT_PIXELS = 256
# With this many input channels per output channel, copying the patches dominates XLA's time.
MIN_NARROWING_FACTOR = 4
MAX_PRODUCTS_PER_CHANNEL = 3
# A longer chain of dependent multiply-adds would be bound by their latency.
MAX_CHAIN_LENGTH = 9
# XLA's filter gradient reads the batch axis with vector code only in multiples of this size.
BATCH_VECTOR_SIZE = 8
# More images of zeros, relative to the real ones, would take more time than vector code saves.
MAX_PADDING_RATIO = 0.15


class CpuConvolution(Convolution):
    """A convolution lowered to a matmul, unrolled multiply-adds or XLA's convolution, by shape."""

    def compute_output(self, x: jax.Array, w: jax.Array) -> jax.Array:
        if self.should_use_matmul(x):
            return self.multiply_patches(self.window.extract_patches(x), w)
        if self.is_narrowing and self.has_small_products:
            return self.sum_shifted_products(x, w)
        if self.group_count == 1:
            is_shallow = (
                self.term_count <= MAX_DENSE_TERMS and self.output_depth >= self.input_depth
            )
            return (
                self.compute_unrolled_output(x, w) if is_shallow else super().compute_output(x, w)
            )
        if self.term_count <= MAX_GROUPED_TERMS:
            return self.compute_unrolled_output(x, w)
        return self.map_method_over_groups(CpuConvolution.compute_output, x, w)

    def compute_input_gradient(self, w: jax.Array, g: jax.Array) -> jax.Array:
        if self.should_use_matmul(g) and has_float_dtype(g):
            return apply_transpose(
                lambda x: self.multiply_patches(self.window.extract_patches(x), w),
                self.input_shape,
                g,
            )
        is_depthwise = self.input_depth == self.output_depth == self.group_count
        is_unrolled = is_depthwise and self.term_count <= MAX_GROUPED_TERMS
        is_strided = max(self.window.strides) > 1
        if is_unrolled and is_strided and max(self.window.dilations) == 1:
            return self.compute_depthwise_input_gradient(w, g)
        if self.group_count > 1 or g.dtype != np.float32 or not is_strided:
            return self.build_transpose().compute_output(
                self.window.dilate_output(g), self.transpose_filter(w)
            )
        if self.window.is_stride_aligned:
            return self.compute_blocked_input_gradient(w, g)
        return self.compute_dense_input_gradient(w, g)

    def compute_filter_gradient(self, x: jax.Array, g: jax.Array) -> jax.Array:
        if self.should_use_matmul(x):
            return self.compute_patch_filter_gradient(x, g)
        if self.group_count == 1:
            return self.compute_dense_filter_gradient(x, g)
        if self.term_count <= MAX_GROUPED_TERMS:
            return self.compute_unrolled_filter_gradient(x, g)
        return self.map_method_over_groups(CpuConvolution.compute_filter_gradient, x, g)

    @property
    def term_count(self) -> int:
        """The number of products summed into one output element."""
        return math.prod(self.filter_shape[:-1])

    @property
    def group_depths(self) -> tuple[int, int]:
        """The numbers of input and of output channels in one group."""
        return self.input_depth // self.group_count, self.output_depth // self.group_count

    @property
    def has_small_patches(self) -> bool:
        """Whether the input is strided or shallow, and its patches are cheap to store."""
        size = math.prod(self.output_shape[:-1]) * self.term_count
        return (
            isinstance(size, int)
            and size <= MAX_PATCH_ELEMENTS
            and self.window.tap_count <= MAX_PATCH_TAPS
            and (max(self.window.strides) > 1 or self.input_depth <= MAX_SHALLOW_DEPTH)
        )

    @property
    def is_narrowing(self) -> bool:
        """Whether this is dense, has stride 1, and has far fewer output than input channels."""
        is_plain = self.group_count == max(self.window.strides) == 1
        return is_plain and MIN_NARROWING_FACTOR * self.output_depth <= self.input_depth

    @property
    def has_small_products(self) -> bool:
        """Whether the products of an input pixel with all taps are cheap to store."""
        tap_count, max_size = self.window.tap_count, MAX_PRODUCTS_PER_CHANNEL * self.input_depth
        return tap_count <= MAX_PATCH_TAPS and tap_count * self.output_depth <= max_size

    def should_use_matmul(self, operand: jax.Array) -> bool:
        """Return whether to lower to a matmul of the input patches and the filter."""
        if self.group_count > 1:
            return False
        if self.is_single_matmul:
            return True
        pixel_count = math.prod(self.output_shape[:-1])
        has_few_pixels = isinstance(pixel_count, int) and pixel_count <= min(
            MAX_MATMUL_OUTPUT_PIXELS, self.output_depth
        )
        is_slow_in_xla = has_few_pixels or operand.dtype != np.float32
        return is_slow_in_xla and self.window.tap_count <= MAX_PATCH_TAPS

    def multiply_patches(self, patches: jax.Array, w: jax.Array) -> jax.Array:
        """Multiply `patches` by `w` in 2-D. At a higher rank, XLA's gradient copies an operand."""
        rows, w = collapse_pixel_axes(patches), w.reshape(self.term_count, self.output_depth)
        return lax.dot_general(rows, w, (((rows.ndim - 1,), (0,)), ((), ()))).reshape(
            self.output_shape
        )

    def sum_shifted_products(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """Multiply each input pixel by all taps in one matmul, and then sum over each window."""
        padded, depth = self.window.pad_input(x), self.output_depth
        columns = lax.collapse(jnp.moveaxis(w, -2, 0), 1)
        products = jnp.matmul(collapse_pixel_axes(padded), columns)
        taps = self.window.slice_taps(products.reshape(*padded.shape[:-1], columns.shape[1]))
        return sum_arrays(tap[..., i * depth : (i + 1) * depth] for i, tap in enumerate(taps))

    def compute_patch_filter_gradient(self, x: jax.Array, g: jax.Array) -> jax.Array:
        """Return the filter gradient of `multiply_patches`."""
        patches, g = collapse_pixel_axes(self.window.extract_patches(x)), collapse_pixel_axes(g)
        dimensions = (tuple(range(g.ndim - 1)),) * 2, ((), ())
        if MIN_NARROWING_FACTOR * self.output_depth > self.term_count:
            return lax.dot_general(patches, g, dimensions).reshape(self.filter_shape)
        # XLA transposes the first operand with scalar code. The barrier keeps this order.
        transposed = lax.optimization_barrier(lax.dot_general(g, patches, dimensions))
        return transposed.T.reshape(self.filter_shape)

    def extract_input_factors(self, x: jax.Array) -> list[jax.Array]:
        """Return the elements of `x` that each filter row multiplies, in the output's shape."""
        group_depth = specialize_size(self.input_depth // self.group_count)
        grouped_shape = (
            *self.output_shape[:-1],
            self.group_count,
            self.output_depth // self.group_count,
        )

        def broadcast_channel(tap: jax.Array, channel: int) -> jax.Array:
            if group_depth > 1:
                tap = lax.slice_in_dim(tap, channel, None, group_depth, axis=-1)
            if self.output_depth == self.group_count:
                return tap
            return lax.broadcast_in_dim(tap, grouped_shape, range(tap.ndim)).reshape(
                self.output_shape
            )

        return [
            broadcast_channel(tap, i)
            for tap in self.window.extract_taps(x)
            for i in range(group_depth)
        ]

    def compute_unrolled_output(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """Convolve in one loop, vectorized over output channels, that XLA fuses with later ops."""
        flat_filter, width = w.ravel(), self.output_depth
        factors = self.extract_input_factors(x)
        rows = (lax.slice(flat_filter, [i * width], [(i + 1) * width]) for i in range(len(factors)))
        pairs = zip(factors, rows, strict=True)
        with relaxed_numerics():
            terms = [lax.mul(x, broadcast_vector_along_axis(row, x.shape)) for x, row in pairs]
            starts = range(0, len(terms), MAX_CHAIN_LENGTH)
            return sum_arrays(sum_arrays(terms[i : i + MAX_CHAIN_LENGTH]) for i in starts)

    def compute_unrolled_filter_gradient(self, x: jax.Array, g: jax.Array) -> jax.Array:
        """Return the filter gradient of `compute_unrolled_output`.

        One variadic reduction reads `x` and `g` only once.
        """
        products = [lax.mul(factor, g) for factor in self.extract_input_factors(x)]
        zeros = [np.zeros((), g.dtype)] * len(products)
        # The batch axis is reduced separately, so that threads can process images in parallel.
        spatial_axes = range(1, g.ndim - 1)
        sums = lax.reduce(products, zeros, lambda a, b: list(map(lax.add, a, b)), spatial_axes)
        return lax.reduce_sum(jnp.stack(sums), [1]).reshape(self.filter_shape)

    # Inside loops and branches, XLA runs a convolution 100 times slower unless its layouts are NHWC
    # and HWIO. JAX's gradients use other layouts, so the next two methods transpose the operands.

    def compute_dense_input_gradient(self, w: jax.Array, g: jax.Array) -> jax.Array:
        transposed_window = self.window.build_transpose()
        return compute_xla_convolution(
            transposed_window, g, self.transpose_filter(w), input_dilation=self.window.strides
        )

    def compute_dense_filter_gradient(self, x: jax.Array, g: jax.Array) -> jax.Array:
        if self.is_narrowing:
            # XLA copies patches of the first operand, so put the one with fewer channels first.
            transposed = self.build_transpose()
            return transposed.transpose_filter(transposed.compute_dense_filter_gradient(g, x))
        if self.has_small_patches:
            return self.compute_patch_filter_gradient(x, g)
        window, x, g = self.vectorize_batch(x, g)
        window = Window(axis.swap_taps_and_outputs() for axis in window.axes)
        sums = compute_xla_convolution(window, x.swapaxes(0, -1), jnp.moveaxis(g, 0, -2))
        return jnp.moveaxis(sums, 0, -2)

    def vectorize_batch(self, x: jax.Array, g: jax.Array) -> tuple[Window, jax.Array, jax.Array]:
        """Return a window, `x` and `g` with this filter gradient, and a batch of whole vectors.

        Bands of rows become separate images, and images of zeros fill the last vector.
        """
        if not are_static(self.input_shape) or self.batch_size % BATCH_VECTOR_SIZE == 0:
            return self.window, x, g
        row_count = self.window.output_lengths[0]
        # For each possible band count, the number of images of zeros.
        paddings = {
            count: -self.batch_size * count % BATCH_VECTOR_SIZE
            for count in range(1, BATCH_VECTOR_SIZE + 1)
            if row_count % count == 0
        }
        band_count = min(paddings, key=lambda count: paddings[count] / count)
        if paddings[band_count] > MAX_PADDING_RATIO * self.batch_size * band_count:
            return self.window, x, g
        window, x = self.window.split_into_row_bands(x, band_count)
        g = g.reshape(x.shape[0], *window.output_lengths, self.output_depth)
        widths = [(0, paddings[band_count])] + [(0, 0)] * (x.ndim - 1)
        return window, jnp.pad(x, widths), jnp.pad(g, widths)

    def compute_blocked_input_gradient(self, w: jax.Array, g: jax.Array) -> jax.Array:
        """Return the input gradient by space-to-depth, at stride 1, so `g` is not dilated."""
        blocks, window = self.window.split_input_into_blocks()
        block_convolution = attrs.evolve(
            self, window=window, input_depth=blocks.tap_count * self.input_depth
        )
        filter_blocks = Window(Axis(a.size, a.stride, a.stride) for a in self.window.axes)
        w = filter_blocks.extract_patches(lax.collapse(w, -2)[None]).reshape(
            block_convolution.filter_shape
        )
        return apply_transpose(
            blocks.extract_patches, self.input_shape, block_convolution.compute_input_gradient(w, g)
        )

    def compute_depthwise_input_gradient(self, w: jax.Array, g: jax.Array) -> jax.Array:
        """Return the input gradient one filter block at a time, so that `g` is not dilated."""
        rounded_window = self.window.round_size_to_stride_multiple()
        tiles, _ = rounded_window.split_input_into_blocks()
        w = w.reshape(*self.window.sizes, self.input_depth)
        block_start_ranges = (range(0, axis.size, axis.stride) for axis in rounded_window.axes)
        block_starts = reversed(list(itertools.product(*block_start_ranges)))
        terms = []
        for block_start, g_block in zip(
            block_starts, rounded_window.gather_covering_windows(g), strict=True
        ):
            block = w[*map(slice, block_start, np.add(block_start, tiles.sizes))]
            weights = tiles.tile_pattern(block, g_block)
            # Without this mask, 0 * inf in the padding would produce NaN.
            is_tap = tiles.tile_pattern(jnp.ones_like(block, bool), g_block)
            terms.append(jnp.where(is_tap, g_block * weights, 0))
        with relaxed_numerics():
            return sum_arrays(terms)

    def map_method_over_groups(
        self, method: Callable[..., jax.Array], *operands: jax.Array
    ) -> jax.Array:
        """Map `method` over the groups, which split the last axis of `operands` and the result."""
        input_depth, output_depth = self.group_depths
        dense = attrs.evolve(
            self, input_depth=input_depth, output_depth=output_depth, group_count=1
        )
        count = self.group_count
        parts = [
            jnp.moveaxis(a.reshape(*a.shape[:-1], count, a.shape[-1] // count), -2, 0)
            for a in operands
        ]
        results = lax.map(lambda part: method(dense, *part), parts)
        return lax.collapse(jnp.moveaxis(results, 0, -2), -2)

    def build_transpose(self) -> "CpuConvolution":
        window = self.window.build_transpose()
        return CpuConvolution(
            window, self.batch_size, self.output_depth, self.input_depth, self.group_count
        )

    def transpose_filter(self, w: jax.Array) -> jax.Array:
        """Reverse the taps of `w`, and swap its input and output channels within each group."""
        input_depth, output_depth = self.group_depths
        grouped = w.reshape(self.window.tap_count, input_depth, self.group_count, output_depth)
        return lax.rev(grouped, [0]).swapaxes(1, 3).reshape(self.build_transpose().filter_shape)
