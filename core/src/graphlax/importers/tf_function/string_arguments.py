"""Decides which Python strings in a call's arguments are tensor inputs, and which are static.

A string is static at first, as in `tf.function`. It becomes an input if the function cannot be
traced otherwise, or if it varies between calls and the function only converts it to a tensor.
"""

import contextlib
import functools
import itertools
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import attrs
import jax
import numpy as np

from graphlax.caching import Cache
from graphlax.errors import InvalidArgumentError
from graphlax.host_values import convert_to_string_array
from graphlax.importers.dict_order import map_leaves_in_order
from graphlax.importers.tf_function.calls import CallArguments
from graphlax.importers.tf_function.string_equivalence import are_traces_equivalent
from graphlax.importers.tf_function.string_reads import observe_strings
from graphlax.importers.tf_function.trace_isolation import isolate_traces
from graphlax.importers.tf_function.traces import Trace

logger = logging.getLogger(__name__)

MAX_HISTORIES = 256
# An enum member or another subclass has more than its text, so it stays static.
_STRING_TYPES = frozenset({str, bytes, np.str_, np.bytes_})

# Indices into `StringArguments.arrays`.
Indices = frozenset[int]


class TraceProvider(Protocol):
    def find_trace(self, call: CallArguments) -> Trace | None:
        """Return the cached trace for `call`, if there is one."""

    def get_trace(self, call: CallArguments) -> Trace:
        """Return the cached trace for `call`, or create it. It may be relaxed."""

    def import_exact_trace(self, call: CallArguments) -> Trace:
        """Return a trace for the shapes of `call`, and cache nothing."""


def _is_string_tensor_like(value: Any) -> bool:
    """Return whether `value` is a string, or a non-empty nested list of strings."""
    if type(value) is not list:
        return type(value) in _STRING_TYPES
    is_flat = _STRING_TYPES.issuperset(map(type, value))  # Faster than a recursion into each item.
    return bool(value) and (is_flat or all(map(_is_string_tensor_like, value)))


class StringArguments:
    """A call's arguments, with an array for each string or rectangular nested list of strings."""

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._tree = args, dict(kwargs)
        # Keyed by the index among the string-like leaves.
        self.arrays: dict[int, np.ndarray] = {}
        self._calls: dict[Indices, CallArguments] = {}
        if any(type(leaf) in _STRING_TYPES for leaf in jax.tree.leaves(self._tree)):
            self._map_strings(self._add_array)

    def _add_array(self, index: int, value: Any) -> Any:
        with contextlib.suppress(InvalidArgumentError):  # It is no tensor, so it stays static.
            self.arrays[index] = convert_to_string_array(value, "string")
        return value

    def _map_strings(self, replace: Callable[[int, Any], Any]) -> Any:
        indices = itertools.count()
        return map_leaves_in_order(
            lambda x: replace(next(indices), x) if _is_string_tensor_like(x) else x,
            self._tree,
            is_leaf=_is_string_tensor_like,
        )

    def get_call(self, inputs: Indices) -> CallArguments:
        """Return the call in which the strings at `inputs` are arrays."""
        if inputs not in self._calls:
            tree = self._tree
            if inputs:
                tree = self._map_strings(lambda i, x: self.arrays[i] if i in inputs else x)
            self._calls[inputs] = CallArguments(*tree)
        return self._calls[inputs]

    def make_observed_call(
        self, inputs: Indices, observed: Indices, on_read: Callable[[int], None]
    ) -> CallArguments:
        """Return `get_call(inputs)`, in which reading a string at `observed` calls `on_read`."""

        def replace_string(index: int, value: Any) -> Any:
            if index in observed:
                return observe_strings(value, functools.partial(on_read, index))
            return self.arrays[index] if index in inputs else value

        return CallArguments(*self._map_strings(replace_string))


@attrs.frozen
class _StringHistory:
    """The strings of the calls that have one structure."""

    first_arrays: Mapping[int, np.ndarray]
    # The strings that were inputs in the latest call.
    inputs: Indices = frozenset()
    # The strings that have varied, but cannot be inputs.
    rejected: Indices = frozenset()

    def find_candidates(self, arrays: Mapping[int, np.ndarray]) -> Indices:
        undecided = arrays.keys() - self.inputs - self.rejected
        first = self.first_arrays
        varied = {i for i in undecided if not np.array_equal(arrays[i], first.get(i, ()))}
        return (self.inputs | varied).intersection(arrays)


