"""Applies one rewrite to every loop of a program, inner loops first."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import attrs
from jax import lax

from graphlax.ir import dead_code
from graphlax.ir.builder import Builder, ValueMap
from graphlax.ir.ops import Apply, Block, Instruction, Loop, Op, Program
from graphlax.ir.traversal import map_blocks
from graphlax.ir.values import Var
from graphlax.ir.verifier import check_same_types
from graphlax.passes.config import CompileConfig
from graphlax.passes.program_pass import ProgramPass

# Returns the ops that replace the loop and define its outputs, or None to keep the loop.
LoopRewrite = Callable[[Loop, CompileConfig], Sequence[Op] | None]

_COPY = Instruction(lax.copy_p, ())


def make_alias(old: Var, new: Var) -> Op:
    """Return an op that defines `old` as a copy of `new`. `simplify_program` removes it.

    The op replaces the original definition of `old`, so this resets `old.producer`. Raise
    `VerificationError` if the types of the two values differ.
    """
    check_same_types(f"the replacement of {old}", [new], [old])
    old.producer = None
    return Apply(_COPY, [new], [old])


def make_loop_pass(name: str, phase: str, rewrite: LoopRewrite, **options: Any) -> ProgramPass:
    """Return a pass that calls `rewrite_loops` with `rewrite`.

    `name`, `phase` and the keyword arguments `options` are those of `ProgramPass`.
    """
    # Unlike a closure, a partial can be pickled with a function's options.
    return ProgramPass(name, phase, functools.partial(_run_loop_pass, rewrite), **options)


def _run_loop_pass(rewrite: LoopRewrite, program: Program, config: CompileConfig) -> Program:
    return rewrite_loops(program, rewrite, config)


def rewrite_loops(
    program: Program, rewrite: LoopRewrite, config: CompileConfig, replaced_ops: Container[Op] = ()
) -> Program:
    """Apply `rewrite` to every loop of `program`, innermost first, and simplify the result.

    `rewrite(loop, config)` returns the ops that replace the loop and define its outputs, or None to
    keep it. If nothing changes, return `program` itself.

    `replaced_ops` are removed too. `rewrite` may add ops that follow a loop to it, if the loop's
    replacement also defines their outputs.
    """
    if not any(op.blocks for op in program.ops):
        return program
    has_changed = False

    def rewrite_block(ops: Sequence[Op]) -> list[Op]:
        nonlocal has_changed
        result: list[Op] = []
        for op in ops:
            replacement: Sequence[Op] | None = [] if op in replaced_ops else None
            op = map_blocks(op, rewrite_block) if op.blocks else op
            if isinstance(op, Loop):
                replacement = rewrite(op, config)
                for new_op in replacement or ():
                    new_op.source = new_op.source or op.source
            has_changed |= replacement is not None
            result += [op] if replacement is None else replacement
        return result

    ops = rewrite_block(program.ops)
    return simplify_program(attrs.evolve(program, ops=ops), config) if has_changed else program


def replace_ops(
    loop: Loop,
    config: CompileConfig,
    ops: Container[Op],
    replace: Callable[[Builder, Apply], Var | None],
) -> Sequence[Op] | None:
    """Replace those `Apply` ops of `loop.body` that are in `ops`. Each must have one output.

    `replace(builder, op)` appends the replacement and returns its value, or returns None to keep
    `op`. Return a list with the new loop, or None if no op was replaced, as `rewrite_loops`
    expects.
    """
    builder, has_changed = config.make_builder(), False
    for op in loop.body:
        builder.source = op.source
        new = replace(builder, op) if isinstance(op, Apply) and op in ops else None
        builder.ops.append(op if new is None else make_alias(op.outputs[0], new))
        has_changed |= new is not None
    return [attrs.evolve(loop, body=builder.ops)] if has_changed else None


def simplify_program(program: Program, config: CompileConfig) -> Program:
    """Return `program` rebuilt through a `Builder`, without aliases and dead code.

    The parameters stay the same objects, and the values that ops define are new. As for
    `Builder.copy_ops`, `program` must have no `Region` and no `Loop.lower_scan`.
    """
    builder = config.make_builder()
    results = builder.inline_block(Block(program.ops, program.results), ValueMap())
    return dead_code.eliminate_dead_code(Program(program.parameters, builder.ops, results))
