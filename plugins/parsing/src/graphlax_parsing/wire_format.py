"""Reads and writes the varints and length prefixes of the protobuf wire format."""

import numpy as np
from google.protobuf.message import DecodeError

from graphlax.extend import get_message_class

MAX_VARINT_BYTES = 10


def read_varint(data: bytes, position: int, end: int) -> tuple[int, int]:
    """Return the low 32 bits of the varint at `position`, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : min(end, position + MAX_VARINT_BYTES)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value & 0xFFFFFFFF, position + index + 1
    raise DecodeError(f"the varint at offset {position} is not terminated")


def read_field(data: bytes, position: int, end: int, tag: int) -> tuple[int, int]:
    """Return the payload range of the length-delimited field at `position`. It may exceed `end`."""
    if position + 1 >= end or data[position] != tag:
        raise DecodeError(f"expected a field with tag {tag:#04x} at offset {position}")
    if (length := data[position + 1]) < 0x80:
        return position + 2, position + 2 + length
    length, start = read_varint(data, position + 1, end)
    return start, start + length


def encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def decode_packed_varints(payload: bytes) -> np.ndarray:
    if payload.isascii():  # Each varint is one byte.
        return np.frombuffer(payload, np.uint8).astype(np.int64)
    serialized = b"\x0a" + encode_varint(len(payload)) + payload
    return np.array(get_message_class("Int64List").FromString(serialized).value, np.int64)
