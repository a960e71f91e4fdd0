"""Decodes WebP with libwebp, through Pillow."""

import io

import numpy as np

from graphlax_media.containers import (
    ByteReader,
    check_channels,
    check_image_size,
    translate_codec_errors,
)

_ANIMATION_FLAG = 2


def decode_webp(contents: bytes, channels: int, is_animated: bool) -> np.ndarray:
    """Return `[frames, height, width, channels]`, with one frame unless `is_animated`."""
    from PIL import WebPImagePlugin

    has_animation = False
    if contents[12:16] == b"VP8X":  # Pillow allocates this canvas when it opens the file.
        flags, *sizes = ByteReader(contents, "WebP").read_fields("20xB3x3s3s")
        width, height = (int.from_bytes(size, "little") + 1 for size in sizes)
        check_image_size("WebP", (height, width, 4))
        has_animation = bool(flags & _ANIMATION_FLAG)
    with (
        translate_codec_errors("WebP"),
        WebPImagePlugin.WebPImageFile(io.BytesIO(contents)) as file,
    ):
        mode = "RGBA" if has_animation else file.mode
        check_channels("WebP", channels, (0, len(mode)) if mode == file.mode else (0,))
        shape = file.n_frames if is_animated else 1, file.height, file.width, len(mode)
        check_image_size("WebP", shape)
        images = np.empty(shape, np.uint8)
        for index in range(len(images)):
            file.seek(index)
            images[index] = file.convert(mode)
    return images
