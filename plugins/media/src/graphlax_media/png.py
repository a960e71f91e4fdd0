"""Decodes PNG with libpng, through imagecodecs, and converts the channels as TensorFlow does."""

import functools
import logging
import zlib
from collections.abc import Callable

import numpy as np

from graphlax import InvalidArgumentError
from graphlax_media.containers import ByteReader, check_image_size, translate_codec_errors

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PALETTE = 3
_CHANNELS_BY_COLOR_TYPE = {0: 1, 2: 3, _PALETTE: 3, 4: 2, 6: 4}
# The weights 0.299, 0.587 and 0.114 in libpng's fixed point.
_GRAY_WEIGHTS, _WEIGHT_BITS = np.array([9797, 19234, 3737], np.uint32), 15
_SRGB_GAMMA = 0.45455
# libpng treats a gamma this close to 1 as linear.
_GAMMA_THRESHOLD = 0.05

_Chunks = list[tuple[bytes, bytes]]


@functools.cache
def _load_decoder() -> Callable[[bytes], np.ndarray]:
    import imagecodecs

    # imagecodecs decodes an interlaced image correctly, but logs this warning for each one.
    logging.getLogger("imagecodecs").addFilter(lambda x: "Interlace handling" not in x.getMessage())
    return imagecodecs.png_decode


def decode_png(contents: bytes, channels: int, itemsize: int) -> np.ndarray:
    """Return a uint8 image if `itemsize` is 1, and otherwise a uint16 one."""
    chunks = _read_chunks(contents)
    payloads = {name: chunk[8:-4] for name, chunk in reversed(chunks) if name != b"IDAT"}
    header = ByteReader(payloads.get(b"IHDR", b""), "PNG header")
    width, height, bit_depth, color_type = header.read_fields(">IIBB")
    check_image_size("PNG", (height, width, 4), max(itemsize, bit_depth // 8))
    # Without the other ancillary chunks, libpng logs no warning about them.
    kept = [chunk for name, chunk in chunks if not name[:1].islower() or name == b"tRNS"]
    with translate_codec_errors("PNG"):
        image = np.atleast_3d(_load_decoder()(b"".join([SIGNATURE, *kept])))
    if not channels:
        channels = image.shape[2] if color_type == _PALETTE else _CHANNELS_BY_COLOR_TYPE[color_type]
    image = _convert_channels(image, channels, bit_depth, _get_gamma(payloads), itemsize)
    if itemsize == 1:
        return (image >> 8).astype(np.uint8) if bit_depth == 16 else image
    return image if bit_depth == 16 else image * np.uint16(0x101)


def _read_chunks(contents: bytes) -> _Chunks:
    """Return the name and the complete bytes of each chunk, up to IEND."""
    reader = ByteReader(contents, "PNG", len(SIGNATURE))
    chunks: _Chunks = []
    name = b""
    while name != b"IEND":
        start = reader.position
        length, name = reader.read_fields(">I4s")
        if not name.isalpha():
            raise InvalidArgumentError(f"a PNG chunk name must be four letters, got {name!r}")
        reader.position = start
        chunks.append((name, reader.read_bytes(length + 12)))
    if zlib.crc32(chunks[-1][1][4:-4]) != int.from_bytes(chunks[-1][1][-4:]):
        raise InvalidArgumentError("invalid PNG data: the checksum of IEND does not match")
    return chunks


def _get_gamma(payloads: dict[bytes, bytes]) -> float:
    if b"sRGB" in payloads:
        return _SRGB_GAMMA
    return int.from_bytes(payloads.get(b"gAMA", b"")[:4]) / 100_000 or 1.0


def _convert_channels(
    image: np.ndarray, channels: int, bit_depth: int, gamma: float, itemsize: int
) -> np.ndarray:
    if image.shape[2] == channels:
        return image
    color_count = 3 if image.shape[2] >= 3 else 1
    if channels == 1 and color_count == 3:
        return _convert_to_gray(image[..., :3], gamma, itemsize)[..., None]
    converted = np.empty((*image.shape[:2], channels), image.dtype)
    for channel in range(min(channels, 3)):
        converted[..., channel] = image[..., channel % color_count]
    if channels == 4:
        # TensorFlow does not scale the added alpha of a 1-, 2- or 4-bit image to 255.
        has_alpha = image.shape[2] > color_count
        converted[..., 3] = image[..., -1] if has_alpha else (1 << bit_depth) - 1
    return converted


def _convert_to_gray(rgb: np.ndarray, gamma: float, itemsize: int) -> np.ndarray:
    """Return the weighted sum of the channels, which is in linear light if `gamma` is not 1."""
    half, is_16_bit = 1 << (_WEIGHT_BITS - 1), rgb.itemsize == 2
    if max(abs(gamma - 1), abs(1 / gamma - 1)) <= _GAMMA_THRESHOLD:
        return ((rgb @ _GRAY_WEIGHTS + half * is_16_bit) >> _WEIGHT_BITS).astype(rgb.dtype)
    # For 16-bit input and 8-bit output, libpng's tables have 11 bits.
    shift, maximum = 5 if is_16_bit and itemsize == 1 else 0, np.iinfo(rgb.dtype).max
    levels = np.linspace(0, 1, (maximum >> shift) + 1)
    to_linear, from_linear = (
        np.floor(maximum * levels**exponent + 0.5).astype(rgb.dtype)
        for exponent in (round(1 / gamma, 5), gamma)
    )
    linear = (to_linear[rgb >> shift] @ _GRAY_WEIGHTS + half) >> _WEIGHT_BITS
    is_gray = (rgb[..., 0] == rgb[..., 1]) & (rgb[..., 0] == rgb[..., 2])
    return np.where(is_gray, rgb[..., 0], from_linear[linear >> shift])
