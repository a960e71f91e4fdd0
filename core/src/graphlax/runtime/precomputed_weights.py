"""Caches the results of a program's weight prologue between calls."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import attrs
import jax

from graphlax.codegen.error_reporting import CallState
from graphlax.ir.ops import Apply, Program
from graphlax.ir.values import Var
from graphlax.passes.config import CompileConfig
from graphlax.passes.target import Executable
from graphlax.runtime import in_place_updates
from graphlax.runtime.executable import XlaExecutable, is_compile_only

# A prologue with smaller results is cheap to repeat. A smaller result is not worth sharing.
MIN_LARGE_RESULT_BYTES = 2**20
# A large prologue stops running after this many changes of the weights, unless one set of weights
# is reused often enough to amortize it. The partitions of one call must not reach that count.
MAX_MISS_COUNT, MIN_HIT_COUNT = 3, 8


@attrs.frozen(eq=False)
class _SharedResult:
    # This reference keeps the `id` in the key of the result valid.
    source: Any
    array: jax.Array


# The programs for different input shapes store one copy of each rearranged weight.
_shared_results: weakref.WeakValueDictionary[Hashable, _SharedResult] = (
    weakref.WeakValueDictionary()
)


@attrs.frozen(eq=False)
class _CacheEntry:
    weights: list[Any]
    # None if the prologue has not run on `weights`.
    results: list[Any] | None = None
    shared_results: list[_SharedResult] = attrs.Factory(list)


class CachedPrologueExecutable:
    """Passes the results of `prologue` to `main`, and recomputes them when a weight changes.

    While the weights change every few calls, as in training, it runs the result of
    `compile_for_varying_weights` instead of a large prologue.
    """

    def __init__(
        self,
        prologue: Program,
        main: Program,
        config: CompileConfig,
        compile_for_varying_weights: Callable[[], Executable],
    ) -> None:
        prologue_config = attrs.evolve(config, name=f"{config.name}_weights")
        self._prologue = config.target.build_executable(prologue, prologue_config, XlaExecutable)
        self._main = in_place_updates.build_executable(main, config)
        self._get_varying_executable = functools.cache(compile_for_varying_weights)
        self._parameters = prologue.parameters
        self._weight_indices = [main.parameters.index(x) for x in prologue.parameters]
        self._is_large = sum(x.nbytes for x in prologue.results) >= MIN_LARGE_RESULT_BYTES
        producers = {x: op for op in prologue.ops if isinstance(op, Apply) for x in op.outputs}
        self._derivations = {
            index: derivation
            for index, result in enumerate(prologue.results)
            if result.nbytes >= MIN_LARGE_RESULT_BYTES
            and (derivation := _find_derivation(result, producers))
        }
        self._entry: _CacheEntry | None = None
        self._miss_count = self._hit_count = 0
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any], call_state: CallState | None) -> list[Any]:
        weights = [arguments[index] for index in self._weight_indices]
        if is_compile_only.get():
            return self._main(arguments + self._prologue(weights, None), call_state)
        with self._lock:
            results = self._update_cache(weights)
        if results is None:
            return self._get_varying_executable()(arguments, call_state)
        return self._main(arguments + results, call_state)

    def _update_cache(self, weights: list[Any]) -> list[Any] | None:
        """Return the results of the prologue for `weights`, or None if it should not run."""
        entry, is_reusable = self._entry, True
        if entry and all(map(operator.is_, weights, entry.weights)):
            self._hit_count += 1
            if self._hit_count >= MIN_HIT_COUNT:
                self._miss_count = 0
        else:
            entry, self._hit_count = _CacheEntry(weights), 0
            self._miss_count += 1
            # A NumPy array is mutable, so its identity is not a valid cache key.
            is_reusable = all(isinstance(x, jax.Array) for x in weights)
        if entry.results is None and not (self._is_large and self._miss_count > MAX_MISS_COUNT):
            entry = self._run_prologue(weights)
        self._entry = entry if is_reusable else None
        return entry.results

    def _run_prologue(self, weights: list[Any]) -> _CacheEntry:
        results, shared_results = self._prologue(weights, None), []
        weights_by_var = dict(zip(self._parameters, weights, strict=True))
        for index, (var, instructions) in self._derivations.items():
            source = weights_by_var.get(var, var)
            if isinstance(source, jax.Array | Var):
                candidate = _SharedResult(source, results[index])
                shared = _shared_results.setdefault((id(source), instructions), candidate)
                results[index] = shared.array
                shared_results.append(shared)
        return _CacheEntry(weights, results, shared_results)


def _find_derivation(var: Var, producers: Mapping[Var, Apply]) -> tuple[Var, Hashable] | None:
    """Return the weight or constant that unary ops turn into `var`, and their instructions."""
    instructions = []
    while op := producers.get(var):
        if len(op.operands) != 1 or len(op.outputs) != 1:
            return None
        instructions.append(op.instruction)
        var = op.operands[0]
    return var, tuple(instructions)
