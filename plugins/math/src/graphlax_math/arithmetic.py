"""Elementwise sums, products, extrema and powers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

import graphlax
from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_math.arrays import (
    conjugate_complex_array,
    is_complex,
    is_float,
    is_integer,
    make_scalar,
    select_elements,
    widen_low_precision_float,
)
from graphlax_math.elementwise import (
    Elementwise,
    align_ranks,
    attach_tangent_rules,
    register_elementwise_kernels,
)
from graphlax_math.inputs import require_same_shape
from graphlax_math.registry import family


def make_extremum_function(function: Elementwise, selects_first: Elementwise) -> Elementwise:
    """Return `function` with the whole gradient sent to the first operand where `selects_first`.

    That is TensorFlow's rule at a tie. JAX sends half of the gradient to each operand.
    """
    return attach_tangent_rules(
        function,
        lambda dx, _, x, y: select_elements(selects_first(x, y), dx, 0),
        lambda dy, _, x, y: select_elements(selects_first(x, y), 0, dy),
    )


compute_maximum = make_extremum_function(lax.max, lax.ge)
compute_minimum = make_extremum_function(lax.min, lax.le)

multiply_no_nan = attach_tangent_rules(
    lambda x, y: select_elements(y == 0, 0, lax.mul(x, y)),
    lambda dx, _, x, y: select_elements(y == 0, 0, dx * y),
    lambda dy, _, x, y: dy * x,
)


def divide_nonzero_elements(x: Array, y: Array) -> Array:
    """Return `x / y`, or 0 where `x` is 0. There `y` is masked too, to avoid a NaN gradient."""
    return select_elements(x == 0, 0, lax.div(x, select_elements(x == 0, 1, y)))


def make_log_product_function(logarithm: Elementwise, offset: int) -> Elementwise:
    """Return a function that computes `x * log(y + offset)`, or 0 where `x` is 0."""
    return attach_tangent_rules(
        lambda x, y: select_elements(x == 0, 0, x * logarithm(y)),
        lambda dx, _, x, y: dx * logarithm(y),
        lambda dy, _, x, y: dy * divide_nonzero_elements(x, y + offset),
    )


def compute_squared_difference(x: Array, y: Array) -> Array:
    difference = lax.sub(x, y)
    return lax.mul(conjugate_complex_array(difference), difference)


compute_next_after = attach_tangent_rules(lax.nextafter, lambda dx, *_: dx, None)

register_elementwise_kernels(
    {
        "Add": lax.add,
        "AddV2": lax.add,
        "Atan2": lax.atan2,
        "Complex": lax.complex,
        "Maximum": compute_maximum,
        "Minimum": compute_minimum,
        "Mul": lax.mul,
        "MulNoNan": multiply_no_nan,
        "NextAfter": compute_next_after,
        "SquaredDifference": compute_squared_difference,
        "Sub": lax.sub,
        "Xdivy": divide_nonzero_elements,
        "Xlog1py": make_log_product_function(lax.log1p, 1),
        "Xlogy": make_log_product_function(lax.log, 0),
    }
)


@family.kernel("AddN", "AccumulateNV2", ignore=["shape"])
def lower_add_n(ctx: XlaOpKernelContext) -> Any:
    terms = [term for term in ctx.inputs("inputs") if not isinstance(term, graphlax.Undefined)]
    if not terms:
        return graphlax.UNDEFINED
    if isinstance(terms[0], graphlax.Composite):
        return functools.reduce(lambda total, term: total.add(ctx, term), terms)
    require_same_shape("inputs", *terms)
    return functools.reduce(lax.add, terms)


def clip_values_ignoring_nan_bounds(x: Array, low: Array, high: Array) -> Array:
    capped = select_elements(x > high, high, x)
    return select_elements(capped < low, low, capped)


clip_floats = attach_tangent_rules(
    clip_values_ignoring_nan_bounds,
    lambda dx, _, x, low, high: select_elements((x < low) | (x > high), 0, dx),
    lambda d_low, _, x, low, high: select_elements(x < low, d_low, 0),
    lambda d_high, _, x, low, high: select_elements(x > high, d_high, 0),
)


@family.kernel("ClipByValue")
def lower_clip_by_value(ctx: XlaOpKernelContext) -> Array:
    x, low, high = ctx.inputs()
    if any(bound.shape not in ((), x.shape) for bound in (low, high)):
        raise InvalidArgumentError(
            "clip_value_min and clip_value_max must each be a scalar or have "
            f"t.shape={list(x.shape)}, got shapes {list(low.shape)} and {list(high.shape)}"
        )
    return clip_floats(x, low, high) if is_float(x) else lax.max(lax.min(x, high), low)


# TensorFlow defines the derivative with respect to the exponent as 0 where the base is <= 0.
compute_power = attach_tangent_rules(
    lax.pow,
    lambda dx, _, x, y: dx * (y * lax.pow(x, y - 1)),
    lambda dy, z, x, y: dy * (z * lax.log(select_elements(x > 0, x, 1))),
)


# Constant exponents with a cheaper formula. TensorFlow's graph optimizer also rewrites the roots.
SPECIALIZED_POWERS: dict[float, Callable[[Array], Array]] = {
    -1.5: lambda x: lax.abs(lax.rsqrt(select_elements(x == -math.inf, math.inf, x))) ** 3,
    -0.5: lax.rsqrt,
    0.5: lax.sqrt,
    **{n: functools.partial(lax.integer_pow, y=n) for n in (-1, 1, 2, 3, 4)},
}


def compute_integer_power(base: Array, exponent: Array, max_exponent: int) -> Array:
    """Return `base ** exponent` by repeated squaring. JAX reads only six bits of the exponent."""
    result = jnp.ones_like(base)
    for bit in range(max(max_exponent, 1).bit_length()):
        result = select_elements(
            exponent & make_scalar(1 << bit, exponent) != 0, result * base, result
        )
        base = base * base
    return result


@family.kernel("Pow")
def lower_pow(ctx: XlaOpKernelContext) -> Array:
    x, y = align_ranks(*ctx.inputs())
    constant = ctx.try_constant(y)
    exponent = constant.item() if constant is not None and constant.ndim == 0 else None
    if is_integer(x):
        if isinstance(exponent, int) and exponent >= 0:
            return lax.integer_pow(x, exponent)
        ctx.check(
            y >= 0, f"y contains a negative integer exponent, but dtype {y.dtype} requires y >= 0"
        )
        max_exponent = jnp.iinfo(y.dtype).max if constant is None else int(constant.max(initial=0))
        return compute_integer_power(x, y, max_exponent)
    if is_float(x) and exponent in SPECIALIZED_POWERS:
        return SPECIALIZED_POWERS[exponent](widen_low_precision_float(x)).astype(x.dtype)
    if is_complex(x):  # TensorFlow computes `exp(y * log(x))`, so `0 ** 0` is NaN.
        at_zero = select_elements(
            lax.real(y) < 0,
            complex(math.inf, math.nan),
            jnp.full_like(y, complex(math.nan, math.nan)),
        )
        return select_elements(
            x == 0, select_elements(lax.real(y) > 0, 0, at_zero), compute_power(x, y)
        )
    return compute_power(x, y)
