"""The options that several commands share."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

import graphlax
from graphlax.cli import arrays, console

Command = Callable[..., None]

MODEL_PARAMETERS = [
    click.argument("path", metavar="MODEL", type=click.Path(path_type=Path)),
    click.option(
        "-o",
        "--output",
        "outputs",
        metavar="NAME",
        multiple=True,
        help="A tensor or a signature key to fetch. Can be repeated.",
    ),
    click.option("-s", "--signature", metavar="KEY", help="A signature of a SavedModel."),
    click.option("--function", metavar="NAME", help="A saved TF2 function, such as __call__."),
    click.option(
        "--checkpoint", metavar="PREFIX", help="The checkpoint, if it is not next to the graph."
    ),
    click.option(
        "--tags", metavar="A,B", help="The tags of the MetaGraph, if the SavedModel has several."
    ),
]


@attrs.frozen
class ModelOptions:
    """The values of `MODEL_PARAMETERS`."""

    path: Path
    outputs: Sequence[str]
    signature: str | None
    function: str | None
    checkpoint: str | None
    tags: str | None

    def open_model(self, inputs: Mapping[str, Any]) -> graphlax.ModelDescription:
        """Open the file. `inputs` has the inputs that the user named, with a value or None."""
        return graphlax.describe(inputs=inputs, **attrs.asdict(self, recurse=False))

    def read_model(self, inputs: Mapping[str, Any]) -> graphlax.ModelDescription:
        """Like `open_model`, but also read the selected model."""
        with console.show_progress("Reading the model"):
            model = self.open_model(inputs)
            _ = model.inputs  # The attribute is lazy, and reading it is the slow step.
        return model


def add_model_options(command: Command) -> Command:
    """Add `MODEL_PARAMETERS` to `command`, which receives them as one `ModelOptions`."""

    @functools.wraps(command)
    def call_command(**options: Any) -> None:
        fields = {name: options.pop(name) for name in attrs.fields_dict(ModelOptions)}
        command(ModelOptions(**fields), **options)

    decorated: Command = call_command
    for add_parameter in reversed(MODEL_PARAMETERS):
        decorated = add_parameter(decorated)
    return decorated


add_input_option = click.option(
    "-i",
    "--input",
    "values",
    metavar="NAME=VALUE",
    multiple=True,
    callback=lambda ctx, param, arguments: arrays.parse_inputs(arguments),
    help="VALUE is FILE.npy, FILE.npz:KEY, or a literal such as [[1,2]]. For strings it is "
    'text:TEXT, a list such as ["a","b"], file:PATH, or files:PATTERN,... for a batch. NAME= is '
    "optional if the model has one input. FILE.npz alone sets one input for each array in it.",
)


def add_shape_option(help: str) -> Callable[[Command], Command]:
    return click.option(
        "--shape",
        "shapes",
        metavar="NAME=8,10",
        multiple=True,
        callback=lambda ctx, param, arguments: arrays.parse_shapes(arguments),
        help=help,
    )


add_json_option = click.option("--json", "is_json", is_flag=True, help="Print the result as JSON.")
