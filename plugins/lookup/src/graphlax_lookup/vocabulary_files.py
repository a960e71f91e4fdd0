"""Parses a vocabulary file as TensorFlow does."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphlax import InvalidArgumentError, TableSpec, make_string_array

# The special values of `key_index` and `value_index`.
LINE_NUMBER, WHOLE_LINE = -1, -2

_HEX_FLOAT_PATTERN = re.compile(rb"\s*[+-]?0x", re.IGNORECASE)


class VocabularyFormat(NamedTuple):
    """The attributes of InitializeTableFromTextFile."""

    key_index: int
    value_index: int
    vocab_size: int
    delimiter: str
    offset: int


def parse_vocabulary(
    contents: bytes, file_format: VocabularyFormat, spec: TableSpec
) -> tuple[np.ndarray, np.ndarray]:
    """Return the key and the value of each line of `contents`."""
    delimiter = file_format.delimiter.encode(errors="surrogateescape")
    if len(delimiter) != 1:
        raise InvalidArgumentError(f"delimiter must be 1 byte, got {delimiter!r}")
    lines = _split_lines(contents, file_format.vocab_size)

    def read_column(attribute: str, dtype: np.dtype[Any]) -> np.ndarray:
        index = getattr(file_format, attribute)
        is_invalid = (index == LINE_NUMBER and dtype != np.int64) or (
            index == WHOLE_LINE and dtype.kind not in "iO"
        )
        if is_invalid or index < WHOLE_LINE or dtype.kind not in "ifO":
            raise InvalidArgumentError(f"{attribute}={index} cannot provide dtype {dtype}")
        if index == LINE_NUMBER:
            return np.arange(len(lines), dtype=np.int64) + file_format.offset
        fields = lines if index == WHOLE_LINE else _select_fields(lines, delimiter, index)
        if dtype.hasobject:
            return make_string_array(fields)
        numbers = _parse_numbers(fields, dtype)
        # TensorFlow adds `offset` to int32 fields too, but not to int64 fields.
        return (
            (numbers + np.int64(file_format.offset)).astype(dtype) if dtype == np.int32 else numbers
        )

    return read_column("key_index", spec.key_dtype), read_column("value_index", spec.value_dtype)


def _split_lines(contents: bytes, vocab_size: int) -> list[bytes]:
    """A line loses one final carriage return. A byte order mark is part of the first line."""
    lines = contents.removesuffix(b"\r").replace(b"\r\n", b"\n").split(b"\n")
    if not lines[-1]:
        lines.pop()
    if vocab_size > len(lines):
        raise InvalidArgumentError(f"vocab_size={vocab_size} exceeds the line count {len(lines)}")
    if vocab_size >= 0:
        del lines[vocab_size:]
    if not lines:
        raise InvalidArgumentError(
            f"at least 1 line is required, got 0 with vocab_size={vocab_size}"
        )
    if b"" in lines:
        raise InvalidArgumentError(f"line {lines.index(b'') + 1} must not be empty")
    return lines


def _select_fields(lines: Sequence[bytes], delimiter: bytes, index: int) -> list[bytes]:
    fields = []
    for line_number, line in enumerate(lines, 1):
        if len(columns := line.split(delimiter, index + 1)) <= index:
            raise InvalidArgumentError(
                f"line {line_number} must have at least {index + 1} columns with "
                f"delimiter={delimiter!r}, got {len(columns)} in {line[:100]!r}"
            )
        fields.append(columns[index])
    return fields


def _parse_numbers(fields: Sequence[bytes], dtype: np.dtype[Any]) -> np.ndarray:
    parse_field = int if dtype.kind == "i" else _parse_float
    numbers = np.empty(len(fields), dtype)
    with np.errstate(over="ignore"):
        for index, field in enumerate(fields):
            try:
                if b"_" in field:  # Only Python allows this digit separator.
                    raise ValueError(field)
                numbers[index] = parse_field(field.partition(b"\0")[0])
            except (ValueError, OverflowError):
                raise InvalidArgumentError(
                    f"line {index + 1} must contain a valid {dtype}, got {field[:100]!r}"
                ) from None
    return numbers


def _parse_float(field: bytes) -> float:
    return float.fromhex(field.decode()) if _HEX_FLOAT_PATTERN.match(field) else float(field)
