"""Splits a carry that each iteration concatenates and the next one slices into its parts."""

import itertools
from collections.abc import Sequence

import attrs

from graphlax.extend import (
    Apply,
    Builder,
    Carry,
    CompileConfig,
    Loop,
    Op,
    Program,
    ScanOperand,
    ValueMap,
    Var,
    is_static,
    make_alias,
    primitives,
    simplify_program,
    walk_ops,
)

MAX_PART_COUNT = 8

# An axis, and the sizes of the parts along it.
Partition = tuple[int, tuple[int, ...]]


def split_concatenated_carries(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    partitions = _find_partitions(loop.body)
    if not partitions or not any(isinstance(op, Apply) and op.name == "slice" for op in loop.body):
        return None
    prologue, body_builder, epilogue = (config.make_builder() for _ in range(3))
    value_map, split_carries = ValueMap(), []
    for carry in loop.carries:
        if partition := partitions.get(carry.next):
            initials = _split_value(prologue, carry.initial, partition)
            currents = [initial.clone_var() for initial in initials]
            value_map[carry.current] = body_builder.emit_concatenate(currents, partition[0])
            split_carries.append((carry, partition, initials, currents))
    for op in loop.body:
        _copy_partitioned_op(body_builder, op, value_map)

    carries = [attrs.evolve(c, next=value_map[c.next]) for c in loop.carries]
    for carry, partition, initials, currents in split_carries:
        nexts = _split_value(body_builder, value_map[carry.next], partition)
        finals = [x.clone_var() for x in initials]
        carries += map(Carry, initials, currents, nexts, finals)
        epilogue.ops.append(
            make_alias(carry.final, epilogue.emit_concatenate(finals, partition[0]))
        )
    split_values = {carry.current for carry, *_ in split_carries}
    predicate_carry = None if loop.predicate_index is None else carries[loop.predicate_index]
    carries = [carry for carry in carries if carry.current not in split_values]
    scan_outputs = [
        ScanOperand(value_map[scan_output.row], scan_output.array)
        for scan_output in loop.scan_outputs
    ]
    predicate_index = None if predicate_carry is None else carries.index(predicate_carry)
    split_loop = attrs.evolve(
        loop,
        carries=carries,
        scan_outputs=scan_outputs,
        body=body_builder.ops,
        predicate_index=predicate_index,
    )

    simplified = simplify_program(
        Program([], [*prologue.ops, split_loop], split_loop.outputs[:-1]), config
    )
    bodies = [op.body for op in simplified.ops if isinstance(op, Loop)]
    if not bodies or len(_find_slices_and_concatenations(bodies[0])) >= len(
        _find_slices_and_concatenations(loop.body)
    ):
        return None
    if any(
        op.name == "slice" and op.operands[0].get_producer("concatenate")
        for op in _find_slices_and_concatenations(bodies[0])
    ):
        return None  # A slice of a concatenation selects the source part for every element.
    config.add_remark(loop, "a concatenated carry was split into its operands")
    return [*prologue.ops, split_loop, *epilogue.ops]


def _find_slices_and_concatenations(ops: Sequence[Op]) -> list[Apply]:
    return [
        op for op in walk_ops(ops) if isinstance(op, Apply) and op.name in ("slice", "concatenate")
    ]


def _get_concatenation_partition(var: Var) -> Partition | None:
    concatenation = var.get_producer("concatenate")
    if (
        not concatenation
        or len(concatenation.operands) > MAX_PART_COUNT
        or not is_static(var.shape)
    ):
        return None
    axis = concatenation.params["dimension"]
    return axis, tuple(part.shape[axis] for part in concatenation.operands)


def _is_elementwise_op(op: Op) -> bool:
    return isinstance(op, Apply) and op.name in primitives.ELEMENTWISE


def _find_partitions(ops: Sequence[Op]) -> dict[Var, Partition]:
    """Return the partition of each concatenation in `ops`, and of its elementwise dependents."""
    partitions: dict[Var, Partition] = {}
    for op in ops:
        for output in op.outputs:
            operand_partitions = (
                partitions[x] for x in op.operands if x in partitions and x.shape == output.shape
            )
            if partition := _get_concatenation_partition(output) or (
                _is_elementwise_op(op) and next(operand_partitions, None)
            ):
                partitions[output] = partition
    return partitions


def _split_value(builder: Builder, var: Var, partition: Partition) -> list[Var]:
    axis, sizes = partition
    if not var.shape or var.shape[axis] == 1:  # `var` is broadcast along `axis`.
        return [var] * len(sizes)
    spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [builder.emit_slice(var, axis, start, limit) for start, limit in spans]


def _copy_partitioned_op(builder: Builder, op: Op, value_map: ValueMap) -> None:
    """Copy `op` to `builder`, once per part if it is an elementwise op on a concatenation."""
    operands = value_map.map_values(op.operands)
    full_shape_operands = [
        x for x in operands if _is_elementwise_op(op) and x.shape == op.outputs[0].shape
    ]
    partition = next(filter(None, map(_get_concatenation_partition, full_shape_operands)), None)
    if not isinstance(op, Apply) or partition is None:
        builder.copy_ops([op], value_map)
        return
    (axis, sizes), shape = partition, op.output.shape
    operands_by_part = zip(
        sizes, *(_split_value(builder, x, partition) for x in operands), strict=True
    )
    parts = [
        builder.apply_instruction(
            op.instruction,
            part_operands,
            [((*shape[:axis], size, *shape[axis + 1 :]), op.output.dtype)],
        )[0]
        for size, *part_operands in operands_by_part
    ]
    value_map[op.output] = builder.emit_concatenate(parts, axis)
