"""Ops that decode strings to code points, encode code points, or transcode strings."""

import codecs
import functools
import itertools
from typing import Any

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError, make_string_array
from graphlax_strings.arrays import compute_lengths, compute_row_splits, validate_row_splits
from graphlax_strings.registry import family

MAX_CODE_POINT = 0x10FFFF
REPLACEMENT_CHARACTER = 0xFFFD
FIRST_SURROGATE, LAST_SURROGATE = 0xD800, 0xDFFF

ERROR_ATTRS = ("errors", "replacement_char", "replace_control_characters")
OUTPUT_ENCODINGS = ("UTF-8", "UTF-16-BE", "UTF-32-BE")

# For the encodings with a variable width: the first code point of each width in bytes.
WIDTH_THRESHOLDS = {
    "utf-8": (0, 0x80, 0x800, 0x10000),
    "utf-16-be": (0, 0, 0x10000, 0x10000),
    "utf-16-le": (0, 0, 0x10000, 0x10000),
}


@functools.cache
def _register_error_handler() -> str:
    """Return a handler that decodes `n` invalid bytes to the surrogate `FIRST_SURROGATE + n`."""

    def mark_error(error: Any) -> tuple[str, int]:
        return chr(FIRST_SURROGATE + error.end - error.start), error.end

    codecs.register_error(name := "graphlax_strings.mark_error", mark_error)
    return name


def _resolve_encoding(name: str, texts: list[bytes]) -> tuple[str, bytes]:
    """Return the codec of `name`, and the byte-order mark that it skips in the first string.

    As in TensorFlow, that string determines the byte order of all, which is big-endian by default.
    """
    try:
        codec = codecs.lookup(name).name
        "a".encode(codec)
    except LookupError:
        raise InvalidArgumentError(
            f"input_encoding must be a text encoding, got {name!r}"
        ) from None
    if codec not in ("utf-16", "utf-32"):
        return codec, b""
    for ordered_codec in (f"{codec}-le", f"{codec}-be"):
        if next(filter(None, texts), b"").startswith(mark := "\ufeff".encode(ordered_codec)):
            return ordered_codec, mark
    return f"{codec}-be", b""


def _is_surrogate(code_points: np.ndarray) -> np.ndarray:
    return (code_points >= FIRST_SURROGATE) & (code_points <= LAST_SURROGATE)


def _decode_texts(ctx: HostKernelContext) -> tuple[np.ndarray, np.ndarray, str, int]:
    """Return the input's code points, their row splits, the codec, and the size of a skipped mark.

    Surrogates mark invalid bytes.
    """
    texts = ctx.input("input").ravel().tolist()
    codec, mark = _resolve_encoding(ctx.attr("input_encoding"), texts)
    if mark:
        first = next(index for index, text in enumerate(texts) if text)
        texts[first] = texts[first].removeprefix(mark)
    handler = _register_error_handler()
    decoded = [text.decode(codec, handler) for text in texts]
    code_points = np.frombuffer("".join(decoded).encode("utf-32-le", "surrogatepass"), "<i4")
    return code_points, compute_row_splits(compute_lengths(decoded)), codec, len(mark)


def _compute_byte_offsets(code_points: np.ndarray, splits: np.ndarray, codec: str) -> np.ndarray:
    """Return the offset of each code point in its string."""
    if codec in WIDTH_THRESHOLDS:
        widths = np.searchsorted(WIDTH_THRESHOLDS[codec], code_points, "right")
    else:
        distinct, inverse = np.unique(code_points, return_inverse=True)
        widths = compute_lengths([chr(x).encode(codec, "replace") for x in distinct])[inverse]
    starts = compute_row_splits(
        np.where(_is_surrogate(code_points), code_points - FIRST_SURROGATE, widths)
    )
    return starts[:-1] - starts[splits[:-1]].repeat(np.diff(splits))


