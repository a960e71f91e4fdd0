"""The storage of a TensorArray or a TensorList: a buffer with a declared element type."""

import itertools
from collections.abc import Sequence
from typing import Any, Self, cast

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import indexing, values
from graphlax.context import XlaOpKernelContext
from graphlax.errors import InvalidArgumentError
from graphlax.graph import PartialShape
from graphlax.op_defs import DType, Opaque
from graphlax.tensor_array import constraints, shapes
from graphlax.tensor_array.buffers import (
    INDEX_DTYPE,
    Buffer,
    DenseBuffer,
    RaggedBuffer,
    is_undefined,
)
from graphlax.tensor_array.slice_lengths import SliceLengths
from graphlax.values import UNDEFINED, Composite, PackedVariants, Variants, pytree, static

SCALAR_CONCAT_MESSAGE = "concat requires elements of rank >= 1, got element shape []"


@pytree
@attrs.frozen
class ElementStore(Composite):
    """An immutable sequence of elements, which checks their dtypes and shapes.

    It does not check indices, since `TensorArray` and `TensorList` have different rules and
    messages for them. Indices and lengths are int32 arrays. An unwritten element reads as zeros,
    whose shape comes from `element_shape`, from the method's `shape` or from a written element.
    """

    buffer: Buffer
    element_dtype: DType = static()
    element_shape: PartialShape = static()
    # Encoded as `constraints` describes, or None if `element_shape` is the only constraint.
    runtime_element_shape: Any = None

    @classmethod
    def from_length(
        cls, ctx: XlaOpKernelContext, length: Any, dtype: DType, shape: PartialShape
    ) -> Self:
        """Return a store of `length` unwritten elements."""
        is_uniform = shapes.is_fully_defined(shape) and not isinstance(dtype, Opaque)
        capacity = ctx.capacity(length, 0)
        buffer = DenseBuffer.from_length(length, capacity, is_uniform=is_uniform)
        return cls(buffer, dtype, shape)

    @property
    def length(self) -> Any:
        """The number of elements, as an int32 scalar."""
        return self.buffer.length

    @property
    def has_unknown_zero_shape(self) -> bool:
        """Whether the shape of an unwritten element depends on the op that reads it."""
        if isinstance(self.element_dtype, Opaque) or shapes.is_fully_defined(self.element_shape):
            return False
        if isinstance(self.buffer, DenseBuffer):
            return self.buffer.row_shape is None
        assert isinstance(self.buffer, RaggedBuffer)
        return not self.buffer.elements or any(map(is_undefined, self.buffer.elements))

    def replace_buffer(self, buffer: Buffer) -> Self:
        return attrs.evolve(self, buffer=buffer)

    def resolve_element_shape(self, ctx: XlaOpKernelContext, shape: PartialShape) -> PartialShape:
        """Merge `shape` with the store's. Read a run-time shape only if the result is partial."""
        shape = shapes.merge_shapes(self.element_shape, shape)
        if (encoded := self.runtime_element_shape) is None:
            return shape
        if not shapes.is_fully_defined(shape):
            return shapes.merge_shapes(constraints.resolve_shape(ctx, encoded), shape)
        constraints.check_shape(ctx, encoded, cast(tuple[int, ...], shape))
        return shape

    def require_dtype(self, dtype: DType | None) -> None:
        """Raise `InvalidArgumentError` unless `dtype` is `element_dtype`."""
        if dtype != self.element_dtype:
            raise InvalidArgumentError(
                f"dtype must equal the container's element_dtype={self.element_dtype}, got {dtype}"
            )

    def validate_value(self, ctx: XlaOpKernelContext, value: Any, batch_rank: int = 0) -> None:
        """Check the dtype and shape of `value`, which has `batch_rank` axes before an element's."""
        if not hasattr(value, "dtype"):
            return
        self.require_dtype(value.dtype)
        if value.ndim < batch_rank:
            raise InvalidArgumentError(
                f"value must have rank >= {batch_rank}, got shape {list(value.shape)}"
            )
        shapes.merge_shapes(self.element_shape, value.shape[batch_rank:])
        if self.runtime_element_shape is not None:
            constraints.check_shape(ctx, self.runtime_element_shape, value.shape[batch_rank:])

    def _make_zero_element(self, shape: PartialShape) -> Any:
        """Return the value of an unwritten element that is read with `shape`."""
        if isinstance(self.element_dtype, Opaque):
            return UNDEFINED
        shape = shapes.merge_shapes(self.element_shape, shape)
        for element in self.buffer.elements if isinstance(self.buffer, RaggedBuffer) else ():
            if not is_undefined(element) and not shapes.is_fully_defined(shape):
                shape = shapes.merge_shapes(shape, element.shape)
        if not shapes.is_fully_defined(shape):
            raise InvalidArgumentError(
                "reading an unwritten element requires a fully defined element_shape, "
                f"got {shapes.format_shape(shape)}"
            )
        return jnp.zeros(shape, self.element_dtype)

    def _get_compatible_buffer(self, ctx: XlaOpKernelContext, shape: PartialShape) -> Buffer:
        """Return `buffer`, as a ragged one if its zero rows cannot represent zeros of `shape`."""
        buffer = self.buffer
        if not isinstance(buffer, DenseBuffer) or shapes.are_shapes_compatible(
            shape, buffer.row_shape
        ):
            return buffer
        return buffer.convert_to_ragged_buffer(ctx)

    def get_element(self, ctx: XlaOpKernelContext, index: Any, shape: PartialShape = None) -> Any:
        """Return the element at `index`, which must be in range."""
        element = self._get_compatible_buffer(ctx, shape).get_element(ctx, index)
        return self._make_zero_element(shape) if is_undefined(element) else element

    def set_element(
        self, ctx: XlaOpKernelContext, index: Any, element: Any, *, should_add: bool = False
    ) -> Self:
        """Replace the element at `index` with `element`, or with their sum if `should_add`."""
        self.validate_value(ctx, element)
        if should_add:
            element = values.add(ctx, self.buffer.get_element(ctx, index), element)
        return self.replace_buffer(self.buffer.set_element(ctx, index, element))

    def extend_length_to_index(self, ctx: XlaOpKernelContext, index: Any) -> Self:
        """Append unwritten elements, if necessary, so that `index` is in range."""
        if not isinstance(self.buffer, DenseBuffer):
            ragged_buffer = self.buffer.convert_to_ragged_buffer(ctx)
            length = max(len(ragged_buffer.elements), int(ctx.constant(index)) + 1)
            return self.replace_buffer(ragged_buffer.set_length(ctx, length))
        required_length = lax.convert_element_type(index, INDEX_DTYPE) + INDEX_DTYPE(1)
        is_append = ctx.try_constant(required_length - self.length) == 1
        new_length = required_length if is_append else lax.max(self.length, required_length)
        buffer = self._track_writes_if_shape_is_partial(self.buffer)
        return self.replace_buffer(buffer.set_length(ctx, new_length, required_length))

    def set_length(self, ctx: XlaOpKernelContext, length: Any) -> Self:
        """Truncate the store to `length`, or append unwritten elements up to it."""
        buffer = self.buffer
        buffer = (
            self._track_writes_if_shape_is_partial(buffer)
            if isinstance(buffer, DenseBuffer)
            else buffer
        )
        return self.replace_buffer(buffer.set_length(ctx, length))

    def _track_writes_if_shape_is_partial(self, buffer: DenseBuffer) -> DenseBuffer:
        """Prepare `buffer` for new unwritten elements, whose shape may differ from its rows'."""
        return buffer if shapes.is_fully_defined(self.element_shape) else buffer.track_writes()

    def _convert_to_dense_buffer(self, ctx: XlaOpKernelContext, shape: PartialShape) -> DenseBuffer:
        """Return the elements, which must have one shape, with zeros for the unwritten ones."""
        buffer = self._get_compatible_buffer(ctx, shape)
        if isinstance(buffer, DenseBuffer):
            is_allocated = buffer.row_shape is not None
            return buffer if is_allocated else buffer.allocate_rows(self._make_zero_element(shape))
        buffer = buffer.convert_to_ragged_buffer(ctx)
        make_zeros = self.replace_buffer(buffer)._make_zero_element
        elements = [make_zeros(shape) if is_undefined(x) else x for x in buffer.elements]
        if any(element.shape != elements[0].shape for element in elements):
            distinct_shapes = {element.shape for element in elements}
            examples = " and ".join(map(shapes.format_shape, sorted(distinct_shapes)[:2]))
            raise InvalidArgumentError(
                f"stacked elements must have one shape, got unequal shapes {examples}"
            )
        rows = jnp.stack(elements) if elements else make_zeros(shape)[None][:0]
        shapes.merge_shapes(shape, rows.shape[1:])
        return DenseBuffer.from_rows(rows)

    def stack_elements(
        self, ctx: XlaOpKernelContext, shape: PartialShape = None, length: int | None = None
    ) -> Any:
        """Stack the elements on a new axis 0. `length` is their count, if the caller checked it."""
        if isinstance(self.element_dtype, Opaque):
            return self._stack_variants(ctx)
        buffer = self._convert_to_dense_buffer(ctx, shape)
        if length is None and ctx.try_constant(self.length) is None:
            buffer = buffer.clear_padding()
            length = ctx.length(buffer.bounded_length)
        return buffer.slice_prefix(ctx.length(self.length) if length is None else length)

    def _stack_variants(self, ctx: XlaOpKernelContext) -> Variants | PackedVariants:
        if isinstance(self.buffer, DenseBuffer) and (packed := self.buffer.try_pack_elements(ctx)):
            return packed
        elements = self.buffer.convert_to_ragged_buffer(ctx).elements
        return Variants.stack_rows([values.unpack_variants(ctx, x) for x in elements])

    def gather_elements(
        self, ctx: XlaOpKernelContext, indices: jax.Array, shape: PartialShape = None
    ) -> Any:
        """Stack the elements at the vector `indices`, which must be in range."""
        buffer = self._get_compatible_buffer(ctx, shape)
        if isinstance(buffer, RaggedBuffer) or isinstance(self.element_dtype, Opaque):
            selected = RaggedBuffer(buffer.get_element(ctx, i) for i in ctx.constant(indices))
            return self.replace_buffer(selected).stack_elements(ctx, shape)
        buffer = self._convert_to_dense_buffer(ctx, shape)
        if _are_prefix_indices(ctx, indices):
            return buffer.slice_prefix(indices.size)
        return jnp.take(buffer.indexable_rows, indices, 0, mode="clip")

    def scatter_elements(
        self, ctx: XlaOpKernelContext, indices: jax.Array, value: Any, *, should_add: bool = False
    ) -> Self:
        """Apply `set_element` to each of `indices` and the corresponding row of `value`."""
        self.validate_value(ctx, value, batch_rank=1)
        if isinstance(value := values.unpack_variants(ctx, value), Variants):
            return self._set_ragged_elements(
                ctx, ctx.constant(indices), value.unstack_rows(), should_add
            )
        if indices.shape != value.shape[:1]:
            raise InvalidArgumentError(
                f"indices must have shape [{value.shape[0]}], one for each row of value, "
                f"got {list(indices.shape)}"
            )
        row = jax.ShapeDtypeStruct(value.shape[1:], value.dtype)
        buffer = self.buffer.allocate_rows(row) if isinstance(self.buffer, DenseBuffer) else None
        if buffer is None or buffer.row_shape != row.shape:
            return self._set_ragged_elements(ctx, ctx.constant(indices), list(value), should_add)
        if _are_prefix_indices(ctx, indices):
            buffer = buffer.ensure_capacity(value.shape[0])
            value = value + buffer.slice_prefix(value.shape[0]) if should_add else value
            rows = lax.dynamic_update_slice_in_dim(buffer.rows, value, 0, 0)
        else:
            combiner: indexing.Combiner = "add" if should_add else "tensor_update"
            rows = indexing.scatter(ctx, buffer.rows, indices, value, combiner)
        mask = buffer.written_mask
        mask = None if mask is None else mask.at[indices].set(True)
        return self.replace_buffer(attrs.evolve(buffer, rows=rows, written_mask=mask))

    def _set_ragged_elements(
        self, ctx: XlaOpKernelContext, indices: Any, elements: Sequence[Any], should_add: bool
    ) -> Self:
        store = self.replace_buffer(self.buffer.convert_to_ragged_buffer(ctx))
        for index, element in zip(indices, elements, strict=True):
            store = store.set_element(ctx, INDEX_DTYPE(index), element, should_add=should_add)
        return store

    def split_tensor(
        self,
        ctx: XlaOpKernelContext,
        value: jax.Array,
        lengths: SliceLengths,
        *,
        should_add: bool = False,
    ) -> Self:
        """Split `value` on axis 0 into slices of `lengths` rows, and write them from index 0 on."""
        count, sizes = lengths
        if len(sizes) == 1:
            rows = value.reshape(count, *sizes, *value.shape[1:])
            indices = lax.iota(INDEX_DTYPE, count)
            return self.scatter_elements(ctx, indices, rows, should_add=should_add)
        bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
        elements = [lax.slice_in_dim(value, start, stop) for start, stop in bounds]
        return self._set_ragged_elements(ctx, range(count), elements, should_add)

    def concat_elements(
        self,
        ctx: XlaOpKernelContext,
        trailing_shape: PartialShape = None,
        leading_sizes: Sequence[int] = (),
        default_size: int | None = None,
    ) -> tuple[Any, Any]:
        """Return the elements concatenated on axis 0, and their int64 sizes on that axis.

        `trailing_shape` is their shape after axis 0. Unwritten element `i` has `leading_sizes[i]`
        rows. Past the end of `leading_sizes` it has `default_size` rows, or else as many as every
        written element has.
        """
        buffer = self.buffer
        row_shape = buffer.row_shape if isinstance(buffer, DenseBuffer) else None
        if row_shape == ():
            raise InvalidArgumentError(SCALAR_CONCAT_MESSAGE)
        if row_shape and all(
            size in (None, row_shape[0]) for size in (*leading_sizes, default_size)
        ):
            length = ctx.constant(cast(DenseBuffer, buffer).bounded_length).item()
            rows = self.stack_elements(ctx, shapes.prepend_axes([None], trailing_shape), length)
            result = rows.reshape(length * row_shape[0], *row_shape[1:])
            return result, jnp.full(length, row_shape[0], np.int64)

        elements = self.buffer.convert_to_ragged_buffer(ctx).elements
        declared_shape = shapes.drop_first_axis(self.element_shape)
        trailing_shape = shapes.merge_shapes(trailing_shape, declared_shape)
        written_elements = list(itertools.filterfalse(is_undefined, elements))
        for element in written_elements:
            if not element.ndim:
                raise InvalidArgumentError(SCALAR_CONCAT_MESSAGE)
            trailing_shape = shapes.merge_shapes(trailing_shape, element.shape[1:])
            shapes.merge_shapes((default_size,), element.shape[:1])
        if len(written_sizes := {element.shape[0] for element in written_elements}) == 1:
            (default_size,) = written_sizes

        def make_zeros(size: int | None, element_shape: PartialShape) -> Any:
            store = type(self)(RaggedBuffer(()), self.element_dtype, element_shape)
            return store._make_zero_element(shapes.prepend_axes([size], trailing_shape))

        declared_sizes = [*leading_sizes, *[default_size] * len(elements)]
        operands = [
            make_zeros(size, self.element_shape) if is_undefined(element) else element
            for element, size in zip(elements, declared_sizes, strict=False)
        ]
        sizes = [operand.shape[0] for operand in operands]
        return lax.concatenate([make_zeros(0, None), *operands], 0), jnp.array(sizes, np.int64)

    def widen(self, other: Self) -> Self:
        """Widen the buffer. A run-time or conflicting element shape becomes a run-time one."""
        shape = shapes.relax_shapes(self.element_shape, other.element_shape)
        has_runtime_shape = shape is not None and (
            self.runtime_element_shape is not None
            or other.runtime_element_shape is not None
            or not shapes.are_shapes_compatible(self.element_shape, other.element_shape)
        )
        return type(self)(
            values.widen(self.buffer, other.buffer),
            self.element_dtype,
            shape,
            self._encode_element_shape() if has_runtime_shape else None,
        )

    def _encode_element_shape(self) -> Any:
        if self.runtime_element_shape is not None:
            return self.runtime_element_shape
        return constraints.encode_constraint(shapes.encode_shape(self.element_shape))

    def merge_runtime_shape(self, shape_tensor: Any) -> Any:
        """Return the compatible `shape_tensor` with the sizes that the element shape defines."""
        encoded = constraints.encode_constraint(shape_tensor)
        return jnp.maximum(self._encode_element_shape(), encoded) - 1

    def zeros_like(self) -> Self:
        return self.replace_buffer(self.buffer.zeros_like())

    def add(self, ctx: XlaOpKernelContext, other: Self) -> Self:
        self.require_dtype(other.element_dtype)
        shape = shapes.merge_shapes(self.element_shape, other.element_shape)
        total = attrs.evolve(self, buffer=self.buffer.add(ctx, other.buffer), element_shape=shape)
        if self.runtime_element_shape is None and other.runtime_element_shape is None:
            return total
        encoded = jnp.maximum(self._encode_element_shape(), other._encode_element_shape())
        return attrs.evolve(total, runtime_element_shape=encoded)


def _are_prefix_indices(ctx: XlaOpKernelContext, indices: jax.Array) -> bool:
    """Return whether `indices` is the compile-time constant 0, 1, 2 and so on."""
    constant = ctx.try_constant(indices)
    return constant is not None and np.array_equal(constant, np.arange(len(constant)))
