import os
import random
import struct

import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import Calls, make_strings, normal, op, table

MUTATION_COUNT = 1000 if os.environ.get("GRAPHLAX_EXHAUSTIVE") == "1" else 80
WAV = tf.audio.encode_wav(normal(6, 2) / 2, 8000).numpy()
HEADER, FORMAT, DATA = WAV[:12], WAV[12:36], WAV[36:]
EXTENDED_WAV = b"".join(
    [
        HEADER,
        b"JUNK\2\0\0\0ab",
        b"fmt \x12" + FORMAT[5:] + b"\0\0",
        b"LIST\1\0\0\0a",
        DATA,
        b"id3 \0\0\0\0",
    ]
)


def mutate_file(file):
    generator = random.Random(0)
    for _ in range(MUTATION_COUNT):
        index = generator.randrange(len(file))
        byte = bytes([file[index] ^ 1 << generator.randrange(4)])
        yield file[:index] + generator.choice([b"", byte + file[index + 1 :]])


def make_decoding_case(file, **options):
    return op("DecodeWav", contents=make_strings(file), **options)


def make_encoding_case(audio, sample_rate=44100, **options):
    audio, sample_rate = np.float32(audio), np.int32(sample_rate)
    return op("EncodeWav", audio=audio, sample_rate=sample_rate, modes=["direct"], **options)


test_wav_matches_tensorflow = table(
    {
        "decode": make_decoding_case(WAV),
        "other-chunks": make_decoding_case(EXTENDED_WAV),
        "cropped": make_decoding_case(WAV, desired_channels=1, desired_samples=4),
        "padded": make_decoding_case(WAV, desired_channels=3, desired_samples=9),
        "no-samples": make_decoding_case(HEADER + FORMAT + b"data\0\0\0\0"),
        "truncated": make_decoding_case(WAV[:-1], raises="truncated"),
        "two-data-chunks": make_decoding_case(WAV + DATA, raises="one data chunk"),
        "eight-bits": make_decoding_case(WAV[:34] + b"\x08\0" + DATA, raises="16-bit PCM"),
        "random-corruption": Calls(
            lambda x: tf.audio.decode_wav(x), [[make_strings(x)] for x in mutate_file(EXTENDED_WAV)]
        ),
        "encode": make_encoding_case(normal(50, 3)),
        "encode-rounding": make_encoding_case(np.float32([[0.5, -0.5, 2.5, -2.5, np.inf]]) / 32768),
        "encode-no-samples": make_encoding_case(np.zeros((0, 1))),
        "encode-zero-rate": make_encoding_case([[0]], 0, raises="sample_rate"),
    }
)


def test_declared_size_past_the_limit_is_refused():
    decode_file = graphlax.convert(tf.function(lambda x: tf.audio.decode_wav(x), autograph=False))
    with pytest.raises(graphlax.LimitError, match="MAX_DECODED_BYTES"):
        decode_file(make_strings(HEADER + FORMAT + struct.pack("<4sI", b"data", 1 << 30)))
