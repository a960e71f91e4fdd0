"""`graphlax new-plugin`"""

import importlib.metadata
import importlib.resources
import re
import shlex
import string
from pathlib import Path

import click

import graphlax
from graphlax.cli import console, options
from graphlax.cli.console import CommandError

CORE_DISTRIBUTION = "graphlax-core"
# The output path of each file in the directory `template`.
OUTPUT_PATHS = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "family.py": "src/graphlax_$family/__init__.py",
    "test_ops.py": "tests/test_ops.py",
}


@click.command("new-plugin")
@click.argument("name")
@click.option(
    "--into",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIRECTORY",
    help="The directory to create. By default, graphlax-NAME.",
)
@options.add_json_option
def create_plugin(name: str, output_directory: Path | None, is_json: bool) -> None:
    """Create a plugin package with one op and its tests."""
    fields = _make_template_fields(name)
    directory = output_directory or Path(fields["distribution"])
    if directory.exists() and any(directory.iterdir()):
        raise CommandError(
            f"--into must be a new or empty directory, got the non-empty directory {directory}"
        )
    templates = importlib.resources.files(__package__) / "template"
    paths = [directory / string.Template(x).substitute(fields) for x in OUTPUT_PATHS.values()]
    for template, path in zip(OUTPUT_PATHS, paths, strict=True):
        text = (templates / f"{template}.template").read_text("utf-8")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(string.Template(text).substitute(fields), "utf-8")

    if is_json:
        report = {"folder": str(directory), "files": list(map(str, paths))}
        return console.print_json(report | fields)
    console.print_line("\n".join(f"Wrote {path}" for path in paths))
    console.print_heading("Install and test it")
    console.print_line(f"  cd {shlex.quote(str(directory))}\n  pip install -e '.[test]'\n  pytest")


def _make_template_fields(name: str) -> dict[str, str]:
    family = name.lower().replace("-", "_").removeprefix("graphlax_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", family):
        raise CommandError(
            "NAME must consist of letters, digits and single hyphens and start with a letter, "
            f"such as my-ops, got {name!r}"
        )
    if family in graphlax.list_plugins().first_party:
        raise CommandError(f"NAME must differ from the first-party plugin names, got {name!r}")
    op = family.title().replace("_", "")
    is_tensorflow_op = graphlax.Node("node", op).definition is not None
    major, minor = map(int, importlib.metadata.version(CORE_DISTRIBUTION).split(".")[:2])
    return {
        "family": family,
        "distribution": f"graphlax-{family.replace('_', '-')}",
        "op": f"Custom{op}" if is_tensorflow_op else op,
        "versions": f">={major}.{minor},<{major}.{minor + 1}",
    }
