import contextlib
import io
import itertools
import os
import random
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import graphlax
from graphlax.testing import Calls, Case, make_strings, op, table

IS_EXHAUSTIVE = os.environ.get("GRAPHLAX_EXHAUSTIVE") == "1"
MUTATION_COUNT = 500 if IS_EXHAUSTIVE else 30


def make_pixels(*shape, limit=256):
    return (
        np.random.default_rng(shape)
        .integers(limit, size=shape)
        .astype(np.min_scalar_type(limit - 1))
    )


def encode_with_pillow(image_format, mode="RGB", size=(37, 50), frame_count=1, **options):
    pixels = make_pixels(frame_count, *size, Image.getmodebands(mode))
    first, *others = (Image.frombytes(mode, size[::-1], frame.tobytes()) for frame in pixels)
    output = io.BytesIO()
    first.save(output, image_format, save_all=bool(others), append_images=others, **options)
    return output.getvalue()


def encode_png_chunk(name, payload):
    return struct.pack(">I", len(payload)) + name + payload + zlib.crc32(name + payload).to_bytes(4)


# The first row, the first column and the two strides of each pass.
ADAM7 = [
    (0, 0, 8, 8),
    (0, 4, 8, 8),
    (4, 0, 8, 4),
    (0, 2, 4, 4),
    (2, 0, 4, 2),
    (0, 1, 2, 2),
    (1, 0, 2, 1),
]


