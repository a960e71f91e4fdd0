"""Compares the results and the run times of a model in graphlax and in TensorFlow."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import jax
import numpy as np

from graphlax.comparison import compute_max_error, describe_difference
from graphlax.graph import Graph
from graphlax.host_values import is_string_array
from graphlax.inspection.first_mismatch import Mismatch, MismatchFinder
from graphlax.inspection.tensorflow_oracle import Oracle, convert_tensorflow_errors
from graphlax.lowering.graph_passes import find_reachable_graphs
from graphlax.lowering.random_state import has_seed
from graphlax.model import TensorSpec
from graphlax.op_defs import Opaque
from graphlax.runtime.function import Function

# Each round continues until the total call count or the elapsed seconds reach these limits.
TIMING_ROUNDS = ((10, 20.0), (200, 0.5))


@attrs.frozen
class OutputComparison:
    # The dtype and shape of TensorFlow's result.
    spec: TensorSpec
    # The largest absolute error, or None for strings or if the shapes differ.
    max_error: float | None
    # A description of the difference, or None if the output matches.
    difference: str | None


@attrs.frozen
class Timing:
    first_call_seconds: float
    call_seconds: float


@attrs.frozen
class Comparison:
    """The result of `ModelDescription.compare_with_tensorflow`.

    If an output differs, it has either a `first_mismatch` or a `probable_cause`.
    """

    outputs: Mapping[str, OutputComparison]
    # With the keys "graphlax" and "tensorflow".
    timings: Mapping[str, Timing]
    first_mismatch: Mismatch | None = None
    probable_cause: str | None = None

    @property
    def is_match(self) -> bool:
        return not any(output.difference for output in self.outputs.values())


def compare_model(
    load_function: Callable[..., Function],
    oracle: Oracle,
    inputs: Mapping[str, np.ndarray],
    tolerance: float,
) -> Comparison:
    """Compare `load_function(**options)` with `oracle` on `inputs`."""
    function = load_function()
    # graphlax runs first and rejects ops that use files or run code, so TensorFlow never does.
    actual, graphlax_timing = _time_calls(lambda: jax.device_get(function(**inputs)))
    with convert_tensorflow_errors():
        run_oracle = oracle.load_runner()
        expected, tensorflow_timing = _time_calls(lambda: run_oracle(inputs))
    outputs = {
        spec.name: _compare_output(spec.name, actual[spec.name], value, tolerance)
        for spec, value in zip(oracle.model.outputs, expected, strict=True)
    }
    comparison = Comparison(outputs, {"graphlax": graphlax_timing, "tensorflow": tensorflow_timing})
    if comparison.is_match:
        return comparison
    finder = MismatchFinder(tolerance)
    load_function(families=[finder.family], optimize=False)(**inputs)
    if finder.mismatch:
        return attrs.evolve(comparison, first_mismatch=finder.mismatch)
    return attrs.evolve(comparison, probable_cause=_find_probable_cause(oracle.model.graph))


def _time_calls(call: Callable[[], Any]) -> tuple[Any, Timing]:
    """Return the result of the first `call`, and the timing.

    The median excludes the first half of the calls, which may still compile.
    """
    start = time.perf_counter()
    result, timestamps = call(), [time.perf_counter()]
    for max_call_count, max_seconds in TIMING_ROUNDS:
        while len(timestamps) <= max_call_count and timestamps[-1] - timestamps[0] < max_seconds:
            call()
            timestamps.append(time.perf_counter())
    durations = np.diff(timestamps)[(len(timestamps) - 1) // 2 :]
    return result, Timing(timestamps[0] - start, float(np.median(durations)))


def _compare_output(
    name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float
) -> OutputComparison:
    is_string = is_string_array(expected)
    has_error = actual.shape == expected.shape and not is_string
    return OutputComparison(
        TensorSpec(name, Opaque.STRING if is_string else expected.dtype, expected.shape),
        compute_max_error(actual, expected) if has_error else None,
        describe_difference(actual, expected, tolerance),
    )


def _find_probable_cause(graph: Graph) -> str:
    for node in (node for function in find_reachable_graphs(graph) for node in function.nodes):
        is_random = node.definition and node.definition.is_stateful and "seed" in node.attrs
        if is_random and not has_seed(node):
            return f"the node {node.name!r} ({node.op}) draws random numbers"
    return "rounding errors accumulate beyond `tolerance`, or a TensorList or a variable differs"
