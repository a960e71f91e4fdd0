"""Converts the recurrence `h = a * h + b` to an associative scan of logarithmic depth."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.extend import (
    Apply,
    Builder,
    CompileConfig,
    Loop,
    Op,
    ValueMap,
    Var,
    find_required_ops,
    is_pure,
    is_static,
    make_alias,
    make_filled_constant,
    walk_ops,
)
from graphlax_loop_optimizer.vectorizer import Vectorizer

MIN_TRIP_COUNT = 64
# The number of arrays, stacked over all iterations, that are live at the same time.
_LIVE_ARRAY_COUNT = 6


def convert_loop_to_associative_scan(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    trip_count = loop.trip_count or 0
    if trip_count < MIN_TRIP_COUNT or len(loop.carries) != 1:
        return None
    (carry,) = loop.carries
    state = carry.current
    is_straight_line = all(isinstance(op, Apply) for op in loop.body)
    if (
        not is_straight_line
        or not is_pure(loop)
        or state.dtype not in ("f4", "f8")
        or not is_static(state.shape)
    ):
        return None
    max_value_bytes = max(
        (var.nbytes for op in walk_ops(loop.body) for var in op.outputs), default=0
    )
    factor_builder = config.make_builder()
    factor = _extract_linear_factor(factor_builder, loop)
    if (
        factor is None
        or trip_count * max_value_bytes * _LIVE_ARRAY_COUNT > config.options.memory_budget
    ):
        return None

    builder = config.make_builder()
    batched = {scan_input.row: scan_input.array for scan_input in loop.scan_inputs}
    batched[loop.step] = builder.emit_call(lax.iota, loop.step.dtype, trip_count)
    zero_state_vectorizer = Vectorizer(
        builder,
        trip_count,
        dict(batched),
        ValueMap({state: make_filled_constant(state.shape, 0, state.dtype)}),
    )
    zero_state_vectorizer.vectorize_ops(
        [*find_required_ops(loop.body, [carry.next]), *factor_builder.ops]
    )
    factors = zero_state_vectorizer.get_batched_value(factor)
    terms = zero_state_vectorizer.get_batched_value(carry.next)

    sequential, parallel = builder.create_nested_builder(), builder.create_nested_builder()
    sequential_results = sequential.copy_ops([loop], ValueMap()).map_values(loop.outputs[:-1])
    states, final = parallel.emit_call(_compute_states, carry.initial, factors, terms, loop.reverse)
    body_vectorizer = Vectorizer(parallel, trip_count, batched | {state: states})
    body_vectorizer.vectorize_ops(loop.body)
    parallel_results = [
        final,
        *(body_vectorizer.get_batched_value(scan_output.row) for scan_output in loop.scan_outputs),
    ]
    is_safe = builder.emit_call(_is_recurrence_stable, carry.initial, factors, terms)
    results = builder.build_cond(
        is_safe, [(sequential, sequential_results), (parallel, parallel_results)]
    )
    config.add_remark(loop, "replaced by an associative scan whenever no factor exceeds 1")
    return [*builder.ops, *map(make_alias, loop.outputs, [*results, loop.limit])]


def _extract_linear_factor(builder: Builder, loop: Loop) -> Var | None:
    """Return `a` if the next state is the elementwise `a * state + b`, else None.

    The addition must come last. Expanding `a * (state - c) + d` would add cancellation.
    """
    (carry,) = loop.carries
    shape, dtype = carry.current.shape, carry.current.dtype
    factors = {carry.current: make_filled_constant(shape, 1, dtype)}
    sums: set[Var] = set()
    for op in find_required_ops(loop.body, [carry.next]):
        assert isinstance(op, Apply)
        depends_on_state = [operand in factors for operand in op.operands]
        if not any(depends_on_state):
            continue
        has_sum = not sums.isdisjoint(op.operands)
        if (has_sum and op.name != "select_n") or (
            op.name in ("add", "sub") and all(depends_on_state)
        ):
            return None
        if has_sum or op.name in ("add", "sub"):
            sums.add(op.output)
        if op.name in ("add", "sub", "neg", "select_n"):
            zeros = (
                x if x.dtype != dtype else make_filled_constant(x.shape, 0, dtype)
                for x in op.operands
            )
            operands = [factors.get(x, zero) for x, zero in zip(op.operands, zeros, strict=True)]
        elif (op.name == "mul" and not all(depends_on_state)) or (
            op.name == "div" and not depends_on_state[1]
        ):
            operands = [factors.get(x, x) for x in op.operands]
        else:
            return None
        if op.output.shape != shape:
            return None
        factors[op.output] = builder.apply_instruction(op.instruction, operands, [(shape, dtype)])[
            0
        ]
    return factors.get(carry.next)


def _is_recurrence_stable(initial: Any, factors: Any, terms: Any) -> Any:
    """Return 1 if `initial` and `terms` are finite and no factor exceeds 1 in magnitude, else 0.

    Otherwise a product of `factors` could overflow or amplify rounding errors.
    """
    is_finite = jnp.isfinite(initial).all() & jnp.isfinite(terms).all()
    return (is_finite & (jnp.abs(factors) <= 1).all()).astype(np.int32)


def _compute_states(initial: Any, factors: Any, terms: Any, reverse: bool) -> tuple[Any, Any]:
    """Return the stacked states before each iteration, and the final state."""

    def compose_affine_maps(first: Any, second: Any) -> Any:
        return first[0] * second[0], first[1] * second[0] + second[1]

    factors, terms = lax.associative_scan(compose_affine_maps, (factors, terms), reverse)
    next_states = factors * initial + terms
    if reverse:
        return jnp.concatenate([next_states[1:], initial[None]]), next_states[0]
    return jnp.concatenate([initial[None], next_states[:-1]]), next_states[-1]
