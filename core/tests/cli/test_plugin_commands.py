import json
import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from graphlax import registry


def test_plugins_command_lists_each_plugin_and_its_contents(cli):
    assert "graphlax-sequence" in cli("plugins")
    assert "LinSpace Range" in cli("plugins sequence")
    (importer,) = cli("plugins tensorflow --json")["importers"]
    assert (importer["distribution"], importer["importers"]) == ("graphlax-core", ["tensorflow"])
    assert "did you mean 'sequence'" in cli("plugins sequense", 2)


def test_python_m_graphlax_reports_broken_plugins_of_each_group(tmp_path):
    (info := tmp_path / "broken-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    sections = ["graphlax", "graphlax.passes", "graphlax.targets", "graphlax.importers"]
    entry_points = (f"[{section}]\nbroken = no_such_module:plugin\n" for section in sections)
    (info / "entry_points.txt").write_text("".join(entry_points))
    command = [sys.executable, "-m", "graphlax", "plugins", "--json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    report = json.loads(result.stdout)
    groups = ["families", "passes", "targets", "importers"]
    errors = {(group, x["name"]): x["error"] for group in groups for x in report[group]}
    assert (result.returncode, errors["families", "math"]) == (1, None)
    assert all("no_such_module" in errors[group, "broken"] for group in groups)


def test_generated_plugin_passes_its_tests(cli, monkeypatch):
    cli("new-plugin My-Ops")
    directory = Path("graphlax-my-ops").resolve()
    project = tomllib.loads((directory / "pyproject.toml").read_text())["project"]
    assert project["entry-points"]["graphlax"] == {"my_ops": "graphlax_my_ops:family"}

    monkeypatch.syspath_prepend(directory / "src")
    tests = runpy.run_path(str(directory / "tests" / "test_ops.py"))
    monkeypatch.setattr(
        registry, "_get_installed_registry", lambda: registry.get_registry([tests["family"]])
    )
    for case in tests["test_matches_tensorflow"].cases.values():
        case.check()
    tests["test_non_positive_limit_raises"]()
    tests["test_every_op_has_a_test_case"]()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("../up", "must consist of letters"),
        ("math", "first-party"),
        ("a --into models", "non-empty directory"),
    ],
)
def test_new_plugin_rejects_invalid_arguments_without_writing(cli, arguments, message):
    assert message in cli(f"new-plugin {arguments}", 2)
    assert os.listdir() == ["models"]
