"""Loop-invariant code motion: computes invariant values once, before the loop."""

from collections.abc import Sequence

import attrs
from jax import lax

from graphlax.extend import (
    STEP_DTYPE,
    Apply,
    Builder,
    Check,
    CompileConfig,
    Loop,
    Op,
    Var,
    find_free_vars,
    find_required_ops,
    has_effects,
    is_pure,
    make_alias,
    make_constant,
)
from graphlax_loop_optimizer.remarks import summarize_ops
from graphlax_loop_optimizer.speculation import mask_gradients


def hoist_invariants(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    builder = config.make_builder()
    is_entered = _build_entry_condition(builder, loop)
    varying, invariant = set(loop.parameters), []
    can_hoist_checks = not has_effects(loop)
    for op in loop.body:
        # A hoisted inner loop might not terminate when the outer loop has zero iterations.
        can_hoist = is_pure(op) and (isinstance(op, Apply) or is_entered.is_constant_fill(1))
        if varying.isdisjoint(op.operands) and (
            can_hoist or (isinstance(op, Check) and can_hoist_checks)
        ):
            invariant.append(op)
        else:
            varying.update(op.outputs)

    costly = [op for op in invariant if not _is_fusible_broadcast(op)]
    if not costly:
        return None
    hoisted = {
        *costly,
        *find_required_ops(invariant, (var for op in costly for var in op.operands)),
    }
    ops = [op for op in invariant if op in hoisted]
    value_map = mask_gradients(builder, find_free_vars(ops), is_entered)
    is_skipped = builder.emit_call(lax.bitwise_not, is_entered)
    for op in ops:
        if isinstance(op, Check):
            builder.add_check(
                builder.emit_call(lax.bitwise_or, value_map[op.predicate], is_skipped),
                op.failure,
                value_map.map_values(op.values),
            )
        else:
            builder.copy_ops([op], value_map)
    if any(not isinstance(op, Apply) or op.name != "reshape" for op in ops):
        config.add_remark(loop, f"hoisted {summarize_ops(ops)}")
    aliases = [make_alias(var, value_map[var]) for op in ops for var in op.outputs]
    return [
        *builder.ops,
        *aliases,
        attrs.evolve(loop, body=[op for op in loop.body if op not in hoisted]),
    ]


def _build_entry_condition(builder: Builder, loop: Loop) -> Var:
    """Return a boolean value that is true if `loop` runs at least one iteration."""
    is_entered = builder.emit_call(lax.gt, loop.limit, make_constant(0, STEP_DTYPE))
    return (
        is_entered
        if loop.predicate_index is None
        else builder.emit_call(
            lax.bitwise_and, is_entered, loop.carries[loop.predicate_index].initial
        )
    )


def _is_fusible_broadcast(op: Op) -> bool:
    """Return whether `op` is a broadcast, an iota, or a reshape of one.

    XLA fuses such an op into its consumer. Hoisting it would materialize its result.
    """
    if isinstance(op, Apply) and op.name == "reshape":
        return op.operands[0].producer is not None and _is_fusible_broadcast(
            op.operands[0].producer
        )
    return isinstance(op, Apply) and op.name in ("broadcast_in_dim", "iota")
