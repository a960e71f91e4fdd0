"""The values on a graph's edges that are not arrays."""

import abc
import math
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import attrs
import jax
import jax.numpy as jnp

from graphlax.errors import InvalidArgumentError

T = TypeVar("T")

STATIC = {"static": True}


class Resource:
    """A handle to mutable state, such as a variable or a TensorArray.

    A kernel reads and assigns `value`, which is an array or any pytree of arrays. The core threads
    it through loops, branches and calls. A kernel creates a resource by returning a new one.
    """

    __slots__ = ("__weakref__", "value")

    def __init__(self, value: Any) -> None:
        self.value = value


def static(**options: Any) -> Any:
    """Mark a field of a `pytree` class as known at compile time. It must be hashable."""
    return attrs.field(metadata=STATIC, **options)


def pytree(cls: type[T]) -> type[T]:
    """Register the attrs class `cls` as a pytree, which edges, loops and branches can carry."""
    fields = attrs.fields(cls)  # type: ignore[arg-type]
    static_fields = [field.name for field in fields if field.metadata.get("static")]
    data_fields = [field.name for field in fields if field.name not in static_fields]
    return jax.tree_util.register_dataclass(cls, data_fields, static_fields)


class Composite:
    """Base of pytree values with their own join, zero and sum, such as lists and optionals."""

    def widen(self, other: Self) -> Self:
        """Return this value converted to an abstract type that can also represent `other`.

        Called at control-flow joins: after a branch, and at a loop's carry. `a.widen(b)` and
        `b.widen(a)` must have the same structure and shapes. The leaves of `other` are NumPy arrays
        if constant, and else `jax.ShapeDtypeStruct`. If no common type exists, return `self`: the
        core then unrolls the loop, or runs the loop or branch from the host.
        """
        return widen_fields(self, other)

    def zeros_like(self) -> Self:
        """Return the result of ZerosLike for this value. By default, raise."""
        raise InvalidArgumentError(
            f"ZerosLike requires that class {type(self).__name__} override Composite.zeros_like"
        )

    def add(self, ctx: Any, other: Self) -> Self:
        """Return the sum with `other`, for the AddN node of `ctx`. By default, raise."""
        raise InvalidArgumentError(
            f"AddN requires that class {type(self).__name__} override Composite.add"
        )


@pytree
@attrs.frozen
class Undefined:
    """The result of code that did not run. At a control-flow join it widens to any value."""


UNDEFINED = Undefined()


@pytree
@attrs.frozen
class Text:
    """A constant string tensor, in row-major order. Strings are never run-time values."""

    items: tuple[bytes, ...] = static()
    shape: tuple[int, ...] = static(default=())

    def __str__(self) -> str:
        return " ".join(item.decode(errors="replace") for item in self.items)


@pytree
@attrs.frozen
class Variants(Composite):
    """A tensor of lists or other composites, in row-major order. A scalar is not wrapped."""

    items: tuple[Any, ...] = attrs.field(converter=tuple[Any, ...])
    shape: tuple[int, ...] = static()

    @classmethod
    def from_value(cls, value: Any) -> "Variants":
        """Return `value` as a `Variants`, wrapping it if it is a scalar."""
        return value if isinstance(value, Variants) else cls([value], ())

    @classmethod
    def stack_rows(cls, rows: Sequence[Any]) -> "Variants":
        """Stack `rows`, which are variant values of one shape, on a new axis 0."""
        tensors = list(map(cls.from_value, rows))
        shape, *other_shapes = {tensor.shape for tensor in tensors} or {()}
        if other_shapes:
            raise InvalidArgumentError(
                "rows must be variant tensors of one shape, got unequal shapes "
                f"{list(shape)} and {list(other_shapes[0])}"
            )
        return cls((item for tensor in tensors for item in tensor.items), (len(tensors), *shape))

    def unstack_rows(self) -> list[Any]:
        """Return the rows along axis 0, unwrapped if they are scalars."""
        row_count, row_shape = self.shape[0], self.shape[1:]
        row_size = math.prod(row_shape)
        rows = (self.items[i * row_size : (i + 1) * row_size] for i in range(row_count))
        return [Variants(row, row_shape).unwrap_scalar() for row in rows]

    def unwrap_scalar(self) -> Any:
        """Return the value for a graph edge, unwrapping a scalar. This inverts `from_value`."""
        return self if self.shape else self.items[0]

    def zeros_like(self) -> Self:
        return type(self)(map(zeros_like, self.items), self.shape)

    def add(self, ctx: Any, other: Self) -> Self:
        pairs = zip(self.items, unpack_variants(ctx, other).items, strict=True)
        return type(self)((add(ctx, *pair) for pair in pairs), self.shape)


