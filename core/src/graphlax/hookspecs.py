"""The pluggy hooks, and the entry-point group in which the core looks for each."""

from collections.abc import Iterable
from typing import Any

import pluggy

PROJECT_NAME = "graphlax"

FAMILY_GROUP = "graphlax"
PASS_GROUP = "graphlax.passes"
TARGET_GROUP = "graphlax.targets"
IMPORTER_GROUP = "graphlax.importers"

# The hook that the plugins of each group implement. An op family has three.
HOOK_BY_GROUP = {
    PASS_GROUP: "graphlax_program_passes",
    TARGET_GROUP: "graphlax_targets",
    IMPORTER_GROUP: "graphlax_importers",
}

# The decorator that marks a plugin's function as the implementation of the hook of the same name.
hookimpl = pluggy.HookimplMarker(PROJECT_NAME)
_hookspec = pluggy.HookspecMarker(PROJECT_NAME)


@_hookspec
def graphlax_kernels() -> Iterable[Any] | None:
    """Return the kernels of an op family."""


@_hookspec
def graphlax_graph_passes() -> Iterable[Any] | None:
    """Return an op family's rewrites of a `Graph`, which run before it is lowered."""


@_hookspec
def graphlax_op_definitions() -> Iterable[Any] | None:
    """Return an op family's definitions of ops that TensorFlow does not define."""


@_hookspec
def graphlax_program_passes() -> Iterable[Any] | None:
    """Return `ProgramPass` objects, in the order in which they run within each phase."""


@_hookspec
def graphlax_targets() -> Iterable[Any] | None:
    """Return `Target` objects, each of which tunes programs for one platform."""


@_hookspec
def graphlax_importers() -> Iterable[Any] | None:
    """Return `Importer` objects, each of which reads one file format."""
