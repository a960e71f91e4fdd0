"""Times whole programs on every engine, in one run."""

import argparse
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from benchmarks import engines, timing
from benchmarks.workloads import LOOPS, STRAIGHT_LINE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    timing.add_size_argument(parser)
    parser.add_argument("--onnxruntime", action="store_true", help="add ONNX Runtime as a baseline")
    parser.add_argument("--chart", type=Path, help="write a chart of the speed-ups to this file")


def measure_engines(
    function: Callable[..., Any], args: Sequence[Any], all_engines: Mapping[str, Callable[..., Any]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return, per engine, seconds per call or a failure, and its first call's seconds and bytes."""
    expected = engines.prepare_tensorflow(function, args)()
    failures, runs, first_calls = {}, {}, {}
    for name, prepare_engine in all_engines.items():
        try:
            run, results, *first_calls[name] = timing.measure_first_call(
                functools.partial(prepare_engine, function, args)
            )
        except Exception:
            if name == "graphlax":
                raise
            failures[name] = "fails"
            continue
        if timing.are_results_close(results, expected):
            runs[name] = run
        else:
            failures[name] = "wrong"
    return failures | timing.measure_seconds_per_call(runs), first_calls


def compute_speed_up(times: Mapping[str, float | str]) -> float:
    baseline_times = [t for name, t in times.items() if name != "graphlax" and isinstance(t, float)]
    return min(baseline_times) / times["graphlax"] if isinstance(times["graphlax"], float) else 0.0


def main(options: argparse.Namespace) -> None:
    tf.get_logger().setLevel("ERROR")
    all_engines = dict(engines.BASELINES)
    if options.onnxruntime:
        all_engines["ONNX Runtime"] = engines.prepare_onnxruntime
    all_engines["graphlax"] = engines.prepare_graphlax
    ratios = {size: {} for size in options.size}
    for size, ratio_by_name in ratios.items():
        extra_columns = "speed-up", "first call, s (TF)", "peak, MB (TF)"
        timing.print_header(f"{size}, ms per call", *all_engines, *extra_columns)
        for name, build in (LOOPS | STRAIGHT_LINE).items():
            if options.is_selected(name):
                tf.keras.utils.set_random_seed(0)
                times, first_calls = measure_engines(*build(timing.SIZES[size]), all_engines)
                ratio_by_name[name] = compute_speed_up(times)
                (seconds, peak), (tf_seconds, tf_peak) = (
                    first_calls["graphlax"],
                    first_calls["TensorFlow"],
                )
                timing.print_row(
                    name,
                    *(timing.format_milliseconds(times[engine]) for engine in all_engines),
                    f"{ratio_by_name[name]:.2f}x",
                    f"{seconds:.2f} ({tf_seconds:.2f})",
                    f"{peak / 1e6:.0f} ({tf_peak / 1e6:.0f})",
                )
        if loop_ratios := [ratio or 1e-9 for name, ratio in ratio_by_name.items() if name in LOOPS]:
            mean_ratio = statistics.geometric_mean(loop_ratios)
            print(f"\nLoops, {size}: {mean_ratio:.2f}x the fastest baseline")
    if options.chart:
        draw_chart(ratios, options.chart)


def draw_chart(ratios: Mapping[str, Mapping[str, float]], path: Path) -> None:
    import matplotlib.pyplot as plt

    first_ratios = next(iter(ratios.values()))
    names = sorted(first_ratios, key=first_ratios.get)
    figure, axes = plt.subplots(figsize=(7.5, 0.27 * len(names) + 1), layout="constrained")
    for (size, ratio_by_name), marker in zip(ratios.items(), "oD", strict=False):
        axes.plot([ratio_by_name[name] for name in names], names, marker, label=f"{size} inputs")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("graphlax's speed-up over the fastest baseline")
    axes.grid(color="0.9")
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
