"""Operations on partial shapes, in which None is an unknown size or an unknown rank."""

from collections.abc import Sequence

import numpy as np

from graphlax.errors import InvalidArgumentError
from graphlax.graph import PartialShape

INVALID_SHAPE_MESSAGE = "element_shape must be -1 or a vector of sizes >= -1, got {}"


def decode_shape(value: np.ndarray) -> PartialShape:
    """Convert a shape tensor, in which -1 is an unknown size and a scalar -1 an unknown rank."""
    if value.ndim == 0 and value == -1:
        return None
    if value.ndim != 1 or any(isinstance(size, int) and size < -1 for size in value.tolist()):
        raise InvalidArgumentError(INVALID_SHAPE_MESSAGE.format(value))
    return tuple(None if size == -1 else size for size in value.tolist())


def encode_shape(shape: PartialShape) -> int | list[int]:
    """Return the contents of the shape tensor for `shape`. This inverts `decode_shape`."""
    return -1 if shape is None else [-1 if size is None else size for size in shape]


def format_shape(shape: PartialShape) -> str:
    if shape is None:
        return "<unknown>"
    return f"[{','.join('?' if size is None else str(size) for size in shape)}]"


def is_fully_defined(shape: PartialShape) -> bool:
    return shape is not None and None not in shape


def are_shapes_compatible(a: PartialShape, b: PartialShape) -> bool:
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(
        x is None or y is None or x == y for x, y in zip(a, b, strict=True)
    )


def merge_shapes(a: PartialShape, b: PartialShape) -> PartialShape:
    """Return the shape with every size that `a` or `b` defines. Raise if they are incompatible."""
    if not are_shapes_compatible(a, b):
        raise InvalidArgumentError(
            f"incompatible element shapes: element_shape={format_shape(a)} "
            f"must match {format_shape(b)}"
        )
    if a is None or b is None:
        return b if a is None else a
    return tuple(y if x is None else x for x, y in zip(a, b, strict=True))


def relax_shapes(a: PartialShape, b: PartialShape) -> PartialShape:
    """Return the shape with only the sizes on which `a` and `b` agree."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def prepend_axes(sizes: Sequence[int | None], shape: PartialShape) -> PartialShape:
    return None if shape is None else (*sizes, *shape)


def drop_first_axis(shape: PartialShape) -> PartialShape:
    return None if shape is None else shape[1:]
