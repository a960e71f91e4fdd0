"""Einsum, lowered to diagonal extraction, reductions and at most one contraction."""

import collections
import re

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_math.arrays import select_elements, widen_low_precision_float
from graphlax_math.contraction import LabelledArray, Labels, contract_arrays, make_batch_labels
from graphlax_math.registry import family

SUBSCRIPT = re.compile(r"([^.,>-]*)(\.\.\.)?([^.,>-]*)")


def parse_subscript(subscript: str) -> tuple[str, bool, str]:
    """Return the labels before the ellipsis, whether there is one, and the labels after it."""
    match = SUBSCRIPT.fullmatch(subscript)
    if not match:
        raise InvalidArgumentError(
            "each subscript in equation must consist of labels and at most one ellipsis, "
            f"got {subscript!r}"
        )
    return match[1], bool(match[2]), match[3]


def label_axes(x: Array, subscript: str) -> LabelledArray:
    before, has_ellipsis, after = parse_subscript(subscript)
    ellipsis_rank = x.ndim - len(before) - len(after)
    if ellipsis_rank < 0 or (ellipsis_rank > 0 and not has_ellipsis):
        raise InvalidArgumentError(
            f"equation subscript {subscript!r} does not match the rank of its input: it must "
            f"label all {x.ndim} axes of shape {list(x.shape)}"
        )
    return LabelledArray(x, [*before, *make_batch_labels(ellipsis_rank), *after])


def parse_output_labels(subscript: str, operands: list[LabelledArray]) -> Labels:
    before, has_ellipsis, after = parse_subscript(subscript)
    input_labels = {label for x in operands for label in x.labels}
    ellipsis_rank = sum(isinstance(label, int) for label in input_labels)
    if ellipsis_rank and not has_ellipsis:
        raise InvalidArgumentError(
            f"the output subscript of equation must contain '...' for {ellipsis_rank} broadcast "
            f"dimension(s), got {subscript!r} with no ellipsis"
        )
    if not input_labels.issuperset(before + after):
        raise InvalidArgumentError(
            "the output subscript of equation must use only input labels, "
            f"got {subscript!r} with unknown labels {sorted(set(before + after) - input_labels)}"
        )
    return [*before, *make_batch_labels(ellipsis_rank), *after]


def extract_diagonals(x: LabelledArray) -> LabelledArray:
    """Replace the axes of `x` that share a label by their diagonal."""
    for label, count in collections.Counter(x.labels).items():
        for _ in range(count - 1):
            first, second, *_ = (
                axis for axis, axis_label in enumerate(x.labels) if axis_label == label
            )
            if x.array.shape[first] != x.array.shape[second]:
                raise InvalidArgumentError(
                    f"the axes labelled {label!r} in equation must not differ in size, "
                    f"got {x.array.shape[first]} and {x.array.shape[second]}"
                )
            remaining = [
                axis_label
                for axis, axis_label in enumerate(x.labels)
                if axis not in (first, second)
            ]
            x = LabelledArray(jnp.diagonal(x.array, axis1=first, axis2=second), [*remaining, label])
    return x


def sum_unused_axes(x: LabelledArray, used_labels: Labels) -> LabelledArray:
    """Sum `x` over the labels that are not in `used_labels`."""
    unused = x.exclude_labels(used_labels)
    if not unused:
        return x
    total = lax.reduce_sum(widen_low_precision_float(x.array), x.get_axes(unused))
    return LabelledArray(total.astype(x.array.dtype), x.exclude_labels(unused))


def transpose_and_embed_diagonals(x: LabelledArray, labels: Labels) -> Array:
    """Transpose `x` to `labels`. For a repeated label, the values are placed on a diagonal."""
    distinct = list(dict.fromkeys(labels))
    result = x.transpose_to_labels(distinct)
    shape = [x.get_axis_size(label) for label in labels]
    result = lax.broadcast_in_dim(result, shape, [labels.index(label) for label in distinct])
    for axis, label in enumerate(labels):
        if labels.index(label) != axis:
            i, j = (lax.broadcasted_iota(np.int32, shape, n) for n in (labels.index(label), axis))
            result = select_elements(i == j, result, 0)
    return result


@family.kernel("Einsum")
def lower_einsum(ctx: XlaOpKernelContext) -> Array:
    inputs = ctx.inputs("inputs")
    equation = ctx.attr("equation")
    left, arrow, right = equation.replace(" ", "").partition("->")
    subscripts = left.split(",")
    if not arrow or len(subscripts) != len(inputs) or len(inputs) > 2:
        raise InvalidArgumentError(
            "equation must have '->' and one subscript for each of 1 or 2 inputs, "
            f"got {equation!r} and {len(inputs)} input(s)"
        )
    operands = [extract_diagonals(x) for x in map(label_axes, inputs, subscripts)]
    labels = parse_output_labels(right, operands)
    if len(operands) == 1:
        result = sum_unused_axes(operands[0], labels)
    else:
        x, y = operands
        result = contract_arrays(
            sum_unused_axes(x, [*labels, *y.labels]),
            sum_unused_axes(y, [*labels, *x.labels]),
            labels,
            "inputs[0] and inputs[1]",
        )
    return transpose_and_embed_diagonals(result, labels).astype(inputs[0].dtype)
