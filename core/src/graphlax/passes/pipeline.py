"""Assembles the passes and the target of a configuration from the installed plugins."""

import itertools
from collections.abc import Sequence

import jax

from graphlax import hookspecs, plugin_loading
from graphlax.errors import InvalidArgumentError, PluginError, suggest_name
from graphlax.options import Options
from graphlax.passes import scan_conversion, weight_precomputation, write_logging
from graphlax.passes.access_hoisting import hoist_sparse_accesses
from graphlax.passes.config import CallMode, CompileConfig
from graphlax.passes.loop_rewriter import make_loop_pass
from graphlax.passes.program_pass import ProgramPass, order_passes
from graphlax.passes.read_ordering import order_reads_before_writes
from graphlax.passes.target import Target

# These turn a loop with a static trip count into a scan, and keep an iteration from traversing a
# large array, so they run with `optimize=False` too.
CORE_PASSES = (
    make_loop_pass("scan_direction", "canonicalize", scan_conversion.reverse_scan_direction),
    make_loop_pass("read_forwarding", "canonicalize", scan_conversion.forward_initial_reads),
    make_loop_pass("scan_outputs", "canonicalize", scan_conversion.convert_writes_to_scan_outputs),
    ProgramPass("access_hoisting", "loops", hoist_sparse_accesses),
    make_loop_pass("scan_inputs", "loops", scan_conversion.convert_reads_to_scan_inputs),
    ProgramPass("read_ordering", "codegen", order_reads_before_writes),
)


def create_config(options: Options, mode: CallMode, target: Target | None = None) -> CompileConfig:
    """Return the configuration with the installed passes. `target` replaces the installed one."""
    backend = options.backend or jax.default_backend()
    target = target or (_find_target(backend) if options.optimize else Target())
    optional = [*_get_installed_passes(), target.passes, options.passes] if options.optimize else []
    ordered = order_passes([CORE_PASSES, *optional])
    enabled = tuple(x for x in ordered if x.name not in options.disabled_passes)
    return CompileConfig(options, backend, target, enabled, mode)


def get_pass_names(extra_passes: Sequence[ProgramPass] = ()) -> list[str]:
    """Return the names that `disabled_passes` may contain.

    They are those of the installed passes, of the passes and features of all installed targets, and
    of `extra_passes`.
    """
    targets = plugin_loading.collect_extensions(hookspecs.TARGET_GROUP)
    pass_lists = [CORE_PASSES, *_get_installed_passes(), *(x.passes for x in targets), extra_passes]
    names = [x.name for x in order_passes(pass_lists)]
    features = itertools.chain.from_iterable(target.feature_names for target in targets)
    runtime_features = weight_precomputation.PASS_NAME, write_logging.PASS_NAME
    return list(dict.fromkeys([*names, *runtime_features, *features]))


def check_pass_options(options: Options) -> None:
    """Raise if `options` disables a pass that is not installed, or adds a malformed one."""
    names = get_pass_names(options.passes) if options.disabled_passes or options.passes else []
    for name in options.disabled_passes:
        if name not in names:
            raise InvalidArgumentError(
                f"disabled_passes contains the unknown pass {name!r}{suggest_name(name, names)}. "
                f"The installed passes are {', '.join(names)}."
            )


def _get_installed_passes() -> list[list[ProgramPass]]:
    """Return the passes of each installed plugin, as one list for each plugin."""
    plugins = plugin_loading.get_extension_plugins(hookspecs.PASS_GROUP)
    hook_name = hookspecs.HOOK_BY_GROUP[hookspecs.PASS_GROUP]
    return [plugin_loading.call_hook([x.value], hook_name) for x in plugins if not x.error]


def _find_target(backend: str) -> Target:
    targets = plugin_loading.collect_extensions(hookspecs.TARGET_GROUP)
    matches = [target for target in targets if target.platform == backend]
    if len(matches) > 1:
        names = [f"{type(target).__module__}.{type(target).__name__}" for target in matches]
        raise PluginError(
            f"at most one Target may be registered for platform={backend!r}, got {len(names)}: "
            f"{names}. Uninstall the plugins that register the extra targets."
        )
    return matches[0] if matches else Target()
