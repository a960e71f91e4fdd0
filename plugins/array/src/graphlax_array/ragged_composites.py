"""The values of the variants that contain ragged tensors.

`tf.map_fn` reads a row of a `RaggedBatch` in each iteration, and writes a `RaggedTensor` to a list.
Neither needs the row lengths at compile time, so the loop compiles to one padded loop.
"""

import itertools
from collections.abc import Sequence
from typing import Any, Self

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

import graphlax
from graphlax import Variants, XlaOpKernelContext, is_known_equal, slicing
from graphlax_array.arguments import read_bounded_size
from graphlax_array.index_math import take_rows
from graphlax_array.ragged import compute_ragged_indices, compute_row_splits


@graphlax.pytree
@attrs.frozen
class RaggedTensor(graphlax.PackableVariant):
    """A ragged tensor in a variant. If `nested_splits` is empty, it is the dense `values`."""

    nested_splits: tuple[Any, ...] = attrs.field(converter=tuple[Any, ...])
    values: Any
    # If `arrays` are padded with zeros on axis 0: their int32 sizes without the padding.
    sizes: tuple[Any, ...] | None = None

    @property
    def arrays(self) -> tuple[Any, ...]:
        return *self.nested_splits, self.values

    @property
    def row_count(self) -> int:
        """The size of the outermost axis, which includes any padding."""
        return self.arrays[0].shape[0] - bool(self.nested_splits)

    def pad_to_capacity(self, ctx: XlaOpKernelContext) -> Self:
        """Return this tensor with a type that is the same in all iterations of enclosing loops."""
        if not self.values.ndim:
            return self
        sizes = [x.shape[0] for x in self.arrays]
        capacities = [
            size if isinstance(size, int) else ctx.capacity(jnp.asarray(size, np.int32), 0)
            for size in sizes
        ]
        return self if is_known_equal(capacities, sizes) else self._pad_arrays(capacities)

    def remove_padding(self, ctx: XlaOpKernelContext) -> Self:
        if self.sizes is None:
            return self
        *nested_splits, values = (
            slicing.read_rows(x, 0, read_bounded_size(ctx, size, x.shape[0]))
            for x, size in zip(self.arrays, self.sizes, strict=True)
        )
        return type(self)(nested_splits, values)

    def _pad_arrays(self, capacities: Sequence[int]) -> Self:
        *nested_splits, values = map(_resize_rows, self.arrays, capacities)
        sizes = self.sizes or tuple(jnp.asarray(x.shape[0], np.int32) for x in self.arrays)
        return type(self)(nested_splits, values, sizes)

    def widen(self, other: Self) -> Self:
        """If either tensor is padded, pad this one to the larger capacities."""
        types, other_types = ([(x.ndim, x.shape[1:]) for x in y.arrays] for y in (self, other))
        if not (self.sizes or other.sizes) or not is_known_equal(types, other_types):
            return self
        pairs = zip(self.arrays, other.arrays, strict=True)
        return self._pad_arrays([max_dim(x.shape[0], y.shape[0]) for x, y in pairs])

    def pack_rows(self, ctx: XlaOpKernelContext) -> "RaggedBatch | None":
        if self.values.ndim < 2:
            return None
        sizes = self.sizes or [jnp.full(x.shape[:1], x.shape[1], np.int32) for x in self.arrays]
        # Each level is a sequence of row lengths, or of values, for each item.
        levels = [
            (splits[:, 1:] - splits[:, :-1], size - 1)
            for splits, size in zip(self.nested_splits, sizes, strict=False)
        ]
        levels.append((self.values, sizes[-1]))
        *inner_lengths, values = (_concatenate_prefixes(ctx, *level) for level in levels)
        return RaggedBatch(map(compute_row_splits, [levels[0][1], *inner_lengths]), values)

    def zeros_like(self) -> Self:
        return attrs.evolve(self, values=jnp.zeros_like(self.values))

    def add(self, ctx: XlaOpKernelContext, other: Self) -> Self:
        """Add the values. The splits and sizes of a list's unwritten element are zero."""
        a, b = self.widen(other), other.widen(self)
        layout = attrs.evolve(a, values=None)
        if a.sizes and b.sizes:
            layout = jax.tree.map(jnp.maximum, layout, attrs.evolve(b, values=None))
        return attrs.evolve(layout, values=graphlax.add(ctx, a.values, b.values))


def _resize_rows(x: jax.Array, row_count: int) -> jax.Array:
    """Pad `x` with zeros to `row_count` rows. A program that overflows a capacity truncates it."""
    widths = [(0, row_count - x.shape[0], 0), *[(0, 0, 0)] * (x.ndim - 1)]
    return lax.pad(x, np.zeros((), x.dtype), widths)


def _concatenate_prefixes(ctx: XlaOpKernelContext, x: jax.Array, lengths: jax.Array) -> jax.Array:
    """Return the concatenation of `x[i, : lengths[i]]` for all `i`."""
    if slicing.is_known_empty(x.shape[:2]):
        return lax.full((0, *x.shape[2:]), 0, x.dtype)
    element_count = read_bounded_size(ctx, lengths.sum(), x.shape[0] * x.shape[1])
    rows, columns = compute_ragged_indices(compute_row_splits(lengths), element_count)
    return x.at[rows, columns].get(mode="clip", wrap_negative_indices=False)


@graphlax.pytree
@attrs.frozen
class RaggedBatch(graphlax.PackedVariants):
    """The rows of a ragged tensor with valid `nested_splits`, each as a `RaggedTensor`."""

    nested_splits: tuple[Any, ...] = attrs.field(converter=tuple[Any, ...])
    values: Any

    @property
    def shape(self) -> tuple[int]:
        return (self.nested_splits[0].shape[0] - 1,)

    def get_item(self, ctx: XlaOpKernelContext, index: Any) -> RaggedTensor:
        outer_splits, *inner_splits = self.nested_splits
        start, end = (take_rows(outer_splits, jnp.asarray(i)) for i in (index, index + 1))
        row_splits = []
        for splits in inner_splits:
            row_count = read_bounded_size(ctx, end - start, splits.shape[0] - 1)
            row_splits.append(
                slicing.read_rows(splits, start, row_count + 1) - take_rows(splits, start)
            )
            start, end = take_rows(splits, start), take_rows(splits, end)
        value_count = read_bounded_size(ctx, end - start, self.values.shape[0])
        return RaggedTensor(row_splits, slicing.read_rows(self.values, start, value_count))

    def unpack_items(self, ctx: XlaOpKernelContext) -> Variants:
        outer_splits, *inner_splits = map(ctx.constant, self.nested_splits)

        def slice_row(start: int, end: int) -> RaggedTensor:
            row_splits = []
            for splits in inner_splits:
                row_splits.append(splits[start : end + 1] - splits[start])
                start, end = splits[start], splits[end]
            return RaggedTensor(row_splits, lax.slice_in_dim(self.values, start, end))

        rows = itertools.starmap(slice_row, itertools.pairwise(outer_splits))
        return Variants(rows, (len(outer_splits) - 1,))

    def zeros_like(self) -> Self:
        return attrs.evolve(self, values=jnp.zeros_like(self.values))

    def add(self, ctx: XlaOpKernelContext, other: Any) -> Any:
        if not isinstance(other, RaggedBatch):
            return super().add(ctx, other)
        return attrs.evolve(self, values=graphlax.add(ctx, self.values, other.values))
