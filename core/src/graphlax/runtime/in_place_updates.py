"""Runs the sparse updates of large variables in place, on buffers from `spare_buffers`."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from graphlax import variable_store
from graphlax.codegen.error_reporting import CallState
from graphlax.ir.indexed_access import WindowLayout
from graphlax.ir.ops import Program
from graphlax.passes import write_logging
from graphlax.passes.config import CallMode, CompileConfig
from graphlax.passes.target import Executable
from graphlax.passes.write_logging import SparseUpdate
from graphlax.runtime.device_arrays import copy_to_device
from graphlax.runtime.executable import XlaExecutable


def build_executable(program: Program, config: CompileConfig) -> Executable:
    """Build the target's executable for `program`, with in-place updates where they apply."""
    executable = config.target.build_executable(program, config, XlaExecutable)
    if config.mode is not CallMode.DIRECT or not config.is_enabled(write_logging.PASS_NAME):
        return executable
    updates = write_logging.find_sparse_updates(program)
    return _VariantSelector(program, config, updates, executable) if updates else executable


class _VariantSelector:
    """Runs those `updates` in place whose argument is a stored variable, and not a user's array."""

    def __init__(
        self,
        program: Program,
        config: CompileConfig,
        updates: Sequence[SparseUpdate],
        default: Executable,
    ) -> None:
        self._program, self._config, self._updates = program, config, updates
        self._argument_indices = [program.parameters.index(x.parameter) for x in updates]
        self._variants = {(False,) * len(updates): default}

    def __call__(self, arguments: list[Any], call_state: CallState | None) -> list[Any]:
        key = tuple(variable_store.is_borrowed(arguments[i]) for i in self._argument_indices)
        if any(map(_is_sharded, arguments)):
            key = (False,) * len(key)
        if key not in self._variants:
            updates = list(itertools.compress(self._updates, key))
            self._variants[key] = _InPlaceExecutable(self._program, self._config, updates)
        return self._variants[key](arguments, call_state)


def _is_sharded(value: Any) -> bool:
    """Return whether `value` may give a result another sharding than that of its spare."""
    return isinstance(value, jax.Array) and value.sharding.num_devices > 1


class _InPlaceExecutable:
    """Donates a spare buffer for each of `updates`, and records the log that restores one."""

    def __init__(
        self, program: Program, config: CompileConfig, updates: Sequence[SparseUpdate]
    ) -> None:
        logged, spares = write_logging.add_write_logs(program, updates)
        jit_program = functools.partial(XlaExecutable, donated_parameters=spares)
        self._executable = config.target.build_executable(logged, config, jit_program)
        self._argument_indices = [program.parameters.index(x.parameter) for x in updates]
        self._result_indices = list(map(logged.results.index, program.results))
        self._replayers = list(map(_LogReplayer, updates))
        config.applied_passes[write_logging.PASS_NAME] = None

    def __call__(self, arguments: list[Any], call_state: CallState | None) -> list[Any]:
        values = [arguments[index] for index in self._argument_indices]
        results = self._executable([*map(_acquire_buffer, values), *arguments], call_state)
        log_values = iter(results[len(values) :])
        for value, updated, replayer in zip(values, results, self._replayers, strict=False):
            logs = [(next(log_values), next(log_values)) for _ in replayer.writes]
            replayer.precompile(logs, updated)
            variable_store.record_update(updated, value, functools.partial(replayer, logs))
        return [results[index] for index in self._result_indices]


def _acquire_buffer(value: jax.Array) -> jax.Array:
    """Return an array that equals `value`, and that nothing else references."""
    spare = variable_store.take_spare(value)
    return copy_to_device(value) if spare is None else spare


class _LogReplayer:
    """Copies the elements that the logs of `update` name from its result to its old argument."""

    def __init__(self, update: SparseUpdate) -> None:
        self.writes = update.writes
        layouts = [WindowLayout.from_op(write.op) for write in update.writes]
        self._copy = jax.jit(functools.partial(_copy_logged_elements, layouts), donate_argnums=1)
        self._is_compiled = False

    def precompile(self, logs: Sequence[Any], array: jax.Array) -> None:
        """Compile in the call that compiles the update, so that no later call is slow."""
        if not self._is_compiled:
            with jax.enable_x64(True):
                self._copy.lower(logs, array, array).compile()
            self._is_compiled = True

    def __call__(self, logs: Sequence[Any], old: jax.Array, new: jax.Array) -> jax.Array | None:
        for write, (_, count) in zip(self.writes, logs, strict=True):
            if write.can_overflow and np.asarray(count) > write.capacity:
                return None
        with jax.enable_x64(True):
            return self._copy(logs, old, new)


def _copy_logged_elements(
    layouts: Sequence[WindowLayout], logs: Sequence[Any], old: jax.Array, new: jax.Array
) -> jax.Array:
    def copy_window(layout: WindowLayout, entries: Any, index: Any, array: Any) -> Any:
        return layout.write_window(array, entries[index], layout.read_window(new, entries[index]))

    for layout, (entries, count) in zip(layouts, logs, strict=True):
        old = lax.fori_loop(0, count, functools.partial(copy_window, layout, entries), old)
    return old
