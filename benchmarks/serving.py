"""Serves requests of varying shapes from a SavedModel, in TensorFlow and in graphlax.

Each engine answers two streams of random shapes. The cold stream includes the load. The warm stream
has new draws from the same distribution, and starts once background compilation has finished.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import graphlax
from benchmarks import timing
from benchmarks.workloads.serving import WORKLOADS, Workload

Stream = Sequence[Mapping[str, np.ndarray]]


class Measurement(NamedTuple):
    cold_seconds: float
    seconds_until_idle: float
    warm_latencies: list[float]
    # The outputs of each request of both streams.
    results: list[list[np.ndarray]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--requests", type=int, default=200, help="the length of each stream")


def save_model(
    function: Callable[..., Any], input_specs: Sequence[tf.TensorSpec], directory: str
) -> None:
    def serve_request(*args: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = tf.nest.flatten(function(*args))
        return {f"output_{index}": output for index, output in enumerate(outputs)}

    concrete_function = tf.function(serve_request).get_concrete_function(*input_specs)
    module = tf.Module()
    module.captured_variables = list(concrete_function.variables)
    module.model = function if isinstance(function, tf.Module) else None
    tf.saved_model.save(module, directory, concrete_function)


def load_with_tensorflow(directory: str) -> Callable[..., Any]:
    model = tf.saved_model.load(directory)  # The closure keeps its variables alive.
    return lambda **inputs: model.signatures["serving_default"](**inputs)


def run_stream(
    function: Callable[..., Any], requests: Stream
) -> tuple[list[float], list[list[np.ndarray]]]:
    """Return the seconds and the outputs of each request."""
    latencies, results = [], []
    for request in requests:
        run = timing.make_blocking_call(functools.partial(function, **request), ())
        start = time.perf_counter()
        results.append(run())
        latencies.append(time.perf_counter() - start)
    return latencies, results


def measure_engine(
    load_model: Callable[[], Callable[..., Any]], cold_requests: Stream, warm_requests: Stream
) -> Measurement:
    start = time.perf_counter()
    function = load_model()
    _, cold_results = run_stream(function, cold_requests)
    cold_seconds = time.perf_counter() - start
    seconds_until_idle = timing.wait_until_idle()
    latencies, warm_results = run_stream(function, warm_requests)
    timing.wait_until_idle()
    return Measurement(cold_seconds, seconds_until_idle, latencies, cold_results + warm_results)


def measure_workload(workload: Workload, request_count: int) -> tuple[Measurement, Measurement]:
    """Return the measurements of TensorFlow and of graphlax."""
    function, input_specs, draw_request = workload
    generator, names = np.random.default_rng(0), [spec.name for spec in input_specs]
    streams = [
        [dict(zip(names, draw_request(generator), strict=True)) for _ in range(request_count)]
        for _ in range(2)
    ]
    with tempfile.TemporaryDirectory() as directory:
        save_model(function, input_specs, directory)
        return (
            measure_engine(lambda: load_with_tensorflow(directory), *streams),
            measure_engine(lambda: graphlax.load(directory), *streams),
        )


def print_table_header() -> None:
    columns = "cold, s (TF)", "until idle, s", "warm mean, ms (TF)", "warm max, ms (TF)"
    timing.print_header("model", *columns, "warm speed-up", "results")


def report_measurements(name: str, baseline: Measurement, actual: Measurement) -> bool:
    """Print a table row, and return whether the results of `actual` match those of `baseline`."""
    is_correct = all(map(timing.are_results_close, actual.results, baseline.results))
    timing.print_row(
        name,
        f"{actual.cold_seconds:.2f} ({baseline.cold_seconds:.2f})",
        f"{actual.seconds_until_idle:.1f}",
        *(
            f"{timing.format_milliseconds(aggregate(actual.warm_latencies))} "
            f"({timing.format_milliseconds(aggregate(baseline.warm_latencies))})"
            for aggregate in (statistics.fmean, max)
        ),
        f"{compute_speed_up(baseline, actual):.2f}x",
        "match" if is_correct else "wrong",
    )
    return is_correct


def compute_speed_up(baseline: Measurement, actual: Measurement) -> float:
    return sum(baseline.warm_latencies) / sum(actual.warm_latencies)


def main(options: argparse.Namespace) -> bool:
    tf.get_logger().setLevel("ERROR")
    print_table_header()
    speed_ups, cold_ratios, has_failed = [], [], False
    for name in filter(options.is_selected, WORKLOADS):
        tf.keras.utils.set_random_seed(0)
        baseline, actual = measure_workload(WORKLOADS[name](), options.requests)
        has_failed |= not report_measurements(name, baseline, actual)
        speed_ups.append(compute_speed_up(baseline, actual))
        cold_ratios.append(actual.cold_seconds / baseline.cold_seconds)
    if speed_ups:
        print(
            f"\nWarm: {statistics.geometric_mean(speed_ups):.2f}x TensorFlow's speed. "
            f"Cold: {statistics.geometric_mean(cold_ratios):.1f}x its time."
        )
    return has_failed
