"""Loads plugins from entry points, and calls their hooks."""

import functools
import importlib.metadata
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import pluggy

from graphlax import hookspecs
from graphlax.errors import PluginError


@attrs.frozen
class Plugin:
    """An entry point. If it failed to load, it has an `error` and no `value`."""

    name: str
    distribution: str
    version: str
    value: Any = None
    error: str | None = None


def find_entry_points(group: str) -> Iterable[importlib.metadata.EntryPoint]:
    return importlib.metadata.entry_points(group=group)


def load_plugins(
    entry_points: Iterable[importlib.metadata.EntryPoint], validate: Callable[[Any], object]
) -> tuple[Plugin, ...]:
    """Load `entry_points` in name order. A failure to load or `validate` one is a warning."""
    ordered = sorted(entry_points, key=lambda entry_point: entry_point.name)
    return tuple(_load_plugin(entry_point, validate) for entry_point in ordered)


def _load_plugin(
    entry_point: importlib.metadata.EntryPoint, validate: Callable[[Any], object]
) -> Plugin:
    assert entry_point.dist is not None
    plugin = Plugin(entry_point.name, entry_point.dist.name, entry_point.dist.version)
    try:
        value = entry_point.load()
        validate(value)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(f"the graphlax plugin {plugin.name!r} failed to load: {reason}", stacklevel=2)
        return attrs.evolve(plugin, error=reason)
    return attrs.evolve(plugin, value=value)


def call_hook(plugins: Iterable[Any], hook_name: str) -> list[Any]:
    """Return the items that `plugins` return from the hook `hook_name`, in their order."""
    manager = pluggy.PluginManager(hookspecs.PROJECT_NAME)
    manager.add_hookspecs(hookspecs)
    for plugin in dict.fromkeys(plugins):
        manager.register(plugin, str(id(plugin)))
        if not manager.get_hookcallers(plugin):
            raise PluginError(
                f"plugin must be an OpFamily or implement a graphlax hook, got {plugin!r}"
            )
    manager.check_pending()
    return [item for items in reversed(getattr(manager.hook, hook_name)()) for item in items]


@functools.cache
def get_extension_plugins(group: str) -> tuple[Plugin, ...]:
    """Return the installed plugins of a `group` of passes, targets or importers."""
    hook_name = hookspecs.HOOK_BY_GROUP[group]

    def validate_plugin(plugin: Any) -> None:
        if not hasattr(plugin, hook_name):
            raise PluginError(
                f"plugin {plugin!r} has no {hook_name} hook, "
                f"which entry point group {group!r} requires"
            )
        call_hook([plugin], hook_name)

    return load_plugins(find_entry_points(group), validate_plugin)


def collect_extensions(group: str) -> list[Any]:
    """Return the passes, targets or importers of all plugins of `group` that loaded."""
    plugins = (plugin.value for plugin in get_extension_plugins(group) if not plugin.error)
    return call_hook(plugins, hookspecs.HOOK_BY_GROUP[group])
