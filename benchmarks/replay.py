"""Compares recorded cases and workloads with TensorFlow's results, on JAX's default device."""

import argparse
import collections
import concurrent.futures
import multiprocessing
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import graphlax
from benchmarks import timing
from benchmarks.recordings import (
    DIFFERENTIABLE_DTYPES,
    Recording,
    list_recorded_models,
    make_cotangent,
    read_recordings,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, help="the output directory of `record`")


def run_mode(mode: str, function: graphlax.Function, recording: Recording) -> dict[str, Any]:
    """Return the outputs by name or, in mode "grad", the gradients."""

    variables = function.variables

    def apply_function(inputs: dict[str, Any]) -> dict[str, Any]:
        return function.apply(variables, **inputs, rng=jax.random.key(0))[0]

    def compute_loss(sources: dict[str, Any]) -> Any:
        outputs = apply_function(recording.inputs | sources)
        return sum(
            jnp.sum(y * make_cotangent(name, y.shape, y.dtype))
            for name, y in outputs.items()
            if y.dtype in DIFFERENTIABLE_DTYPES
        )

    if mode in ("direct", "raises", "stream"):
        return function(**recording.inputs)
    with jax.enable_x64(True):
        if mode == "jit":
            return jax.jit(apply_function)(recording.inputs)
        if mode == "jit-static":
            traced = {k: x for k, x in recording.inputs.items() if x.ndim or x.dtype.kind != "i"}
            return jax.jit(lambda inputs: apply_function(recording.inputs | inputs))(traced)
        differentiate = jax.grad(compute_loss)
        sources = {name: recording.inputs[name] for name in recording.gradients}
        return (jax.jit(differentiate) if "jit" in recording.modes else differentiate)(sources)


def check_mode(mode: str, directory: Path, recordings: list[Recording]) -> str:
    """Return "passed", or a description of the first failure."""
    try:
        function = graphlax.load(directory)
        results = [jax.device_get(run_mode(mode, function, x)) for x in recordings]
    except Exception as error:
        is_expected = mode == "raises" and isinstance(error, graphlax.InvalidArgumentError)
        return "passed" if is_expected else " ".join(repr(error).split())[:200]
    if mode == "raises":
        return "no error was raised"
    for index, (actual, recording) in enumerate(zip(results, recordings, strict=True)):
        expected = recording.gradients if mode == "grad" else recording.outputs
        for name, array in expected.items():
            if not are_arrays_equivalent(actual[name], array, recording.tolerance):
                return f"{name} differs in call {index}"
    return "passed"


def are_arrays_equivalent(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Integers are compared exactly, since a tolerance would hide a lost 64-bit value."""
    if actual.dtype != expected.dtype or expected.dtype.kind not in "fc":
        return actual.dtype == expected.dtype and np.array_equal(actual, expected)
    return timing.are_results_close([actual], [expected], tolerance)


def check_recording(directory: Path) -> dict[str, str]:
    recordings = read_recordings(directory)
    return {mode: check_mode(mode, directory, recordings) for mode in recordings[0].modes}


def main(options: argparse.Namespace) -> bool:
    # The worker processes share one accelerator.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    models = reversed(list_recorded_models(options.directory))
    directories = [x for x in models if options.is_selected(f"{x.parent.name}/{x.name}")]
    totals, failures = collections.Counter[str](), collections.Counter[str]()
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool:
        results = pool.map(check_recording, directories)
        for directory, outcomes in zip(directories, results, strict=True):
            totals.update(list(outcomes))
            for mode, outcome in outcomes.items():
                if outcome != "passed":
                    failures[mode] += 1
                    print(f"{directory.name} ({mode}): {outcome}", flush=True)
    for mode, total in totals.items():
        print(f"{mode}: {total - failures[mode]} of {total} passed")
    return bool(failures)
