"""Saves graphs with their inputs and TensorFlow's results, for `replay` on a machine without it."""

import argparse
import functools
import importlib
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks import serving, timing
from benchmarks.recordings import DIFFERENTIABLE_DTYPES, Recording, make_cotangent
from benchmarks.workloads import LOOPS, STRAIGHT_LINE, encoded_inputs
from benchmarks.workloads import serving as serving_workloads
from graphlax.testing import Case

PLUGINS = Path(__file__).parents[1] / "plugins"
WORKLOAD_TOLERANCE = 2e-3
MIN_CASE_TOLERANCE = 1e-4
FLOAT16_TOLERANCE = 1e-2
STREAM_LENGTH, STREAM_BATCH_SIZE = 6, 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path)


def main(options: argparse.Namespace) -> None:
    for name, build in (LOOPS | STRAIGHT_LINE).items():
        if options.is_selected(name):
            tf.keras.utils.set_random_seed(0)
            function, args = build(timing.SIZES["small"])
            directory = options.directory / "workloads" / name
            record_call(directory, function, args, ["direct", "jit-static"], WORKLOAD_TOLERANCE)
    encoded = encoded_inputs.WORKLOADS.items()
    streams = {name: functools.partial(build, STREAM_BATCH_SIZE) for name, build in encoded}
    for name, build_stream in (serving_workloads.WORKLOADS | streams).items():
        if options.is_selected(name):
            tf.keras.utils.set_random_seed(0)
            record_stream(options.directory / "streams" / name, build_stream())
    for name, case in find_cases(options.is_selected):
        tolerance = max(case.tolerance, MIN_CASE_TOLERANCE)
        directory = options.directory / "cases" / name
        try:
            record_call(directory, case.function, case.args, get_modes(case), tolerance)
        except Exception as error:
            summary = textwrap.shorten(str(error).strip().rpartition("\n")[2], 120)
            print(f"TensorFlow cannot save or run {name}: {type(error).__name__}: {summary}")


def record_stream(directory: Path, workload: serving_workloads.Workload) -> None:
    """Write a model with requests of varying shapes, which replay in buckets."""
    function, specs, draw_request = workload
    serving.save_model(function, specs, str(directory))
    run_model, generator = serving.load_with_tensorflow(str(directory)), np.random.default_rng(0)
    for index in range(STREAM_LENGTH):
        inputs = dict(zip((x.name for x in specs), draw_request(generator), strict=True))
        recording = Recording(inputs, run_model(**inputs), {}, ["stream"], WORKLOAD_TOLERANCE)
        recording.save_arrays(directory, index)


def find_cases(is_family_selected: Callable[[str], bool]) -> Iterator[tuple[str, Case]]:
    """Yield the table cases whose reference is TensorFlow's result for the same function."""
    for path in sorted(PLUGINS.glob("*/tests/test_*.py")):
        family = path.parts[-3]
        if not is_family_selected(family):
            continue
        module = importlib.import_module(f"{PLUGINS.name}.{family}.tests.{path.stem}")
        for test in vars(module).values():
            cases = getattr(test, "cases", None)
            for name, case in cases.items() if isinstance(cases, dict) else ():
                if type(case) is Case and not case.compare and case.reference is case.function:
                    yield f"{family}.{path.stem.removeprefix('test_')}.{name}", case


def get_modes(case: Case) -> list[str]:
    if case.raises:
        return ["raises"]
    has_static_shapes = not {"jit", "vmap"}.isdisjoint(case.modes)
    return ["direct"] + ["jit"] * has_static_shapes + ["grad"] * ("grad" in case.modes)


def record_call(
    directory: Path,
    function: Callable[..., Any],
    args: Sequence[np.ndarray],
    modes: list[str],
    tolerance: float,
) -> None:
    """Write a SavedModel and a `Recording`, unless `.npz` lacks one of the call's dtypes."""

    def run_signature(*args: Any) -> Any:
        leaves = [leaf for leaf in tf.nest.flatten(function(*args)) if leaf is not None]
        return {f"out_{index}": leaf for index, leaf in enumerate(leaves)}

    inputs = {f"in_{index}": arg for index, arg in enumerate(args)}
    # With known shapes, TensorFlow's shape inference would raise while tracing.
    specs = [
        tf.TensorSpec(None if "raises" in modes else arg.shape, arg.dtype, name)
        for name, arg in inputs.items()
    ]
    concrete = tf.function(run_signature).get_concrete_function(*specs)
    dtypes = {tensor.dtype for tensor in (*specs, *concrete.outputs)}
    if not concrete.outputs or not all(map(is_recordable_dtype, dtypes)):
        return
    module = tf.Module()
    module.captured_variables = list(concrete.variables)
    # A table is saved only if `module` references it. No public API maps a handle to its table.
    owners = (getattr(x, "_parent_trackable", None) for x in concrete.captured_inputs)
    module.captured_resources = [get_owner() for get_owner in owners if get_owner]
    tf.saved_model.save(module, directory, concrete)

    tensors = {name: tf.constant(arg) for name, arg in inputs.items()}
    outputs = {} if "raises" in modes else concrete(*tensors.values())
    is_differentiated = "grad" in modes and not concrete.variables
    gradients = compute_gradients(concrete, tensors) if is_differentiated else {}
    modes = [mode for mode in modes if mode != "grad" or gradients]
    tolerance = max(tolerance, FLOAT16_TOLERANCE * (tf.float16 in dtypes))
    Recording(inputs, outputs, gradients, modes, tolerance).save_arrays(directory)


def is_recordable_dtype(dtype: tf.DType) -> bool:
    return (
        (dtype.is_numeric or dtype in (tf.bool, tf.string))
        and dtype != tf.bfloat16
        and not dtype.is_quantized
    )


def compute_gradients(concrete: Any, tensors: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    sources = {name: x for name, x in tensors.items() if x.dtype in DIFFERENTIABLE_DTYPES}
    try:
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = concrete(*tensors.values())
        targets = {name: y for name, y in outputs.items() if y.dtype in DIFFERENTIABLE_DTYPES}
        cotangents = {
            name: tf.constant(make_cotangent(name, y.shape, y.dtype.as_numpy_dtype))
            for name, y in targets.items()
        }
        gradients = tape.gradient(targets, sources, cotangents) if targets and sources else {}
    except (LookupError, NotImplementedError):  # TensorFlow has no gradient for an op.
        return {}
    return {name: tf.convert_to_tensor(x) for name, x in gradients.items() if x is not None}