def _apply_error_policy(
    ctx: HostKernelContext, code_points: np.ndarray, splits: np.ndarray, is_invalid: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Any]:
    """Return the new code points and row splits, and the index of the remaining code points."""
    policy, replacement = ctx.attr("errors"), ctx.attr("replacement_char")
    if not 0 <= replacement <= MAX_CODE_POINT:
        raise InvalidArgumentError(
            f"replacement_char must be in [0, {MAX_CODE_POINT}], got {replacement}"
        )
    is_replaced = is_invalid
    if ctx.has_attr("replace_control_characters") and ctx.attr("replace_control_characters"):
        is_replaced = is_invalid | (code_points < ord(" "))
    is_error = is_replaced if ctx.op == "UnicodeTranscode" else is_invalid
    if policy == "strict" and is_error.any():
        row = splits.searchsorted(is_error.argmax(), "right") - 1
        raise InvalidArgumentError(
            f"Invalid formatting on input string {row}: errors='strict' requires valid Unicode"
        )
    if policy != "ignore":
        return np.where(is_replaced, np.int32(replacement), code_points), splits, slice(None)
    return code_points[~is_replaced], compute_row_splits(~is_replaced)[splits], ~is_replaced


def _encode_rows(ctx: HostKernelContext, code_points: np.ndarray, splits: np.ndarray) -> np.ndarray:
    if (encoding := ctx.attr("output_encoding")) not in OUTPUT_ENCODINGS:
        raise InvalidArgumentError(
            f"output_encoding must be one of {OUTPUT_ENCODINGS}, got {encoding!r}"
        )
    if encoding == "UTF-8":  # Only `replacement_char` can be a surrogate.
        code_points = np.where(_is_surrogate(code_points), REPLACEMENT_CHARACTER, code_points)
    text = code_points.astype("<i4").tobytes().decode("utf-32-le", "surrogatepass")
    ranges = itertools.pairwise(splits.tolist())
    return make_string_array(text[a:b].encode(encoding, "surrogatepass") for a, b in ranges)


@family.host_kernel(
    "UnicodeDecode", "UnicodeDecodeWithOffsets", attributes=["input_encoding", *ERROR_ATTRS]
)
def decode_unicode(ctx: HostKernelContext) -> list[np.ndarray]:
    decoded, splits, codec, mark_size = _decode_texts(ctx)
    code_points, new_splits, kept = _apply_error_policy(
        ctx, decoded, splits, _is_surrogate(decoded)
    )
    outputs = [new_splits.astype(ctx.attr("Tsplits")), code_points]
    if ctx.op == "UnicodeDecode":
        return outputs
    offsets = _compute_byte_offsets(decoded, splits, codec)
    if mark_size and decoded.size:  # The mark counts as a part of the first character.
        offsets[1 : splits[splits > 0][0]] += mark_size
    return [*outputs, offsets[kept]]


@family.host_kernel(
    "UnicodeTranscode", attributes=["input_encoding", "output_encoding", *ERROR_ATTRS]
)
def transcode_unicode(ctx: HostKernelContext) -> np.ndarray:
    code_points, splits, _, _ = _decode_texts(ctx)
    code_points, splits, _ = _apply_error_policy(
        ctx, code_points, splits, _is_surrogate(code_points)
    )
    return _encode_rows(ctx, code_points, splits).reshape(ctx.input_shape("input"))


@family.host_kernel("UnicodeEncode", attributes=["output_encoding", *ERROR_ATTRS])
def encode_unicode(ctx: HostKernelContext) -> np.ndarray:
    values, splits = ctx.input("input_values", rank=1), ctx.input("input_splits")
    validate_row_splits(splits, len(values), "input_splits")
    is_invalid = (values < 0) | (values > MAX_CODE_POINT) | _is_surrogate(values)
    code_points, splits, _ = _apply_error_policy(ctx, values, splits, is_invalid)
    return _encode_rows(ctx, code_points, splits)
