"""Writes files atomically."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click


class OutputPath(click.Path):
    """The path of a file to write. It is validated before the command runs."""

    def __init__(self, *suffixes: str) -> None:
        super().__init__(dir_okay=False, readable=False, writable=True, path_type=Path)
        self._suffixes = suffixes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = Path(os.fsdecode(super().convert(value, param, ctx)))
        if not path.parent.is_dir():
            self.fail(
                f"parent directory {path.parent} of output path {path} does not exist", param, ctx
            )
        if path.exists() and not path.is_file():
            self.fail(f"an existing output path must be a regular file, got {path}", param, ctx)
        if self._suffixes and path.suffix not in self._suffixes:
            self.fail(
                f"the file suffix must be {' or '.join(self._suffixes)}, got {path}", param, ctx
            )
        return path


@contextlib.contextmanager
def write_file_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block exits without an error."""
    target = path.resolve()
    temporary_path = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with temporary_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(f"cannot write output file {path}: {error.strerror or error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)
