"""String tensors on the command line: texts and files as inputs, and escaped outputs."""

import base64
import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import graphlax
from graphlax.cli.console import CommandError

# `text:0=...` names a tensor, and is no value.
STRING_VALUE_PATTERN = re.compile(r"(text|file|files):(?!\d+=)(.*)", re.DOTALL)
MAX_PRINTED_CHARACTERS = 1000
# The "surrogateescape" error handler decodes an invalid byte to this code point plus the byte.
_ESCAPED_BYTE_OFFSET = 0xDC00
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}


def parse_string_value(value: str) -> np.ndarray | None:
    """Return the tensor for `text:TEXT`, `file:PATH` or `files:PATTERN,...`, or else None."""
    match value.partition(":"):
        case "text", ":", text:
            return graphlax.make_string_array([os.fsencode(text)], ())
        case "file", ":", path:
            return graphlax.make_string_array([_read_file(path)], ())
        case "files", ":", patterns:
            paths = [path for pattern in patterns.split(",") for path in _expand_pattern(pattern)]
            return graphlax.make_string_array(map(_read_file, paths))
    return None


def _expand_pattern(pattern: str) -> list[str]:
    pattern = os.path.expanduser(pattern)
    if not (paths := [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern))):
        raise CommandError(f"--input files:PATTERN must match a file, got {pattern!r}")
    return paths


def _read_file(path: str) -> bytes:
    try:
        return Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read --input file {path}: {error.strerror or error}") from None


def add_missing_axes(model: graphlax.ModelDescription, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` by input name. Texts and files get trailing axes up to their input's rank."""
    resolved = model.resolve_input_names(values)
    for name, value in resolved.items():
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            spec = model.inputs[name]
            if spec.dtype is not graphlax.Opaque.STRING:
                raise CommandError(
                    f"text: and file: require a string input, got {name!r} of type {spec.type}"
                )
            resolved[name] = value.reshape(
                value.shape + (1,) * (len(spec.shape or ()) - value.ndim)
            )
    return resolved


def format_string(value: bytes) -> str:
    """Return `value` in quotes, with escapes for unprintable characters and for invalid UTF-8."""
    text = value.decode(errors="surrogateescape")
    quoted = f'"{"".join(map(_escape_character, text[:MAX_PRINTED_CHARACTERS]))}"'
    return quoted if len(text) <= MAX_PRINTED_CHARACTERS else f"{quoted}... ({len(value):,} bytes)"


def _escape_character(character: str) -> str:
    if character in _ESCAPES or character.isprintable():
        return _ESCAPES.get(character, character)
    code = ord(character)
    if code < 0x80 or 0x80 <= code - _ESCAPED_BYTE_OFFSET <= 0xFF:
        return f"\\x{code % 0x100:02x}"
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def convert_string_to_json(value: bytes) -> str | dict[str, str]:
    """Return the text of `value`. If it is not UTF-8, use TensorFlow Serving's binary format."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(value).decode()}


def convert_to_fixed_width(array: np.ndarray) -> np.ndarray:
    """Return the string tensor `array` with NumPy's bytes dtype, which needs no pickling."""
    if any(item.endswith(b"\0") for item in array.flat):
        raise CommandError(
            "--save in NumPy's format would drop the trailing NUL bytes of a string output: "
            "use --json, or --save OUT.bin for a single string"
        )
    return array.astype(np.bytes_)