class PackedVariants(Composite, abc.ABC):
    """A vector of variants that share their arrays, such as the rows of a ragged tensor.

    Unlike with `Variants`, its length may be symbolic and an index may be a run-time value.
    """

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int]: ...

    @abc.abstractmethod
    def get_item(self, ctx: Any, index: Any) -> Any:
        """Return the item at the int32 scalar `index`, which is not checked."""

    @abc.abstractmethod
    def unpack_items(self, ctx: Any) -> Variants:
        """Return the items as separate values, at a graph break if necessary."""

    def add(self, ctx: Any, other: Any) -> Any:
        return self.unpack_items(ctx).add(ctx, other)


class PackableVariant(Composite, abc.ABC):
    """A variant of which a list stacks to `PackedVariants`."""

    @abc.abstractmethod
    def pack_rows(self, ctx: Any) -> PackedVariants | None:
        """Pack this value, whose leaves have one row for each item. Return None if unsupported."""


def unpack_variants(ctx: Any, value: Any) -> Any:
    """Return `value` as `Variants` if it is `PackedVariants`, and otherwise unchanged."""
    return value.unpack_items(ctx) if isinstance(value, PackedVariants) else value


def zeros_like(value: Any) -> Any:
    """Return zeros like `value`, which is a `Composite`, an array or any pytree."""
    if isinstance(value, Composite):
        return value.zeros_like()
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype) if is_tensor(x) else x, value)


def add(ctx: Any, a: Any, b: Any) -> Any:
    """Return the sum of `a` and `b`, which are composites or arrays. UNDEFINED counts as zero."""
    if isinstance(a, Undefined) or isinstance(b, Undefined):
        return b if isinstance(a, Undefined) else a
    if isinstance(a, Composite):
        return a.add(ctx, b)
    if is_tensor(a) and a.shape != b.shape:
        raise InvalidArgumentError(
            f"addends a and b must have equal shapes, got {list(a.shape)} and {list(b.shape)}"
        )
    return a + b if is_tensor(a) else a


def is_tensor(value: object) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "shape")


def placeholder(other: Any) -> Any:
    """Return a value of the abstract type of `other`, for a slot that is never read.

    It copies the constant leaves of `other`, so that they stay constant at a control-flow join.
    """

    def fill_leaf(leaf: Any) -> Any:
        is_constant = not isinstance(leaf, jax.ShapeDtypeStruct)
        return leaf if is_constant else jax.lax.full(leaf.shape, 0, leaf.dtype)

    return jax.tree.map(fill_leaf, other)


def widen(value: Any, other: Any) -> Any:
    """Apply `Composite.widen` to any `value`. UNDEFINED becomes a placeholder for `other`."""
    if isinstance(value, Undefined):
        return placeholder(other)
    if type(value) is not type(other):
        return value
    return value.widen(other) if isinstance(value, Composite) else widen_fields(value, other)


def widen_fields(value: T, other: Any) -> T:
    """Widen each direct child of the pytree node `value` with the same child of `other`."""
    children, structure = _flatten_one_level(value)
    other_children, other_structure = _flatten_one_level(other)
    if structure != other_structure or jax.tree_util.treedef_is_leaf(structure):
        return value
    return structure.unflatten(map(widen, children, other_children))


def _flatten_one_level(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)
