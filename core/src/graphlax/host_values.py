"""The values that stay on the host: string tensors, assets, and the state of host kernels."""

import reprlib
from typing import Any, Self

import numpy as np

from graphlax import limits
from graphlax.errors import InvalidArgumentError, LimitError
from graphlax.values import Resource, Text


class HostValue:
    """Base of the variants and resource contents that only host kernels can use.

    It must be immutable, so that a call which fails leaves no update behind.
    """

    __slots__ = ()


class Asset(bytes):
    """The path of one of a model's files, with the `contents` that it had when the model loaded."""

    contents: bytes

    def __new__(cls, path: bytes, contents: bytes) -> Self:
        asset = super().__new__(cls, path)
        asset.contents = contents
        return asset

    def __getnewargs__(self) -> tuple[Any, ...]:
        return bytes(self), self.contents


def read_asset(path: bytes) -> bytes:
    """Return the contents of the file `path`, an element of a string tensor."""
    if not isinstance(path, Asset):
        raise InvalidArgumentError(
            f"filename must be an asset of the model, got {reprlib.repr(path)}: a model reads "
            "only files inside its own directory, and only while it loads"
        )
    return path.contents


def check_decoded_size(byte_count: int, description: str) -> None:
    """Raise `LimitError` if `byte_count` exceeds `MAX_DECODED_BYTES`. Call it before allocating."""
    if byte_count > limits.MAX_DECODED_BYTES:
        raise LimitError(
            f"{description} requires {byte_count:,} bytes, which exceeds "
            f"MAX_DECODED_BYTES={limits.MAX_DECODED_BYTES:,}"
        )


def is_string_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.hasobject


def is_host_value(value: Any) -> bool:
    """Return whether `value`, or the content of the resource `value`, cannot enter a program."""
    content = value.value if isinstance(value, Resource) else value
    return isinstance(content, HostValue) or is_string_array(content)


def make_string_array(items: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Return the iterable `items` of `bytes` as a string tensor. It is a vector without `shape`."""
    array = np.fromiter(items, object)
    return array if shape is None else array.reshape(shape)


def convert_text_to_array(text: Text) -> np.ndarray:
    return make_string_array(text.items, text.shape)


def convert_to_string_array(value: Any, name: str) -> np.ndarray:
    """Return a new string tensor for `bytes`, `str`, nested lists of them, or an array of them."""
    array = np.array(value.numpy() if hasattr(value, "numpy") else value, object)
    items = array.ravel().tolist()
    if set(map(type, items)) <= {bytes}:
        return array
    for item in items:
        if not isinstance(item, bytes | str | bytearray | memoryview):
            is_ragged = isinstance(item, list | tuple | np.ndarray)
            actual = "rows of unequal length" if is_ragged else type(item).__name__
            raise InvalidArgumentError(f"input {name!r} must contain bytes or str, got {actual}")
    try:
        encoded = [x.encode() if isinstance(x, str) else bytes(x) for x in items]
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"input {name!r} must be valid Unicode: {error}") from None
    return make_string_array(encoded, array.shape)
