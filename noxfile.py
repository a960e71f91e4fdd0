"""Checks that need environments of their own. `make matrix`, `isolation` and `installs` run them.

nox --list                          every session
nox --session "matrix-3.12(nn)"     one cell
nox --session matrix --python 3.11  one column
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.download_python = "never"
nox.options.error_on_missing_interpreters = True

if shutil.which("pyenv"):  # Its `python3.12` runs only while that version is selected.
    versions = subprocess.check_output(["pyenv", "versions", "--bare"], text=True).split()
    os.environ["PYENV_VERSION"] = ":".join(reversed(versions))

ROOT = Path(__file__).resolve().parent
PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))
MEMBERS = {"core": ROOT / "core"} | {name: ROOT / "plugins" / name for name in PLUGINS}
CHECK = ROOT / "scripts" / "check_installation.py"

# The oldest supported pair, and the newest.
JAX = {"3.11": "jax==0.10.*", "3.12": "jax==0.12.*"}


def make_editable_flags(*directories: Path) -> list[str]:
    return [f"--editable={directory}" for directory in directories]


@nox.session(name="matrix", python=list(JAX))
@nox.parametrize("member", [nox.param(name, id=name) for name in [*MEMBERS, "programs"]])
def test_member(session: nox.Session, member: str) -> None:
    """Test one member with only the core and what it declares; `programs` has every plugin."""
    directory = MEMBERS.get(member, ROOT)
    session.install(
        "--quiet",
        JAX[str(session.python)],
        *make_editable_flags(
            *({ROOT / "core", directory} if member in MEMBERS else MEMBERS.values())
        ),
        f"--group={ROOT}/pyproject.toml:test",
        f"--group={directory}/pyproject.toml:test",
    )
    options = session.posargs or ["--numprocesses=auto", "--dist=worksteal"]
    session.run(
        "pytest", "--quiet", directory / "tests", *options, env={"GRAPHLAX_EXHAUSTIVE": "1"}
    )


@nox.session(name="isolation")
def check_plugin_isolation(session: nox.Session) -> None:
    """Install each plugin alone with the core, and check that it imports and registers."""
    session.chdir(session.create_tmp())
    for plugins in [], *([name] for name in PLUGINS):
        directories = [str(MEMBERS[name]) for name in ("core", *plugins)]
        session.install("--quiet", "--exact", "--no-sources", *directories)
        session.run("python", CHECK, *plugins)


# What to install, and what must then be there. `{dist}` holds the wheels of `make dist`.
INSTALL_METHODS = {
    "clone": ([ROOT], PLUGINS),
    "extra": ([f"{ROOT}[tensorflow]"], ["--tensorflow", *PLUGINS]),
    "git": ([f"git+{ROOT.as_uri()}"], PLUGINS),
    "wheels": (["--find-links={dist}", "graphlax"], PLUGINS),
    "chosen": ([MEMBERS["core"], MEMBERS["sequence"]], ["sequence"]),
    "editable": (make_editable_flags(*MEMBERS.values()), PLUGINS),
}

THIRD_PARTY = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "graphlax-outsider"
version = "1"
dependencies = ["graphlax-core>=0.1,<0.2"]
entry-points.graphlax.outsider = "graphlax_outsider:family"

[tool.hatch.build]
include = ["graphlax_outsider.py"]
"""


@nox.session(name="installs", python=False, default=False)
@nox.parametrize("method", [nox.param(method, id=method) for method in INSTALL_METHODS])
@nox.parametrize("tool", [nox.param(tool, id=tool) for tool in ("pip", "uv")])
def check_installation(session: nox.Session, tool: str, method: str) -> None:
    """Install into a fresh environment outside the checkout, and a third party's plugin on top."""
    uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    arguments, expected = INSTALL_METHODS[method]
    with tempfile.TemporaryDirectory() as name, session.chdir(name):
        directory = Path(name)
        python = directory / "env" / "bin" / "python"
        install = {
            "pip": [python, "-m", "pip", "install", "--quiet", "--no-compile"],
            "uv": [uv, "pip", "install", "--quiet", f"--python={python}"],
        }[tool]
        session.run(sys.executable, "-m", "venv", "env")
        if method == "wheels":
            session.run(uv, "build", "--quiet", "--all-packages", "--out-dir=dist", ROOT)
        session.run(*install, *(str(word).format(dist=directory / "dist") for word in arguments))

        (directory / "pyproject.toml").write_text(THIRD_PARTY)
        (directory / "graphlax_outsider.py").write_text(
            "import graphlax\nfamily = graphlax.OpFamily('outsider')\nfamily.kernel('Odd')(print)\n"
        )
        session.run(uv, "build", "--quiet", "--wheel", "--out-dir=outsider")
        session.run(*install, "--no-index", *directory.glob("outsider/*.whl"))
        session.run(python, CHECK, *expected, "outsider")
