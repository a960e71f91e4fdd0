"""Tests of the distributions' metadata and wheels. `make installs` tests the installers."""

import email
import subprocess
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))
MEMBERS = [ROOT / "core", *PLUGINS]


def read_pyproject(directory):
    return tomllib.loads((directory / "pyproject.toml").read_text())


VERSION = read_pyproject(ROOT)["project"]["version"]
DISTRIBUTION_NAMES = [read_pyproject(member)["project"]["name"] for member in MEMBERS]


@pytest.fixture
def wheel_factory(tmp_path, monkeypatch):
    """Return a function that builds the wheel of a directory and returns its files by name."""
    monkeypatch.delenv("PIP_BUILD_TRACKER", raising=False)

    def build_wheel(directory):
        (path,) = WheelBuilder(str(directory)).build(directory=str(tmp_path), versions=["standard"])
        with zipfile.ZipFile(path) as wheel:
            return {name: wheel.read(name) for name in wheel.namelist()}

    return build_wheel


def get_file_by_suffix(files, suffix):
    (content,) = (content for name, content in files.items() if name.endswith(suffix))
    return content


def parse_requirements(files):
    declared = email.message_from_bytes(get_file_by_suffix(files, "/METADATA")).get_all(
        "Requires-Dist"
    )
    return [line for line in declared if Requirement(line).marker is None]


@pytest.mark.parametrize("member", MEMBERS, ids=DISTRIBUTION_NAMES)
def test_wheel_contains_sources_data_and_license(wheel_factory, member):
    files, source = wheel_factory(member), member / "src"
    expected = {
        path.relative_to(source).as_posix()
        for path in source.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {name for name in files if ".dist-info/" not in name} == expected
    assert any(name.endswith("/py.typed") for name in expected)
    assert (
        get_file_by_suffix(files, ".dist-info/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
    )
    assert str(ROOT).encode() not in get_file_by_suffix(files, "/METADATA")


@pytest.mark.parametrize("plugin", PLUGINS, ids=DISTRIBUTION_NAMES[1:])
def test_plugin_depends_on_core_and_no_other_plugin(plugin):
    dependencies = map(Requirement, read_pyproject(plugin)["project"]["dependencies"])
    (core,) = (dependency for dependency in dependencies if dependency.name.startswith("graphlax"))
    assert core.name == "graphlax-core"
    assert VERSION in core.specifier


def test_root_wheel_has_no_code_and_pins_member_versions(wheel_factory):
    files = wheel_factory(ROOT)
    assert all(".dist-info/" in name for name in files)
    assert sorted(parse_requirements(files)) == sorted(
        f"{name}=={VERSION}" for name in DISTRIBUTION_NAMES
    )
    assert get_file_by_suffix(files, "/LICENSE") == (ROOT / "LICENSE").read_bytes()


def test_root_extras_match_core_extras():
    root, core = (read_pyproject(directory)["project"] for directory in (ROOT, ROOT / "core"))
    assert root["optional-dependencies"] == core["optional-dependencies"]


def test_uv_sources_list_every_member():
    assert sorted(read_pyproject(ROOT)["tool"]["uv"]["sources"]) == sorted(DISTRIBUTION_NAMES)


def test_pip_build_requires_members_by_file_url(wheel_factory, monkeypatch):
    monkeypatch.setenv("PIP_BUILD_TRACKER", "on")
    urls = {Requirement(line).url for line in parse_requirements(wheel_factory(ROOT))}
    assert urls == {member.as_uri() for member in MEMBERS}


def test_wheel_built_in_pip_clone_requires_origin_url(wheel_factory, monkeypatch, tmp_path):
    clone = tmp_path / "pip-req-build-1"
    (clone / "core").mkdir(parents=True)
    for name in "pyproject.toml", "hatch_build.py", "README.md", "LICENSE", "core/pyproject.toml":
        (clone / name).write_bytes((ROOT / name).read_bytes())

    def run_git(*arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        return subprocess.check_output(["git", *identity, *arguments], cwd=clone, text=True)

    run_git("init", "--quiet")
    run_git("remote", "add", "origin", "file:///origin")
    run_git("commit", "--allow-empty", "--no-gpg-sign", "--message=Start")
    monkeypatch.setenv("PIP_BUILD_TRACKER", "on")
    (line,) = parse_requirements(wheel_factory(clone))
    commit = run_git("rev-parse", "HEAD").strip()
    assert Requirement(line).url == f"git+file://localhost/origin@{commit}#subdirectory=core"
