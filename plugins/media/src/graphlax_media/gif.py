"""Decodes GIF frames with giflib, through imagecodecs, and composites them as TensorFlow does.

TensorFlow ignores the logical screen size and the disposal methods, unlike other decoders.
It returns the frames that precede any corrupt data.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from graphlax import InvalidArgumentError
from graphlax_media.containers import (
    ByteReader,
    check_channels,
    check_image_size,
    translate_codec_errors,
)

_IMAGE, _EXTENSION, _TRAILER = b",", b"!", b";"
_GRAPHIC_CONTROL = b"\xf9"
_HAS_PALETTE, _IS_INTERLACED = 0x80, 0x40

_T = TypeVar("_T")


class _Frame(NamedTuple):
    left: int
    top: int
    width: int
    height: int
    flags: int
    palette: bytes
    transparent_index: int | None
    compressed: bytes


def decode_gif(contents: bytes, channels: int, itemsize: int, is_animated: bool) -> np.ndarray:
    """Return `[frames, height, width, 3]`, with only the first frame unless `is_animated`."""
    check_channels("GIF", channels, (0, 3))
    frames = _collect_valid_prefix(_read_frames(contents))
    decoded_frames = frames if is_animated else frames[:1]
    check_image_size("GIF", (len(decoded_frames), *_get_image_shape(frames)), itemsize)
    rasters = _collect_valid_prefix(map(_decompress_frame, decoded_frames))
    shape = _get_image_shape(frames[: len(rasters)] if is_animated else frames)
    images = np.zeros((len(rasters), *shape), np.uint8)
    for index, raster in enumerate(rasters):
        if index:
            images[index] = images[index - 1]
        _draw_frame(frames[index], raster, images[index])
    return images


def _collect_valid_prefix(frames: Iterator[_T]) -> list[_T]:
    """Return the `frames` before the first invalid one. There must be at least one."""
    collected = []
    try:
        for frame in frames:
            collected.append(frame)
    except InvalidArgumentError:
        if not collected:
            raise
    if not collected:
        raise InvalidArgumentError("invalid GIF data: it contains no image")
    return collected


def _get_image_shape(frames: list[_Frame]) -> tuple[int, int, int]:
    return max(frame.height for frame in frames), max(frame.width for frame in frames), 3


def _read_frames(contents: bytes) -> Iterator[_Frame]:
    reader = ByteReader(contents, "GIF")
    global_palette = _read_palette(reader, *reader.read_fields("10xB2x"))
    controls: list[bytes] = []
    while (block_type := reader.read_bytes(1)) != _TRAILER:
        if block_type == _EXTENSION:
            label, blocks = reader.read_bytes(1), _read_sub_blocks(reader)
            controls += [blocks] if label == _GRAPHIC_CONTROL else []
        elif block_type == _IMAGE:
            left, top, width, height, flags = reader.read_fields("<4HB")
            palette = _read_palette(reader, flags) or global_palette
            control, controls = controls[0] if controls else b"\0", []
            transparent_index = control[4] if control[0] == 4 and control[1] & 1 else None
            compressed = reader.read_bytes(1) + _read_sub_blocks(reader)
            yield _Frame(left, top, width, height, flags, palette, transparent_index, compressed)
        else:
            raise InvalidArgumentError(f"invalid GIF data: unknown block type {block_type!r}")


def _read_palette(reader: ByteReader, flags: int) -> bytes:
    return reader.read_bytes(6 << (flags & 7)) if flags & _HAS_PALETTE else b""


def _read_sub_blocks(reader: ByteReader) -> bytes:
    """Return a sequence of sub-blocks, including their lengths and the terminator."""
    start = reader.position
    while length := reader.read_bytes(1)[0]:
        reader.position += length
    return reader.contents[start : reader.position]


def _decompress_frame(frame: _Frame) -> np.ndarray:
    """Return the palette indices of `frame`, by decoding a file that has no other frame."""
    import imagecodecs

    size = struct.pack("<HH", frame.width, frame.height)
    screen = b"GIF89a" + size + bytes([_HAS_PALETTE | 7, 0, 0]) + bytes(3 * 256)
    descriptor = _IMAGE + bytes(4) + size + bytes([frame.flags & _IS_INTERLACED])
    with translate_codec_errors("GIF"):
        return imagecodecs.gif_decode(
            screen + descriptor + frame.compressed + _TRAILER, asrgb=False
        ).reshape(frame.height, frame.width)


def _draw_frame(frame: _Frame, indices: np.ndarray, canvas: np.ndarray) -> None:
    region = canvas[frame.top :, frame.left :][: frame.height, : frame.width]
    indices = indices[: region.shape[0], : region.shape[1]]
    palette = np.frombuffer(frame.palette, np.uint8).reshape(-1, 3)
    if (largest := indices.max(initial=0)) >= len(palette):
        raise InvalidArgumentError(
            f"invalid GIF data: color index {largest} exceeds the palette size {len(palette)}"
        )
    is_opaque = True if frame.transparent_index is None else indices != frame.transparent_index
    np.copyto(region, palette.take(indices, axis=0), where=np.expand_dims(is_opaque, -1))
