"""Reshaping and concatenation of quantized tensors."""

import functools
import math

import jax.numpy as jnp
from jax import Array

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_quantized.arguments import QINT32, QUINT8, read_first_element, require_dtype
from graphlax_quantized.ranges import QuantizedTensor, Range
from graphlax_quantized.registry import family


@family.kernel("QuantizedReshape")
def lower_quantized_reshape(ctx: XlaOpKernelContext) -> list[Array]:
    x, requested_shape = ctx.input("tensor"), ctx.constant_ints("shape", rank=1)
    for name in "input_min", "input_max":
        if ctx.input_shape(name) not in ((), (1,)):
            raise InvalidArgumentError(
                f"{name} must have shape [] or [1], got {list(ctx.input_shape(name))}"
            )
    shape = list(requested_shape)
    if shape.count(-1) == 1:
        # If `shape` has a zero, the size is inferred from the non-zero dimensions.
        input_count = math.prod(size for size in x.shape if 0 not in shape or size != 0)
        shape[shape.index(-1)] = input_count // math.prod(size for size in shape if size > 0)
    if any(size < 0 for size in shape) or math.prod(shape) != x.size:
        raise InvalidArgumentError(
            f"shape must have at most one -1 and the {x.size} elements of tensor, got "
            f"{list(requested_shape)}"
        )
    return [x.reshape(shape), *(ctx.input(name).reshape(()) for name in ("input_min", "input_max"))]


def _convert_to_range(x: QuantizedTensor, target: Range) -> Array:
    is_same_range = (x.range.low == target.low) & (x.range.high == target.high)
    return jnp.where(is_same_range, x.levels, x.requantize_in_float32(target, x.levels.dtype))


@family.kernel("QuantizedConcat")
def lower_quantized_concat(ctx: XlaOpKernelContext) -> list[Array]:
    """The result's range covers those of `values`. It starts at or below 0, or is symmetric."""
    values, (axis,) = ctx.inputs("values"), ctx.constant_ints("concat_dim", rank=0)
    require_dtype("values", values[0].dtype, [QUINT8, QINT32])
    if not 0 <= axis < values[0].ndim:
        raise InvalidArgumentError(f"concat_dim must be in [0, {values[0].ndim}), got {axis}")
    other_sizes = [(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in values]
    if any(sizes != other_sizes[0] for sizes in other_sizes):
        raise InvalidArgumentError(
            f"values must have equal shapes except in axis {axis}, got "
            f"{[list(x.shape) for x in values]}"
        )
    lows, highs = (
        [read_first_element(x, name) for x in ctx.inputs(name)]
        for name in ("input_mins", "input_maxes")
    )
    low, high = functools.reduce(jnp.minimum, lows), functools.reduce(jnp.maximum, highs)
    target = Range(jnp.where(low < 0, low, 0), high)
    if values[0].dtype == QINT32:
        limit = jnp.maximum(abs(target.low), abs(high))
        target = Range(-limit, limit)
    # TensorFlow skips the empty operands, but not their ranges.
    nonempty_values = [x for x in values if x.size != 0] or values
    tensors = map(QuantizedTensor, nonempty_values, map(Range, lows, highs))
    return [jnp.concatenate([_convert_to_range(x, target) for x in tensors], axis), *target]
