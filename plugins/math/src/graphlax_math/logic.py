"""Comparisons, logical and bitwise ops, and selection."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import InvalidArgumentError, XlaOpKernelContext, is_known_equal
from graphlax_math.arrays import make_scalar, select_elements
from graphlax_math.elementwise import align_ranks, register_elementwise_kernels
from graphlax_math.inputs import require_same_shape
from graphlax_math.registry import family


def clamp_shift_count(y: Array) -> Array:
    """Clamp `y` to [0, bit width - 1], as TensorFlow does. XLA would shift all bits out."""
    return lax.clamp(make_scalar(0, y), y, make_scalar(jnp.iinfo(y.dtype).bits - 1, y))


def shift_bits_right(x: Array, y: Array) -> Array:
    shift = lax.shift_right_logical if x.dtype.kind == "u" else lax.shift_right_arithmetic
    return shift(x, clamp_shift_count(y))


register_elementwise_kernels(
    {
        "BitwiseAnd": lax.bitwise_and,
        "BitwiseOr": lax.bitwise_or,
        "BitwiseXor": lax.bitwise_xor,
        "Greater": lax.gt,
        "GreaterEqual": lax.ge,
        "Invert": lax.bitwise_not,
        "LeftShift": lambda x, y: lax.shift_left(x, clamp_shift_count(y)),
        "Less": lax.lt,
        "LessEqual": lax.le,
        "LogicalAnd": lax.bitwise_and,
        "LogicalNot": lax.bitwise_not,
        "LogicalOr": lax.bitwise_or,
        "PopulationCount": lambda x: lax.population_count(x).astype(np.uint8),
        "RightShift": shift_bits_right,
    }
)


def are_sizes_incompatible(sizes: tuple[Any, Any]) -> bool:
    """Return whether `sizes` do not broadcast. Sizes without a value in this call are assumed to.

    Those are the data-dependent sizes, and the symbolic sizes of `jax.export`.
    """
    for size in sizes:
        has_value = isinstance(size, int) or not getattr(size, "is_data_dependent", True)
        if not has_value or is_known_equal(size, 1):
            return False
    return bool(sizes[0] != sizes[1] and 1 not in sizes)


@family.kernel("Equal", "NotEqual")
def lower_equality_comparison(ctx: XlaOpKernelContext) -> Array:
    x, y = ctx.inputs()
    size_pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
    if not ctx.attr("incompatible_shape_error") and any(map(are_sizes_incompatible, size_pairs)):
        return jnp.asarray(ctx.op == "NotEqual")
    return (lax.eq if ctx.op == "Equal" else lax.ne)(*align_ranks(x, y))


@family.kernel("ApproximateEqual")
def lower_approximate_equal(ctx: XlaOpKernelContext) -> Array:
    x, y = ctx.inputs()
    require_same_shape("x and y", x, y)
    return lax.le(lax.abs(x - y), make_scalar(ctx.attr("tolerance"), x))


@family.kernel("Select")
def lower_select(ctx: XlaOpKernelContext) -> Array:
    """Lower Select, whose `condition` is a scalar, one boolean per row, or one per element."""
    condition, on_true, on_false = ctx.inputs()
    require_same_shape("t and e", on_true, on_false)
    if (
        condition.ndim not in (0, 1, on_true.ndim)
        or condition.shape != on_true.shape[: condition.ndim]
    ):
        raise InvalidArgumentError(
            "condition must be a scalar, a vector with one element for each of the rows of t, "
            f"or have t.shape={list(on_true.shape)}, got shape {list(condition.shape)}"
        )
    if condition.ndim == 1:
        condition = lax.broadcast_in_dim(condition, on_true.shape, (0,))
    return lax.select(condition, on_true, on_false)


@family.kernel("SelectV2")
def lower_select_v2(ctx: XlaOpKernelContext) -> Array:
    return select_elements(*ctx.inputs())
