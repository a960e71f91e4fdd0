"""The elements of a TensorList, TensorArray or stack that is on the host.

An element is a NumPy array, or a `HostValue` for a scalar variant. An unwritten one is None.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import attrs
import numpy as np

from graphlax import DType, HostValue, InvalidArgumentError, Opaque, PartialShape, partial_shapes

# The elements are in a persistent trie of dicts, so a write copies only one node of each level.
# A level's key is the index, shifted right by one of these.
TRIE_SHIFTS = (18, 12, 6, 0)


def _insert_into_trie(node: dict[int, Any], index: int, element: Any, level: int = 0) -> Any:
    shift = TRIE_SHIFTS[level]
    key = index >> shift
    child = _insert_into_trie(node.get(key, {}), index, element, level + 1) if shift else element
    return {**node, key: child}


def _get_shape(element: Any) -> tuple[int, ...]:
    return getattr(element, "shape", ())


@attrs.frozen(eq=False)
class HostStore(HostValue):
    """An immutable sequence, whose reads and writes take constant time."""

    dtype: DType
    element_shape: PartialShape
    length: int = 0
    # Negative if the length is unlimited.
    max_length: int = -1
    trie: dict[int, Any] = attrs.field(factory=dict)

    def require_dtype(self, dtype: DType) -> Self:
        if type(dtype) is not type(self.dtype) or dtype != self.dtype:
            raise InvalidArgumentError(f"the element dtype must be {self.dtype}, got {dtype}")
        return self

    def set_length(self, length: int) -> Self:
        """Truncate to `length`, or append unwritten elements."""
        if length < 0:
            raise InvalidArgumentError(f"the length must be non-negative, got {length}")
        trie = self.trie
        for index in range(length, self.length):
            trie = _insert_into_trie(trie, index, None)
        return attrs.evolve(self, length=length, trie=trie)

    def check_index(self, index: int) -> None:
        if not 0 <= index < self.length:
            raise InvalidArgumentError(f"index must be in [0, length={self.length}), got {index}")

    def get_element(self, index: int) -> Any:
        self.check_index(index)
        node: Any = self.trie
        for shift in TRIE_SHIFTS:
            if (node := node.get(index >> shift)) is None:
                break
        return node

    def set_elements(self, pairs: Iterable[tuple[int, Any]]) -> Self:
        """Write each element at its index. An index past the end extends the sequence."""
        trie, length = self.trie, self.length
        for index, element in pairs:
            if index < 0:
                raise InvalidArgumentError(f"index must be non-negative, got {index}")
            if element is not None:
                partial_shapes.merge_shapes(self.element_shape, _get_shape(element))
            trie, length = _insert_into_trie(trie, index, element), max(length, index + 1)
        return type(self)(self.dtype, self.element_shape, length, self.max_length, trie)

    def push_element(self, element: Any) -> Self:
        if self.length == self.max_length:
            raise InvalidArgumentError(
                f"cannot push to a full list: length {self.length} must be less than "
                f"max_num_elements={self.max_length}"
            )
        return self.set_elements([(self.length, element)])

    def pop_element(self, shape: PartialShape = None) -> tuple[Self, Any]:
        if not self.length:
            raise InvalidArgumentError("cannot pop an empty list: length must be positive, got 0")
        return self.set_length(self.length - 1), self.read_element(self.length - 1, shape)

    def read_element(self, index: int, shape: PartialShape = None) -> Any:
        """Return the element at `index`. An unwritten element reads as zeros."""
        if (element := self.get_element(index)) is not None:
            return element
        return self._make_zeros(self._infer_shape(shape, map(self.get_element, range(self.length))))

    def gather_elements(self, indices: Iterable[int], shape: PartialShape) -> np.ndarray:
        elements = list(map(self.get_element, indices))
        shape = self._infer_shape(shape, elements)
        stacked = self._make_zeros((len(elements), *shape))
        for position, element in enumerate(elements):
            if element is not None:
                partial_shapes.merge_shapes(shape, _get_shape(element))
                stacked[position, ...] = element
        return stacked

    def concat_elements(
        self, shape: PartialShape, leading_sizes: Sequence[int] = ()
    ) -> list[np.ndarray]:
        """Return the elements concatenated on axis 0, and their sizes on it.

        If element `i` is unwritten and `shape[0]` is unknown, it has `leading_sizes[i]` rows.
        """
        elements = list(map(self.get_element, range(self.length)))
        shape = partial_shapes.merge_shapes(self.element_shape, shape)
        written_shapes = [_get_shape(x) for x in elements if x is not None]
        if () in (shape, *written_shapes):
            raise InvalidArgumentError("concatenation requires elements of rank >= 1, got a scalar")
        row_shape = partial_shapes.drop_first_axis(shape)
        for written_shape in written_shapes:
            row_shape = partial_shapes.merge_shapes(row_shape, written_shape[1:])
        row_shape = _require_defined_shape(row_shape)
        for index, element in enumerate(elements):
            if element is None:
                size = shape[0] if shape and shape[0] is not None else leading_sizes[index]
                elements[index] = self._make_zeros((size, *row_shape))
        lengths = np.array(list(map(len, elements)), np.int64)
        return [np.concatenate([self._make_zeros((0, *row_shape)), *elements]), lengths]

    def _infer_shape(self, shape: PartialShape, elements: Iterable[Any]) -> tuple[int, ...]:
        """Merge `shape` with the declared shape and, if necessary, with those of `elements`."""
        shape = partial_shapes.merge_shapes(self.element_shape, shape)
        if not partial_shapes.is_fully_defined(shape):
            for element in (x for x in elements if x is not None):
                shape = partial_shapes.merge_shapes(shape, _get_shape(element))
        return _require_defined_shape(shape)

    def _make_zeros(self, shape: tuple[int, ...]) -> np.ndarray:
        if not isinstance(self.dtype, Opaque):
            return np.zeros(shape, self.dtype)
        return np.full(shape, b"" if self.dtype is Opaque.STRING else None, object)


def _require_defined_shape(shape: Any) -> tuple[int, ...]:
    if not partial_shapes.is_fully_defined(shape):
        raise InvalidArgumentError(
            "without a written element, element_shape must be fully defined, got "
            f"{partial_shapes.format_shape(shape)}"
        )
    return shape


def unstack_rows(tensor: Any, row_count: int | None = None) -> list[Any]:
    """Return the rows of `tensor`, which must have `row_count` rows if that is given."""
    shape = _get_shape(tensor)
    if not shape or row_count not in (None, shape[0]):
        expected = "at least a vector" if row_count is None else f"a tensor of {row_count} rows"
        raise InvalidArgumentError(f"the value must be {expected}, got shape {list(shape)}")
    return [x if isinstance(x, HostValue) else tensor[i, ...] for i, x in enumerate(tensor)]


def split_rows(tensor: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    if tensor.shape[:1] != (lengths.sum(),) or (lengths < 0).any():
        raise InvalidArgumentError(
            "lengths must be non-negative and sum to the row count of a tensor of shape "
            f"{list(tensor.shape)}, got {lengths}"
        )
    return [tensor[a:b] for a, b in itertools.pairwise([0, *lengths.cumsum().tolist()])]
