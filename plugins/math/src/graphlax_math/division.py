"""Quotients and remainders."""

import jax.numpy as jnp
from jax import Array, lax

from graphlax import XlaOpKernelContext
from graphlax_math.arrays import is_empty, is_float, is_integer, make_scalar, select_elements
from graphlax_math.elementwise import Elementwise, align_ranks, register_elementwise_kernels
from graphlax_math.registry import family


def is_quotient_rounded_up(remainder: Array, y: Array) -> Array:
    """Return whether the quotient rounded toward zero is greater than the exact quotient."""
    zero = make_scalar(0, y)
    return lax.ne(remainder, zero) & lax.ne(lax.lt(remainder, zero), lax.lt(y, zero))


def compute_floor_div(x: Array, y: Array) -> Array:
    if not is_integer(x):
        return lax.floor(lax.div(x, y))  # So `1 // 0.1` is 10, where Python returns 9.
    return lax.sub(lax.div(x, y), is_quotient_rounded_up(lax.rem(x, y), y).astype(x.dtype))


def compute_floor_mod(x: Array, y: Array) -> Array:
    remainder = lax.rem(x, y)
    return lax.select(is_quotient_rounded_up(remainder, y), lax.add(remainder, y), remainder)


def compute_truncate_div(x: Array, y: Array) -> Array:
    return lax.div(x, y) if is_integer(x) else jnp.trunc(lax.div(x, y))


DIVISIONS: dict[str, Elementwise] = {
    "Div": lax.div,  # Integers round toward zero.
    "FloorDiv": compute_floor_div,
    "FloorMod": compute_floor_mod,
    "Mod": lax.rem,
    "RealDiv": lax.div,
    "TruncateDiv": compute_truncate_div,
    "TruncateMod": lax.rem,
}


@family.kernel(*DIVISIONS)
def lower_division(ctx: XlaOpKernelContext) -> Array:
    x, y = align_ranks(*ctx.inputs())
    if is_integer(y):
        ctx.check(
            lax.ne(y, make_scalar(0, y)) | is_empty(x),
            f"{y.dtype} division by zero: the divisor y contains 0",
        )
    if ctx.op in ("Div", "RealDiv") and is_float(x) and should_invert_divisor(ctx):
        return lax.mul(x, lax.div(make_scalar(1, y), y))  # As TensorFlow's graph optimizer does.
    return DIVISIONS[ctx.op](x, y)


def should_invert_divisor(ctx: XlaOpKernelContext) -> bool:
    """Return whether the divisor is a constant, and TensorFlow would not fold the division."""
    x, y = ctx.inputs()
    return ctx.try_constant(y) is not None and not ctx.is_shape_arithmetic(x)


# The divisor is masked too, or the gradient would be NaN where the result is zero.
register_elementwise_kernels(
    {"DivNoNan": lambda x, y: select_elements(y == 0, 0, lax.div(x, select_elements(y == 0, 1, y)))}
)
