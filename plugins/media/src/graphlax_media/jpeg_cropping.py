"""Crops a JPEG with the result of libjpeg's partial decoding, which TensorFlow uses.

libjpeg widens the window leftward to a block boundary, and treats both sides of that span as
edges of the image: it does not interpolate subsampled chroma across them. So the first and the last
column of a crop can differ from those of the whole image, and this module recomputes them.
"""

import numpy as np

from graphlax import InvalidArgumentError
from graphlax_media import jpeg

# An Adobe segment that declares RGB components, so that the decoder converts no colors.
_NO_COLOR_TRANSFORM = (jpeg.ADOBE_SEGMENT, b"Adobe\0\x64\0\0\0\0\0")
# The contributions of Cb and Cr to red, green and blue, with 16 fractional bits.
_CHROMA_WEIGHTS = np.array([[0, -22554, 116130], [91881, -46802, 0]])
_BLOCK_WIDTH = 16


def decode_and_crop_jpeg(
    contents: bytes, window: list[int], channels: int, options: jpeg.JpegOptions
) -> np.ndarray:
    image = jpeg.decode_jpeg(contents, channels, 1, options)
    top, left, height, width = window if len(window) == 4 else [0] * 4
    bottom, right = top + height, left + width
    if not (0 <= top < bottom <= image.shape[0] and 0 <= left < right <= image.shape[1]):
        raise InvalidArgumentError(
            "crop_window must be a non-empty [y, x, height, width] inside the image of size "
            f"{list(image.shape[:2])}, got {window}"
        )
    if image.shape[2] == 3 and image.shape[1] > 4 and options.fancy_upscaling:
        _recompute_edge_columns(image, contents, left, right, options)
    return image[top:bottom, left:right].copy()


def _recompute_edge_columns(
    image: np.ndarray, contents: bytes, left: int, right: int, options: jpeg.JpegOptions
) -> None:
    import simplejpeg

    span_start = left - left % (_BLOCK_WIDTH // options.ratio)
    columns = [left] if left == span_start > 0 else []
    columns += [right - 1] if right % 2 == 0 and right < image.shape[1] else []
    is_narrow = right - span_start <= 2
    if not (columns or is_narrow):
        return
    header = jpeg.read_header(contents)
    _, _, colorspace, subsampling = simplejpeg.decode_jpeg_header(
        jpeg.replace_segments(contents, header, header.segments), strict=False
    )
    # At other ratios, the inverse DCT or replication scales the chroma.
    interpolated_ratios = {"420": (1,), "422": (1, 2, 4)}.get(subsampling, ())
    if colorspace != "YCbCr" or options.ratio not in interpolated_ratios:
        return
    replicating_options = options._replace(fancy_upscaling=False)
    if is_narrow:  # A single chroma column is not interpolated vertically either.
        image[:] = jpeg.decode_jpeg(contents, 3, 1, replicating_options)
        return
    segments = [_NO_COLOR_TRANSFORM, *jpeg.remove_application_segments(header.segments)]
    components = jpeg.decode_jpeg(
        jpeg.replace_segments(contents, header, segments), 3, 1, replicating_options
    )
    for column in columns:
        luma, chroma = np.split(components[:, column].astype(np.int64), [1], axis=1)
        if subsampling == "420":
            chroma = _interpolate_rows(chroma, rounding_bias=8 - column % 2)
        image[:, column] = (luma + ((chroma - 128) @ _CHROMA_WEIGHTS + 0x8000 >> 16)).clip(0, 255)


def _interpolate_rows(chroma: np.ndarray, rounding_bias: int) -> np.ndarray:
    """Weight each row of `chroma`, whose rows come in equal pairs, 3:1 with the adjacent pair."""
    rows = np.arange(len(chroma))
    adjacent = chroma.take(rows + np.where(rows % 2, 1, -1), axis=0, mode="clip")
    return np.asarray(4 * (3 * chroma + adjacent) + rounding_bias >> 4)
