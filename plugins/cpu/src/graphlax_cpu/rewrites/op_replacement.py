"""Replaces single ops anywhere in a program."""

from collections.abc import Callable, Sequence

import attrs

from graphlax.extend import (
    Apply,
    Builder,
    CompileConfig,
    Op,
    Program,
    Var,
    make_alias,
    map_blocks,
)


def replace_program_ops(
    program: Program, config: CompileConfig, replace: Callable[[Builder, Apply], Var | None]
) -> Program:
    """Call `replace` as `replace_ops` does, on each `Apply` op at any depth, in program order."""
    has_changed = False

    def rewrite_block(ops: Sequence[Op]) -> list[Op]:
        nonlocal has_changed
        b = config.make_builder()
        for op in ops:
            b.source = op.source
            new = replace(b, op) if isinstance(op, Apply) else None
            has_changed |= new is not None
            b.ops.append(make_alias(op.outputs[0], new) if new else map_blocks(op, rewrite_block))
        return b.ops

    ops = rewrite_block(program.ops)
    return attrs.evolve(program, ops=ops) if has_changed else program


def emit_op_copy(b: Builder, op: Apply, operands: Sequence[Var]) -> Var:
    """Append a copy of `op`, which has one output, on `operands` of the same types as its own."""
    return b.apply_instruction(op.instruction, operands, [(op.output.shape, op.output.dtype)])[0]
