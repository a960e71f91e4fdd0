"""Pads the program of a subgraph, unless a graph break would be cheaper."""

import functools
from collections.abc import Sequence

from graphlax.dimensions.polynomial import Symbol
from graphlax.ir.ops import Op, Program
from graphlax.lowering.capacities import choose_symbol_capacity
from graphlax.lowering.shape_environment import ShapeEnvironment
from graphlax.padding.bucket import Bucket
from graphlax.padding.errors import PaddingUnsupported
from graphlax.padding.pad_program import PaddingState, pad_program
from graphlax.passes.config import CompileConfig

# Above this cost at the capacity, a graph break is faster, since it yields the actual size.
MAX_PADDED_MICROSECONDS = 300
# The same limit for one iteration, where the alternative is a loop on the host.
MAX_PADDED_ITERATION_MICROSECONDS = 1000


def pad_subgraph_program(
    shape_env: ShapeEnvironment,
    config: CompileConfig,
    program: Program,
    bucket: Bucket,
    output_symbols: Sequence[Symbol],
) -> Program:
    inputs = (x for x in program.parameters if x.shape and x not in config.invariant_parameters)
    row_count = max((bucket.compute_capacity(x.shape[0]) for x in inputs), default=1)
    choose_capacity = functools.partial(choose_symbol_capacity, shape_env, max(row_count, 1))
    state = PaddingState(bucket, choose_capacity)
    padded_program = pad_program(program, state, output_symbols, config.is_differentiable)
    if shape_env.can_rerun:
        for symbol, ops in state.padded_ops.items():
            _reject_expensive_padding(symbol, ops, config)
    return padded_program


def _reject_expensive_padding(symbol: Symbol, ops: Sequence[Op], config: CompileConfig) -> None:
    origin = symbol.origin
    if origin.join_capacity is not None and not origin.is_in_loop:
        return  # The loop has already run at this capacity.
    limit = MAX_PADDED_ITERATION_MICROSECONDS if origin.is_in_loop else MAX_PADDED_MICROSECONDS
    if (microseconds := config.target.estimate_microseconds(ops)) > limit:
        reason = f"the padded ops would take about {microseconds:,.0f} microseconds, over {limit:,}"
        raise PaddingUnsupported(reason, [symbol]).set_location(origin.location)
