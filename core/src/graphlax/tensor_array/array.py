"""TensorArray, the mutable resource of TF1 graphs, with its gradient arrays."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import values
from graphlax.context import XlaOpKernelContext
from graphlax.errors import InvalidArgumentError
from graphlax.graph import PartialShape
from graphlax.op_defs import DType, Opaque
from graphlax.tensor_array import shapes
from graphlax.tensor_array.buffers import INDEX_DTYPE, DenseBuffer, convert_index
from graphlax.tensor_array.element_store import ElementStore
from graphlax.tensor_array.slice_lengths import resolve_slice_lengths
from graphlax.values import Composite, Resource, pytree, static


@pytree
@attrs.frozen
class TensorArrayState(Composite):
    """The value of a TensorArray's resource."""

    store: ElementStore
    # One bool per element, since a second write is an error. None with `checks=False`.
    written_flags: ElementStore | None
    # The gradient arrays, by their source.
    gradients: dict[str, ElementStore]
    is_dynamic: bool = static()
    has_identical_shapes: bool = static()

    def widen(self, other: Self) -> Self:
        """Widen every store. A gradient array that only `other` has is all zeros in the result."""
        gradients = dict(self.gradients)
        for source, other_store in other.gradients.items():
            capacity = getattr(other_store.buffer, "capacity", 0)
            zeros = DenseBuffer.from_length(self.store.length, capacity)
            gradient = gradients.get(source, other_store.replace_buffer(zeros))
            gradients[source] = gradient.widen(other_store)
        store, written_flags = values.widen(
            (self.store, self.written_flags), (other.store, other.written_flags)
        )
        return attrs.evolve(self, store=store, written_flags=written_flags, gradients=gradients)


