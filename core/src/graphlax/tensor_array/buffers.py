"""The representations of a sequence of elements.

An element is an array or a pytree, such as another list. The elements of a `DenseBuffer` have one
abstract type, and its indices may be run-time values. A `RaggedBuffer` contains elements of any
types, and needs every index at compile time. A `PackedBuffer` reads from `PackedVariants` at a
run-time index. None of them checks its indices.
"""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import values
from graphlax.context import XlaOpKernelContext
from graphlax.dimensions.scope import is_known_equal
from graphlax.errors import InvalidArgumentError, LimitError
from graphlax.values import (
    UNDEFINED,
    Composite,
    PackableVariant,
    PackedVariants,
    Undefined,
    pytree,
    static,
)

INDEX_DTYPE = np.int32
# Each element of a `RaggedBuffer` is a separate value in the program.
MAX_RAGGED_ELEMENTS = 2**16


def convert_index(value: Any, name: str, *, rank: int = 0) -> Any:
    """Return the index or length `value` as an int32 array. `name` is its parameter's name.

    Python integers are converted. An array must be int32 already, as in TensorFlow, because
    narrowing could wrap an invalid index into range.
    """
    if isinstance(value, int):
        value = INDEX_DTYPE(value)
    elif not values.is_tensor(value):
        value = jnp.asarray(value, INDEX_DTYPE)
    if value.dtype != INDEX_DTYPE or value.ndim != rank:
        raise InvalidArgumentError(
            f"{name} must have dtype int32 and rank {rank}, "
            f"got dtype {value.dtype} and shape {list(value.shape)}"
        )
    return value


def is_undefined(value: Any) -> bool:
    return isinstance(value, Undefined)


def _get_abstract_type(value: Any) -> Any:
    leaves, structure = jax.tree.flatten(value)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _have_same_type(a: Any, b: Any) -> bool:
    return _get_abstract_type(a) == _get_abstract_type(b)


def _resolve_ragged_length(ctx: XlaOpKernelContext, length: Any) -> int:
    if (element_count := int(ctx.constant(length))) > MAX_RAGGED_ELEMENTS:
        raise LimitError(
            f"length {element_count:,} of a list whose elements differ in shape exceeds "
            f"MAX_RAGGED_ELEMENTS={MAX_RAGGED_ELEMENTS:,}"
        )
    return element_count


def _make_abstract_leaf(leaf: Any, first_axis: int = 0) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape[first_axis:], leaf.dtype)


def _make_abstract_or_constant_leaf(ctx: XlaOpKernelContext, leaf: jax.Array) -> Any:
    """Convert `leaf` for `other` of `widen`. Keep only integer constants, which may be shapes."""
    constant = ctx.try_constant(leaf) if jnp.issubdtype(leaf.dtype, jnp.integer) else None
    return _make_abstract_leaf(leaf) if constant is None else constant


def _make_abstract_first_row(ctx: XlaOpKernelContext, rows: jax.Array) -> Any:
    if is_known_equal(rows.shape[0], 0):
        return _make_abstract_leaf(rows, 1)
    return _make_abstract_or_constant_leaf(ctx, rows[0])


def _make_fill_value(element: Any) -> Any:
    """Return zeros like `element`, or a placeholder if its type has no zero."""
    if not isinstance(element, PackableVariant):  # Its zeros would have the sizes of `element`.
        with contextlib.suppress(InvalidArgumentError):
            return values.zeros_like(element)
    return values.placeholder(jax.tree.map(_make_abstract_leaf, element))


def _broadcast_element(element: Any, row_count: int) -> Any:
    return jax.tree.map(lambda x: lax.broadcast(x, (row_count,)), element)


