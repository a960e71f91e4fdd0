"""Parses arrays from arguments and NumPy files, and writes them. Nothing is ever unpickled."""

import ast
import contextlib
import json
import math
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from graphlax.cli import strings
from graphlax.cli.console import CommandError
from graphlax.extend import suggest_name

# The key of a value without a name. `graphlax.describe` matches it to a model's only input.
UNNAMED = ""

# A string is a symbolic dimension.
Dimensions = tuple[int | str, ...]


def parse_inputs(arguments: Iterable[str]) -> dict[str, Any]:
    """Parse `arguments` of the forms `NAME=VALUE`, `VALUE` and `FILE.npz`."""
    values: dict[str, Any] = {}
    for argument in arguments:
        name, text = _split_argument(argument)
        if (string_array := strings.parse_string_value(text)) is not None:
            parsed = {name: string_array}
        elif name == UNNAMED and text.endswith(".npz"):
            parsed = _read_archive(Path(text))
        else:
            parsed = {name: _parse_value(text)}
        if repeated := parsed.keys() & values.keys():
            subject = f"input {min(repeated)!r}" if min(repeated) else "unnamed input"
            raise CommandError(
                f"--input must set each input once, got the {subject} again in {argument!r}"
            )
        values |= parsed
    return values


def parse_shapes(arguments: Iterable[str]) -> dict[str, Dimensions]:
    """Parse `arguments` of the forms `NAME=8,10` and `8,10`. A dimension may be an identifier."""
    shapes = {}
    for name, text in map(_split_argument, arguments):
        sizes = [size for size in re.split(r"[\s,]+", text.strip("[]()")) if size]
        if not all(re.fullmatch(r"\d+|[a-zA-Z]\w*", size, re.ASCII) for size in sizes):
            raise CommandError(f"--shape must have the form 8,10 or batch,10, got {text!r}")
        shapes[name] = tuple(int(size) if size.isdigit() else size for size in sizes)
    return shapes


def _split_argument(argument: str) -> tuple[str, str]:
    name, separator, text = argument.partition("=")
    is_value = os.path.exists(argument) or strings.STRING_VALUE_PATTERN.match(argument)
    return (name, text) if separator and not is_value else (UNNAMED, argument)


def _parse_value(text: str) -> Any:
    if archive := re.fullmatch(r"(.*\.npz)(?::(.+))?", text):
        return _select_array(_read_archive(Path(archive[1])), archive[2], archive[1])
    if text.endswith(".npy"):
        with _open_array_file(Path(text)) as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    for parse in json.loads, ast.literal_eval:
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    raise CommandError(
        "--input must be NAME=FILE.npy, NAME=FILE.npz:KEY, FILE.npz, NAME=text:TEXT, "
        f"NAME=file:PATH, NAME=files:PATTERN, or a literal such as NAME=[1,2], got {text!r}"
    )


def _select_array(arrays: Mapping[str, np.ndarray], key: str | None, path: str) -> np.ndarray:
    if key is None and len(arrays) == 1:
        (key,) = arrays
    if key is None or key not in arrays:
        problem = "but KEY is missing" if key is None else f"got {key!r}{suggest_name(key, arrays)}"
        raise CommandError(
            f"--input {path}:KEY requires KEY to be one of {list(arrays)}, {problem}"
        )
    return arrays[key]


def _read_archive(path: Path) -> dict[str, np.ndarray]:
    with _open_array_file(path) as file:
        return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))


@contextlib.contextmanager
def _open_array_file(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.expanduser().open("rb") as file:
            yield file
    except OSError as error:
        raise CommandError(f"cannot read --input file {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        raise CommandError(
            f"--input file {path} must be in {path.suffix} format: {error}"
        ) from None


def write_array(file: Any, array: np.ndarray) -> None:
    """Write `array` in the .npy format, which has no bfloat16. float32 represents it exactly."""
    stored = array.astype(np.float32) if array.dtype.kind == "V" else array
    if array.dtype.hasobject:
        stored = strings.convert_to_fixed_width(array)
    np.lib.format.write_array(file, stored, allow_pickle=False)


def write_archive(file: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    """Write `arrays` in the .npz format. In `np.savez`, the name "file" collides with a keyword."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_array(member, array)


def convert_value_to_json(value: Any) -> Any:
    """Return `value` as nested lists. A complex number becomes a pair, and NaN or inf a string."""
    if isinstance(value, np.ndarray):
        return convert_value_to_json(value.tolist())
    if isinstance(value, list):
        return list(map(convert_value_to_json, value))
    if isinstance(value, bytes):
        return strings.convert_string_to_json(value)
    if isinstance(value, complex):
        return convert_value_to_json([value.real, value.imag])
    return value if math.isfinite(value) else str(value)
