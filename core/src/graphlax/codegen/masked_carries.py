"""The large carries of a `while` loop that masked writes preserve in finished batch elements.

Under `vmap`, a loop runs until its last batch element finishes. Selecting the old value of a whole
carry for the others would traverse that carry in each iteration.
"""

import functools
from collections.abc import Sequence
from typing import Any

from graphlax.compat.workarounds import guarded_ops
from graphlax.ir import indexed_access
from graphlax.ir.ops import Apply, Loop, Op


def find_maskable_carries(loop: Loop) -> tuple[list[int], frozenset[Op]]:
    """Return the indices of the carries that only maskable writes change, and those writes."""
    predecessors = indexed_access.find_predecessors(loop.body)
    indices, all_writes = [], []
    for index, carry in enumerate(loop.carries):
        origin, versions = indexed_access.trace_versions(carry.next, predecessors)
        writes = indexed_access.find_writes(loop.body, versions) if origin is carry.current else []
        if writes and all(map(indexed_access.is_maskable_write, writes)):
            indices.append(index)
            all_writes += writes
    return indices, frozenset(all_writes)


def mask_write(op: Apply, is_active: Any, operands: Sequence[Any]) -> Sequence[Any]:
    """Return operands with which the write `op` changes nothing unless `is_active`."""
    mask_operands = functools.partial(indexed_access.mask_write_operands, op.name)
    return guarded_ops.call_guarded_function(
        mask_operands, guarded_ops.ALL_STARTS, is_active, operands
    )