@pytree
@attrs.frozen
class DenseBuffer(Composite):
    """Elements stacked on axis 0, with a static `capacity` and a run-time `length`."""

    length: Any
    # `capacity` rows on every leaf, or UNDEFINED until the first write determines their type.
    rows: Any
    capacity: int = static()
    # Whether the rows from `length` on are zeros. A push repeats its element there instead, so that
    # the shapes that TensorFlow's gradients save stay compile-time constants.
    is_zero_padded: bool = static(default=True)
    # Which rows contain an element, or None. It is tracked if elements may differ in shape, since
    # the other rows then represent zeros of any shape. If no shapes differ, it is dead code.
    written_mask: Any = None

    @classmethod
    def from_length(cls, length: Any, capacity: int, *, is_uniform: bool = True) -> Self:
        """Return a buffer with no written element. Unless `is_uniform`, it tracks its writes."""
        written_mask = None if is_uniform else jnp.zeros(capacity, bool)
        length = lax.convert_element_type(length, INDEX_DTYPE)
        return cls(length, UNDEFINED, capacity, written_mask=written_mask)

    @classmethod
    def from_rows(cls, rows: jax.Array) -> Self:
        return cls(jnp.asarray(rows.shape[0], INDEX_DTYPE), rows, rows.shape[0])

    @classmethod
    def from_padded_rows(cls, ctx: XlaOpKernelContext, rows: jax.Array) -> Self:
        """Pad `rows` to a capacity that is loop-invariant even if the row count is not."""
        buffer = cls.from_rows(rows)
        capacity = ctx.capacity(lax.full((), buffer.length), 0)
        if is_known_equal(capacity, buffer.capacity):
            return buffer
        indices = lax.iota(INDEX_DTYPE, capacity)
        rows = buffer.indexable_rows.at[indices].get(mode="fill", fill_value=0)
        return cls(buffer.length, rows, capacity)

    @property
    def element_type(self) -> Any:
        """An element with `jax.ShapeDtypeStruct` leaves, or UNDEFINED before the first write."""
        return jax.tree.map(lambda x: _make_abstract_leaf(x, 1), self.rows)

    @property
    def row_shape(self) -> tuple[int, ...] | None:
        """The shape of an element, or None unless the elements are arrays and one is written."""
        return self.rows.shape[1:] if hasattr(self.rows, "dtype") else None

    @property
    def has_zero_capacity(self) -> bool:
        """Whether `capacity` is always 0. A symbolic one may also be 0 at run time."""
        return is_known_equal(self.capacity, 0)

    @property
    def indexable_rows(self) -> Any:
        """`rows`, with one row of padding if there is none, since JAX rejects an empty operand."""
        return (self.ensure_capacity(1) if self.has_zero_capacity else self).rows

    def allocate_rows(self, element: Any) -> Self:
        """Fill `rows` with zeros of the type of `element`, unless they are allocated already."""
        if not is_undefined(self.rows):
            return self
        return attrs.evolve(self, rows=_broadcast_element(_make_fill_value(element), self.capacity))

    def ensure_capacity(self, capacity: int) -> Self:
        """Return a buffer with the same elements and at least `capacity` rows."""
        capacity = jax.core.max_dim(capacity, self.capacity)  # Sizes may be symbolic.
        if is_known_equal(capacity, self.capacity):
            return self

        def pad_rows(x: jax.Array) -> jax.Array:
            should_repeat = not (self.has_zero_capacity or self.is_zero_padded)
            fill_row = x[-1] if should_repeat else jnp.zeros(x.shape[1:], x.dtype)
            return lax.concatenate([x, lax.broadcast(fill_row, (capacity - self.capacity,))], 0)

        rows, written_mask = jax.tree.map(pad_rows, (self.rows, self.written_mask))
        return attrs.evolve(self, rows=rows, written_mask=written_mask, capacity=capacity)

    def track_writes(self) -> Self:
        """Return a buffer that has `written_mask`. If it had none, every element is written."""
        if self.written_mask is not None:
            return self
        return attrs.evolve(self, written_mask=lax.iota(INDEX_DTYPE, self.capacity) < self.length)

    def clear_padding(self) -> Self:
        """Set the rows from `length` on to zero."""
        if self.is_zero_padded:
            return self
        is_element = lax.iota(INDEX_DTYPE, self.capacity) < self.length

        def mask_rows(x: jax.Array) -> jax.Array:
            return lax.select(lax.broadcast_in_dim(is_element, x.shape, [0]), x, jnp.zeros_like(x))

        rows, written_mask = jax.tree.map(mask_rows, (self.rows, self.written_mask))
        return attrs.evolve(self, rows=rows, written_mask=written_mask, is_zero_padded=True)

    def set_length(self, ctx: XlaOpKernelContext, length: Any, required_length: Any = None) -> Self:
        """Return a buffer of `length` elements. New elements are zeros.

        Pass `required_length` if `length` is the maximum of that and the current length. The
        capacity then depends on `required_length` alone, and the padding stays zero.
        """
        is_growing = required_length is not None
        capacity = ctx.capacity(required_length if is_growing else length, self.capacity)
        buffer = self.clear_padding().ensure_capacity(capacity)
        return attrs.evolve(buffer, length=length, is_zero_padded=is_growing)

    def get_element(self, ctx: XlaOpKernelContext, index: Any) -> Any:
        """Return the element at `index`, or UNDEFINED if no element was ever written."""
        return jax.tree.map(
            lambda x: lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False),
            self.indexable_rows,
        )

    def set_element(self, ctx: XlaOpKernelContext, index: Any, element: Any) -> "Buffer":
        """Store `element` at `index`. The result is ragged if it has no common type with `rows`."""
        buffer = self.allocate_rows(element)
        if not _have_same_type(buffer.element_type, element):
            abstract_element = jax.tree.map(
                lambda x: _make_abstract_or_constant_leaf(ctx, x), element
            )
            buffer = buffer._map_rows(lambda row: values.widen(row, abstract_element))
            abstract_row = jax.tree.map(lambda x: _make_abstract_first_row(ctx, x), buffer.rows)
            element = values.widen(element, abstract_row)
        if not _have_same_type(buffer.element_type, element):
            return self.convert_to_ragged_buffer(ctx).set_element(ctx, index, element)

        def update_row(rows: jax.Array, row: jax.Array) -> jax.Array:
            return lax.dynamic_update_index_in_dim(
                rows, row, index, 0, allow_negative_indices=False
            )

        if buffer.has_zero_capacity:
            return buffer
        mask = self.written_mask
        mask = None if mask is None else update_row(mask, jnp.asarray(True))
        rows = jax.tree.map(update_row, buffer.rows, element)
        return attrs.evolve(buffer, rows=rows, written_mask=mask)

    def append_element(self, ctx: XlaOpKernelContext, element: Any) -> "Buffer":
        length = self.length + INDEX_DTYPE(1)
        capacity = ctx.capacity(length, self.capacity)
        if self.has_zero_capacity:
            rows = _broadcast_element(element, capacity)
            return type(self)(length, rows, capacity, is_zero_padded=False)
        buffer = attrs.evolve(self.ensure_capacity(capacity), length=length)
        return buffer.set_element(ctx, self.length, element)

    def drop_last_element(self) -> Self:
        return attrs.evolve(self, length=self.length - INDEX_DTYPE(1), is_zero_padded=False)

    @property
    def bounded_length(self) -> Any:
        """`length`, as a minimum that gives range analysis the bound `capacity`."""
        return lax.min(self.length, jnp.asarray(self.capacity, INDEX_DTYPE))

    def slice_prefix(self, row_count: int) -> jax.Array:
        return lax.slice_in_dim(self.ensure_capacity(row_count).rows, 0, row_count)

    def convert_to_ragged_buffer(self, ctx: XlaOpKernelContext) -> "RaggedBuffer":
        """Split the rows. A run-time `length` or `written_mask` causes a graph break."""
        length = _resolve_ragged_length(ctx, self.length)
        buffer = self.ensure_capacity(length)
        mask = buffer.written_mask
        mask = [True] * length if mask is None else ctx.constant(mask[:length])
        rows = (jax.tree.map(operator.itemgetter(i), buffer.rows) for i in range(length))
        return RaggedBuffer(
            row if is_written else UNDEFINED for row, is_written in zip(rows, mask, strict=True)
        )

    def try_pack_elements(self, ctx: XlaOpKernelContext) -> PackedVariants | None:
        """Return the elements as `PackedVariants`, or None unless all are written and packable."""
        if not isinstance(self.rows, PackableVariant):
            return None
        length = ctx.constant(self.bounded_length).item()
        rows, mask = jax.tree.map(
            lambda x: lax.slice_in_dim(x, 0, length), (self.rows, self.written_mask)
        )
        if mask is not None and not ctx.constant(mask.all(), speculate=True):
            return None
        return rows.pack_rows(ctx)

    def _map_rows(self, function: Callable[..., Any], *others: Self) -> Self:
        batched_function = jax.vmap(function, axis_size=self.capacity)
        rows = batched_function(self.rows, *(other.rows for other in others))
        return attrs.evolve(self, rows=rows)

    def widen(self, other: Self) -> Self:
        capacity = jax.core.max_dim(self.capacity, other.capacity)
        is_zero_padded = self.is_zero_padded and other.is_zero_padded
        if is_undefined(other.rows):
            buffer = self.ensure_capacity(capacity)
        elif self.has_zero_capacity and not is_zero_padded:  # Every new row is arbitrary padding.
            buffer = attrs.evolve(other, length=self.length, rows=values.placeholder(other.rows))
        else:
            other_row = jax.tree.map(
                lambda x: (
                    x[0] if isinstance(x, np.ndarray) and len(x) else _make_abstract_leaf(x, 1)
                ),
                other.rows,
            )
            buffer = self.allocate_rows(values.placeholder(other_row)).ensure_capacity(capacity)
            if not _have_same_type(buffer.element_type, other_row):
                buffer = buffer._map_rows(lambda row: values.widen(row, other_row))
        is_tracked = self.written_mask is not None and other.written_mask is not None
        written_mask = self.ensure_capacity(capacity).written_mask if is_tracked else None
        return attrs.evolve(buffer, is_zero_padded=is_zero_padded, written_mask=written_mask)

    def zeros_like(self) -> Self:
        zeros = self._map_rows(values.zeros_like)
        return attrs.evolve(zeros, is_zero_padded=self.is_zero_padded or self.written_mask is None)

    def _has_type_conflict(self, other: Self) -> bool:
        """Return whether one buffer's unwritten zero rows may not match the other's elements."""
        if is_undefined(self.rows) or is_undefined(other.rows):
            return False
        is_tracked = self.written_mask is not None or other.written_mask is not None
        return is_tracked and not _have_same_type(self.element_type, other.element_type)

    def add(self, ctx: XlaOpKernelContext, other: Any) -> Any:
        if not isinstance(other, DenseBuffer) or self._has_type_conflict(other):
            return self.convert_to_ragged_buffer(ctx).add(ctx, other)
        lhs, rhs = self.ensure_capacity(other.capacity), other.ensure_capacity(self.capacity)
        is_tracked = lhs.written_mask is not None and rhs.written_mask is not None
        return attrs.evolve(
            lhs._map_rows(functools.partial(values.add, ctx), rhs),
            is_zero_padded=self.is_zero_padded and other.is_zero_padded,
            written_mask=lhs.written_mask | rhs.written_mask if is_tracked else None,
        )


