"""`graphlax run`"""

import textwrap
from pathlib import Path
from typing import Any

import click
import numpy as np

from graphlax.cli import arrays, console, options, strings
from graphlax.cli.console import CommandError, Report
from graphlax.cli.files import OutputPath, write_file_atomically
from graphlax.cli.options import ModelOptions


@click.command("run")
@options.add_input_option
@options.add_model_options
@click.option(
    "--save",
    "output_path",
    type=OutputPath(".npz", ".npy", ".bin"),
    metavar="OUT.npz",
    help="Write the outputs by name to OUT.npz, a single output to OUT.npy, or the bytes of a "
    "single string to OUT.bin.",
)
@click.option("--seed", type=int, help="The seed for random ops that have none.")
@click.option("--explain", is_flag=True, help="Also print how each loop was compiled.")
@options.add_json_option
def run_model(
    model_options: ModelOptions,
    values: dict[str, Any],
    output_path: Path | None,
    seed: int | None,
    explain: bool,
    is_json: bool,
) -> None:
    """Run a model, without TensorFlow.

    \b
    graphlax run saved_model --input x=x.npy --save out.npz
    graphlax run frozen.pb --input 'x:0=[[1, 2]]' --output y:0
    graphlax run classifier --input image=file:cat.jpg --input 'query=text:a cat'
    """
    model = model_options.read_model(values)
    inputs = model.convert_inputs(strings.add_missing_axes(model, values))
    if missing := [name for name in model.inputs if name not in inputs]:
        flag = console.format_flag(
            "input", missing[0], console.suggest_value(model.inputs[missing[0]])
        )
        raise CommandError(
            f"required input {missing[0]!r} is missing: pass {flag}; {model.format_inputs()}"
        )
    if output_path and output_path.suffix != ".npz" and len(model.outputs) != 1:
        raise CommandError(
            f"--save {output_path} requires exactly 1 output, got {len(model.outputs)}: save to a "
            ".npz file, or select one with --output"
        )

    with console.show_progress("Compiling and running"):
        function = model.load(seed=seed)
        explanation = function.explain(*inputs.values()) if explain else None
        results = function(*inputs.values())
        outputs = {name: np.asarray(results[name]) for name in model.outputs}
    if output_path:
        _save_outputs(output_path, outputs)

    if is_json:
        reports = {name: _describe_output(x, not output_path) for name, x in outputs.items()}
        saved = output_path and str(output_path)
        return console.print_json({"outputs": reports, "saved": saved, "explain": explanation})
    for name, output in outputs.items():
        console.print_line(f"{name}  {console.format_array_type(output)}", bold=True)
        if not output_path:
            console.print_line(textwrap.indent(_format_output(output), "  "))
    if explanation:
        console.print_line(f"\n{explanation}")
    if output_path:
        console.print_status(f"Wrote {output_path}")


def _format_output(output: np.ndarray) -> str:
    formatter: Any = {"object": strings.format_string}
    return np.array2string(
        output, 96, precision=6, suppress_small=False, formatter=formatter, threshold=100
    )


def _get_single_string(output: np.ndarray) -> bytes:
    if not output.dtype.hasobject or output.size != 1:
        raise CommandError(
            f"--save OUT.bin requires a single string, got {console.format_array_type(output)}"
        )
    return bytes(output.item())


def _save_outputs(path: Path, outputs: dict[str, np.ndarray]) -> None:
    with write_file_atomically(path) as file:
        if path.suffix == ".bin":
            file.write(_get_single_string(*outputs.values()))
        elif path.suffix == ".npy":
            arrays.write_array(file, *outputs.values())
        else:
            arrays.write_archive(file, outputs)


def _describe_output(output: np.ndarray, has_values: bool) -> Report:
    values = {"values": arrays.convert_value_to_json(output)} if has_values else {}
    dtype = "string" if output.dtype.hasobject else output.dtype.name
    return {"dtype": dtype, "shape": list(output.shape), **values}
