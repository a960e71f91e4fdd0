"""`graphlax export`"""

import contextlib
import shlex
from pathlib import Path
from typing import Any

import attrs
import click
import jax

import graphlax
from graphlax.cli import arrays, console, dynamic_dims, options
from graphlax.cli.arrays import Dimensions
from graphlax.cli.artifact import OK_KEY, VARIABLES_KEY, Artifact
from graphlax.cli.console import CommandError, ExitStatus, Report
from graphlax.cli.files import OutputPath, write_file_atomically
from graphlax.cli.options import ModelOptions

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


@click.command("export")
@click.option(
    "--save",
    "output_path",
    type=OutputPath(),
    metavar="FILE",
    help="The file to write. By default, the model's name with the suffix .jax.",
)
@options.add_input_option
@options.add_shape_option(
    "The shape of an input. An identifier, as in x=batch,time,80, is a symbolic dimension."
)
@options.add_model_options
@click.option(
    "--platform",
    type=click.Choice(PLATFORMS),
    default="cpu",
    show_default=True,
    help="The target platform. It need not be available on this machine.",
)
@click.option("--gradient", is_flag=True, help="Include the VJP, which jax.grad needs.")
@click.option("--no-checks", is_flag=True, help="Omit the run-time checks.")
@click.option(
    "--max-list-size",
    type=click.IntRange(min=1),
    metavar="N",
    help="The capacity of a TensorList whose length depends on the data.",
)
@options.add_json_option
def export_model(
    model_options: ModelOptions,
    output_path: Path | None,
    values: dict[str, Any],
    shapes: dict[str, Dimensions],
    platform: str,
    gradient: bool,
    no_checks: bool,
    max_list_size: int | None,
    is_json: bool,
) -> None:
    """Write a jax.export artifact that needs only JAX.

    The model's dynamic dimensions become symbolic where the graph allows it. An --input is an
    example value, which makes all its dimensions static except the batch dimension.
    """
    model = model_options.read_model(dict.fromkeys(shapes) | values)
    specs = *model.inputs.values(), *model.outputs.values()
    if any(spec.dtype is graphlax.Opaque.STRING for spec in specs):
        raise _make_host_op_error(model_options, model)
    path = output_path or Path(Path(model.name).stem + ".jax")
    examples, shapes = model.convert_inputs(values), model.resolve_input_names(shapes)
    candidates = dynamic_dims.list_candidate_shapes(model, examples, shapes)
    with console.show_progress("Compiling"):
        function = model.load(checks=not no_checks, max_list_size=max_list_size)
        try:
            artifact, notes = dynamic_dims.export_first_candidate(
                model, function, candidates, platform
            )
        except graphlax.TransformationError:
            if not model.requirements.host_ops:
                raise
            raise _make_host_op_error(model_options, model) from None
        serialized = artifact.serialize_program(gradient)

    variables_path = path.with_suffix(".variables.npz") if artifact.variables else None
    with contextlib.ExitStack() as files:
        files.enter_context(write_file_atomically(path)).write(serialized)
        if variables_path:
            variables_file = files.enter_context(write_file_atomically(variables_path))
            arrays.write_archive(variables_file, artifact.variables)

    report = _make_report(model, artifact, path, variables_path)
    report["notes"] = [*notes, *artifact.notes]
    if is_json:
        return console.print_json(report)
    _print_report(report)


def _make_host_op_error(
    model_options: ModelOptions, model: graphlax.ModelDescription
) -> CommandError:
    host_ops = model.requirements.host_ops
    lines = [
        "an artifact cannot contain strings or host ops, and the model has "
        + (f"the host ops {', '.join(host_ops)}." if host_ops else "string inputs or outputs."),
        "`graphlax run` and `graphlax.load` run the whole model without TensorFlow.",
    ]
    if flags := _list_numeric_part_flags(model_options, model):
        lines.append(
            "To export only its numeric part, if no shape in that depends on values, pass "
            + " ".join(flags)
        )
    return CommandError("\n".join(lines), ExitStatus.MODEL_ERROR)


def _list_numeric_part_flags(
    model_options: ModelOptions, model: graphlax.ModelDescription
) -> list[str]:
    """Return the flags that select a subgraph without strings and host ops, or else []."""
    outputs = [x.name for x in model.outputs.values() if x.dtype is not graphlax.Opaque.STRING]
    if not outputs or model.selection.function:
        return []
    numeric = attrs.evolve(model_options, outputs=outputs).open_model({})
    inputs = numeric.find_numeric_inputs()
    if not inputs and numeric.requirements.host_ops:
        return []
    input_flags = [
        console.format_flag("input", x, f"example{i}.npy") for i, x in enumerate(inputs, 1)
    ]
    return input_flags + [shlex.join(["--output", name]) for name in outputs]


def _make_report(
    model: graphlax.ModelDescription, artifact: Artifact, path: Path, variables_path: Path | None
) -> Report:
    def describe_aval(aval: Any) -> Report:
        shape = [size if isinstance(size, int) else str(size) for size in aval.shape]
        return {"dtype": aval.dtype.name, "shape": shape}

    exported = artifact.exported
    outputs = jax.tree.unflatten(exported.out_tree, exported.out_avals)
    return {
        "path": str(path),
        "platforms": exported.platforms,
        "inputs": dict(zip(model.inputs, map(describe_aval, exported.in_avals), strict=False)),
        "outputs": {name: describe_aval(outputs[name]) for name in model.outputs},
        "can_fail": artifact.can_fail,
        "takes_rng": artifact.takes_rng,
        "variables": variables_path and str(variables_path),
        "usage": _format_usage_example(artifact, len(model.inputs), path, variables_path),
    }


def _format_usage_example(
    artifact: Artifact, input_count: int, path: Path, variables_path: Path | None
) -> str:
    lines = ["import jax, numpy"]
    if artifact.needs_x64:
        lines.append('jax.config.update("jax_enable_x64", True)  # The model has 64-bit values.')
    lines.append(f'model = jax.export.deserialize(bytearray(open({str(path)!r}, "rb").read()))')
    arguments = [f"x{number}" for number in range(1, input_count + 1)]
    if variables_path:
        lines.append(f"variables = dict(numpy.load({str(variables_path)!r}))")
        arguments.append("variables=variables")
    if artifact.takes_rng:
        arguments.append("rng=jax.random.PRNGKey(0)")
    lines.append(f"outputs = model.call({', '.join(arguments)})")
    if artifact.can_fail:
        lines.append(f'assert outputs["{OK_KEY}"]  # False where TensorFlow raises an error.')
    if variables_path:
        lines.append(f'variables = outputs["{VARIABLES_KEY}"]  # For the next call.')
    return "\n".join(lines)


def _print_report(report: Report) -> None:
    files = " and ".join(filter(None, [report["path"], report["variables"]]))
    console.print_line(f"Wrote {files}, for {', '.join(report['platforms'])}", bold=True)
    inputs = [(f"x{i}", name, x) for i, (name, x) in enumerate(report["inputs"].items(), 1)]
    outputs = [("output", name, x) for name, x in report["outputs"].items()]
    console.print_table(
        (role, name, f"{x['dtype']}[{', '.join(map(str, x['shape']))}]")
        for role, name, x in inputs + outputs
    )
    for note in report["notes"]:
        console.print_line(note, fg="yellow")
    console.print_heading("Usage (needs jax and flatbuffers)")
    console.print_line("\n".join(f"  {line}" for line in report["usage"].splitlines()))
