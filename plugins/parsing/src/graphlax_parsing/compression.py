"""DecodeCompressed, with a limit on the size of the output."""

import zlib
from collections.abc import Iterator

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError, check_decoded_size, make_string_array
from graphlax_parsing.registry import family

_WINDOW_BITS = {"ZLIB": zlib.MAX_WBITS, "GZIP": zlib.MAX_WBITS + 16}
# Deflate expands by at most about 1,000 times, so a block yields at most about 16 MiB.
_COMPRESSED_BLOCK_BYTES = 1 << 14
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_DESCRIPTION = "the decompressed output"


@family.host_kernel("DecodeCompressed", attributes=["compression_type"])
def decode_compressed(ctx: HostKernelContext) -> np.ndarray:
    streams: np.ndarray = ctx.input("bytes")
    if not (compression := ctx.attr("compression_type")):
        return streams
    if compression == "ZSTD":
        return make_string_array(_decompress_zstd(streams), streams.shape)
    if compression not in _WINDOW_BITS:
        raise InvalidArgumentError(
            f"compression_type must be '', 'ZLIB', 'GZIP' or 'ZSTD', got {compression!r}"
        )
    try:
        return make_string_array(_inflate_streams(streams, compression), streams.shape)
    except zlib.error as error:
        raise InvalidArgumentError(f"bytes must be a {compression} stream: {error}") from None


def _inflate_streams(streams: np.ndarray, compression: str) -> Iterator[bytes]:
    """A truncated stream yields the bytes that it contains, as in TensorFlow."""
    total_size = 0
    for stream in streams.flat:
        decompressor, chunks = zlib.decompressobj(_WINDOW_BITS[compression]), []
        for start in range(0, len(stream), _COMPRESSED_BLOCK_BYTES):
            block = stream[start : start + _COMPRESSED_BLOCK_BYTES]
            while block and not decompressor.eof:
                chunks.append(decompressor.decompress(block))
                check_decoded_size(total_size := total_size + len(chunks[-1]), _DESCRIPTION)
                block = decompressor.unused_data
                if decompressor.eof and compression == "GZIP":  # Another member may follow.
                    decompressor = zlib.decompressobj(_WINDOW_BITS[compression])
        yield b"".join(chunks)


def _decompress_zstd(streams: np.ndarray) -> Iterator[bytes]:
    import cramjam

    sizes = list(map(_read_zstd_content_size, streams.flat))
    check_decoded_size(sum(sizes), _DESCRIPTION)
    for stream, size in zip(streams.flat, sizes, strict=True):
        try:
            cramjam.zstd.decompress_into(stream, output := bytearray(size))
        except cramjam.DecompressionError as error:
            raise InvalidArgumentError(f"bytes must be a ZSTD frame: {error}") from None
        yield bytes(output)


def _read_zstd_content_size(frame: bytes) -> int:
    """Return the size in the frame header (RFC 8878, 3.1.1.1), which TensorFlow requires."""
    descriptor = frame[4] if frame.startswith(_ZSTD_MAGIC) and len(frame) > 4 else 0
    is_single_segment = descriptor >> 5 & 1
    if not (field_size := (is_single_segment, 2, 4, 8)[descriptor >> 6]):
        raise InvalidArgumentError(
            f"bytes must be a ZSTD frame that declares its content size, got {frame[:16]!r}"
        )
    start = 6 - is_single_segment + (0, 1, 2, 4)[descriptor & 3]
    return int.from_bytes(frame[start : start + field_size], "little") + 256 * (field_size == 2)
