"""DecodeWav and EncodeWav, for 16-bit PCM."""

import struct

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError, check_decoded_size
from graphlax_media.containers import ByteReader
from graphlax_media.registry import family

# Encoding, channel count, sample rate, bytes per second, bytes per frame and bits per sample.
_FORMAT_LAYOUT = "<HHIIHH"
_CHUNK_HEADER_LAYOUT = "<4sI"
# The only chunks that TensorFlow accepts before the format chunk.
_LEADING_CHUNKS = (b"JUNK", b"bext", b"iXML", b"qlty", b"mext", b"levl", b"link", b"axml")
_PCM, _SAMPLE_BITS, _FULL_SCALE = 1, 16, 1 << 15


def _make_format_fields(channel_count: int, sample_rate: int) -> tuple[int, ...]:
    frame_size = 2 * channel_count
    return _PCM, channel_count, sample_rate, frame_size * sample_rate, frame_size, _SAMPLE_BITS


@family.host_kernel("DecodeWav", attributes=["desired_channels", "desired_samples"])
def decode_wav(ctx: HostKernelContext) -> tuple[np.ndarray, np.ndarray]:
    """Missing samples are zero, and missing channels repeat the last one."""
    reader = ByteReader(ctx.input("contents", rank=0).item(), "WAV")
    stored_channel_count, sample_rate = _read_format(reader)
    samples = _read_samples(reader, stored_channel_count)
    desired = ctx.attr("desired_samples"), ctx.attr("desired_channels")
    if min(desired) < -1:
        raise InvalidArgumentError(
            f"desired_samples and desired_channels must be >= -1, got {list(desired)}"
        )
    shape = [y if x == -1 else x for x, y in zip(desired, samples.shape, strict=True)]
    check_decoded_size(4 * shape[0] * shape[1], f"audio of shape {shape}")
    audio, samples = np.zeros(shape, np.float32), samples[: shape[0]]
    if shape[1] != stored_channel_count:
        samples = samples.take(np.arange(shape[1]), axis=1, mode="clip")
    np.multiply(samples, np.float32(1 / _FULL_SCALE), out=audio[: len(samples)])
    return audio, np.array(sample_rate, np.uint32).view(np.int32)


def _read_format(reader: ByteReader) -> tuple[int, int]:
    """Return the channel count and the sample rate."""
    if (signature := reader.read_fields("4s4x4s")) != (b"RIFF", b"WAVE"):
        raise InvalidArgumentError(f"WAV data must start with RIFF and WAVE, got {signature}")
    name, size = reader.read_fields(_CHUNK_HEADER_LAYOUT)
    while name in _LEADING_CHUNKS:
        reader.position += size
        name, size = reader.read_fields(_CHUNK_HEADER_LAYOUT)
    if name != b"fmt " or size not in (16, 18):
        raise InvalidArgumentError(
            f"WAV data must have a 'fmt ' chunk of 16 or 18 bytes, got {name!r} of {size} bytes"
        )
    _, channel_count, sample_rate, *_ = fields = reader.read_fields(_FORMAT_LAYOUT)
    if not channel_count or fields != _make_format_fields(channel_count, sample_rate):
        raise InvalidArgumentError(
            "WAV data must be 16-bit PCM with consistent sizes, got (encoding, channels, sample "
            f"rate, bytes per second, bytes per frame, bits per sample) = {fields}"
        )
    reader.position += size - struct.calcsize(_FORMAT_LAYOUT)
    return channel_count, sample_rate


def _read_samples(reader: ByteReader, channel_count: int) -> np.ndarray:
    data_chunks = []
    while reader.position < len(reader.contents):
        name, size = reader.read_fields(_CHUNK_HEADER_LAYOUT)
        if name == b"data":
            check_decoded_size(2 * size, f"a WAV data chunk of {size:,} bytes")
            data_chunks.append(reader.read_bytes(size - size % (2 * channel_count)))
        elif size < 1 << 31:
            reader.position += size
        else:
            raise InvalidArgumentError(f"WAV chunk {name!r} must be under 2 GiB, got {size} bytes")
    if len(data_chunks) != 1:
        raise InvalidArgumentError(f"WAV data must have one data chunk, got {len(data_chunks)}")
    return np.frombuffer(data_chunks[0], "<i2").reshape(-1, channel_count)


@family.host_kernel("EncodeWav")
def encode_wav(ctx: HostKernelContext) -> bytes:
    audio, sample_rate = ctx.input("audio", rank=2), int(ctx.input("sample_rate", rank=0))
    fields = _make_format_fields(audio.shape[1], sample_rate)
    # Samples round half away from zero.
    scaled = np.nan_to_num(audio.astype(np.float64).clip(-1, 1)) * _FULL_SCALE
    data = np.minimum(scaled + np.copysign(0.5, scaled), _FULL_SCALE - 1).astype("<i2").tobytes()
    if min(fields) <= 0 or fields[3] >= 1 << 32 or fields[4] >= 1 << 16 or len(data) >= 1 << 31:
        raise InvalidArgumentError(
            "the channel count and sample_rate must be positive, and all sizes must fit a WAV "
            f"header, got audio of shape {list(audio.shape)} and sample_rate={sample_rate}"
        )
    body = _encode_chunk(b"fmt ", struct.pack(_FORMAT_LAYOUT, *fields)) + _encode_chunk(
        b"data", data
    )
    return _encode_chunk(b"RIFF", b"WAVE" + body)


def _encode_chunk(name: bytes, payload: bytes) -> bytes:
    return struct.pack(_CHUNK_HEADER_LAYOUT, name, len(payload)) + payload
