"""Measurement: engines run round-robin, and each reported time is the median over the rounds."""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

ROUND_COUNT = 5
MIN_SECONDS_PER_ROUND = 0.06
IDLE_POLL_SECONDS = 0.5
SIZES = {"small": lambda small, large: small, "large": lambda small, large: large}


def add_size_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", nargs="+", choices=SIZES, default=list(SIZES))


def make_blocking_call(
    function: Callable[..., Any], args: Sequence[Any]
) -> Callable[[], list[np.ndarray]]:
    """Return a callable that runs `function(*args)` and waits until NumPy can read the results."""
    return lambda: [np.asarray(leaf) for leaf in jax.tree.leaves(function(*args))]


def measure_seconds_per_call(runs: Mapping[Any, Callable[[], Any]]) -> dict[Any, float]:
    def measure_round(run: Callable[[], Any]) -> float:
        call_count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < MIN_SECONDS_PER_ROUND:
            run()
            call_count += 1
        return elapsed / call_count

    rounds = [{name: measure_round(run) for name, run in runs.items()} for _ in range(ROUND_COUNT)]
    return {name: statistics.median(times[name] for times in rounds) for name in runs}


def measure_first_call(prepare: Callable[[], Any]) -> tuple[Callable[[], Any], Any, float, int]:
    """Run `prepare()()`. Return the callable, its results, the seconds and the added peak bytes."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the process's peak RSS on Linux.
    initial_bytes, start_time = _read_memory_bytes("VmRSS"), time.perf_counter()
    run = prepare()
    results = run()
    return (
        run,
        results,
        time.perf_counter() - start_time,
        _read_memory_bytes("VmHWM") - initial_bytes,
    )


def _read_memory_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def wait_until_idle(timeout_seconds: float = 60) -> float:
    """Wait until the process uses under 10% of a core. Return the seconds before it did."""
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < timeout_seconds:
        cpu_start = time.process_time()
        time.sleep(IDLE_POLL_SECONDS)
        if time.process_time() - cpu_start < 0.1 * IDLE_POLL_SECONDS:
            break
    return elapsed


def are_results_close(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float = 2e-3
) -> bool:
    def are_arrays_close(a: np.ndarray, b: np.ndarray) -> bool:
        if b.dtype.hasobject:
            return np.array_equal(a, b)
        a, b = a.astype(complex), b.astype(complex)
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        return np.allclose(a, b, tolerance, tolerance * scale, equal_nan=True)

    pairs = list(zip(actual, expected, strict=False))
    return len(actual) == len(expected) and all(
        a.shape == b.shape and are_arrays_close(a, b) for a, b in pairs
    )


def format_milliseconds(seconds: float | str) -> str:
    return f"{float(f'{seconds * 1e3:.3g}'):g}" if isinstance(seconds, float) else seconds


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row("---", *["---:"] * (len(names) - 1))
