"""Padding rules for primitives that move no padding into a valid element."""

from typing import Any

from graphlax.ir import primitives
from graphlax.ir.ops import Apply
from graphlax.padding.bucket import Bucket
from graphlax.padding.rules.rule_table import bind_padded_operands, register_rule

ELEMENTWISE = (
    primitives.ELEMENTWISE
    | primitives.OTHER_ELEMENTWISE
    | primitives.parse_names("""
        add_any eq_to le_to lt_to mulhi threefry2x32 bessel_i0e bessel_i1e polygamma zeta
        igamma igammac igamma_grad_a random_gamma_grad regularized_incomplete_beta
        polynomial sinpi cospi
    """)
)

register_rule(*ELEMENTWISE, "broadcast_in_dim", "iota", "transpose")(bind_padded_operands)
register_rule("copy", "optimization_barrier", primitives.IS_ACTIVE)(bind_padded_operands)


@register_rule("resize")
def lower_resize(bucket: Bucket, op: Apply, x: Any) -> Any:
    axes = () if op.params["is_truncation"] else range(x.ndim)
    return bucket.mask_padding(x, op.operands[0].shape, axes, 0)
