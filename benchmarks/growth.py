"""Measures, at both sizes, the loop workloads whose large input is ten times the small one."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import jax
import tensorflow as tf

import graphlax
from benchmarks import engines, timing
from benchmarks.workloads import LOOPS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing: this command has only the common arguments."""


def estimate_memory_bytes(function: Callable[..., Any], args: Sequence[Any]) -> int:
    """Return the size of arguments, results and temporaries. XLA reports it only under `jit`."""
    f = graphlax.convert(tf.function(function)).trace(*args)
    analysis = jax.jit(f.apply).lower(f.variables, *args).compile().memory_analysis()
    return (
        analysis.argument_size_in_bytes
        + analysis.output_size_in_bytes
        + analysis.temp_size_in_bytes
    )


def main(options: argparse.Namespace) -> None:
    timing.print_header("workload", "ms", "ms, large", "growth", "MB", "MB, large", "growth")
    for name in filter(options.is_selected, LOOPS):
        size_ratios = set()
        small_workload = LOOPS[name](
            lambda low, high, ratios=size_ratios: ratios.add(high / low) or low
        )
        if size_ratios != {10}:
            continue
        workloads = {"small": small_workload, "large": LOOPS[name](timing.SIZES["large"])}
        runs = {size: engines.prepare_graphlax(*workload) for size, workload in workloads.items()}
        for run in runs.values():
            run()
        times = list(timing.measure_seconds_per_call(runs).values())
        cells = [*map(timing.format_milliseconds, times), f"{times[1] / times[0]:.1f}x"]
        try:
            small_mb, large_mb = (
                estimate_memory_bytes(*workload) / 1e6 for workload in workloads.values()
            )
        except graphlax.DynamicShapeError:
            timing.print_row(name, *cells, "", "", "")
        else:
            timing.print_row(
                name, *cells, f"{small_mb:.2f}", f"{large_mb:.2f}", f"{large_mb / small_mb:.1f}x"
            )
