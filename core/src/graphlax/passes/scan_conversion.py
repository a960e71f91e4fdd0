"""Converts affine reads and writes of a loop with a static trip count to scan operands.

Each function that takes `(loop, config)` is a rewrite for `rewrite_loops`.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import jax.numpy as jnp
from jax import lax

from graphlax.ir import range_analysis
from graphlax.ir.affine import is_subinterval
from graphlax.ir.builder import Builder, ValueMap
from graphlax.ir.dynamic_slices import read_slice, write_slice
from graphlax.ir.ops import STEP_DTYPE, Apply, Loop, Op, ScanOperand
from graphlax.ir.traversal import find_dependents, find_required_ops
from graphlax.ir.values import Var, is_static, make_constant
from graphlax.passes.config import CompileConfig
from graphlax.passes.loop_analysis import count_uses
from graphlax.passes.loop_rewriter import make_alias


@attrs.frozen
class AffineAccess:
    """A dynamic slice or update whose position is affine in `loop.step`, and always in bounds.

    Attributes:
        starts: The start index on each axis. All but the one on `axis` are loop-invariant.
        slice_shape: The shape of the slice.
        axis: The axis along which the slice moves.
        stride: The change of `starts[axis]` when `loop.step` increases by 1. It may be negative.
    """

    starts: Sequence[Var]
    slice_shape: tuple[int, ...]
    axis: int
    stride: int

    @property
    def is_contiguous(self) -> bool:
        """Whether the slices of consecutive iterations are adjacent, without gap or overlap."""
        return abs(self.stride) == self.slice_shape[self.axis]

    def emit_lowest_starts(self, builder: Builder, loop: Loop) -> list[Var]:
        """Append and return `starts` for the iteration of `loop` in which they are lowest."""
        assert loop.trip_count is not None
        step = make_constant(0 if self.stride > 0 else loop.trip_count - 1, STEP_DTYPE)
        return builder.copy_ops(
            find_required_ops(loop.body, self.starts), ValueMap({loop.step: step})
        ).map_values(self.starts)


def find_affine_accesses(loop: Loop) -> dict[Apply, AffineAccess]:
    """Return the access pattern of each affine dynamic slice or update in `loop.body`."""
    varying = find_dependents(loop.body, loop.parameters)
    data_dependent = find_dependents(loop.body, loop.parameters[1:])
    accesses = {}
    for op in loop.body:
        if not isinstance(op, Apply) or op.name not in ("dynamic_slice", "dynamic_update_slice"):
            continue
        array = op.operands[0]
        starts = op.operands[len(op.operands) - len(array.shape) :]
        slice_shape = op.output.shape if op.name == "dynamic_slice" else op.operands[1].shape
        varying_axes = [axis for axis, start in enumerate(starts) if start in varying]
        if len(varying_axes) != 1 or (start := starts[varying_axes[0]]) in data_dependent:
            continue
        terms = [(s.var, c) for s, c in start.affine_expression.terms.items() if s.var in varying]
        if (
            len(terms) != 1
            or terms[0][0] is not loop.step
            or not range_analysis.has_exact_expressions(start)
        ):
            continue
        axis = varying_axes[0]
        max_start = array.shape[axis] - slice_shape[axis]
        if is_static((max_start,)) and is_subinterval(start.bounds, (0, max_start)):
            accesses[op] = AffineAccess(starts, slice_shape, axis, terms[0][1])
    return accesses


def reverse_scan_direction(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Make `loop` a reverse scan if most of its affine accesses have a negative stride.

    A gradient loop traverses its lists backward, which a reverse scan does without a copy.
    """
    if not loop.trip_count or loop.reverse or loop.scan_inputs or loop.scan_outputs:
        return None
    if sum(access.stride < 0 or -1 for access in find_affine_accesses(loop).values()) <= 0:
        return None
    builder, step = config.make_builder(), loop.step.clone_var(loop.step.bounds)
    old_step = builder.emit_call(lax.sub, make_constant(loop.trip_count - 1, STEP_DTYPE), step)
    body = [*builder.ops, make_alias(loop.step, old_step), *loop.body]
    return [attrs.evolve(loop, step=step, body=body, reverse=True)]


