"""TensorList, the immutable list behind `tf.TensorArray` and the gradients of loops in TF2."""

from collections.abc import Sequence
from typing import Any, Self

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from graphlax import indexing
from graphlax.context import XlaOpKernelContext
from graphlax.dimensions.scope import is_known_at_least, is_known_equal
from graphlax.errors import InvalidArgumentError, UnsupportedOpError
from graphlax.graph import PartialShape
from graphlax.op_defs import DType, Opaque
from graphlax.tensor_array import constraints, shapes
from graphlax.tensor_array.buffers import (
    INDEX_DTYPE,
    DenseBuffer,
    PackedBuffer,
    RaggedBuffer,
    convert_index,
)
from graphlax.tensor_array.element_store import SCALAR_CONCAT_MESSAGE, ElementStore
from graphlax.tensor_array.slice_lengths import resolve_slice_lengths
from graphlax.values import Composite, PackedVariants, Variants, is_tensor, pytree, static

# A partial shape, or TensorFlow's `element_shape` tensor, which may be a run-time value.
ShapeLike = PartialShape | jax.Array | np.ndarray


@pytree
@attrs.frozen
class TensorList(Composite):
    """The value of a `variant` tensor that TensorFlow's TensorList ops produce and consume.

    It is immutable: a method that modifies the list returns a new one. Each method performs the
    checks of the TensorFlow op that it names. An index or a length is a Python integer or an int32
    array. An `element_shape` is a tuple with None for an unknown size, None for an unknown rank, or
    TensorFlow's shape tensor. An unwritten element reads as zeros of that shape.
    """

    store: ElementStore
    max_length: int | None = static(default=None)
    # Encoded as `constraints` describes, or None if `max_length` is the only constraint.
    runtime_max_length: Any = None

    @classmethod
    def from_length(
        cls,
        ctx: XlaOpKernelContext,
        length: Any,
        dtype: Any,
        element_shape: ShapeLike = None,
        *,
        max_length: Any = -1,
    ) -> Self:
        """Return a list of `length` unwritten elements (TensorListReserve, EmptyTensorList).

        `push_element` raises at `max_length` elements. A negative `max_length` is no limit.
        """
        length = convert_index(length, "length")
        if isinstance(length, jax.Array) or length < 0:
            message = "length (input num_elements) must be non-negative, got {}"
            ctx.check(length >= 0, message, length)
        store = _create_store(ctx, length, dtype, _convert_to_shape_tensor(element_shape))
        max_length = convert_index(max_length, "max_length")
        if (constant := ctx.try_constant(max_length)) is None:
            return cls(store, runtime_max_length=constraints.encode_constraint(max_length))
        return cls(store, None if constant < 0 else int(constant))

    @classmethod
    def from_tensor(
        cls,
        ctx: XlaOpKernelContext,
        tensor: Any,
        element_shape: ShapeLike = None,
        *,
        dtype: DType | None = None,
    ) -> Self:
        """Return a list of the rows of `tensor` (TensorListFromTensor).

        `dtype` is required only if `tensor` is not an array.
        """
        store = cls.from_length(
            ctx, 0, tensor.dtype if dtype is None else dtype, element_shape
        ).store
        store.validate_value(ctx, tensor, batch_rank=1)
        if isinstance(tensor, PackedVariants):
            return cls(store.replace_buffer(PackedBuffer(tensor)))
        if isinstance(tensor, Variants):
            return cls(store.replace_buffer(RaggedBuffer(tensor.unstack_rows())))
        return cls(store.replace_buffer(DenseBuffer.from_padded_rows(ctx, tensor)))

    @classmethod
    def from_split(
        cls, ctx: XlaOpKernelContext, tensor: Any, lengths: Any, element_shape: ShapeLike = None
    ) -> Self:
        """Return a list of consecutive slices of `tensor` with `lengths` rows (TensorListSplit)."""
        lengths = resolve_slice_lengths(ctx, tensor, lengths)
        store = cls.from_length(ctx, lengths.slice_count, tensor.dtype, element_shape).store
        return cls(store.split_tensor(ctx, tensor, lengths))

    @classmethod
    def from_input(cls, ctx: XlaOpKernelContext, name: str) -> Self:
        """Return the node's input `name`. Raise `InvalidArgumentError` unless it is a list."""
        return cls.from_value(ctx.input(name), name)

    @classmethod
    def from_value(cls, value: Any, name: str) -> Self:
        """Return `value`, which is the input `name` or an item of it. Raise unless it is a list."""
        if not isinstance(value, cls):
            actual = "a tensor" if is_tensor(value) else type(value).__name__
            raise InvalidArgumentError(f"input {name!r} must be a TensorList, got {actual}")
        return value

    @property
    def length(self) -> Any:
        """The number of elements, as an int32 scalar (TensorListLength)."""
        return self.store.length

    @property
    def element_dtype(self) -> DType:
        return self.store.element_dtype

    @property
    def element_shape(self) -> PartialShape:
        """The part of the declared element shape that is known at compile time."""
        return self.store.element_shape

    def get_shape_tensor(self, dtype: Any = np.int32) -> jax.Array:
        """Return the declared element shape, with -1 for unknown (TensorListElementShape)."""
        if (encoded := self.store.runtime_element_shape) is None:
            return jnp.array(shapes.encode_shape(self.element_shape), dtype)
        return (encoded - 1).astype(dtype)

    def unpack_on_host(self) -> list[np.ndarray | None]:
        """Return the elements of a list that a host kernel received, with None if unwritten."""
        buffer = self.store.buffer
        if isinstance(self.element_dtype, Opaque) or isinstance(buffer, PackedBuffer):
            raise UnsupportedOpError(
                "a list that a program passes to the host must have a numeric element_dtype, got "
                f"{self.element_dtype}"
            )
        if isinstance(buffer, RaggedBuffer):
            return [x if is_tensor(x) else None for x in buffer.elements]
        if not is_tensor(buffer.rows):
            return [None] * int(buffer.length)
        mask = np.ones(buffer.length, bool) if buffer.written_mask is None else buffer.written_mask
        return [buffer.rows[i, ...] if mask[i] else None for i in range(buffer.length)]

    def _replace_store(self, store: ElementStore) -> Self:
        return attrs.evolve(self, store=store)

    def _check_index(self, ctx: XlaOpKernelContext, action: str, index: Any) -> None:
        message = f"cannot {action} element {{}} of a TensorList: index must be in [0, length={{}})"
        ctx.check((index >= 0) & (index < self.length), message, index, self.length)

    def read_element(
        self, ctx: XlaOpKernelContext, index: Any, element_shape: ShapeLike = None
    ) -> Any:
        """Return the element at `index` (TensorListGetItem)."""
        index = convert_index(index, "index")
        self._check_index(ctx, "access", index)
        shape = _infer_element_shape(ctx, self.store, _convert_to_shape_tensor(element_shape))
        return self.store.get_element(ctx, index, shape)

    def write_element(
        self, ctx: XlaOpKernelContext, index: Any, value: Any, *, can_grow: bool = False
    ) -> Self:
        """Return the list with `value` at `index` (TensorListSetItem).

        With `can_grow`, an `index` past the end extends the list instead of raising.
        """
        store, index = self.store, convert_index(index, "index")
        if can_grow:
            ctx.check(index >= 0, "index must be non-negative, got {}", index)
            store = store.extend_length_to_index(ctx, index)
        else:
            self._check_index(ctx, "modify", index)
        return self._replace_store(store.set_element(ctx, index, value))

    def push_element(self, ctx: XlaOpKernelContext, value: Any) -> Self:
        """Return the list with `value` appended (TensorListPushBack)."""
        store = self.store
        store.validate_value(ctx, value)
        message = "cannot push to a full list: length {} must be less than max_num_elements={}"
        if self.max_length is not None:
            static_message = message.format("{}", self.max_length)
            ctx.check(self.length < self.max_length, static_message, self.length)
        if (encoded := self.runtime_max_length) is not None:
            ctx.check(
                (encoded <= 0) | (self.length < encoded - 1), message, self.length, encoded - 1
            )
        return self._replace_store(store.replace_buffer(store.buffer.append_element(ctx, value)))

    def pop_element(
        self, ctx: XlaOpKernelContext, element_shape: ShapeLike = None
    ) -> tuple[Self, Any]:
        """Return the list without its last element, and that element (TensorListPopBack)."""
        store = self.store
        if isinstance(buffer := store.buffer, PackedBuffer):
            store = store.replace_buffer(buffer := buffer.convert_to_ragged_buffer(ctx))
        shape = _infer_element_shape(ctx, store, _convert_to_shape_tensor(element_shape))
        ctx.check(self.length > 0, "cannot pop an empty list: length must be positive, got 0")
        element = store.get_element(ctx, self.length - INDEX_DTYPE(1), shape)
        return self._replace_store(store.replace_buffer(buffer.drop_last_element())), element

    def set_length(self, ctx: XlaOpKernelContext, length: Any) -> Self:
        """Truncate the list to `length`, or append unwritten elements (TensorListResize)."""
        length = convert_index(length, "length")
        ctx.check(length >= 0, "length (input size) must be non-negative, got {}", length)
        return self._replace_store(self.store.set_length(ctx, length))

    def append_elements(self, ctx: XlaOpKernelContext, other: Self) -> Self:
        """Return the list with the elements of `other` appended (TensorListConcatLists)."""
        stores = self.store, other.store
        self.store.require_dtype(other.element_dtype)
        shape, other_shape = (store.resolve_element_shape(ctx, None) for store in stores)
        if shape != other_shape:
            raise InvalidArgumentError(
                "input_a and input_b must have the same element_shape, got "
                f"{shapes.format_shape(shape)} and {shapes.format_shape(other_shape)}"
            )
        elements = [
            x for store in stores for x in store.buffer.convert_to_ragged_buffer(ctx).elements
        ]
        return self._replace_store(self.store.replace_buffer(RaggedBuffer(elements)))

    def stack_elements(
        self, ctx: XlaOpKernelContext, element_shape: ShapeLike = None, *, length: int | None = None
    ) -> Any:
        """Return the elements stacked on a new axis 0 (TensorListStack).

        A run-time length is read with `ctx.length`. Pass the expected `length` to check it instead,
        with no graph break.
        """
        if length is not None:
            message = f"TensorList length must equal num_elements={length}, got {{}}"
            ctx.check(self.length == jnp.asarray(length, INDEX_DTYPE), message, self.length)
        shape_tensor = _convert_to_shape_tensor(element_shape)
        shape = _infer_row_shape(ctx, self.store, shape_tensor)
        rows = self.store.stack_elements(ctx, shape, length)
        _check_row_shape(ctx, self.store, rows, shape_tensor)
        return rows

    def gather_elements(
        self, ctx: XlaOpKernelContext, indices: Any, element_shape: ShapeLike = None
    ) -> Any:
        """Return the elements at the vector `indices`, stacked (TensorListGather)."""
        indices = convert_index(indices, "indices", rank=1)
        ctx.check_indices(indices, self.length)
        shape_tensor = _convert_to_shape_tensor(element_shape)
        shape = _infer_row_shape(ctx, self.store, shape_tensor)
        rows = self.store.gather_elements(ctx, indices, shape)
        _check_row_shape(ctx, self.store, rows, shape_tensor)
        if isinstance(rows, Variants) or is_known_equal(rows.size, 0):
            return rows
        if not jnp.issubdtype(rows.dtype, jnp.inexact):
            return rows
        return _stop_repeated_gradients(ctx, self.store, indices, rows)

    def scatter_elements(
        self, ctx: XlaOpKernelContext, indices: Any, value: Any, *, length: Any = None
    ) -> Self:
        """Return the list with the rows of `value` at `indices` (TensorListScatter).

        The list grows to contain every index. With a `length` other than -1, it grows to that
        length, and every index must be less than it.
        """
        indices = convert_index(indices, "indices", rank=1)
        ctx.check(indices >= 0, "indices must be non-negative, got min(indices) < 0")
        max_index = jnp.max(indices, initial=-1)
        if length is not None:
            length = convert_index(length, "length")
            message = "length (input num_elements) must be >= -1, got {}"
            ctx.check(length >= -1, message, length)
            message = "max(indices)={} must be less than num_elements={}"
            ctx.check((length == -1) | (max_index < length), message, max_index, length)
            max_index = lax.max(max_index, length - INDEX_DTYPE(1))
        store = self.store.extend_length_to_index(ctx, max_index)
        return self._replace_store(store.scatter_elements(ctx, indices, value))

    def concat_elements(
        self,
        ctx: XlaOpKernelContext,
        element_shape: ShapeLike = None,
        leading_sizes: Sequence[int] = (),
    ) -> tuple[Any, Any]:
        """Return the elements concatenated on axis 0, and their sizes on it (TensorListConcatV2).

        If element `i` is unwritten, it has `leading_sizes[i]` rows.
        """
        shape = _resolve_shape(ctx, self.store, _convert_to_shape_tensor(element_shape))
        if shape == ():
            raise InvalidArgumentError(SCALAR_CONCAT_MESSAGE)
        trailing_shape, default_size = shapes.drop_first_axis(shape), shape[0] if shape else None
        return self.store.concat_elements(ctx, trailing_shape, leading_sizes, default_size)

    def widen(self, other: Self) -> Self:
        """Widen the store. A run-time or conflicting maximum length becomes a run-time one."""
        has_runtime_max_length = (
            self.runtime_max_length is not None
            or other.runtime_max_length is not None
            or len({self.max_length, other.max_length} - {None}) > 1
        )
        return type(self)(
            self.store.widen(other.store),
            self.max_length if self.max_length == other.max_length else None,
            self._encode_max_length() if has_runtime_max_length else None,
        )

    def _encode_max_length(self) -> Any:
        if self.runtime_max_length is not None:
            return self.runtime_max_length
        return constraints.encode_constraint(-1 if self.max_length is None else self.max_length)

    def zeros_like(self) -> Self:
        return self._replace_store(self.store.zeros_like())

    def add(self, ctx: XlaOpKernelContext, other: Self) -> Self:
        return self._replace_store(self.store.add(ctx, other.store))


