"""Converts small conditionals in loops to selects, which cost less than branching."""

from collections.abc import Sequence

import attrs
from jax import lax

from graphlax.extend import (
    Apply,
    Builder,
    CompileConfig,
    Cond,
    Loop,
    Op,
    Var,
    find_free_vars,
    is_pure,
    make_alias,
    make_constant,
    walk_ops,
)
from graphlax_loop_optimizer.speculation import mask_gradients

# The limit on the elements that the ops of all branches access in total.
MAX_BRANCH_ELEMENTS = 512


def convert_branches_to_selects(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    builder, has_changed = config.make_builder(), False
    for op in loop.body:
        if isinstance(op, Cond) and _is_small_conditional(op):
            results = _convert_cond_to_select(builder, op)
            builder.ops += map(make_alias, op.outputs, results)
            has_changed = True
        else:
            builder.ops.append(op)
    if has_changed:
        config.add_remark(loop, "small conditionals became selects")
    return [attrs.evolve(loop, body=builder.ops)] if has_changed else None


def _is_small_conditional(op: Cond) -> bool:
    nested_ops = list(walk_ops([op]))[1:]
    if not is_pure(op) or not all(
        isinstance(nested, Apply) and nested.name != "while" for nested in nested_ops
    ):
        return False
    sizes = (max(var.size for var in (*nested.operands, *nested.outputs)) for nested in nested_ops)
    return sum(sizes) + sum(var.size for var in op.outputs) <= MAX_BRANCH_ELEMENTS


def _convert_cond_to_select(builder: Builder, op: Cond) -> list[Var]:
    """Inline every branch of `op`, and return the results that `op.index` selects."""
    results = []
    for branch_index, branch in enumerate(op.branches):
        is_taken = builder.emit_call(lax.eq, op.index, make_constant(branch_index, op.index.dtype))
        results.append(
            builder.inline_block(
                branch, mask_gradients(builder, find_free_vars(branch.ops), is_taken)
            )
        )
    return [
        builder.emit_call(lax.select_n, op.index, *cases) for cases in zip(*results, strict=True)
    ]