@pytree
@attrs.frozen
class TensorArray:
    """A reference to the array that TensorFlow's TensorArrayV3 ops access through a `handle`.

    A write modifies the array in place. Each method performs the checks of the TensorFlow op that
    it names, so a second write to an index raises. In a gradient array, writes add. With
    `checks=False` every write adds and an index out of range wraps, as in TensorFlow's XLA bridge.
    An index or a length is a Python integer or an int32 array. An unwritten element reads as zeros.
    """

    # The value of every `flow` output. A flow only orders the ops on an array.
    FLOW: ClassVar[np.float32] = np.float32(0)

    resource: Resource
    # The key in `TensorArrayState.gradients`, or None for the forward array.
    gradient_source: str | None = static(default=None)

    @classmethod
    def from_length(
        cls,
        ctx: XlaOpKernelContext,
        length: Any,
        dtype: Any,
        element_shape: PartialShape = None,
        *,
        is_dynamic: bool = False,
        has_identical_shapes: bool = False,
    ) -> Self:
        """Return a new array of `length` unwritten elements (TensorArrayV3).

        With `is_dynamic`, a write past the end extends the array. With `has_identical_shapes`, a
        write raises unless its element has the shape of the other elements.
        """
        length = convert_index(length, "length")
        ctx.check(length >= 0, "TensorArray size must be non-negative, got {}", length)
        dtype = dtype if isinstance(dtype, Opaque) else np.dtype(dtype)
        store = ElementStore.from_length(ctx, length, dtype, element_shape)
        flags = ElementStore.from_length(ctx, length, np.dtype(bool), ()) if ctx.checks else None
        has_identical_shapes &= not isinstance(dtype, Opaque)  # Every variant is a scalar.
        return cls(Resource(TensorArrayState(store, flags, {}, is_dynamic, has_identical_shapes)))

    @classmethod
    def from_input(cls, ctx: XlaOpKernelContext, name: str) -> Self:
        """Return the array whose handle is the input `name`. Raise for any other input."""
        handle = ctx.input(name)
        array = handle if isinstance(handle, cls) else cls(ctx.resource(name))
        if not isinstance(content := array.resource.value, TensorArrayState):
            actual = "a tensor" if values.is_tensor(content) else type(content).__name__
            raise InvalidArgumentError(
                f"input {name!r} must be a TensorArray handle, got a resource containing {actual}"
            )
        return array

    @property
    def handle(self) -> Any:
        """The value that a kernel returns for the array's `resource` output."""
        return self.resource if self.gradient_source is None else self

    @property
    def _array_state(self) -> TensorArrayState:
        return self.resource.value

    @property
    def store(self) -> ElementStore:
        """The current elements."""
        source = self.gradient_source
        return self._array_state.store if source is None else self._array_state.gradients[source]

    @property
    def length(self) -> Any:
        """The number of elements, as an int32 scalar (TensorArraySizeV3)."""
        return self.store.length

    @property
    def element_dtype(self) -> DType:
        return self.store.element_dtype

    @property
    def element_shape(self) -> PartialShape:
        """The declared element shape."""
        return self.store.element_shape

    @property
    def _can_grow(self) -> bool:
        return self._array_state.is_dynamic and self.gradient_source is None

    def read_element(self, ctx: XlaOpKernelContext, index: Any) -> Any:
        """Return the element at `index` (TensorArrayReadV3)."""
        index = self._check_or_wrap_indices(ctx, convert_index(index, "index"), "read from")
        return self.store.get_element(ctx, index)

    def gather_elements(
        self, ctx: XlaOpKernelContext, indices: Any, element_shape: PartialShape = None
    ) -> Any:
        """Return the elements at the vector `indices`, stacked (TensorArrayGatherV3)."""
        indices = convert_index(indices, "indices", rank=1)
        indices = self._check_or_wrap_indices(ctx, indices, "read from")
        return self.store.gather_elements(ctx, indices, element_shape)

    def stack_elements(self, ctx: XlaOpKernelContext, element_shape: PartialShape = None) -> Any:
        """Return the elements stacked on a new axis 0 (TensorArrayPack)."""
        return self.store.stack_elements(ctx, element_shape)

    def concat_elements(
        self, ctx: XlaOpKernelContext, trailing_shape: PartialShape = None
    ) -> tuple[Any, Any]:
        """Return the elements concatenated on axis 0, and their sizes on it (TensorArrayConcatV3).

        `trailing_shape` is the shape of an element after axis 0.
        """
        return self.store.concat_elements(ctx, trailing_shape)

    def write_element(self, ctx: XlaOpKernelContext, index: Any, value: Any) -> None:
        """Write `value` at `index` (TensorArrayWriteV3)."""

        def update_store(store: ElementStore, index: Any, should_add: bool) -> ElementStore:
            return store.set_element(ctx, index, value, should_add=should_add)

        self._apply_update(ctx, convert_index(index, "index"), update_store)

    def scatter_elements(self, ctx: XlaOpKernelContext, indices: Any, value: Any) -> None:
        """Write the rows of `value` at the vector `indices` (TensorArrayScatterV3)."""

        def update_store(store: ElementStore, indices: Any, should_add: bool) -> ElementStore:
            return store.scatter_elements(ctx, indices, value, should_add=should_add)

        self._apply_update(ctx, convert_index(indices, "indices", rank=1), update_store)

    def unstack_tensor(self, ctx: XlaOpKernelContext, value: Any) -> None:
        """Write the rows of `value` from index 0 on (TensorArrayUnpack)."""
        self.scatter_elements(ctx, lax.iota(INDEX_DTYPE, value.shape[0]), value)

    def split_tensor(self, ctx: XlaOpKernelContext, value: Any, lengths: Any) -> None:
        """Write consecutive slices of `value` with `lengths` rows (TensorArraySplitV3)."""
        lengths = resolve_slice_lengths(ctx, value, lengths)
        if not self._can_grow:
            slice_count = jnp.asarray(lengths.slice_count, INDEX_DTYPE)
            message = "len(lengths) must equal TensorArray size={}, got {}"
            ctx.check(self.length == slice_count, message, self.length, slice_count)

        def update_store(store: ElementStore, _: Any, should_add: bool) -> ElementStore:
            return store.split_tensor(ctx, value, lengths, should_add=should_add)

        self._apply_update(ctx, lax.iota(INDEX_DTYPE, lengths.slice_count), update_store)

    def get_gradient(
        self, ctx: XlaOpKernelContext, source: str, shape_to_prepend: Any = None
    ) -> Self:
        """Return the gradient array named `source`, which starts as zeros (TensorArrayGradV3).

        If it is new, the integer vector `shape_to_prepend` is prepended to its element shape.
        """
        source = f"{self.gradient_source or ''}/{source}"
        if source not in self._array_state.gradients:
            zeros = self.store.zeros_like()
            if shape_to_prepend is not None:
                sizes = tuple(ctx.constant(shape_to_prepend).ravel().tolist())
                zeros = _prepend_element_axes(zeros, sizes)
            self._set_gradient(source, zeros)
        return type(self)(self.resource, source)

    def _set_gradient(self, source: str, store: ElementStore) -> None:
        gradients = {**self._array_state.gradients, source: store}
        self.resource.value = attrs.evolve(self._array_state, gradients=gradients)

    def _check_or_wrap_indices(self, ctx: XlaOpKernelContext, indices: Any, action: str) -> Any:
        length = self.length
        if not ctx.checks:
            return jnp.mod(indices, lax.max(length, INDEX_DTYPE(1)))
        if indices.ndim:
            ctx.check_indices(indices, length)
        else:
            message = f"cannot {action} index {{}}: index must be in [0, size={{}})"
            ctx.check((indices >= 0) & (indices < length), message, indices, length)
        return indices

    def _apply_update(
        self,
        ctx: XlaOpKernelContext,
        indices: Any,
        update_store: Callable[[ElementStore, Any, bool], ElementStore],
    ) -> None:
        """Check a write to `indices`, and assign `update_store(store, indices, should_add)`."""
        state, store, flags = self._array_state, self.store, self._array_state.written_flags
        if self._can_grow:
            if indices.ndim:
                ctx.check(indices >= 0, "indices must be non-negative, got min(indices) < 0")
            else:
                ctx.check(indices >= 0, "index must be non-negative, got {}", indices)
            max_index = jnp.max(indices, initial=-1) if indices.ndim else indices
            store = store.extend_length_to_index(ctx, max_index)
            flags = None if flags is None else flags.extend_length_to_index(ctx, max_index)
        else:
            indices = self._check_or_wrap_indices(ctx, indices, "write to")
        store = update_store(store, indices, self.gradient_source is not None or not ctx.checks)
        if self.gradient_source is not None:
            self._set_gradient(self.gradient_source, store)
            return
        if state.has_identical_shapes and not isinstance(store.buffer, DenseBuffer):
            element_shapes = sorted({leaf.shape for leaf in jax.tree.leaves(store.buffer)})
            raise InvalidArgumentError(
                "identical_element_shapes=True requires one shape for all elements, "
                f"got {' and '.join(map(shapes.format_shape, element_shapes))}"
            )
        flags = None if flags is None else _set_written_flags(ctx, flags, indices)
        self.resource.value = attrs.evolve(state, store=store, written_flags=flags)


