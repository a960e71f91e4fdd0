"""The values of a program: single-assignment arrays and compile-time constants."""

import functools
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from graphlax import limits
from graphlax.errors import LimitError
from graphlax.ir.affine import Affine, Interval, Symbol

if TYPE_CHECKING:
    from graphlax.ir.ops import Apply

# In a shape-polymorphic program, a dimension may also be one of JAX's symbolic dimensions.
Shape = tuple[int, ...]

# Integer arrays up to this size are indices or shapes. Range analysis tracks each element.
MAX_INDEX_VECTOR_SIZE = 16
# The size that cost estimates assume for a symbolic dimension.
NOMINAL_DIMENSION_SIZE = 128

_serial_counter = itertools.count()


def allocate_serial() -> int:
    """Return a serial number above that of every existing value, and below all later ones."""
    return next(_serial_counter)


def is_static(shape: Shape) -> bool:
    """Return whether every dimension of `shape` is a Python `int`, so none is symbolic."""
    return all(isinstance(size, int) for size in shape)


def to_python_int(value: Any) -> Any:
    """Return `value` as an `int` if it is a NumPy integer, and otherwise unchanged.

    JAX returns some sizes and axes as NumPy integers.
    """
    return int(value) if isinstance(value, np.integer) else value


def count_elements(shape: Shape) -> int:
    """Return the product of `shape`, with `NOMINAL_DIMENSION_SIZE` for a symbolic dimension."""
    return math.prod(
        size if isinstance(size, int | np.integer) else NOMINAL_DIMENSION_SIZE for size in shape
    )


