"""The dependencies of the `graphlax` distribution: every member of the workspace.

Releases pin the members by version, and so does uv, which finds them through `tool.uv.sources`.
pip has no workspace support and would query an index, so it gets a direct URL for each member.
"""

import os
import subprocess
import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

PIP_CLONE_PREFIXES = ("pip-req-build-", "pip-install-", "pip-wheel-", "pip-download-")


class MembersHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        patterns = read_pyproject(root)["tool"]["uv"]["workspace"]["members"]
        members = sorted(path for pattern in patterns for path in root.glob(pattern))
        metadata["dependencies"] = [format_requirement(root, member) for member in members]


def format_requirement(root: Path, member: Path) -> str:
    project = read_pyproject(member)["project"]
    if "PIP_BUILD_TRACKER" not in os.environ:
        return f"{project['name']}=={project['version']}"
    if not is_pip_clone(root):
        return f"{project['name']} @ {member.as_uri()}"
    # pip deletes its clone but caches the wheel, so the wheel must point at the origin.
    directory = member.relative_to(root).as_posix()
    return f"{project['name']} @ git+{get_commit_url(root)}#subdirectory={directory}"


def is_pip_clone(root: Path) -> bool:
    is_temporary = any(path.name.startswith(PIP_CLONE_PREFIXES) for path in (root, root.parent))
    return is_temporary and (root / ".git").exists()


def get_commit_url(clone: Path) -> str:
    def run_git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=clone, text=True).strip()

    origin = run_git("config", "remote.origin.url")
    # Older versions of pip reject a requirement whose URL has no host.
    origin = origin.replace("file:///", "file://localhost/", 1)
    return f"{origin}@{run_git('rev-parse', 'HEAD')}"


def read_pyproject(directory: Path) -> dict[str, Any]:
    return tomllib.loads((directory / "pyproject.toml").read_text(encoding="utf-8"))
