"""The counters of a model's seeded random ops, which persist from one direct call to the next."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from graphlax.compat.jax_internals import tracing
from graphlax.lowering.random_state import COUNTER_DTYPE
from graphlax.values import Resource

# The key whose hash is 0, so that the counters are TensorFlow's.
_ZERO_KEY = np.zeros(2, np.uint32)


@attrs.define
class CallCounters:
    """The `key` and `starts` of one call's `CounterState`. Running the call sets `offsets`."""

    key: Any
    starts: np.ndarray
    offsets: Sequence[Any] = ()


class _Snapshot(NamedTuple):
    values: np.ndarray
    seed_token: object


class CounterStore:
    """`resource` contains an immutable snapshot, so that it is committed like a variable."""

    def __init__(self, counter_count: int) -> None:
        self._zeros = np.zeros(counter_count, COUNTER_DTYPE)
        self.resource = Resource(_Snapshot(self._zeros, None))

    def make_pure_call_counters(self, key: Any) -> CallCounters:
        """Return counters that depend on `key` alone."""
        return CallCounters(key, self._zeros)

    def resume_counters(self, snapshot: _Snapshot) -> CallCounters:
        """Return the counters of `snapshot`, or zeros if `tf.random.set_seed` has run since."""
        is_current = snapshot.seed_token is _get_seed_token()
        return CallCounters(_ZERO_KEY, snapshot.values if is_current else self._zeros)


def advance_counter_snapshot(snapshot: _Snapshot, counters: CallCounters) -> _Snapshot:
    """Return the snapshot after a finished call, which is `snapshot` if no seeded op has run."""
    read_offset = np.asarray if tracing.is_top_level() else tracing.try_concretize_array
    offsets = np.array(list(map(read_offset, counters.offsets)), COUNTER_DTYPE)
    return _Snapshot(counters.starts + offsets, _get_seed_token()) if offsets.any() else snapshot


def _get_seed_token() -> object:
    """Return an object that each `tf.random.set_seed` replaces, without importing TensorFlow.

    TensorFlow has no public way to detect that call, which restarts all of its seeded ops.
    """
    get_context = getattr(sys.modules.get("tensorflow.python.eager.context"), "context_safe", None)
    return get_context and getattr(get_context(), "_rng", None)
