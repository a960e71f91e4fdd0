"""Rules for elementwise operations."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.mlir.dialects import stablehlo

from graphlax_xla import hlo
from graphlax_xla.stablehlo.interpreter import Op, Rule

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": lax.abs,
    "add": lax.add,
    "and": lax.bitwise_and,
    "atan2": lax.atan2,
    "cbrt": lax.cbrt,
    "ceil": lax.ceil,
    "chlo.acos": lax.acos,
    "chlo.acosh": lax.acosh,
    "chlo.asin": lax.asin,
    "chlo.asinh": lax.asinh,
    "chlo.atanh": lax.atanh,
    "chlo.cosh": lax.cosh,
    "chlo.erf": lax.erf,
    "chlo.mulhi": lambda x, y: lax.mulhi(x, y),  # Not yet in JAX 0.10.0.
    "chlo.sinh": lax.sinh,
    "chlo.tan": lax.tan,
    "clamp": lax.clamp,
    "complex": lax.complex,
    "cosine": lax.cos,
    "count_leading_zeros": lax.clz,
    "divide": lax.div,
    "exponential": lax.exp,
    "exponential_minus_one": lax.expm1,
    "floor": lax.floor,
    "imag": jnp.imag,
    "is_finite": lax.is_finite,
    "log": lax.log,
    "log_plus_one": lax.log1p,
    "logistic": lax.logistic,
    "maximum": lax.max,
    "minimum": lax.min,
    "multiply": lax.mul,
    "negate": lax.neg,
    "not": lax.bitwise_not,
    "or": lax.bitwise_or,
    "popcnt": lax.population_count,
    "power": jnp.power,  # `lax.pow` takes no integers.
    "real": jnp.real,
    "remainder": lax.rem,
    "round_nearest_afz": lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "round_nearest_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "rsqrt": lax.rsqrt,
    "select": lax.select,
    "shift_left": lax.shift_left,
    "shift_right_arithmetic": lax.shift_right_arithmetic,
    "shift_right_logical": lax.shift_right_logical,
    "sign": lax.sign,
    "sine": lax.sin,
    "sqrt": lax.sqrt,
    "subtract": lax.sub,
    "tan": lax.tan,
    "tanh": lax.tanh,
    "xor": lax.bitwise_xor,
}

# Boolean equivalents of the arithmetic that `lax` rejects for booleans.
BOOLEAN_FUNCTIONS = {"add": lax.bitwise_or, "multiply": lax.bitwise_and}

COMPARISONS = {"EQ": lax.eq, "NE": lax.ne, "LT": lax.lt, "LE": lax.le, "GT": lax.gt, "GE": lax.ge}


def make_elementwise_rule(name: str) -> Rule:
    def translate_elementwise_op(op: Op, *operands: Any) -> Any:
        is_logical = name in BOOLEAN_FUNCTIONS and operands[0].dtype == np.bool_
        return (BOOLEAN_FUNCTIONS if is_logical else FUNCTIONS)[name](*operands)

    return translate_elementwise_op


def translate_comparison(op: Op, x: Any, y: Any) -> Any:
    compare_type = op.get_attr("compare_type")
    if (
        compare_type is not None
        and stablehlo.ComparisonTypeAttr(compare_type).value == "TOTALORDER"
    ):
        x, y = hlo.make_total_order_keys(x), hlo.make_total_order_keys(y)
    direction = stablehlo.ComparisonDirectionAttr(op.get_attr("comparison_direction")).value
    return COMPARISONS[direction](x, y)


def translate_dtype_conversion(op: Op, x: Any) -> Any:
    if isinstance(x, np.ndarray) and (x.dtype == op.dtype or x.dtype.kind == op.dtype.kind == "i"):
        return x.astype(op.dtype, copy=False)
    is_to_real = x.dtype.kind == "c" and op.dtype.kind != "c"
    return lax.convert_element_type(lax.real(x) if is_to_real else x, op.dtype)


def translate_reduce_precision(op: Op, x: Any) -> Any:
    return lax.reduce_precision(x, op.get_attr("exponent_bits"), op.get_attr("mantissa_bits"))


RULES: dict[str, Rule] = {
    **{name: make_elementwise_rule(name) for name in FUNCTIONS},
    "bitcast_convert": lambda op, x: lax.bitcast_convert_type(x, op.dtype),
    "compare": translate_comparison,
    "convert": translate_dtype_conversion,
    "reduce_precision": translate_reduce_precision,
}
