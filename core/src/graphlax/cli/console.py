"""Terminal output. Results go to stdout; progress, status messages and errors go to stderr."""

import contextlib
import enum
import itertools
import json
import re
import shlex
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click
import numpy as np

from graphlax import Opaque
from graphlax.extend import TensorSpec

# If stderr is not a terminal, only a step that takes longer than this is logged.
LOG_DELAY_SECONDS = 2.0
SPINNER_INTERVAL_SECONDS = 0.15

# The result of a command, as --json prints it.
Report = dict[str, Any]


class ExitStatus(enum.IntEnum):
    CHECK_FAILED = 1
    USAGE_ERROR = 2
    MODEL_ERROR = 3


class CommandError(click.ClickException):
    def __init__(self, message: str, status: ExitStatus = ExitStatus.USAGE_ERROR) -> None:
        super().__init__(escape_unprintable(message))
        self.exit_code = status  # type: ignore[misc]


def escape_unprintable(text: str) -> str:
    """Escape control characters. A name from a model file must not control a terminal."""
    return re.sub(r"[^\n -~]", lambda c: c[0] if c[0].isprintable() else ascii(c[0])[1:-1], text)


def format_flag(option: str, name: str, value: str) -> str:
    """Return `--option name=value`, quoted for a shell, since `name` comes from the model."""
    return shlex.join([f"--{option}", f"{name}={value}"])


def suggest_value(spec: TensorSpec, stem: str = "FILE") -> str:
    """Return an --input value for `spec`, with the placeholder `stem` as its file name."""
    return f"file:{stem}" if spec.dtype is Opaque.STRING else f"{stem}.npy"


def replace_keywords_with_flags(message: str) -> str:
    """Return the library's `message` with each keyword argument replaced by its flag."""

    def format_input_flags(match: re.Match[str]) -> str:
        names = re.findall("'(.+?)'", match[1])
        return " ".join(format_flag("input", name, "FILE.npy") for name in names)

    keyword_pattern = r"`(signature|function|checkpoint|tags|tolerance|input|output)s?`"
    message = re.sub(keyword_pattern, r"--\1", message)
    message = re.sub(r"\binputs=\[(.*?)\]", format_input_flags, message)
    return message.replace("max_list_size", "--max-list-size")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_array_type(array: np.ndarray) -> str:
    return TensorSpec("", Opaque.STRING if array.dtype.hasobject else array.dtype, array.shape).type


def print_line(text: str = "", **style: Any) -> None:
    click.secho(escape_unprintable(text), **style)


def print_status(text: str) -> None:
    print_line(text, err=True, dim=True)


def print_heading(text: str) -> None:
    print_line(f"\n{text}", bold=True)


def print_table(rows: Iterable[Sequence[str]], max_row_count: int | None = None) -> None:
    rows = [[escape_unprintable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    visible_rows = rows[:max_row_count]
    widths = [max(map(len, column)) for column in zip(*visible_rows, strict=True)]
    for row in visible_rows:
        print_line("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
    if len(visible_rows) < len(rows):
        print_line(f"  and {len(rows) - len(visible_rows)} more (--json lists all)")


def print_json(report: Report) -> None:
    click.echo(json.dumps(report))


@contextlib.contextmanager
def show_progress(activity: str) -> Iterator[None]:
    done = threading.Event()
    target = _show_spinner if sys.stderr.isatty() else _log_slow_step
    thread = threading.Thread(target=target, args=(escape_unprintable(activity), done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _show_spinner(activity: str, done: threading.Event) -> None:
    start = time.monotonic()
    for frame in itertools.cycle("|/-\\"):
        if done.wait(SPINNER_INTERVAL_SECONDS):
            break
        click.echo(f"\r{frame} {activity} ({time.monotonic() - start:.0f} s)", nl=False, err=True)
    click.echo("\r\x1b[K", nl=False, err=True)


def _log_slow_step(activity: str, done: threading.Event) -> None:
    if not done.wait(LOG_DELAY_SECONDS):
        click.echo(f"{activity}...", err=True)