def forward_initial_reads(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Read a slice of a carry from its initial value, if only the same iteration writes it."""
    accesses, body = find_affine_accesses(loop), list(loop.body)
    for carry in loop.carries:
        write = carry.next.get_producer("dynamic_update_slice")
        if write not in accesses or write.operands[0] is not carry.current:
            continue
        access = accesses[write]
        for read, other in accesses.items():
            is_carry_read = read.name == "dynamic_slice" and read.operands[0] is carry.current
            if (
                is_carry_read
                and _is_same_access(access, other)
                and abs(access.stride) >= access.slice_shape[access.axis]
            ):
                body[body.index(read)] = attrs.evolve(read, operands=[carry.initial, *other.starts])
    return [attrs.evolve(loop, body=body)] if body != list(loop.body) else None


def _is_same_access(first: AffineAccess, second: AffineAccess) -> bool:
    pairs = zip(first.starts, second.starts, strict=True)
    return first.slice_shape == second.slice_shape and all(
        (x.affine_expression - y.affine_expression).bounds == (0, 0) for x, y in pairs
    )


def convert_writes_to_scan_outputs(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Replace each carry that `loop` only fills with contiguous slices by a scan output."""
    if not loop.trip_count:
        return None
    accesses, use_counts, builder = (
        find_affine_accesses(loop),
        count_uses(loop),
        config.make_builder(),
    )
    carries, scan_outputs = [], list(loop.scan_outputs)
    for carry in loop.carries:
        write = carry.next.get_producer("dynamic_update_slice")
        is_filled = (
            write in accesses
            and write.operands[0] is carry.current
            and accesses[write].is_contiguous
        )
        if not write or not is_filled or use_counts[carry.current] + use_counts[carry.next] != 2:
            carries.append(carry)
            continue
        access, element = accesses[write], write.operands[1]
        scan_outputs.append(
            ScanOperand(element, Var((loop.trip_count, *element.shape), element.dtype))
        )
        region = builder.emit_call(
            _merge_slices, scan_outputs[-1].array, access.axis, access.stride
        )
        final = builder.emit_call(
            write_slice, carry.initial, region, access.emit_lowest_starts(builder, loop)
        )
        builder.ops.append(make_alias(carry.final, final))
    if len(carries) == len(loop.carries):
        return None
    removed = {carry.current for carry in loop.carries} - {carry.current for carry in carries}
    body = [op for op in loop.body if removed.isdisjoint(op.operands)]
    return [attrs.evolve(loop, carries=carries, scan_outputs=scan_outputs, body=body), *builder.ops]


def convert_reads_to_scan_inputs(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Replace affine reads of loop-invariant arrays by scan inputs.

    The slices must be contiguous, or have size 1 on the axis along which they move.
    """
    if not loop.trip_count:
        return None
    builder, captures = config.make_builder(), set(loop.captures)
    scan_inputs, body = list(loop.scan_inputs), list(loop.body)
    for op, access in find_affine_accesses(loop).items():
        if op.name != "dynamic_slice" or op.operands[0] not in captures:
            continue
        if access.is_contiguous or access.slice_shape[access.axis] == 1:
            lowest_starts = access.emit_lowest_starts(builder, loop)
            array = builder.emit_call(
                _split_into_slices,
                op.operands[0],
                lowest_starts,
                access.slice_shape,
                access.axis,
                access.stride,
                loop.trip_count,
            )
            op.output.producer = None
            scan_inputs.append(ScanOperand(op.output, array))
            body.remove(op)
    return (
        [*builder.ops, attrs.evolve(loop, scan_inputs=scan_inputs, body=body)]
        if len(body) < len(loop.body)
        else None
    )


def _merge_slices(slices: Any, axis: int, stride: int) -> Any:
    """Concatenate the stacked `slices` of all iterations along `axis`, in array order."""
    slices = jnp.moveaxis(slices if stride > 0 else slices[::-1], 0, axis)
    return lax.collapse(slices, axis, axis + 2)


def _split_into_slices(
    array: Any,
    lowest_starts: Sequence[Any],
    slice_shape: Any,
    axis: int,
    stride: int,
    slice_count: int,
) -> Any:
    """Stack the slices of `array` that the iterations read. It is the inverse of `_merge_slices`.

    It also accepts slices of size 1 on `axis` that have gaps between them.
    """
    before, size, after = slice_shape[:axis], slice_shape[axis], slice_shape[axis + 1 :]
    span = (*before, abs(stride) * (slice_count - 1) + size, *after)
    region = read_slice(array, lowest_starts, span)
    region = lax.slice_in_dim(region, 0, None, abs(stride) // size, axis)
    slices = jnp.moveaxis(region.reshape(*before, slice_count, size, *after), axis, 0)
    return slices if stride > 0 else slices[::-1]
