"""Reductions over axes."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_math.arrays import (
    conjugate_complex_array,
    is_integer,
    select_elements,
    widen_low_precision_float,
)
from graphlax_math.elementwise import attach_tangent_rules
from graphlax_math.registry import family

Axes = tuple[int, ...]
Reduction = Callable[[Array, Axes], Array]


def reduce_mean(x: Array, axes: Axes) -> Array:
    """Return the mean of `x` over `axes`.

    Integers are summed in 64 bits and rounded toward zero, and their mean is 0 for an empty axis.
    """
    element_count = math.prod(x.shape[axis] for axis in axes)
    if is_integer(x):
        x = x.astype(np.uint64 if x.dtype.kind == "u" else np.int64)
        element_count = max_dim(element_count, 1)
    total = lax.reduce_sum(widen_low_precision_float(x), axes)
    return lax.div(total, jnp.asarray(element_count, total.dtype))


# The derivative of a zero norm is zero.
compute_norm_sqrt = attach_tangent_rules(
    lax.sqrt, lambda dx, y, _: dx * select_elements(y == 0, 0, 0.5 / select_elements(y == 0, 1, y))
)


def reduce_euclidean_norm(x: Array, axes: Axes) -> Array:
    x = widen_low_precision_float(x)
    total = lax.reduce_sum(x * conjugate_complex_array(x), axes)
    return compute_norm_sqrt(total.astype(np.float64) if is_integer(x) else total)


REDUCTIONS: dict[str, Reduction] = {
    "All": lax.reduce_and,
    "Any": lax.reduce_or,
    "EuclideanNorm": reduce_euclidean_norm,
    "Max": lax.reduce_max,
    "Mean": reduce_mean,
    "Min": lax.reduce_min,
    "Prod": lambda x, axes: lax.reduce_prod(widen_low_precision_float(x), axes),
    "Sum": lambda x, axes: lax.reduce_sum(widen_low_precision_float(x), axes),
}


def read_reduction_axes(ctx: XlaOpKernelContext, rank: int) -> Axes:
    reduction_indices = ctx.constant_ints("reduction_indices")
    for axis in reduction_indices:
        if not -rank <= axis < rank:
            raise InvalidArgumentError(
                f"reduction_indices must be in [{-rank}, {rank}) for input of rank {rank}, "
                f"got {axis}"
            )
    axes = tuple(sorted({axis % rank for axis in reduction_indices}))
    if len(axes) < len(reduction_indices):
        raise InvalidArgumentError(
            "reduction_indices must not contain duplicate dimensions, "
            f"got {list(reduction_indices)}"
        )
    return axes


@family.kernel(*REDUCTIONS)
def lower_reduction(ctx: XlaOpKernelContext) -> Array:
    x = ctx.input("input")
    axes = read_reduction_axes(ctx, x.ndim)
    result = REDUCTIONS[ctx.op](x, axes).astype(x.dtype)
    return lax.expand_dims(result, axes) if ctx.attr("keep_dims") else result
