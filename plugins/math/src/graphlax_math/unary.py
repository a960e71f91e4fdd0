"""Elementary unary functions and their gradient ops."""

import numpy as np
from jax import Array, lax

from graphlax_math.arrays import conjugate_complex_array, is_float, make_scalar, select_elements
from graphlax_math.elementwise import (
    attach_derivative,
    attach_tangent_rules,
    register_elementwise_kernels,
)

# JAX's derivative at 0 is 1.
compute_abs = attach_tangent_rules(lax.abs, lambda dx, _, x: dx * lax.sign(x))


def round_half_to_even(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN) if is_float(x) else x


def compute_sign(x: Array) -> Array:
    """Return the sign of `x`. As in TensorFlow, the sign of -0 is +0."""
    return select_elements(x == 0, 0, lax.sign(x)) if is_float(x) else lax.sign(x)


def compute_angle(z: Array) -> Array:
    return lax.atan2(lax.imag(z), lax.real(z))


# JAX's derivatives of Acosh and Asinh overflow for a large `x`, and that of Expm1 cancels.
register_elementwise_kernels(
    {
        "Abs": compute_abs,
        "Acos": lax.acos,
        "Acosh": attach_derivative(lax.acosh, lambda _, y: 1 / lax.sinh(y)),
        "Angle": compute_angle,
        "Asin": lax.asin,
        "Asinh": attach_derivative(lax.asinh, lambda _, y: 1 / lax.cosh(y)),
        "Atan": lax.atan,
        "Atanh": lax.atanh,
        "Ceil": lax.ceil,
        "ComplexAbs": lax.abs,
        "Conj": conjugate_complex_array,
        "Cos": lax.cos,
        "Cosh": lax.cosh,
        "Exp": lax.exp,
        "Expm1": attach_derivative(lax.expm1, lambda x, _: lax.exp(x)),
        "Floor": lax.floor,
        "Imag": lax.imag,
        "IsFinite": lax.is_finite,
        "IsInf": lambda x: lax.eq(lax.abs(x), make_scalar(np.inf, x)),
        "IsNan": lambda x: lax.ne(x, x),
        "Log": lax.log,
        "Log1p": lax.log1p,
        "Neg": lax.neg,
        "Real": lax.real,
        "Rint": round_half_to_even,
        "Round": round_half_to_even,
        "Sigmoid": lax.logistic,
        "Sign": compute_sign,
        "Sin": lax.sin,
        "Sinh": lax.sinh,
        "Square": lambda x: lax.mul(x, x),
        "Tan": lax.tan,
        "Tanh": lax.tanh,
    }
)

# `y` is the result of the forward op. For Sigmoid and Tanh, the graph has conjugated it already.
register_elementwise_kernels(
    {
        "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
        "TanhGrad": lambda y, dy: dy * (1 - y * y),
    }
)