@pytree
@attrs.frozen
class RaggedBuffer(Composite):
    """Elements as separate values. An unwritten element is UNDEFINED."""

    elements: tuple[Any, ...] = attrs.field(converter=tuple[Any, ...])

    @property
    def length(self) -> Any:
        return INDEX_DTYPE(len(self.elements))

    def set_length(self, ctx: XlaOpKernelContext, length: Any) -> Self:
        length = _resolve_ragged_length(ctx, length)
        return type(self)((*self.elements, *[UNDEFINED] * length)[:length])

    def get_element(self, ctx: XlaOpKernelContext, index: Any) -> Any:
        index = int(ctx.constant(index))
        return self.elements[index] if 0 <= index < len(self.elements) else UNDEFINED

    def set_element(self, ctx: XlaOpKernelContext, index: Any, element: Any) -> Self:
        index = int(ctx.constant(index))
        return type(self)(element if i == index else x for i, x in enumerate(self.elements))

    def append_element(self, ctx: XlaOpKernelContext, element: Any) -> Self:
        return type(self)((*self.elements, element))

    def drop_last_element(self) -> Self:
        return type(self)(self.elements[:-1])

    def convert_to_ragged_buffer(self, ctx: XlaOpKernelContext) -> Self:
        return self

    def widen(self, other: Self) -> Self:
        return self  # An unwritten element must still read as zeros, so it gets no placeholder.

    def zeros_like(self) -> Self:
        return type(self)(map(values.zeros_like, self.elements))

    def add(self, ctx: XlaOpKernelContext, other: "Buffer") -> Self:
        pairs = zip(self.elements, other.convert_to_ragged_buffer(ctx).elements, strict=True)
        return type(self)(values.add(ctx, *pair) for pair in pairs)


