"""TensorFlow's nests, and the pytrees that represent its composite tensors."""

import collections
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from graphlax.errors import ModelFormatError


class SparseTensor(NamedTuple):
    indices: Any
    values: Any
    dense_shape: Any


class RaggedTensor(NamedTuple):
    flat_values: Any
    nested_row_splits: tuple[Any, ...]


class IndexedSlices(NamedTuple):
    values: Any
    indices: Any
    dense_shape: Any


@functools.lru_cache(maxsize=1024)
def make_named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """Return a named tuple class, cached so that `lax.scan` sees one structure across traces."""
    try:
        return collections.namedtuple(name, fields, rename=True)
    except (ValueError, SyntaxError):
        raise ModelFormatError(
            f"named tuple name must be a valid identifier, got {name!r}"
        ) from None


def is_nest(value: Any) -> bool:
    is_composite = any(has_fields(value, tuple_type) for tuple_type in (SparseTensor, RaggedTensor))
    return isinstance(value, list | tuple | Mapping) or attrs.has(type(value)) or is_composite


def has_fields(value: Any, tuple_type: Any) -> bool:
    return all(hasattr(value, field) for field in tuple_type._fields)


def get_children(nest: Any) -> dict[Any, Any]:
    """Return the items of `nest` by key or index, in TensorFlow's flattening order."""
    if isinstance(nest, Mapping):
        return {key: nest[key] for key in sorted(nest)}
    if isinstance(nest, list | tuple):
        return dict(enumerate(nest))
    return dict(enumerate(attrs.astuple(nest, recurse=False))) if attrs.has(type(nest)) else {}
