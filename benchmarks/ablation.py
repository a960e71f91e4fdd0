"""Measures each pass: the time of a call with that pass disabled, over the time with all passes."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import tensorflow as tf

import graphlax
from benchmarks import timing
from benchmarks.workloads import LOOPS, PASS_PROBES, STRAIGHT_LINE
from graphlax import extend

# These change no program, so `Lowered.applied_passes` cannot show whether they apply.
ALWAYS_MEASURED = frozenset({"inline_dispatch", "compiler_options"})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    timing.add_size_argument(parser)
    parser.add_argument("--passes", nargs="+", help="the names of passes; by default, all")


def measure_slowdowns(
    function: Callable[..., Any], args: Sequence[Any], pass_names: Sequence[str]
) -> dict[str, float]:
    """Return the slowdown without each of `pass_names` that applies to `function`."""
    converted = graphlax.convert(function)
    with jax.enable_x64(True):
        arrays = jax.device_put(list(args))
    runs = {"": timing.make_blocking_call(converted, arrays)}
    expected = runs[""]()
    lowered = converted.lower(*arrays)
    applied = lowered.applied_passes | ALWAYS_MEASURED
    # This one is part of the cost model, and only changes what `loop_fission` produces.
    if str(converted.with_options(disabled_passes="cache_tiling").lower(*arrays)) != str(lowered):
        applied.add("cache_tiling")
    for name in filter(applied.__contains__, pass_names):
        runs[name] = timing.make_blocking_call(converted.with_options(disabled_passes=name), arrays)
        if not timing.are_results_close(runs[name](), expected):
            raise AssertionError(
                f"results with disabled_passes={name!r} differ from the default results"
            )
    seconds = timing.measure_seconds_per_call(runs)
    return {name: seconds[name] / seconds[""] for name in runs if name}


def main(options: argparse.Namespace) -> None:
    tf.get_logger().setLevel("ERROR")
    pass_names = options.passes or extend.get_pass_names()
    slowdowns: dict[str, dict[str, float]] = defaultdict(dict)
    for size in options.size:
        for workload, build in (LOOPS | STRAIGHT_LINE | PASS_PROBES).items():
            if options.is_selected(workload):
                tf.keras.utils.set_random_seed(0)
                ratios = measure_slowdowns(*build(timing.SIZES[size]), pass_names)
                print(
                    workload, size, *(f"{name}={x:.2f}" for name, x in ratios.items()), flush=True
                )
                for name, ratio in ratios.items():
                    slowdowns[name][f"{workload}, {size}"] = ratio
    timing.print_header("pass", "programs", "geometric mean", "smallest", "largest", "largest on")
    for name in pass_names:
        if ratios := slowdowns[name]:
            values = ratios.values()
            summary = statistics.geometric_mean(values), min(values), max(values)
            cells = (f"{value:.2f}x" for value in summary)
            timing.print_row(f"`{name}`", len(ratios), *cells, max(ratios, key=ratios.get))
        else:
            timing.print_row(f"`{name}`", 0, "", "", "", "")
