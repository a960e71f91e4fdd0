"""Reuses the buffers that a program's loops write across calls.

A new allocation must be initialized, and the OS maps it with a page fault per page. That can double
the duration of a call.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from graphlax.extend import CallState, Executable, Var, put_on_device

# The limit for all programs together. The least recently used buffers are evicted first.
MAX_POOL_BYTES = 2**30

_idle_buffers: "weakref.WeakKeyDictionary[BufferPool, list[list[jax.Array]]]" = (
    weakref.WeakKeyDictionary()
)
_lock = threading.Lock()


class BufferPool:
    """Stores the idle buffers of one program. Each concurrent call acquires its own set."""

    def __init__(self, variables: Sequence[Var]) -> None:
        self._types = [(var.shape, var.dtype) for var in variables]
        self.nbytes = sum(var.nbytes for var in variables)

    def acquire_buffers(self) -> list[jax.Array]:
        with _lock:
            buffers = _idle_buffers[self].pop() if _idle_buffers.get(self) else None
        return buffers or [put_on_device(np.zeros(*type_)) for type_ in self._types]

    def release_buffers(self, buffers: list[jax.Array]) -> None:
        with _lock:
            _idle_buffers[self] = [*_idle_buffers.pop(self, []), buffers]
            while (
                sum(pool.nbytes * len(sets) for pool, sets in _idle_buffers.items())
                > MAX_POOL_BYTES
            ):
                oldest = next(iter(_idle_buffers))
                _idle_buffers[oldest] = _idle_buffers[oldest][1:]
                if not _idle_buffers[oldest]:
                    del _idle_buffers[oldest]


class PooledExecutable:
    """Passes pooled scratch buffers as the first arguments of `executable`."""

    def __init__(self, executable: Executable, buffers: Sequence[Var]) -> None:
        self._executable, self._pool, self._buffer_count = (
            executable,
            BufferPool(buffers),
            len(buffers),
        )

    def __call__(self, arguments: list[Any], call_state: CallState | None) -> list[Any]:
        results = self._executable([*self._pool.acquire_buffers(), *arguments], call_state)
        self._pool.release_buffers(results[: self._buffer_count])
        return results[self._buffer_count :]
