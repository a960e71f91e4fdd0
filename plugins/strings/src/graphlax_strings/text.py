"""Case conversion, stripping, lengths, substrings and concatenation."""

import functools
import itertools
import math
import operator
import re
import reprlib
from typing import Any

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError, make_string_array
from graphlax_strings.arrays import (
    check_indices,
    get_bytes_attr,
    get_int_input,
    map_elements,
    require_shape,
    validate_output_shape,
)
from graphlax_strings.registry import family

UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


@family.host_kernel("StringLower", "StringUpper", attributes=["encoding"])
def convert_case(ctx: HostKernelContext) -> np.ndarray:
    encoding, is_lower = ctx.attr("encoding"), ctx.op == "StringLower"
    if not encoding:
        return map_elements(bytes.lower if is_lower else bytes.upper, ctx.input("input"))
    if encoding != "utf-8":
        raise InvalidArgumentError(f"encoding must be '' or 'utf-8', got {encoding!r}")
    convert_text = str.lower if is_lower else str.upper
    # TensorFlow passes each element to ICU as a null-terminated string.
    return map_elements(
        lambda x: convert_text(x.partition(b"\0")[0].decode(errors="replace")).encode(),
        ctx.input("input"),
    )


@family.host_kernel("StringStrip")
def strip_whitespace(ctx: HostKernelContext) -> np.ndarray:
    return map_elements(bytes.strip, ctx.input("input"))


def _is_character_unit(ctx: HostKernelContext) -> bool:
    if (unit := ctx.attr("unit")) not in ("BYTE", "UTF8_CHAR"):
        raise InvalidArgumentError(f"unit must be 'BYTE' or 'UTF8_CHAR', got {unit!r}")
    return unit == "UTF8_CHAR"


def _count_characters(text: bytes) -> int:
    return len(text.translate(None, UTF8_CONTINUATION_BYTES))


@family.host_kernel("StringLength", attributes=["unit"])
def compute_string_lengths(ctx: HostKernelContext) -> np.ndarray:
    count_units = _count_characters if _is_character_unit(ctx) else len
    return map_elements(count_units, ctx.input("input"), np.int32)


def _validate_position(text: bytes, position: int, unit_count: int) -> int:
    """Return `position` as a non-negative offset."""
    if not -unit_count <= position <= unit_count:
        raise InvalidArgumentError(
            f"pos {position} is out of range for the string {reprlib.repr(text)} of length "
            f"{unit_count}"
        )
    return position + unit_count if position < 0 else position


def _slice_bytes(text: bytes, position: int, length: int) -> bytes:
    start = _validate_position(text, position, len(text))
    return text[start:] if length < 0 else text[start : start + length]


@functools.cache
def _compile_character_pattern() -> re.Pattern[bytes]:
    return re.compile(rb".[\x80-\xbf]*", re.DOTALL)


def _slice_characters(text: bytes, position: int, length: int) -> bytes:
    if text.isascii() and length >= 0:
        return _slice_bytes(text, position, length)
    characters = _compile_character_pattern().findall(text)
    start = _validate_position(text, position, len(characters))
    if position < 0 and length < 0:
        raise InvalidArgumentError(
            f"with unit='UTF8_CHAR', pos={position} requires a non-negative len, got {length}"
        )
    return b"".join(characters[start : start + max(length, 0)])


@family.host_kernel("Substr", attributes=["unit"])
def extract_substrings(ctx: HostKernelContext) -> np.ndarray:
    positions = ctx.input("pos")
    lengths = require_shape(ctx, "len", positions.shape)
    operands = np.broadcast_arrays(ctx.input("input"), positions, lengths)
    slice_text = _slice_characters if _is_character_unit(ctx) else _slice_bytes
    substrings = map(slice_text, *(x.ravel().tolist() for x in operands))
    return make_string_array(substrings, operands[0].shape)


@family.host_kernel("Add")
def concatenate_strings(ctx: HostKernelContext) -> Any:
    return np.add(*ctx.inputs())


@family.host_kernel("UnsortedSegmentJoin", attributes=["separator"])
def join_segments(ctx: HostKernelContext) -> np.ndarray:
    texts, segment_count = ctx.input("inputs"), get_int_input(ctx, "num_segments")
    rank = max(ctx.input("segment_ids").ndim, 1)
    segment_ids = require_shape(ctx, "segment_ids", texts.shape[:rank])
    validate_output_shape(shape := (segment_count, *texts.shape[rank:]))
    check_indices(segment_ids, segment_count, "segment_ids")
    order = segment_ids.argsort(axis=None, kind="stable")
    splits = segment_ids.ravel()[order].searchsorted(np.arange(segment_count + 1)).tolist()
    columns = texts.reshape(len(order), math.prod(shape[1:]))[order].T.tolist()
    separator, ranges = get_bytes_attr(ctx, "separator"), itertools.pairwise(splits)
    # TensorFlow adds no separator before the first non-empty string.
    segments = (itertools.dropwhile(operator.not_, x[a:b]) for a, b in ranges for x in columns)
    return make_string_array(map(separator.join, segments), shape)
