"""Removes the redundant residuals that TensorFlow's forward loops save for their gradients."""

from collections.abc import Sequence
from typing import Any

import attrs
from jax import lax

from graphlax.extend import (
    Builder,
    CompileConfig,
    Loop,
    Op,
    ScanOperand,
    Var,
    collapse_broadcast,
    find_dependents,
    find_required_ops,
    is_pure,
    make_alias,
    make_constant,
)
from graphlax_loop_optimizer.vectorizer import Vectorizer


def deduplicate_scan_outputs(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Remove scan outputs that are duplicates, invariants, induction variables or scan inputs."""
    if not loop.trip_count or not loop.scan_outputs:
        return None
    builder, varying = config.make_builder(), find_dependents(loop.body, loop.parameters)
    data_dependent = find_dependents(loop.body, loop.parameters[1:])
    body_values = {var for op in loop.body for var in op.outputs}
    arrays, scan_outputs = {scan_input.row: scan_input.array for scan_input in loop.scan_inputs}, []

    def get_stacked_array(row: Var) -> Var:
        assert loop.trip_count is not None
        if row in body_values and (reshaped := row.get_producer("reshape")):
            return builder.emit_reshape(
                get_stacked_array(reshaped.operands[0]), (loop.trip_count, *row.shape)
            )
        if row not in varying and row not in body_values:
            return builder.repeat_rows(row, loop.trip_count)
        if (
            row.is_index
            and row not in data_dependent
            and is_pure(*(ops := find_required_ops(loop.body, [row])))
        ):
            indices = builder.emit_call(lax.iota, loop.step.dtype, loop.trip_count)
            vectorizer = Vectorizer(builder, loop.trip_count, {loop.step: indices})
            vectorizer.vectorize_ops(ops)
            return vectorizer.get_batched_value(row)
        if row not in arrays:
            arrays[row] = Var((loop.trip_count, *row.shape), row.dtype)
            scan_outputs.append(ScanOperand(row, arrays[row]))
        return arrays[row]

    aliases = [
        make_alias(output.array, get_stacked_array(output.row)) for output in loop.scan_outputs
    ]
    if [output.row for output in scan_outputs] == [output.row for output in loop.scan_outputs]:
        return None
    if removed_count := len(loop.scan_outputs) - len(scan_outputs):
        config.add_remark(
            loop, f"removed {removed_count} scan outputs that are duplicates or recomputable"
        )
    return [attrs.evolve(loop, scan_outputs=scan_outputs), *builder.ops, *aliases]


def deduplicate_scan_inputs(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    """Remove scan inputs that are duplicates, or whose rows are all equal."""
    if not loop.trip_count or not loop.scan_inputs:
        return None
    prologue, body_builder = config.make_builder(), config.make_builder()
    scan_inputs: dict[Var, ScanOperand] = {}
    for scan_input in loop.scan_inputs:
        source = (
            reshaped.operands[0]
            if (reshaped := scan_input.array.get_producer("reshape"))
            else scan_input.array
        )
        row = _find_repeated_row(prologue, source, loop.trip_count)
        if row is None:
            if source not in scan_inputs:
                shape = (loop.trip_count, *(size for size in scan_input.row.shape if size != 1))
                array = (
                    source
                    if source.shape[:1] == (loop.trip_count,)
                    else prologue.emit_reshape(source, shape)
                )
                scan_inputs[source] = ScanOperand(Var(array.shape[1:], array.dtype), array)
            row = scan_inputs[source].row
        body_builder.ops.append(
            make_alias(scan_input.row, body_builder.emit_reshape(row, scan_input.row.shape))
        )
    return [
        *prologue.ops,
        attrs.evolve(
            loop, scan_inputs=list(scan_inputs.values()), body=[*body_builder.ops, *loop.body]
        ),
    ]


def _find_repeated_row(builder: Builder, array: Var, row_count: int) -> Var | None:
    if array.shape[:1] != (row_count,):
        return None
    if array.value is not None and len(collapse_broadcast(array.value)) == 1:
        return make_constant(array.value[0])
    broadcast: Any = array.get_producer("broadcast_in_dim")
    if (
        broadcast
        and dict(
            zip(broadcast.params["broadcast_dimensions"], broadcast.operands[0].shape, strict=True)
        ).get(0, 1)
        == 1
    ):
        return builder.emit_slice(array, 0, 0, 1)
    return None
