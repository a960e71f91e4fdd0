"""Finds the installed families, and collects their kernels, passes and op definitions once."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from graphlax import plugin_loading
from graphlax.errors import PluginError
from graphlax.family import HOST, Kernel, RegisteredGraphPass
from graphlax.hookspecs import FAMILY_GROUP
from graphlax.op_defs import OpDef
from graphlax.plugin_loading import Plugin

CORE = "core"
CORE_OPS = frozenset(
    {"Const", "Identity", "IdentityN", "NoOp", "Placeholder", "PlaceholderV2"}
    | {"PlaceholderWithDefault", "PartitionedCall", "StatefulPartitionedCall", "_Arg", "_Retval"}
    | {"VarHandleOp", "Variable", "VariableV2", "_ReadRef", "_CustomGradient"}
)


@functools.cache
def get_installed_plugins() -> tuple[Plugin, ...]:
    """Return the installed op families. A malformed one does not affect the others."""
    entry_points = plugin_loading.find_entry_points(FAMILY_GROUP)
    return plugin_loading.load_plugins(entry_points, lambda family: Registry.from_plugins([family]))


@attrs.frozen
class Registry:
    kernels: Mapping[tuple[str, str | None], Kernel]
    passes: Sequence[RegisteredGraphPass]
    definitions: Mapping[str, OpDef]

    @classmethod
    def from_plugins(cls, plugins: Iterable[Any]) -> "Registry":
        collect_items = functools.partial(plugin_loading.call_hook, list(plugins))
        return cls(
            _resolve_kernels(collect_items("graphlax_kernels")),
            collect_items("graphlax_graph_passes"),
            _resolve_definitions(collect_items("graphlax_op_definitions")),
        )

    def find_kernel(self, op: str, backend: str) -> Kernel | None:
        """Return the kernel of `op` for `backend`, or None.

        An override has priority. Otherwise a backend-specific kernel has priority over a generic
        one.
        """
        specific, generic = self.kernels.get((op, backend)), self.kernels.get((op, None))
        is_replaced = generic and generic.overrides and not (specific and specific.overrides)
        return generic if is_replaced or not specific else specific

    def find_host_kernel(self, op: str) -> Kernel | None:
        return self.kernels.get((op, HOST))

    def get_family_by_op(self) -> dict[str, str]:
        """Return the name of the family that implements each op, for numbers if there are two."""
        rewritten = {op: graph_pass.family for graph_pass in self.passes for op in graph_pass.ops}
        by_priority = sorted(
            self.kernels.values(), key=lambda k: (k.backend != HOST, k.overrides, k.backend is None)
        )
        return dict.fromkeys(CORE_OPS, CORE) | rewritten | {k.op: k.family for k in by_priority}


def _resolve_kernels(kernels: Iterable[Kernel]) -> dict[tuple[str, str | None], Kernel]:
    candidates_by_key = defaultdict(list)
    for kernel in kernels:
        if kernel.op in CORE_OPS:
            raise PluginError(
                f"family {kernel.family!r} cannot register a kernel for {kernel.op}, "
                "because the core implements that op"
            )
        candidates_by_key[kernel.op, kernel.backend].append(kernel)
    resolved = {}
    for key, candidates in candidates_by_key.items():
        first, *others = [kernel for kernel in candidates if kernel.overrides] or candidates
        if others:
            raise PluginError(
                f"families {first.family!r} and {others[0].family!r} both register a kernel for "
                f"{first.op} with backend={first.backend!r}: exactly one must set override=True"
            )
        resolved[key] = first
    return resolved


def _resolve_definitions(definitions: Iterable[OpDef]) -> dict[str, OpDef]:
    resolved: dict[str, OpDef] = {}
    for definition in definitions:
        first = resolved.setdefault(definition.name, definition)
        if (first.inputs, first.outputs) != (definition.inputs, definition.outputs):
            raise PluginError(
                f"op {first.name} is defined twice with different inputs or outputs: "
                f"{first.inputs} -> {first.outputs} and {definition.inputs} -> {definition.outputs}"
            )
    return resolved


def _get_installed_families() -> list[Any]:
    return [plugin.value for plugin in get_installed_plugins() if not plugin.error]


@functools.cache
def _get_installed_registry() -> Registry:
    return Registry.from_plugins(_get_installed_families())


def get_registry(families: Sequence[Any] = ()) -> Registry:
    """Return the registry of the installed families and of `families`."""
    return (
        Registry.from_plugins([*_get_installed_families(), *families])
        if families
        else _get_installed_registry()
    )


def supported_ops() -> dict[str, str]:
    """Return the ops that the installed families implement, as `{op: family}`."""
    return dict(sorted(get_registry().get_family_by_op().items()))
