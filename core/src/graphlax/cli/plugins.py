"""`graphlax plugins`"""

import textwrap

import attrs
import click

import graphlax
from graphlax.cli import console, options
from graphlax.cli.console import CommandError, ExitStatus, Report
from graphlax.extend import suggest_name

# For each group of `graphlax.list_plugins()`: its heading, and the JSON key of a plugin's items.
GROUPS = {
    "families": ("Op families", "ops"),
    "passes": ("Program passes", "passes"),
    "targets": ("Targets", "platforms"),
    "importers": ("Importers", "importers"),
}


@click.command("plugins")
@click.argument("name", required=False)
@options.add_json_option
def show_plugins(name: str | None, is_json: bool) -> None:
    """List the installed plugins, or the contents of the plugin NAME."""
    report = graphlax.list_plugins()
    entries = {
        group: [
            attrs.asdict(plugin, filter=lambda field, _: field.name != "items")
            | {items_key: plugin.items}
            for plugin in getattr(report, group)
            if name in (None, plugin.name)
        ]
        for group, (_, items_key) in GROUPS.items()
    }
    if not any(entries.values()):
        names = [plugin.name for group in GROUPS for plugin in getattr(report, group)]
        raise CommandError(
            f"NAME must be an installed plugin, got {name!r}{suggest_name(str(name), names)}"
        )

    if is_json:
        status = {"not_installed": report.not_installed, "conflict": report.conflict}
        console.print_json({**entries, **status})
    else:
        for index, group in enumerate(filter(entries.get, GROUPS)):
            console.print_line(("\n" if index else "") + GROUPS[group][0], bold=True)
            _print_plugin_group(entries[group], GROUPS[group][1], is_detailed=name is not None)
        if report.not_installed and name is None:
            console.print_line(f"\nNot installed: {', '.join(report.not_installed)}")
            console.print_line(f"  {report.install_command}")
        if report.conflict:
            console.print_line(f"\nNo model can run: {report.conflict}", fg="red")
    if report.conflict or any(entry["error"] for group in entries.values() for entry in group):
        raise SystemExit(ExitStatus.CHECK_FAILED)


def _print_plugin_group(entries: list[Report], items_key: str, is_detailed: bool) -> None:
    def format_status(entry: Report) -> str:
        if entry["error"]:
            return f"FAILED TO LOAD: {entry['error']}"
        if entry["host_ops"]:
            return f"{len(entry[items_key]):,} ops, {len(entry['host_ops']):,} with host kernels"
        if items_key in ("ops", "passes"):
            return f"{len(entry[items_key]):,} {items_key}"
        return ", ".join(entry[items_key])

    console.print_table(
        (x["name"], x["distribution"], x["version"], format_status(x)) for x in entries
    )
    if is_detailed:
        items = " ".join(item for entry in entries for item in entry[items_key])
        console.print_line("\n" + textwrap.fill(items, 100))
        if host_ops := " ".join(op for entry in entries for op in entry["host_ops"]):
            console.print_heading("Host kernels")
            console.print_line(textwrap.fill(host_ops, 100))