def _set_written_flags(ctx: XlaOpKernelContext, flags: ElementStore, indices: Any) -> ElementStore:
    """Set `flags` at `indices`, and check that they are distinct and were not set."""
    if not indices.ndim:
        message = "index must refer to an unwritten element, got {}, which has already been written"
        ctx.check(~flags.get_element(ctx, indices), message, indices)
        return flags.set_element(ctx, indices, jnp.asarray(True))
    constant = ctx.try_constant(indices)
    sorted_indices = jnp.sort(indices) if constant is None else np.sort(constant)
    are_distinct = jnp.all(sorted_indices[1:] != sorted_indices[:-1])
    message = "indices must be distinct and unwritten, got an index that has already been written"
    ctx.check(are_distinct & ~flags.gather_elements(ctx, indices, ()).any(), message)
    return flags.scatter_elements(ctx, indices, jnp.ones(indices.shape, bool))


def _prepend_element_axes(zeros: ElementStore, sizes: tuple[int, ...]) -> ElementStore:
    """Return a store like `zeros` whose elements have additional leading axes of `sizes`."""

    def make_expanded_zeros(x: Any, axis: int = 0) -> Any:
        return jnp.zeros((*x.shape[:axis], *sizes, *x.shape[axis:]), x.dtype)

    buffer = zeros.buffer
    if isinstance(buffer, DenseBuffer):
        buffer = attrs.evolve(
            buffer, rows=jax.tree.map(lambda x: make_expanded_zeros(x, 1), buffer.rows)
        )
    else:
        buffer = jax.tree.map(make_expanded_zeros, buffer)
    shape = shapes.prepend_axes(sizes, zeros.element_shape)
    return attrs.evolve(zeros, buffer=buffer, element_shape=shape)