@pytree
@attrs.frozen
class PackedBuffer(Composite):
    """The items of `variants`. Modifying it makes it a `RaggedBuffer`."""

    variants: PackedVariants

    @property
    def length(self) -> Any:
        return jnp.asarray(self.variants.shape[0], INDEX_DTYPE)

    def set_length(self, ctx: XlaOpKernelContext, length: Any) -> RaggedBuffer:
        return self.convert_to_ragged_buffer(ctx).set_length(ctx, length)

    def get_element(self, ctx: XlaOpKernelContext, index: Any) -> Any:
        return self.variants.get_item(ctx, index)

    def set_element(self, ctx: XlaOpKernelContext, index: Any, element: Any) -> RaggedBuffer:
        return self.convert_to_ragged_buffer(ctx).set_element(ctx, index, element)

    def append_element(self, ctx: XlaOpKernelContext, element: Any) -> RaggedBuffer:
        return self.convert_to_ragged_buffer(ctx).append_element(ctx, element)

    def convert_to_ragged_buffer(self, ctx: XlaOpKernelContext) -> RaggedBuffer:
        return RaggedBuffer(self.variants.unpack_items(ctx).items)

    def zeros_like(self) -> Self:
        return type(self)(self.variants.zeros_like())

    def add(self, ctx: XlaOpKernelContext, other: "Buffer") -> Any:
        return self.convert_to_ragged_buffer(ctx).add(ctx, other)


Buffer = DenseBuffer | RaggedBuffer | PackedBuffer
