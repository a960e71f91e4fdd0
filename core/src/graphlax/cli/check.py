"""`graphlax check`"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import click
import numpy as np

import graphlax
from graphlax.cli import console, options, strings
from graphlax.cli.arrays import Dimensions
from graphlax.cli.console import CommandError, ExitStatus, Report
from graphlax.cli.options import ModelOptions
from graphlax.cli.random_inputs import DYNAMIC_DIMENSION_SIZES, generate_input
from graphlax.extend import TensorSpec


@click.command("check")
@options.add_input_option
@options.add_shape_option("The shape of a randomly generated input.")
@options.add_model_options
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    default=1e-4,
    show_default=True,
    help="The allowed error, relative to each value and to the largest magnitude in its output.",
)
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, help="The seed for the generated inputs."
)
@options.add_json_option
def check_model(
    model_options: ModelOptions,
    values: dict[str, Any],
    shapes: dict[str, Dimensions],
    tolerance: float,
    seed: int,
    is_json: bool,
) -> None:
    """Compare a model's results and run time with TensorFlow's.

    Omitted inputs are generated randomly. If an output differs, the first node that differs is
    reported. TensorFlow executes the code in the file, so check only models that you trust.
    """
    model = model_options.read_model(dict.fromkeys(shapes) | values)
    passed = model.convert_inputs(strings.add_missing_axes(model, values))
    shapes = model.resolve_input_names(shapes)
    specs = [model.infer_input_spec(name) for name in model.inputs if name not in passed]
    with console.show_progress("Importing TensorFlow"):
        _import_tensorflow()
    for dynamic_size in DYNAMIC_DIMENSION_SIZES:
        rng = np.random.default_rng(seed)
        generated = {
            x.name: generate_input(x, shapes.get(x.name), dynamic_size, rng) for x in specs
        }
        inputs = model.convert_inputs(passed | generated)
        try:
            with console.show_progress("Running graphlax and TensorFlow"):
                report = _compare_model(model, inputs, tolerance)
            break
        except graphlax.InvalidArgumentError as error:
            if not generated:
                raise
            failure = CommandError(f"{error}\n{_format_generation_hint(specs)}")
    else:
        raise failure
    report["inputs"] = {
        name: {"type": console.format_array_type(array), "made_up": name in generated}
        for name, array in inputs.items()
    }
    if is_json:
        console.print_json(report)
    else:
        _print_report(report)
    if not report["matches"]:
        raise SystemExit(ExitStatus.CHECK_FAILED)


def _format_generation_hint(specs: Sequence[TensorSpec]) -> str:
    names = [spec.name for spec in specs]
    hint = f"The inputs {names} were generated randomly: pass valid values with --input."
    if string_specs := [spec for spec in specs if spec.dtype is graphlax.Opaque.STRING]:
        flags = (
            console.format_flag("input", x.name, console.suggest_value(x)) for x in string_specs
        )
        hint += (
            "\nA generated string is plain text, not a tf.Example, an image, audio or a number: "
            f"pass {' '.join(flags)}"
        )
    return hint


def _import_tensorflow() -> None:
    """Import TensorFlow with its logging off and with its reference kernels."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # oneDNN replaces the reference kernels.
    try:
        import tensorflow as tf
    except ImportError as error:
        raise CommandError(
            f"`check` requires TensorFlow, but `import tensorflow` raised {error!r}; run pip "
            "install tensorflow 'numpy<2.6'"
        ) from None
    tf.get_logger().setLevel("ERROR")


def _compare_model(
    model: graphlax.ModelDescription, inputs: Mapping[str, np.ndarray], tolerance: float
) -> Report:
    comparison = model.compare_with_tensorflow(inputs, tolerance)
    report: Report = {
        "matches": comparison.is_match,
        "outputs": {
            name: {"type": x.spec.type, "largest_error": x.max_error, "difference": x.difference}
            for name, x in comparison.outputs.items()
        },
        "first_difference": None,
        "seconds": {
            name: {"first_call": timing.first_call_seconds, "call": timing.call_seconds}
            for name, timing in comparison.timings.items()
        },
    }
    if mismatch := comparison.first_mismatch:
        report["first_difference"] = {
            "node": mismatch.node,
            "op": mismatch.op,
            "function": mismatch.function,
            "run": mismatch.execution_number,
            "difference": mismatch.difference,
        }
    if comparison.probable_cause:
        report["likely_cause"] = console.replace_keywords_with_flags(comparison.probable_cause)
    return report


def _format_match(max_error: float | None) -> str:
    return "matches" if max_error is None else f"matches, max error {max_error:.2g}"


def _print_report(report: Report) -> None:
    console.print_line("Inputs", bold=True)
    console.print_table(
        (name, x["type"], "randomly generated" if x["made_up"] else "")
        for name, x in report["inputs"].items()
    )
    console.print_heading("Outputs")
    console.print_table(
        (name, x["type"], x["difference"] or _format_match(x["largest_error"]))
        for name, x in report["outputs"].items()
    )
    console.print_heading("Time")
    console.print_table(
        (name, f"{x['call'] * 1e3:.3f} ms per call", f"first call {x['first_call']:.2f} s")
        for name, x in report["seconds"].items()
    )
    if report["matches"]:
        return console.print_line("\nThe model matches TensorFlow.", fg="green")
    console.print_line("\nThe model differs from TensorFlow.", fg="red")
    if first := report["first_difference"]:
        execution = f", in execution {first['run']}" if first["run"] > 1 else ""
        location = f"{first['node']!r} ({first['op']}) in function {first['function']!r}{execution}"
        console.print_line(f"The first node that differs is {location}:\n  {first['difference']}")
    else:
        cause = report["likely_cause"]
        console.print_line(f"No node differs on equal inputs. Probable cause: {cause}.")