class StringInputSelector:
    """Selects the trace of each call of one function. The caller serializes its calls."""

    def __init__(self) -> None:
        self._histories: Cache[_StringHistory] = Cache(MAX_HISTORIES)
        # For each trace, the inputs for which a call may pass Python strings.
        self._verified: weakref.WeakKeyDictionary[Trace, Indices] = weakref.WeakKeyDictionary()

    def select_trace(
        self, strings: StringArguments, provider: TraceProvider
    ) -> tuple[CallArguments, Trace]:
        """Return the call whose inputs are the selected strings, and its trace."""
        key = strings.get_call(frozenset(strings.arrays)).structure_key
        history = self._histories.get_value(key) or _StringHistory(strings.arrays)
        inputs = candidates = history.find_candidates(strings.arrays)
        trace = provider.find_trace(strings.get_call(inputs))
        if not trace or not inputs <= self._verified.get(trace, frozenset()):
            inputs = _InputSearch(strings, provider).select_inputs(candidates)
            trace = provider.get_trace(strings.get_call(inputs))
            self._verified[trace] = inputs
        if rejected := candidates - inputs:
            logger.info("Tracing for each value of the string arguments %s", sorted(rejected))
        updated = _StringHistory(history.first_arrays, inputs, history.rejected | rejected)
        self._histories.set_value(key, updated)
        return strings.get_call(inputs), trace


@attrs.frozen
class _InputSearch:
    """Traces one call with different sets of strings as inputs."""

    _strings: StringArguments
    _provider: TraceProvider

    def select_inputs(self, candidates: Indices) -> Indices:
        """Return the strings that must be inputs, and the `candidates` that can be."""
        required: Indices = frozenset()
        try:
            static_trace = self._get_exact_trace(required)
        except Exception:  # The user's code may raise anything.
            if not (required := self._find_required_inputs()):
                raise
            static_trace = self._get_exact_trace(required)
        if candidates := candidates - required:
            is_traced, read = self._find_reads(required, candidates)
            candidates = candidates - read if is_traced else frozenset()

        @functools.cache
        def can_add_inputs(added: Indices) -> bool:
            trace = self._try_trace(required | added) if added else None
            arrays = [self._strings.arrays[index] for index in added]
            return trace is not None and are_traces_equivalent(static_trace, trace, arrays)

        if not can_add_inputs(candidates):
            candidates = frozenset(i for i in candidates if can_add_inputs(frozenset([i])))
        return required | candidates if can_add_inputs(candidates) else required

    def _find_required_inputs(self) -> Indices:
        """Return a minimal set of inputs with which tracing succeeds, or else the empty set."""
        inputs = frozenset(self._strings.arrays)
        inputs -= self._find_reads(frozenset(), inputs)[1]
        if not inputs or not self._try_trace(inputs):
            return frozenset()
        for index in sorted(inputs):
            if len(inputs) > 1 and self._try_trace(inputs - {index}):
                inputs -= {index}
        return inputs

    def _find_reads(self, inputs: Indices, observed: Indices) -> tuple[bool, Indices]:
        """Return whether tracing succeeds, and the strings at `observed` that user code reads."""
        read: set[int] = set()
        call = self._strings.make_observed_call(inputs, observed, read.add)
        try:
            with isolate_traces():
                self._provider.import_exact_trace(call)
        except Exception:  # The user's code may raise anything.
            return False, frozenset(read)
        return True, frozenset(read)

    def _get_exact_trace(self, inputs: Indices) -> Trace:
        call = self._strings.get_call(inputs)
        trace = self._provider.get_trace(call)
        is_exact = tuple(spec.shape for spec in trace.model.inputs) == call.shapes
        return trace if is_exact else self._provider.import_exact_trace(call)

    def _try_trace(self, inputs: Indices) -> Trace | None:
        try:
            return self._get_exact_trace(inputs)
        except Exception as error:  # The user's code may raise anything.
            logger.info("Tracing with the string inputs %s raises %r", sorted(inputs), error)
            return None
