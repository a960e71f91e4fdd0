"""The image encoding ops: JPEG through Pillow, and PNG through imagecodecs."""

import io
from typing import Any

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError, make_string_array
from graphlax_media.containers import translate_codec_errors
from graphlax_media.registry import family

_CHANNELS_BY_FORMAT = {"": (1, 3), "grayscale": (1,), "rgb": (3,)}
_DENSITY_UNITS = {"in": 1, "cm": 2}
# The offset of the density unit in a file that starts with a JFIF segment.
_DENSITY_UNIT_OFFSET = 13
_JPEG_ATTRIBUTES = (
    *("format", "quality", "progressive", "optimize_size", "chroma_downsampling"),
    *("density_unit", "x_density", "y_density", "xmp_metadata"),
)


@family.host_kernel("EncodeJpeg", attributes=_JPEG_ATTRIBUTES)
def encode_jpeg(ctx: HostKernelContext) -> bytes:
    image_format, unit = ctx.attr("format"), ctx.attr("density_unit")
    if image_format not in _CHANNELS_BY_FORMAT or unit not in _DENSITY_UNITS:
        raise InvalidArgumentError(
            "format must be '', 'grayscale' or 'rgb' and density_unit must be 'in' or 'cm', got "
            f"{image_format!r} and {unit!r}"
        )
    encoded = _compress_jpeg(
        ctx.input("image", rank=3),
        ctx.attr("quality"),
        _CHANNELS_BY_FORMAT[image_format],
        progressive=ctx.attr("progressive"),
        optimize=ctx.attr("optimize_size"),
        subsampling="4:2:0" if ctx.attr("chroma_downsampling") else "4:4:4",
        dpi=(ctx.attr("x_density"), ctx.attr("y_density")),
        xmp=ctx.attr("xmp_metadata").encode(errors="surrogateescape"),
    )
    encoded[_DENSITY_UNIT_OFFSET] = _DENSITY_UNITS[unit]
    return bytes(encoded)


@family.host_kernel("EncodeJpegVariableQuality")
def encode_jpeg_variable_quality(ctx: HostKernelContext) -> bytes:
    image, quality = ctx.input("images", rank=3), int(ctx.input("quality", rank=0))
    return bytes(_compress_jpeg(image, quality, _CHANNELS_BY_FORMAT[""], dpi=(300, 300)))


def _compress_jpeg(
    image: np.ndarray, quality: int, channel_counts: tuple[int, ...], **options: Any
) -> bytearray:
    from PIL import Image

    if not 0 <= quality <= 100:
        raise InvalidArgumentError(f"quality must be in [0, 100], got {quality}")
    _check_image_shape(image, channel_counts)
    if image.shape[2] == 1:
        image, options = image[..., 0], options | {"subsampling": "4:4:4"}
    output = io.BytesIO()
    with translate_codec_errors("image"):
        Image.fromarray(image).save(output, "JPEG", quality=quality, **options)
    return bytearray(output.getbuffer())


@family.host_kernel("EncodePng", attributes=["compression"])
def encode_png(ctx: HostKernelContext) -> np.ndarray:
    import imagecodecs

    images, level = ctx.input("image"), ctx.attr("compression")
    if not -1 <= level <= 9:
        raise InvalidArgumentError(f"compression must be in [-1, 9], got {level}")
    _check_image_shape(images, (1, 2, 3, 4))
    batch = np.ascontiguousarray(images).reshape(-1, *images.shape[-3:])
    with translate_codec_errors("image"):
        encoded = [bytes(imagecodecs.png_encode(image, level)) for image in batch]
    return make_string_array(encoded, images.shape[:-3])


def _check_image_shape(image: np.ndarray, channel_counts: tuple[int, ...]) -> None:
    if image.ndim < 3 or not image.size or image.shape[-1] not in channel_counts:
        raise InvalidArgumentError(
            "image must be a non-empty [height, width, channels] with channels in "
            f"{channel_counts}, got shape {list(image.shape)}"
        )
