"""Operations on sets of strings, which are the innermost rows of a dense or sparse tensor."""

import collections
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError, make_string_array
from graphlax_strings.arrays import (
    check_indices,
    compute_lengths,
    concatenate_ranges,
    make_filled_array,
)
from graphlax_strings.registry import family
from graphlax_strings.structural.sparse import get_sparse_input, validate_index_order

SET_OPERATIONS: dict[str, Callable[[set[bytes], set[bytes]], set[bytes]]] = {
    "a-b": operator.sub,
    "b-a": lambda a, b: b - a,
    "intersection": operator.and_,
    "union": operator.or_,
}

# The members of each set, by its index along all axes but the last.
Sets = collections.defaultdict[tuple[int, ...], set[bytes]]


def _read_sets(ctx: HostKernelContext, name: str) -> tuple[Sets, list[int]]:
    """Return the sets of the dense or sparse input `name`, and its shape without the last axis."""
    if ctx.has_input(name):
        dense = ctx.input(name)
        indices, values = np.argwhere(np.ones(dense.shape, bool)), dense.ravel()
        shape = np.array(dense.shape)
    else:
        indices, values, shape = get_sparse_input(ctx, f"{name}_")
        check_indices(indices, shape, f"{name}_indices")
        if ctx.attr("validate_indices"):
            validate_index_order(indices, f"{name}_indices")
    if len(shape) < 2:
        raise InvalidArgumentError(f"{name} must have rank >= 2, got shape {shape.tolist()}")
    sets: Sets = collections.defaultdict(set)
    for index, value in zip(map(tuple, indices[:, :-1].tolist()), values.tolist(), strict=True):
        sets[index].add(value)
    return sets, shape[:-1].tolist()


@family.host_kernel(
    "DenseToDenseSetOperation",
    "DenseToSparseSetOperation",
    "SparseToSparseSetOperation",
    attributes=["set_operation", "validate_indices"],
)
def combine_sets(ctx: HostKernelContext) -> list[Any]:
    """Return a sparse tensor, with each set's members in ascending order."""
    (a, shape), (b, other_shape) = _read_sets(ctx, "set1"), _read_sets(ctx, "set2")
    if shape != other_shape:
        raise InvalidArgumentError(
            "set1 and set2 must have equal shapes except in the last dimension, got "
            f"{shape} and {other_shape}"
        )
    if (operation := SET_OPERATIONS.get(ctx.attr("set_operation").lower())) is None:
        raise InvalidArgumentError(
            f"set_operation must be one of {list(SET_OPERATIONS)}, got "
            f"{ctx.attr('set_operation')!r}"
        )
    set_indices = sorted(a.keys() | b.keys())
    rows = [sorted(operation(a[index], b[index])) for index in set_indices]
    lengths = compute_lengths(rows)
    outer_indices = np.array(set_indices, np.int64).reshape(-1, len(shape)).repeat(lengths, 0)
    return [
        np.column_stack([outer_indices, concatenate_ranges(0, lengths)]),
        make_string_array(itertools.chain.from_iterable(rows)),
        ctx.make_shape_output([*shape, lengths.max(initial=0)]),
    ]


@family.host_kernel("SetSize", attributes=["validate_indices"])
def count_set_members(ctx: HostKernelContext) -> np.ndarray:
    sets, shape = _read_sets(ctx, "set")
    sizes = make_filled_array(shape, np.zeros((), np.int32))
    for index, members in sets.items():
        sizes[index] = len(members)
    return sizes
