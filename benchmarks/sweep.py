"""Times expensive kernels, one at a time, against TensorFlow's."""

import argparse
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks import engines, kernels, timing

add_arguments = timing.add_size_argument


def main(options: argparse.Namespace) -> None:
    timing.print_header("TensorFlow's time over graphlax's", *options.size)
    for module in pkgutil.iter_modules(kernels.__path__):
        for name, build in importlib.import_module(
            f"{kernels.__name__}.{module.name}"
        ).CASES.items():
            if options.is_selected(label := f"{module.name}.{name}"):
                timing.print_row(label, *(measure_speed_up(*build(size)) for size in options.size))


def measure_speed_up(function: Callable[..., Any], args: Sequence[Any]) -> str:
    runs = {
        "tensorflow": engines.prepare_tensorflow(function, args),
        "graphlax": engines.prepare_graphlax(function, args),
    }
    # A subgraph after a graph break is compiled only once its input size has recurred.
    for run in [*runs.values()] * 3:
        run()
    times = timing.measure_seconds_per_call(runs)
    return f"{times['tensorflow'] / times['graphlax']:.2f}"
