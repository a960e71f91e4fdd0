"""The ops that convert each string: base64 and JSON Examples."""

import base64
import re
from collections.abc import Callable

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError, make_string_array
from graphlax.extend import get_message_class
from graphlax_parsing.registry import family

_BASE64_PATTERN = re.compile(rb"([A-Za-z0-9_-]*+)={0,2}")


def _map_strings(function: Callable[[bytes], bytes], strings: np.ndarray) -> np.ndarray:
    return make_string_array(map(function, strings.flat), strings.shape)


@family.host_kernel("EncodeBase64", attributes=["pad"])
def encode_base64(ctx: HostKernelContext) -> np.ndarray:
    removed = b"" if ctx.attr("pad") else b"="
    return _map_strings(lambda x: base64.urlsafe_b64encode(x).rstrip(removed), ctx.input("input"))


@family.host_kernel("DecodeBase64")
def decode_base64(ctx: HostKernelContext) -> np.ndarray:
    return _map_strings(_decode_web_safe_base64, ctx.input("input"))


def _decode_web_safe_base64(encoded: bytes) -> bytes:
    match = _BASE64_PATTERN.fullmatch(encoded)
    if not match or match.end(1) % 4 == 1 or (match.end(1) < len(encoded) and len(encoded) % 4):
        raise InvalidArgumentError(
            f"input must be web-safe base64, got {encoded[:40]!r} ({len(encoded)} bytes)"
        )
    return base64.urlsafe_b64decode(encoded + b"=" * (-len(encoded) % 4))


@family.host_kernel("DecodeJSONExample")
def decode_json_example(ctx: HostKernelContext) -> np.ndarray:
    from google.protobuf import json_format

    def convert_example(text: bytes) -> bytes:
        try:
            example = json_format.Parse(text, get_message_class("Example")())
        except (json_format.ParseError, UnicodeDecodeError) as error:
            raise InvalidArgumentError(
                f"json_examples must contain Examples in JSON, got {text[:40]!r}: {error}"
            ) from None
        return bytes(example.SerializeToString(deterministic=True))

    return _map_strings(convert_example, ctx.input("json_examples"))
