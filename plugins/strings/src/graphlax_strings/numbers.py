"""StringToNumber."""

import contextlib
import decimal
import math
import re
import reprlib
from typing import Any

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError
from graphlax_strings.registry import family

# The forms that TensorFlow accepts and Python's `float` does not.
_HEXADECIMAL_FLOAT = rb"(?i)\s*[+-]?0x(?:[0-9a-f]+(?:\.[0-9a-f]*)?|\.[0-9a-f]+)(?:p[+-]?\d+)?\s*"
_NAN_WITH_PAYLOAD = rb"(?i)\s*([+-]?nan)\(\w*\)\s*"


def _parse_float(text: bytes) -> float:
    if re.fullmatch(_HEXADECIMAL_FLOAT, text):
        try:
            return float.fromhex(text.decode())
        except OverflowError:
            return -math.inf if text.lstrip().startswith(b"-") else math.inf
    if match := re.fullmatch(_NAN_WITH_PAYLOAD, text):
        return float(match[1])
    if b"_" in text:
        raise ValueError(f"text must not contain an underscore, got {text!r}")
    return float(text)


def _parse_number(text: bytes, dtype: np.dtype[Any]) -> Any:
    with contextlib.suppress(ValueError):
        if dtype.kind == "f":
            return _parse_float(text)
        limits = np.iinfo(dtype)
        if _has_only_valid_characters(text, dtype) and limits.min <= int(text) <= limits.max:
            return int(text)
    raise InvalidArgumentError(
        f"StringToNumberOp could not correctly convert string: {reprlib.repr(text)} must be a "
        f"number of out_type={dtype}"
    )


def _has_only_valid_characters(text: bytes, dtype: np.dtype[Any]) -> bool:
    """Return False if `text` has a character that Python accepts and TensorFlow does not."""
    return b"_" not in text and (dtype.kind != "u" or b"-" not in text)


def _round_to_float32(doubles: np.ndarray, texts: list[bytes]) -> np.ndarray:
    """Round the decimal `texts`. A double halfway between two floats may hide the direction."""
    with np.errstate(over="ignore", invalid="ignore"):
        below, above = (np.nextafter(doubles, x).astype(np.float32) for x in (-np.inf, np.inf))
        floats = doubles.astype(np.float32)
    for index in np.flatnonzero(below < above).tolist():
        if b"x" not in texts[index].lower():
            exact = decimal.Decimal(texts[index].decode())
            if exact != (rounded := decimal.Decimal.from_float(doubles[index])):
                floats[index] = (below if exact < rounded else above)[index]
    return floats


@family.host_kernel("StringToNumber")
def parse_numbers(ctx: HostKernelContext) -> np.ndarray:
    strings, dtype = ctx.input("string_tensor"), ctx.attr("out_type")
    texts, numbers = strings.ravel().tolist(), None
    parse_text, parsed_dtype = (float, np.float64) if dtype.kind == "f" else (int, dtype)
    if _has_only_valid_characters(b"".join(texts), dtype):
        with contextlib.suppress(ValueError, OverflowError):  # `_parse_number` handles the rest.
            numbers = np.fromiter(map(parse_text, texts), parsed_dtype, len(texts))
    if numbers is None:
        numbers = np.array([_parse_number(text, dtype) for text in texts], parsed_dtype)
    numbers = _round_to_float32(numbers, texts) if dtype == np.float32 else numbers
    return numbers.reshape(strings.shape)