def encode_png(color_type, depth, has_transparency=False, is_interlaced=False, **chunks):
    pixels = make_pixels(9, 11, {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[color_type], limit=1 << depth)
    passes = [pixels[y::dy, x::dx] for y, x, dy, dx in ADAM7] if is_interlaced else [pixels]
    rows = (row.reshape(-1, 1) >> np.arange(depth)[::-1] & 1 for image in passes for row in image)
    if color_type == 3:
        chunks["PLTE"] = make_pixels(3 << depth).tobytes()
    if has_transparency:
        chunks["tRNS"] = b"\0\x80" if color_type == 3 else pixels[0, 0].astype(">u2").tobytes()
    header = struct.pack(">IIBBxxB", 11, 9, depth, color_type, is_interlaced)
    data = zlib.compress(b"".join(b"\0" + np.packbits(row).tobytes() for row in rows))
    chunks = {"IHDR": header, **chunks, "IDAT": data, "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        encode_png_chunk(k.encode(), x) for k, x in chunks.items()
    )


def encode_gif(*frames):
    """Each frame is (left, top, width, height, transparent index or None, disposal method)."""
    blocks = [b"GIF89a", struct.pack("<HHBxx", 30, 30, 0x83), make_pixels(48).tobytes()]
    for left, top, width, height, transparent, disposal in frames:
        flags = disposal << 2 | (transparent is not None)
        blocks.append(struct.pack("<3sBxxBx", b"!\xf9\x04", flags, transparent or 0))
        # With a clear code before each pixel, every LZW code is one byte.
        codes = b"".join(bytes([2, 128, x]) for x in make_pixels(height * width, limit=16))
        descriptor = struct.pack("<c4HBB", b",", left, top, width, height, 0x40 * (height > 8), 7)
        blocks.append(descriptor + codes + b"\x01\x81\0")
    return b"".join(blocks) + b";"


def replace_bytes(data, offset, replacement):
    return data[:offset] + replacement + data[offset + len(replacement) :]


def make_calls(name, files, **attributes):
    def decode_file(contents):
        return getattr(tf.raw_ops, name)(contents=contents, **attributes)

    case = Calls(decode_file, [[make_strings(file)] for file in files])
    case.op = name
    return case


JPEG = encode_with_pillow("JPEG")
CMYK_JPEG = encode_with_pillow("JPEG", "CMYK")
JPEGS = [
    JPEG,
    *(encode_with_pillow("JPEG", subsampling=x, quality=98) for x in ("4:4:4", "4:2:2")),
    encode_with_pillow("JPEG", progressive=True),
    encode_with_pillow("JPEG", keep_rgb=True),
    encode_with_pillow("JPEG", restart_marker_blocks=2),
    encode_with_pillow("JPEG", "L"),
    encode_with_pillow("JPEG", size=(1, 9)),
    encode_with_pillow("JPEG", size=(3, 6)),
    encode_with_pillow("JPEG", size=(5, 40)),
    CMYK_JPEG,
    CMYK_JPEG.replace(b"Adobe", b"Other"),
    JPEG + b"trailing data",
    JPEG.replace(b"\xff\xc0", b"extraneous bytes\xff\xc0", 1),
    JPEG[:-2] + b"extraneous bytes\xff\xd9",
    JPEG[:-100] + b"\xff\xd9",
    JPEG[:-100],
    JPEG[:100],
    # Sampling factors of 4x1 and 1x2 for luma.
    *(replace_bytes(JPEG, JPEG.index(b"\xff\xc0") + 11, x) for x in (b"\x41", b"\x12")),
]
PNGS = [
    encode_png(color_type, depth, has_transparency, is_interlaced)
    for color_type, depths in {
        0: (1, 2, 4, 8, 16),
        2: (8, 16),
        3: (1, 4, 8),
        4: (8, 16),
        6: (8, 16),
    }.items()
    for depth, has_transparency in itertools.product(depths, {False, color_type < 4})
    for is_interlaced in (False, True)
] + [
    encode_png(2, depth, **chunks)
    for depth in (8, 16)
    for chunks in ({"sRGB": b"\0"}, {"gAMA": (55_000).to_bytes(4)}, {"gAMA": (100_000).to_bytes(4)})
]
GIF = encode_gif((0, 0, 5, 9, 3, 2), (2, 1, 4, 3, 5, 3), (1, 1, 2, 2, None, 1))
GIFS = [
    GIF,
    encode_gif((1, 2, 3, 4, None, 0)),
    encode_gif((0, 0, 2, 2, None, 0), (0, 0, 4, 3, 1, 0), (9, 9, 2, 2, None, 0)),
    encode_gif(),
    GIF[:-5],
    encode_with_pillow("GIF", frame_count=2),
]
BMP = encode_with_pillow("BMP", size=(3, 5))
BMPS = [
    *(encode_with_pillow("BMP", mode, (3, 5)) for mode in ("L", "RGB", "RGBA")),
    replace_bytes(BMP, 22, struct.pack("<i", -3)),
    BMP + b"\0",
]
WEBPS = [
    encode_with_pillow("WEBP", mode, (9, 12), frame_count, lossless=is_lossless)
    for mode, frame_count, is_lossless in itertools.product(("RGB", "RGBA"), (1, 3), (False, True))
]
EACH_FORMAT = [JPEG, encode_png(6, 16), encode_png(2, 8), *GIFS[:2], BMP, *WEBPS[::2], b"", b"text"]

test_decoding_matches_tensorflow = table(
    {
        **{f"jpeg-{x}-channels": make_calls("DecodeJpeg", JPEGS, channels=x) for x in (0, 1, 3)},
        **{f"jpeg-ratio-{x}": make_calls("DecodeJpeg", JPEGS, ratio=x) for x in (2, 4, 8)},
        "jpeg-accurate": make_calls("DecodeJpeg", JPEGS, dct_method="INTEGER_ACCURATE"),
        "jpeg-simple-upscaling": make_calls("DecodeJpeg", JPEGS, fancy_upscaling=False),
        "jpeg-shape": make_calls("ExtractJpegShape", JPEGS + EACH_FORMAT, output_type=tf.int64),
        **{
            f"png-{channels}-channels-{dtype}": make_calls(
                "DecodePng", PNGS, channels=channels, dtype=dtype
            )
            for channels, dtype in itertools.product((0, 1, 3, 4), ("uint8", "uint16"))
        },
        "gif": make_calls("DecodeGif", GIFS),
        "first-frame": make_calls("DecodeImage", GIFS + WEBPS, expand_animations=False),
        **{f"bmp-{x}-channels": make_calls("DecodeBmp", BMPS, channels=x) for x in (0, 1, 3, 4)},
        **{f"webp-{x}-channels": make_calls("DecodeWebP", WEBPS, channels=x) for x in (0, 3, 4)},
        **{
            f"each-format-{name}": make_calls(f"Decode{name}", EACH_FORMAT)
            for name in ("Jpeg", "Png", "Gif", "Bmp", "WebP", "Image")
        },
        **{
            f"to-{x}": make_calls("DecodeImage", EACH_FORMAT, dtype=x)
            for x in ("uint16", "float32")
        },
        **{
            f"to-{x}-channels": make_calls("DecodeImage", EACH_FORMAT, channels=x)
            for x in (1, 2, 4)
        },
        **{
            f"crop-{window}": make_calls(
                "DecodeAndCropJpeg", JPEGS[:7] + EACH_FORMAT[:6], crop_window=window
            )
            for window in (
                [0, 0, 37, 50],
                [3, 5, 20, 22],
                [16, 16, 16, 16],
                [17, 1, 2, 3],
                [30, 0, 8, 8],
                [0, -1, 2, 2],
                [0, 0, 0, 1],
            )
        },
    }
)


def mutate_file(file, first_index):
    generator = random.Random(0)
    for _ in range(MUTATION_COUNT):
        index = generator.randrange(first_index, len(file))
        flipped = replace_bytes(file, index, bytes([file[index] ^ 1 << generator.randrange(8)]))
        yield generator.choice([file[:index], flipped, flipped])


def exceeds_size_limit(decode_file, file):
    with contextlib.suppress(graphlax.InvalidArgumentError):
        try:
            decode_file(make_strings(file))
        except graphlax.LimitError:
            return True
    return False


@pytest.mark.parametrize(
    ("file", "first_index"),
    [
        (encode_with_pillow("JPEG", size=(16, 20)), 0),
        (encode_png(3, 4, True, tEXt=b"a\0b"), 0),
        (GIF, 0),
        (BMP, 0),
        (WEBPS[0], 20),  # Pillow validates the sizes of the RIFF container more strictly.
    ],
    ids=["jpeg", "png", "gif", "bmp", "webp"],
)
def test_corrupt_file_matches_tensorflow(file, first_index):
    decode_file = graphlax.convert(tf.function(lambda x: tf.io.decode_image(x), autograph=False))
    files = [x for x in mutate_file(file, first_index) if not exceeds_size_limit(decode_file, x)]
    make_calls("DecodeImage", files).check()


@pytest.mark.parametrize("ratio", [1, 2, 8])
def test_random_crop_matches_tensorflow(ratio):
    generator, calls = random.Random(ratio), []
    for _ in range(2 * MUTATION_COUNT):
        top, bottom = sorted(generator.sample(range(37 // ratio + 1), 2))
        left, right = sorted(generator.sample(range(50 // ratio + 1), 2))
        left = generator.choice([left, left - left % (16 // ratio)])
        window = np.int32([top, left, bottom - top, right - left])
        calls.append([make_strings(generator.choice(JPEGS[:7])), window])
    Calls(lambda x, window: tf.io.decode_and_crop_jpeg(x, window, ratio=ratio), calls).check()


def make_encoding_case(name, **arguments):
    return op(name, modes=["direct"], **arguments)


def make_png_round_trip_case(image):
    def convert_image(image):
        return tf.io.decode_png(tf.raw_ops.EncodePng(image=image, compression=3), dtype=image.dtype)

    return Case(convert_image, image, modes=["direct"])


RGB = make_pixels(19, 21, 3)
test_encoding_matches_tensorflow = table(
    {
        "jpeg": make_encoding_case("EncodeJpeg", image=RGB),
        "jpeg-gray": make_encoding_case("EncodeJpeg", image=RGB[..., :1], format="grayscale"),
        "jpeg-progressive": make_encoding_case(
            "EncodeJpeg", image=RGB, progressive=True, quality=0
        ),
        "jpeg-options": make_encoding_case(
            "EncodeJpeg",
            image=RGB,
            optimize_size=True,
            chroma_downsampling=False,
            density_unit="cm",
            x_density=7,
            xmp_metadata="<x/>",
        ),
        "jpeg-wrong-format": op("EncodeJpeg", image=RGB, format="grayscale", raises="channels"),
        "jpeg-quality": make_encoding_case(
            "EncodeJpegVariableQuality", images=RGB, quality=np.int32(40)
        ),
        "jpeg-wrong-quality": op(
            "EncodeJpegVariableQuality", images=RGB, quality=np.int32(101), raises="quality"
        ),
        **{
            f"png-{channels}-channels-{bits}-bits": make_png_round_trip_case(
                make_pixels(5, 3, channels, limit=1 << bits)
            )
            for channels, bits in [(1, 8), (2, 16), (3, 16), (4, 8)]
        },
        "png-batch": Case(
            lambda x: tf.raw_ops.EncodePng(image=x), make_pixels(2, 1, 4, 3, 3), modes=["direct"]
        ),
        "png-wrong-channels": op("EncodePng", image=make_pixels(2, 2, 5), raises="channels"),
    }
)

OVERSIZED_FILES = {
    "jpeg": replace_bytes(JPEG, JPEG.index(b"\xff\xc0") + 5, struct.pack(">HH", 60_000, 60_000)),
    "png": replace_bytes(
        PNGS[0], 8, encode_png_chunk(b"IHDR", struct.pack(">IIB4x", 1 << 19, 1 << 19, 8))
    ),
    "gif": replace_bytes(GIF, GIF.index(b",\0\0\0\0") + 5, struct.pack("<HH", 10_000, 10_000)),
    "bmp": replace_bytes(BMP, 18, struct.pack("<ii", 1 << 20, 1 << 20)),
    "webp": replace_bytes(WEBPS[2], 24, b"\xff\xff\0" * 2),
}


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_declared_size_past_the_limit_is_refused(name):
    decode_file = graphlax.convert(tf.function(lambda x: tf.io.decode_image(x), autograph=False))
    with pytest.raises(graphlax.LimitError, match="MAX_DECODED_BYTES"):
        decode_file(make_strings(OVERSIZED_FILES[name]))
