"""Folds data movement into matmuls, and rewrites weighted sums as matmuls."""

import itertools
from typing import TYPE_CHECKING, Any

from jax import lax

from graphlax.ir.ops import Apply
from graphlax.ir.simplify.rule_table import register_rule
from graphlax.ir.values import Var, is_static

if TYPE_CHECKING:
    from graphlax.ir.builder import Builder

MIN_WEIGHTED_SUM_ELEMENTS = 2**14


@register_rule("dot_general")
def squeeze_matmul_operand(builder: "Builder", op: Apply) -> Var | None:
    """Remove the free axes of size 1 from the left operand, because they slow the matmul down."""
    x, y = op.operands
    (contracted, axis), (batch, _) = op.params["dimension_numbers"]
    *leading, contracted_size = x.shape or [1]
    is_unbatched_matmul = len(y.shape) == 2 and not batch and contracted == (len(leading),)
    if not is_unbatched_matmul or len(leading) < 2 or 1 not in leading:
        return None
    squeezed = builder.emit_reshape(
        x, (*([size for size in leading if size != 1] or [1]), contracted_size)
    )
    product = builder.build_dot(op, squeezed, y, (((len(squeezed.shape) - 1,), axis), ((), ())))
    return builder.emit_reshape(product, op.output.shape)


@register_rule("dot_general")
def absorb_transpose(builder: "Builder", op: Apply) -> Var | None:
    """Replace a transposed matrix operand by the original, contracted along its other axis.

    A transpose from outside the block stays: it may have been placed before a loop for its layout.
    """
    (contracted, batch), operands = op.params["dimension_numbers"], list(op.operands)
    contracted = list(contracted)
    for operand_index, x in enumerate(op.operands):
        producer = x.get_producer("transpose") if x.serial > builder.first_serial else None
        if (
            producer
            and len(x.shape) == 2
            and len(contracted[operand_index]) == 1
            and not batch[operand_index]
        ):
            operands[operand_index], contracted[operand_index] = (
                producer.operands[0],
                (1 - contracted[operand_index][0],),
            )
    if operands == list(op.operands):
        return None
    return builder.build_dot(op, operands[0], operands[1], (tuple(contracted), batch))


@register_rule("reduce_sum")
def rewrite_weighted_sum_as_matmul(builder: "Builder", op: Apply) -> Var | None:
    """Rewrite `sum(weights * matrices)` as a matmul, which can be 100 times faster on XLA:CPU."""
    product, axes = op.operands[0].get_producer("mul"), op.params["axes"]
    if (
        not product
        or product.output.size < MIN_WEIGHTED_SUM_ELEMENTS
        or product.output.dtype not in ("f4", "f8")
    ):
        return None
    shape, weight_rank = product.output.shape, max(axes, default=-1) + 1
    if not is_static(shape) or len([size for size in shape[weight_rank:] if size > 1]) < 2:
        return None
    for x, weights in itertools.permutations(product.operands):
        if x.shape == shape and weights.shape == shape[:weight_rank] + (1,) * len(
            shape[weight_rank:]
        ):
            batch = tuple(axis for axis in range(weight_rank) if axis not in axes)
            return builder.emit_call(
                _compute_precise_dot,
                builder.emit_reshape(weights, shape[:weight_rank]),
                x,
                ((axes, axes), (batch, batch)),
            )
    return None


def _compute_precise_dot(x: Any, y: Any, dimensions: Any) -> Any:
    return lax.dot_general(x, y, dimensions, precision="highest")
