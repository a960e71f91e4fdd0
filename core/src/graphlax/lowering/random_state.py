"""The state of a call's stateful random ops. One resource carries it through all control flow."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from graphlax.graph import Node
from graphlax.ir.builder import Builder
from graphlax.ir.values import make_constant
from graphlax.values import UNDEFINED, Resource, Undefined

# The attribute in which `assign_counters` stores the index of a seeded node's counter.
COUNTER_INDEX = "_counter_index"
COUNTER_DTYPE = np.dtype(np.uint64)
# Of MurmurHash3's 64-bit finalizer, a bijection that maps 0 to 0.
_HASH_MULTIPLIERS = np.uint64(0xFF51AFD7ED558CCD), np.uint64(0xC4CEB9FE1A85EC53)
_HASH_SHIFT = np.uint64(33)


class CounterState(NamedTuple):
    """The value of counter `i` is `hash(key) + starts[i] + offsets[i]`.

    Only `offsets` change during a call. They start as constants, so a program without control flow
    computes none of them at run time, and in a loop each is an induction variable.
    """

    key: Any
    starts: Any
    offsets: tuple[Any, ...]


class RandomState(NamedTuple):
    """Unseeded ops use `key` and `draw_count`. `counters` is None if no op is seeded."""

    key: Any
    draw_count: Any
    counters: CounterState | None


class NodeCounter(NamedTuple):
    """One counter, as a kernel operand. Its value is `hash(key) + position + increment`."""

    key: Any
    position: Any
    increment: Any

    def compute_counter_value(self) -> jax.Array:
        words = self.key.astype(COUNTER_DTYPE)
        high, low = (lax.index_in_dim(words, index, keepdims=False) for index in range(2))
        hashed = high << np.uint64(32) | low
        for multiplier in _HASH_MULTIPLIERS:
            hashed = (hashed ^ hashed >> _HASH_SHIFT) * multiplier
        return (hashed ^ hashed >> _HASH_SHIFT) + self.position + self.increment


def has_seed(node: Node) -> bool:
    """Return whether `node` is stateful and has a non-zero `seed` or `seed2` attribute."""
    if not any(isinstance(x, int) and x for x in map(node.attrs.get, ("seed", "seed2"))):
        return False
    return node.definition is not None and node.definition.is_stateful


def make_counter_state(key: Any, starts: np.ndarray) -> CounterState:
    return CounterState(key, starts, (make_constant(0, COUNTER_DTYPE),) * len(starts))


def make_random_resource(key: Any, counters: CounterState | None) -> Resource:
    """Return the random state at the start of a call."""
    return Resource(RandomState(key, make_constant(np.int32(0)), counters))


def load_counter(builder: Builder, random: Resource, node: Node) -> Resource:
    """Return a resource with the `NodeCounter` of `node`, or UNDEFINED in a pure function."""
    if isinstance(random.value, Undefined):
        return Resource(UNDEFINED)
    (key, starts, offsets), index = random.value.counters, node.attrs[COUNTER_INDEX]
    start = builder.emit_reshape(builder.emit_slice(starts, 0, index, index + 1), ())
    position = builder.emit_call(lax.add, start, offsets[index])
    return Resource(NodeCounter(key, position, make_constant(0, COUNTER_DTYPE)))


def store_counter(builder: Builder, random: Resource, node: Node, counter: Resource) -> None:
    """Add the increment that the kernel of `node` has left in `counter` to the node's offset."""
    if isinstance(random.value, Undefined):
        return
    offsets, index = list(random.value.counters.offsets), node.attrs[COUNTER_INDEX]
    offsets[index] = builder.emit_call(lax.add, offsets[index], counter.value.increment)
    set_counter_offsets(random, tuple(offsets))


def set_counter_offsets(random: Resource, offsets: tuple[Any, ...]) -> None:
    random.value = random.value._replace(counters=random.value.counters._replace(offsets=offsets))