def _convert_to_shape_tensor(element_shape: Any) -> Any:
    if is_tensor(element_shape):
        return element_shape
    return np.array(shapes.encode_shape(element_shape))  # No dtype: a size may be symbolic.


def _decode_constant_shape(ctx: XlaOpKernelContext, shape_tensor: Any) -> PartialShape:
    """Decode `shape_tensor` if it is a constant, and else return None, with no graph break."""
    constant = ctx.try_constant(shape_tensor)
    return None if constant is None else shapes.decode_shape(constant)


def _create_store(
    ctx: XlaOpKernelContext, length: Any, dtype: Any, shape_tensor: Any
) -> ElementStore:
    encoded = constraints.encode_runtime_shape(ctx, shape_tensor)
    shape = _decode_constant_shape(ctx, shape_tensor) if encoded is None else (None,) * len(encoded)
    dtype = dtype if isinstance(dtype, Opaque) else np.dtype(dtype)
    store = ElementStore.from_length(ctx, length, dtype, shape)
    return attrs.evolve(store, runtime_element_shape=encoded)


def _resolve_shape(ctx: XlaOpKernelContext, store: ElementStore, shape_tensor: Any) -> PartialShape:
    """Merge `shape_tensor` with the element shape of `store`, at a graph break if necessary."""
    return store.resolve_element_shape(ctx, shapes.decode_shape(ctx.constant(shape_tensor)))


