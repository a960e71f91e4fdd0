"""Ops that read or write a window of an array, in one representation."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.ir import primitives
from graphlax.ir.dynamic_slices import read_slice
from graphlax.ir.ops import Apply, Cond, Loop, Op
from graphlax.ir.traversal import walk_ops
from graphlax.ir.values import Shape, Var, is_static, make_constant

# The first operand of each is the array.
READS = primitives.parse_names("slice dynamic_slice gather")
WRITES = primitives.parse_names(
    "dynamic_update_slice scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max"
)

# Up to this size, a pass over the whole array costs no more than dispatching another op.
MAX_SMALL_ARRAY_SIZE = 1024
# A copy of a smaller array takes a few microseconds, so no pass restructures a program to avoid it.
MIN_LARGE_ARRAY_BYTES = 2**17
# Accessing a larger part of an array by index is no faster than a pass over all of it.
MAX_SPARSE_FRACTION = 1 / 4


def get_window(op: Apply) -> Var:
    """Return the result of the read `op`, or the updates of the write `op`."""
    if op.name in READS:
        return op.output
    return op.operands[1 if op.name == "dynamic_update_slice" else 2]


def get_index_operands(op: Apply) -> Sequence[Var]:
    """Return the scalar starts of a slice op, or the indices of a gather or scatter."""
    if op.name == "slice":
        return [make_constant(start, np.dtype(np.int64)) for start in op.params["start_indices"]]
    if op.name in primitives.DYNAMIC_SLICES:
        return op.operands[-len(op.operands[0].shape) :]
    return op.operands[1:2]


def is_sparse_access(op: Op, names: frozenset[str]) -> bool:
    """Return whether `op` is one of `names`, and accesses a small window of a large array."""
    if not isinstance(op, Apply) or op.name not in names:
        return False
    array = op.operands[0]
    if op.name == "slice" and (
        set(op.params["strides"] or [1]) != {1} or not is_static(array.shape)
    ):
        return False
    return (
        array.size > MAX_SMALL_ARRAY_SIZE
        and get_window(op).size <= array.size * MAX_SPARSE_FRACTION
    )


def is_maskable_write(op: Op) -> bool:
    """Return whether `op` is a sparse write that `mask_write_operands` supports."""
    if not isinstance(op, Apply) or not is_sparse_access(op, WRITES):
        return False
    return op.name == "dynamic_update_slice" or (
        op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        and op.operands[1].dtype.kind == "i"
        and op.operands[1].size > 0
    )


def mask_write_operands(name: str, is_active: Any, operands: Sequence[Any]) -> list[Any]:
    """Return JAX operands with which the write `name` changes nothing unless `is_active`."""
    if name == "dynamic_update_slice":
        array, update, *starts = operands
        unchanged = read_slice(array, starts, update.shape)
        return [array, lax.select(is_active, update, unchanged), *starts]
    array, indices, updates = operands
    return [array, lax.select(is_active, indices, lax.full_like(indices, -1)), updates]


@attrs.frozen
class WindowLayout:
    """Maps the index operands of a write or a slice to the elements that it accesses."""

    dimension_numbers: lax.ScatterDimensionNumbers
    window_shape: Shape
    has_scalar_starts: bool

    @classmethod
    def from_op(cls, op: Apply) -> "WindowLayout":
        shape = get_window(op).shape
        if op.name.startswith("scatter"):
            return cls(op.params["dimension_numbers"], shape, has_scalar_starts=False)
        axes = tuple(range(len(shape)))
        return cls(lax.ScatterDimensionNumbers(axes, (), axes), shape, has_scalar_starts=True)

    def pack_indices(self, index_operands: Sequence[Any]) -> Any:
        """Return the JAX values of `get_index_operands` as one array of scatter indices."""
        return jnp.stack(index_operands) if self.has_scalar_starts else index_operands[0]

    def read_window(self, array: Any, indices: Any, mode: Any = "clip") -> Any:
        """Gather the window of `array` at `indices`. A `mode` that drops a window yields zeros."""
        numbers = self.dimension_numbers
        window_sizes = (self.window_shape[axis] for axis in numbers.update_window_dims)
        unit_axes = *numbers.inserted_window_dims, *numbers.operand_batching_dims
        sizes = [1 if axis in unit_axes else next(window_sizes) for axis in range(array.ndim)]
        gather_numbers = lax.GatherDimensionNumbers(
            tuple(numbers.update_window_dims),
            tuple(numbers.inserted_window_dims),
            tuple(numbers.scatter_dims_to_operand_dims),
            tuple(numbers.operand_batching_dims),
            tuple(numbers.scatter_indices_batching_dims),
        )
        return lax.gather(array, indices, gather_numbers, sizes, mode=mode, fill_value=0)

    def write_window(self, array: Any, indices: Any, window: Any, mode: Any = "clip") -> Any:
        """Return `array` with `window` stored at `indices`."""
        return lax.scatter(array, indices, window, self.dimension_numbers, mode=mode)


Predecessors = Mapping[Var, Sequence[Var]]


def find_predecessors(ops: Sequence[Op]) -> Predecessors:
    """Map the result of each write, branch and carry to the arrays that it may be a version of."""
    predecessors: dict[Var, list[Var]] = defaultdict(list)
    for op in walk_ops(ops):
        if op.name in WRITES or op.name == primitives.ORDERED_READ:
            predecessors[op.outputs[0]].append(op.operands[0])
        elif isinstance(op, Cond):
            for index, output in enumerate(op.outputs):
                predecessors[output] += [branch.results[index] for branch in op.branches]
        elif isinstance(op, Loop):
            for carry in op.carries:
                predecessors[carry.final].append(carry.current)
                predecessors[carry.current] += [carry.initial, carry.next]
    return dict(predecessors)


def trace_versions(array: Var, predecessors: Predecessors) -> tuple[Var | None, set[Var]]:
    """Return the origin of `array`, or None if it has several, and all versions up to `array`."""
    versions, pending = set(), [array]
    while pending:
        if (var := pending.pop()) not in versions:
            versions.add(var)
            pending += predecessors.get(var, ())
    origin, *other_origins = (var for var in versions if var not in predecessors)
    return None if other_origins else origin, versions


def find_writes(ops: Sequence[Op], versions: set[Var]) -> list[Op]:
    """Return the writes in `ops`, at any depth, that define one of `versions`."""
    return [op for op in walk_ops(ops) if op.name in WRITES and op.outputs[0] in versions]
