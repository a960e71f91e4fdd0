"""Chooses what the backward pass of a loop with a dynamic trip count stores and recomputes.

The iterations are reversed one chunk at a time, from a tape. The state at the start of a chunk
comes from a stack of checkpoints, placed binomially as in Griewank and Walther's "revolve": with
`f` free slots, `comb(f + r, r)` chunks can be reversed with at most `r` recomputations of each.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from graphlax.ir.values import count_elements

# The tape and the stack are initialized on every entry to the loop, which must stay cheap for a
# short loop.
PREFERRED_BUFFER_BYTES = 2**17
MAX_TAPE_BYTES = 2**26
CHUNK_LENGTHS = 16, 1024
SLOT_COUNTS = 8, 64
# With the minimum slot count, this covers every chunk count that fits a uint32.
MAX_RECOMPUTATION_COUNT = 80


def _count_bytes(arrays: Iterable[Any]) -> int:
    return max(1, sum(count_elements(x.shape) * x.dtype.itemsize for x in arrays))


def choose_chunk_length(state: Iterable[Any], taped: Iterable[Any]) -> int:
    """Return enough iterations per chunk that a checkpoint of `state` is no larger than a tape.

    `taped` has the residuals of one iteration. `state` may contain whole TensorLists.
    """
    residual_bytes = _count_bytes(taped)
    length = min(
        np.clip(PREFERRED_BUFFER_BYTES // residual_bytes, *CHUNK_LENGTHS),
        MAX_TAPE_BYTES // residual_bytes,
    )
    return int(max(1, length, _count_bytes(state) // max(residual_bytes, 4)))


def choose_slot_count(state: Iterable[Any]) -> int:
    return int(np.clip(PREFERRED_BUFFER_BYTES // _count_bytes(state), *SLOT_COUNTS))


@functools.cache
def _tabulate_capacities(slot_count: int) -> np.ndarray:
    """Return a table of the most chunks that can be reversed, by free slots and recomputations."""
    rows = [
        [math.comb(free + r, r) for r in range(MAX_RECOMPUTATION_COUNT)]
        for free in range(slot_count)
    ]
    return np.minimum(np.array(rows, object), 2**32 - 1).astype(np.uint32)


def choose_stride(gap: Any, top: Any, slot_count: int) -> Any:
    """Return the distance in chunks from checkpoint `top` to the next, with `gap` chunks left."""
    capacities, one = jnp.asarray(_tabulate_capacities(slot_count)), np.uint32(1)
    free = np.uint32(slot_count - 1) - top
    recomputation_count = jnp.sum(capacities[free] < gap, dtype=np.uint32) - one
    return jnp.minimum(
        capacities[free, recomputation_count], gap - capacities[free - one, recomputation_count]
    )
