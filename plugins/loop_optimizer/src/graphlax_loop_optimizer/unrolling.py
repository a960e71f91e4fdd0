"""Unrolls scans on a GPU, where each iteration costs several kernel launches."""

import functools

import attrs

from graphlax.extend import CompileConfig, Loop, Op, Program, lower_scan, map_ops

UNROLL_FACTOR = 4
# Unrolling a larger body costs more compile time than it saves.
MAX_UNROLLED_BODY_OPS = 128


def unroll_scans(program: Program, config: CompileConfig) -> Program:
    def unroll_scan(op: Op) -> Op:
        if not isinstance(op, Loop) or op.trip_count is None or any(x.blocks for x in op.body):
            return op
        lowering = functools.partial(lower_scan, unroll=UNROLL_FACTOR)
        return (
            attrs.evolve(op, lower_scan=lowering) if len(op.body) <= MAX_UNROLLED_BODY_OPS else op
        )

    ops = map_ops(program.ops, unroll_scan)
    return program if ops is program.ops else attrs.evolve(program, ops=ops)
