"""Padding rules for primitives that combine the elements along an axis."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from graphlax.ir.ops import Apply
from graphlax.ir.values import get_dtype_extremes
from graphlax.padding.bucket import Bucket, find_dynamic_axes
from graphlax.padding.rules.rule_table import bind_padded_operands, register_rule


def _get_lowest_value(dtype: Any) -> Any:
    return get_dtype_extremes(dtype)[0]


def _get_highest_value(dtype: Any) -> Any:
    return get_dtype_extremes(dtype)[1]


IDENTITY_BY_REDUCTION: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["reduce_sum", "reduce_or", "reduce_xor", "cumsum"], lambda dtype: 0),
    **dict.fromkeys(["reduce_prod", "cumprod"], lambda dtype: 1),
    **dict.fromkeys(["reduce_max", "argmax", "cummax", "cumlogsumexp", "pmax"], _get_lowest_value),
    **dict.fromkeys(["reduce_min", "argmin", "cummin"], _get_highest_value),
    "reduce_and": lambda dtype: np.invert(np.zeros((), dtype)),
}


@register_rule(*IDENTITY_BY_REDUCTION)
def lower_reduction(bucket: Bucket, op: Apply, x: Any) -> Any:
    axes = op.params["axes"] if "axes" in op.params else [op.params["axis"]]
    identity = IDENTITY_BY_REDUCTION[op.name](x.dtype)
    return bind_padded_operands(
        bucket, op, bucket.mask_padding(x, op.operands[0].shape, axes, identity)
    )


@register_rule("reduce")
def lower_reduce(bucket: Bucket, op: Apply, *operands: Any) -> Any:
    """The initial values need not be identities, so the reducer skips elements with a zero flag."""
    count, axes = len(op.outputs), op.params["dimensions"]
    reducer, dtype = jaxpr_as_fun(op.params["jaxpr"]), operands[0].dtype
    flags = bucket.make_validity_mask(op.operands[0].shape, axes).astype(dtype)

    def combine_valid_elements(a: list[Any], b: list[Any]) -> list[Any]:
        triples = zip([a[0], *reducer(*a[1:], *b[1:])], a, b, strict=True)
        return [lax.select(a[0] == 0, y, lax.select(b[0] == 0, x, z)) for z, x, y in triples]

    arrays, initials = [flags, *operands[:count]], [np.ones((), dtype), *operands[count:]]
    return lax.reduce(arrays, initials, combine_valid_elements, axes)[1:]


@register_rule("dot_general")
def lower_dot_general(bucket: Bucket, op: Apply, *factors: Any) -> Any:
    triples = zip(factors, op.operands, op.params["dimension_numbers"][0], strict=True)
    return bind_padded_operands(
        bucket, op, *(bucket.mask_padding(x, var.shape, axes, 0) for x, var, axes in triples)
    )


@register_rule("sort")
def lower_sort(bucket: Bucket, op: Apply, *operands: Any) -> Any:
    shape, axes = op.operands[0].shape, [op.params["dimension"]]
    if not find_dynamic_axes(shape, axes):
        return bind_padded_operands(bucket, op, *operands)
    # XLA sorts one array much faster than two, and equal integers are interchangeable.
    if len(operands) == 1 and np.issubdtype(dtype := operands[0].dtype, np.integer):
        masked = bucket.mask_padding(operands[0], shape, axes, _get_highest_value(dtype))
        return bind_padded_operands(bucket, op, masked)
    is_padding = ~bucket.make_validity_mask(shape, axes)
    key_count = op.params["num_keys"] + 1
    return bind_padded_operands(bucket, op, is_padding, *operands, num_keys=key_count)[1:]


@register_rule("top_k")
def lower_top_k(bucket: Bucket, op: Apply, x: Any) -> Any:
    """Of equal elements the first is chosen, so padding with the lowest value is chosen last."""
    lowest, axis = _get_lowest_value(x.dtype), op.params["axis"]
    if np.isinf(lowest):  # XLA orders floats by their bits, with a negative NaN first.
        lowest = lax.bitcast_convert_type(np.array(-1, f"i{x.dtype.itemsize}"), x.dtype)
    masked = bucket.mask_padding(x, op.operands[0].shape, [axis], lowest)
    k = min(bucket.compute_capacity(op.params["k"]), x.shape[axis])
    return bind_padded_operands(bucket, op, masked, k=k)