@functools.cache
def get_dtype_bounds(dtype: Any) -> Interval | None:
    """Return the inclusive range of an integer or bool `dtype`, or None for any other dtype."""
    if dtype == np.bool_:
        return 0, 1
    is_integer = isinstance(dtype, np.dtype) and dtype.kind in "iu"
    return (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if is_integer else None


def get_dtype_extremes(dtype: Any) -> tuple[Any, Any]:
    """Return the lowest and the highest value of a real `dtype`."""
    return get_dtype_bounds(dtype) or (-np.inf, np.inf)


class Var:
    """An array that is assigned once, or a constant. Values compare and hash by identity.

    Attributes:
        shape: The dimensions, as a tuple.
        dtype: A NumPy dtype, or one of JAX's extended dtypes.
        size: The number of elements. It is an estimate if `shape` has symbolic dimensions.
        serial: A number that increases in the order in which values are created.
        value: The contents if they are known at compile time, and otherwise None. A constant is in
            scope everywhere, and no op defines it. Create one with `make_constant`.
        producer: The `Apply` that a `Builder` appended to define this value, or None. A pass that
            defines the value in another way must reset it to None, as `make_alias` does.
    """

    __slots__ = (
        "__weakref__", "_bounds", "_expressions", "dtype", "producer", "serial", "shape", "size",
        "value",
    )  # fmt: skip

    def __init__(self, shape: Sequence[int], dtype: Any, bounds: Interval | None = None) -> None:
        """Create a value. `bounds` is a proved inclusive range of its integer elements."""
        self.shape, self.dtype, self.size = tuple(shape), dtype, count_elements(tuple(shape))
        self.serial = allocate_serial()
        self.value: np.ndarray | None = None
        self.producer: Apply | None = None
        self._bounds = bounds
        self._expressions: np.ndarray | None = None

    def __repr__(self) -> str:
        return f"%{self.serial}:{self.type}"

    @property
    def type(self) -> str:
        """The dtype and shape as text, such as "float32[2,3]"."""
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    @property
    def nbytes(self) -> int:
        """The size of the dense array in bytes."""
        return self.size * int(self.dtype.itemsize)

    @property
    def is_integer(self) -> bool:
        """Whether the dtype is a signed or unsigned integer type. It is false for bool."""
        return self.dtype != np.bool_ and get_dtype_bounds(self.dtype) is not None

    @property
    def is_index(self) -> bool:
        """Whether this is an integer array of 1 to `MAX_INDEX_VECTOR_SIZE` elements."""
        return 0 < self.size <= MAX_INDEX_VECTOR_SIZE and self.is_integer

    @property
    def bounds(self) -> Interval:
        """The inclusive `(low, high)` range of all elements of an integer or bool array.

        It is the range of the dtype if no tighter one is known.
        """
        if self._bounds is None and self.value is not None and self.size:
            distinct = collapse_broadcast(self.value)
            self._bounds = int(distinct.min()), int(distinct.max())
        return self._bounds or get_dtype_bounds(self.dtype) or (0, 0)

    @property
    def affine_expressions(self) -> np.ndarray:
        """An object array with the `Affine` expression of each element. Requires `is_index`."""
        if self._expressions is None:
            if self.value is not None:
                expressions = [Affine(element) for element in self.value.ravel().tolist()]
            else:
                expressions = [Affine(0, {Symbol(self, self.bounds): 1}) for _ in range(self.size)]
            self._expressions = np.array(expressions, object).reshape(self.shape)
        return self._expressions

    @property
    def affine_expression(self) -> Affine:
        """The `Affine` expression of an integer array that has one element."""
        return self.affine_expressions.item()

    def set_range(self, bounds: Interval | None, expressions: np.ndarray | None = None) -> None:
        """Replace `bounds` and `affine_expressions`. None means that nothing is known.

        Rewrites rely on both, so they must hold for every input.
        """
        self._bounds, self._expressions = bounds, expressions

    def clone_var(self, bounds: Interval | None = None) -> "Var":
        """Return a new, non-constant value of this shape and dtype, with the range `bounds`."""
        return Var(self.shape, self.dtype, bounds)

    def get_producer(self, *primitive_names: str) -> "Apply | None":
        """Return `producer` if its name is one of `primitive_names`, and otherwise None."""
        return self.producer if self.producer and self.producer.name in primitive_names else None

    def is_constant_fill(self, fill_value: int) -> bool:
        """Return whether this is a non-empty constant whose elements all equal `fill_value`.

        A constant that stores more than `MAX_INDEX_VECTOR_SIZE` elements after `collapse_broadcast`
        is not inspected, and the result is false.
        """
        if self.value is None or not self.size:
            return False
        distinct = collapse_broadcast(self.value)
        return distinct.size <= MAX_INDEX_VECTOR_SIZE and bool((distinct == fill_value).all())

    def to_abstract_value(self) -> jax.ShapeDtypeStruct:
        """Return the shape and dtype as a `jax.ShapeDtypeStruct`."""
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


class UninitializedBuffer(Var):
    """A constant for a buffer whose every element is written before it is read.

    Its `value` is all zeros, but a pass may substitute any array of the same shape and dtype.
    """

    __slots__ = ()

    def __init__(self, shape: Sequence[int], dtype: Any) -> None:
        super().__init__(shape, dtype)
        self.value = np.broadcast_to(np.zeros((), dtype), shape)


def check_tensor_sizes(*variables: Var) -> None:
    """Raise `LimitError` if one of `variables` is larger than `limits.MAX_TENSOR_BYTES`."""
    for var in variables:
        if var.nbytes > limits.MAX_TENSOR_BYTES:
            max_size = f"{limits.MAX_TENSOR_BYTES // limits.GIB} GiB"
            raise LimitError(
                f"tensor of type {var.type} has {var.nbytes:,} bytes, which is larger than "
                f"{max_size} (MAX_TENSOR_BYTES={limits.MAX_TENSOR_BYTES:,})"
            )


def collapse_broadcast(array: np.ndarray) -> np.ndarray:
    """Return a view of `array` in which each axis of stride 0 has size 1.

    This is the inverse of `np.broadcast_to`, except that the rank stays the same.
    """
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


_MAX_INTERNED_ELEMENTS = 4096
_interned_constants: "weakref.WeakValueDictionary[Any, Var]" = weakref.WeakValueDictionary()


def make_constant(value: Any, dtype: Any = None) -> Var:
    """Return the constant `np.asarray(value, dtype)`. The caller must not modify that array later.

    Constants are interned: equal ones that are small, or that broadcast a small array, are one
    object.
    """
    array = np.asarray(value, dtype)
    distinct = collapse_broadcast(array)
    if (
        1 < distinct.size <= 2**16
        and (collapsed := _collapse_repeated_axes(distinct)).size <= _MAX_INTERNED_ELEMENTS
    ):
        distinct, array = (
            collapsed,
            array if collapsed is distinct else np.broadcast_to(collapsed, array.shape),
        )
    content = distinct.tobytes() if distinct.size <= _MAX_INTERNED_ELEMENTS else id(array)
    key = (array.shape, array.dtype, distinct.shape, content)
    if (var := _interned_constants.get(key)) is None:
        var = _interned_constants[key] = Var(array.shape, array.dtype)
        var.value = array
    return var


def _collapse_repeated_axes(array: np.ndarray) -> np.ndarray:
    """Return `array` with size 1 on each axis along which its slices are bitwise equal."""
    for axis, size in enumerate(array.shape):
        first = array.take([0], axis)
        if size > 1 and first.tobytes() == array.take([-1], axis).tobytes():
            array = first if first.repeat(size, axis).tobytes() == array.tobytes() else array
    return array


def make_filled_constant(shape: Shape, fill_value: Any, dtype: Any) -> Var:
    """Return a constant whose elements all equal `fill_value`. It stores only one element."""
    return make_constant(np.broadcast_to(np.asarray(fill_value, dtype), shape))
