"""Decodes BMP as TensorFlow does: uncompressed rows, with any palette or channel masks ignored."""

import numpy as np

from graphlax import InvalidArgumentError
from graphlax_media.containers import ByteReader, check_channels, check_image_size

# The stored channel of red, green, blue and alpha, by the number of stored channels.
_SOURCE_CHANNELS = {1: (0, 0, 0), 3: (2, 1, 0), 4: (2, 1, 0, 3)}


def decode_bmp(contents: bytes, channels: int, itemsize: int) -> np.ndarray:
    check_channels("BMP", channels, (0, 3, 4))
    offset, width, signed_height, bit_count = ByteReader(contents, "BMP").read_fields(
        "<10xi4xii2xh2x"
    )
    height, stored_count = abs(signed_height), bit_count // 8
    if stored_count not in _SOURCE_CHANNELS or width <= 0 or not height or offset < 0:
        raise InvalidArgumentError(
            "a BMP image must have 8, 24 or 32 bits per pixel, a positive size and a non-negative "
            f"data offset, got {bit_count} bits, size {height}x{width} and offset {offset}"
        )
    shape = height, width, channels or stored_count
    check_image_size("BMP", shape, itemsize)
    row_size = (width * stored_count + 3) // 4 * 4
    if len(contents) != (expected_size := offset + height * row_size):
        raise InvalidArgumentError(
            f"invalid BMP data: its header declares {expected_size} bytes, got {len(contents)}"
        )
    pixels = np.ndarray(
        (height, width, stored_count), np.uint8, contents, offset, (row_size, stored_count, 1)
    )
    pixels = pixels[::-1] if signed_height > 0 else pixels
    image = np.full(shape, 255, np.uint8)
    for channel, source in enumerate(_SOURCE_CHANNELS[stored_count][: shape[2]]):
        image[..., channel] = pixels[..., source]
    return image