def _infer_row_shape(
    ctx: XlaOpKernelContext, store: ElementStore, shape_tensor: Any
) -> PartialShape:
    """Return the shape to read elements with. Break the graph only if it determines the result."""
    if store.has_unknown_zero_shape:
        return _resolve_shape(ctx, store, shape_tensor)
    return _decode_constant_shape(ctx, shape_tensor)


def _infer_element_shape(
    ctx: XlaOpKernelContext, store: ElementStore, shape_tensor: Any
) -> PartialShape:
    """Return the shape to read one element with. If it is unwritten, that may not be the rows'."""
    buffer = store.buffer
    if (
        isinstance(buffer, DenseBuffer)
        and buffer.written_mask is not None
        and (row_shape := buffer.row_shape) is not None
    ):
        encoded = constraints.encode_runtime_shape(ctx, shape_tensor)
        if encoded is not None and not (
            len(encoded) == len(row_shape)
            and ctx.constant(constraints.is_shape_compatible(encoded, row_shape), speculate=True)
        ):
            return shapes.decode_shape(ctx.constant(shape_tensor))
    return _infer_row_shape(ctx, store, shape_tensor)


def _check_row_shape(
    ctx: XlaOpKernelContext, store: ElementStore, rows: Any, shape_tensor: Any
) -> None:
    """Check `rows`, the result of a stack or a gather, against `shape_tensor`."""
    if not ctx.checks or isinstance(rows, Variants | PackedVariants):
        return
    message = "stacking 0 elements requires a fully defined element_shape, got {}"
    row_count = rows.shape[0]
    is_empty = is_known_equal(row_count, 0)
    if is_empty and not shapes.is_fully_defined(shape := _resolve_shape(ctx, store, shape_tensor)):
        raise InvalidArgumentError(message.format(shapes.format_shape(shape)))
    if (encoded := constraints.encode_runtime_shape(ctx, shape_tensor)) is not None:
        constraints.check_shape(ctx, encoded, rows.shape[1:])
    if not is_empty and not is_known_at_least(row_count, 1):
        merged = store.merge_runtime_shape(shape_tensor)
        ctx.check(
            (jnp.asarray(row_count) > 0) | (merged >= 0).all(),
            lambda sizes: message.format(shapes.format_shape(shapes.decode_shape(sizes))),
            merged,
        )


def _stop_repeated_gradients(
    ctx: XlaOpKernelContext, store: ElementStore, indices: Any, rows: Any
) -> Any:
    """Stop the gradient of `rows` for all but the last of equal `indices`, as TensorFlow does."""
    if indexing.are_known_unique(ctx, indices[:, None]):
        return rows
    buffer = store.buffer
    assert not isinstance(buffer, PackedBuffer)
    capacity = buffer.capacity if isinstance(buffer, DenseBuffer) else len(buffer.elements)
    is_last = indexing.mark_last_occurrences(indices[:, None], (max_dim(capacity, 1),))
    return lax.select(lax.broadcast_in_dim(is_last, rows.shape, [0]), rows, lax.stop_gradient(rows))
