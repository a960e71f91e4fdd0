"""Evicts the least recently used executables of the process, to bound memory and mappings."""

import itertools
import logging
import threading
import weakref
from typing import Protocol

from graphlax import limits

logger = logging.getLogger(__name__)

# The fixed cost of an executable, in units of the cost of one op.
_OVERHEAD_OP_COUNT = 100

clock = itertools.count(1)


class Evictable(Protocol):
    op_count: int
    # The value of `clock` at the last call.
    last_use: int

    def evict_executable(self) -> None: ...


_executables: weakref.WeakSet[Evictable] = weakref.WeakSet()
_lock = threading.Lock()


def register_executable(executable: Evictable) -> None:
    """Add `executable`, and evict others until all fit in `limits.MAX_COMPILED_OPS`."""
    with _lock:
        _executables.add(executable)
        total_op_count = 0
        for other in sorted(_executables, key=lambda x: x.last_use, reverse=True):
            total_op_count += other.op_count + _OVERHEAD_OP_COUNT
            if total_op_count > limits.MAX_COMPILED_OPS and other is not executable:
                logger.info("Evicting an executable of %d ops", other.op_count)
                _executables.remove(other)
                other.evict_executable()


def is_half_used() -> bool:
    with _lock:
        total_op_count = sum(x.op_count + _OVERHEAD_OP_COUNT for x in _executables)
    return 2 * total_op_count > limits.MAX_COMPILED_OPS
