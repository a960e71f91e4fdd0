"""The `graphlax` command. It uses only the public API: `graphlax` and `graphlax.extend`."""

from typing import Any

import click
import jax

import graphlax
from graphlax.cli.check import check_model
from graphlax.cli.console import CommandError, ExitStatus, replace_keywords_with_flags
from graphlax.cli.export import export_model
from graphlax.cli.inspect import inspect_model
from graphlax.cli.new_plugin import CORE_DISTRIBUTION, create_plugin
from graphlax.cli.plugins import show_plugins
from graphlax.cli.run import run_model


class CommandGroup(click.Group):
    """Converts the errors that a user or a model can cause to a message and an exit status."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (graphlax.Error, OSError, MemoryError, jax.errors.JaxRuntimeError) as error:
            if ctx.params["traceback"] or isinstance(error, BrokenPipeError):
                raise
            message = replace_keywords_with_flags(str(error) or "out of memory")
            is_usage_error = isinstance(error, graphlax.InvalidArgumentError | OSError)
            status = ExitStatus.USAGE_ERROR if is_usage_error else ExitStatus.MODEL_ERROR
            raise CommandError(message, status) from None


@click.group(
    cls=CommandGroup,
    commands=[inspect_model, run_model, check_model, export_model, show_plugins, create_plugin],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name=CORE_DISTRIBUTION, message="graphlax %(version)s")
@click.option("--traceback", is_flag=True, help="Print the Python traceback of an error.")
def main(traceback: bool) -> None:
    """Run TensorFlow models in JAX. Start with `graphlax inspect MODEL`.

    MODEL is a SavedModel directory, a .pb or .pbtxt graph, a .meta file with its checkpoint, or a
    file that an importer plugin reads.

    \b
    Exit status:
      0  success
      1  `check` found a mismatch, or `plugins` found a broken plugin
      2  invalid arguments or inputs
      3  the model cannot be read or compiled
    """
