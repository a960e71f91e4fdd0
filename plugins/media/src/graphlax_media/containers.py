"""Bounds-checked reading of file headers, and the errors that all image formats share."""

import contextlib
import math
import struct
from collections.abc import Iterator
from typing import Any

from graphlax import Error, InvalidArgumentError, check_decoded_size


class ByteReader:
    """Reads `contents` in sequence. It raises `InvalidArgumentError` past the end."""

    def __init__(self, contents: bytes, format_name: str, position: int = 0) -> None:
        self.contents, self.position, self._format_name = contents, position, format_name

    def read_bytes(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self.contents):
            raise InvalidArgumentError(
                f"the {self._format_name} data is truncated: expected at least {self.position} "
                f"bytes, got {len(self.contents)}"
            )
        return self.contents[start : self.position]

    def read_fields(self, layout: str) -> tuple[Any, ...]:
        """Return the next values, in the `struct` format `layout`."""
        return struct.unpack(layout, self.read_bytes(struct.calcsize(layout)))


def check_image_size(format_name: str, shape: tuple[int, ...], itemsize: int = 1) -> None:
    check_decoded_size(math.prod(shape) * itemsize, f"a {format_name} image of shape {list(shape)}")


def check_channels(format_name: str, channels: int, supported: tuple[int, ...]) -> None:
    if channels not in supported:
        raise InvalidArgumentError(
            f"channels must be one of {supported} for this {format_name} image, got {channels}"
        )


@contextlib.contextmanager
def translate_codec_errors(format_name: str) -> Iterator[None]:
    """Raise `InvalidArgumentError` for the exceptions with which the codecs report bad data."""
    try:
        yield
    except Error:
        raise
    except (RuntimeError, ValueError, OSError, SyntaxError, EOFError, IndexError) as error:
        raise InvalidArgumentError(f"invalid {format_name} data: {error}") from None
