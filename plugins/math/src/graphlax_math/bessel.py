"""Bessel functions of orders 0 and 1.

J, Y and K use their power series up to `MAX_SERIES_ARGUMENT`, and Hankel's integral above it.
"""

import cmath
import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax_math.arrays import select_elements
from graphlax_math.elementwise import Elementwise, attach_derivative, register_elementwise_kernels
from graphlax_math.special import evaluate_polynomial, make_float32_wrapper

# With these parameters the approximations reach float64 precision.
MAX_SERIES_ARGUMENT = 2
SERIES_TERM_COUNT = 14
NODE_SPACING = 0.25
NODE_COUNT = 26


def compute_digamma_of_successor(k: int) -> float:
    return sum(1 / i for i in range(1, k + 1)) - np.euler_gamma


def sum_power_series(order: int, x: Array, sign: int) -> tuple[Array, Array]:
    """Return the series of J (`sign=-1`) or I (`sign=1`), and its digamma-weighted variant."""
    degrees = range(SERIES_TERM_COUNT)
    terms = [sign**k / (math.factorial(k) * math.factorial(k + order)) for k in degrees]
    weighted = [
        term * (compute_digamma_of_successor(k) + compute_digamma_of_successor(k + order))
        for k, term in enumerate(terms)
    ]
    factor, square = (x / 2) ** order, x * x / 4
    return factor * evaluate_polynomial(square, terms), factor * evaluate_polynomial(
        square, weighted
    )


def compute_hankel_integral(order: int, z: Array) -> Array:
    """Return K(z) exp(z) sqrt(2z / pi), by the trapezoid rule on a Gaussian integrand."""
    squares = (np.arange(NODE_COUNT) * NODE_SPACING) ** 2
    weights = 2 * NODE_SPACING * np.exp(-squares) * squares**order / math.gamma(order + 0.5)
    weights[0] /= 2
    root = lax.sqrt(1 + squares.astype(z.dtype) * (0.5 / z[..., None]))
    return jnp.sum(weights.astype(z.dtype) * (root if order else 1 / root), axis=-1)


def compute_hankel_function(order: int, x: Array) -> Array:
    """Return the Hankel function J + iY, for `x >= MAX_SERIES_ARGUMENT`."""
    phase = lax.complex(lax.cos(x), lax.sin(x)) * cmath.exp(-0.25j * math.pi * (2 * order + 1))
    return lax.sqrt(2 / math.pi / x) * phase * compute_hankel_integral(order, -1j * x)


def split_domain(x: Array) -> tuple[Array, Array, Array]:
    """Return the mask of the series' domain, and for each formula an `x` that keeps it finite."""
    is_small = lax.abs(x) <= MAX_SERIES_ARGUMENT
    return (
        is_small,
        select_elements(is_small, x, 1),
        select_elements(is_small, MAX_SERIES_ARGUMENT, lax.abs(x)),
    )


def compute_bessel_j(order: int, x: Array) -> Array:
    is_small, small, large = split_domain(x)
    series, _ = sum_power_series(order, small, -1)
    return select_elements(
        is_small, series, lax.sign(x) ** order * compute_hankel_function(order, large).real
    )


def compute_bessel_y(order: int, x: Array) -> Array:
    is_small, small, large = split_domain(x)
    j, weighted = sum_power_series(order, small, -1)
    series = (2 * lax.log(small / 2) * j - weighted - 2 * order / small) / math.pi
    return select_elements(
        x <= 0,
        -np.inf,
        select_elements(is_small, series, compute_hankel_function(order, large).imag),
    )


def compute_bessel_k(order: int, x: Array, *, is_scaled: bool = False) -> Array:
    is_small, small, large = split_domain(x)
    i, weighted = sum_power_series(order, small, 1)
    series = (-1) ** order * (weighted / 2 - lax.log(small / 2) * i) + order / small
    integral = lax.sqrt(math.pi / 2 / large) * compute_hankel_integral(order, large)
    if is_scaled:
        series *= lax.exp(small)
    else:
        integral *= lax.exp(-large)
    return select_elements(x <= 0, np.inf, select_elements(is_small, series, integral))


FUNCTIONS: dict[str, Elementwise] = {
    "I0": lambda x: lax.exp(lax.abs(x)) * lax.bessel_i0e(x),
    "I0e": lax.bessel_i0e,
    "I1": lambda x: lax.exp(lax.abs(x)) * lax.bessel_i1e(x),
    "I1e": lax.bessel_i1e,
    "J0": functools.partial(compute_bessel_j, 0),
    "J1": functools.partial(compute_bessel_j, 1),
    "K0": functools.partial(compute_bessel_k, 0),
    "K0e": functools.partial(compute_bessel_k, 0, is_scaled=True),
    "K1": functools.partial(compute_bessel_k, 1),
    "K1e": functools.partial(compute_bessel_k, 1, is_scaled=True),
    "Y0": functools.partial(compute_bessel_y, 0),
    "Y1": functools.partial(compute_bessel_y, 1),
}


def compute_order_one_derivative(order_zero: Array, x: Array, y: Array) -> Array:
    """Return the derivative of I1 or J1, given their value `y` and that of I0 or J0."""
    return select_elements(x == 0, 0.5, order_zero - y / select_elements(x == 0, 1, x))


def evaluate_bessel_function(name: str, x: Array) -> Array:
    """Return the Bessel function `name`, such as "J0", with the derivative in `DERIVATIVES`."""
    return attach_derivative(FUNCTIONS[name], DERIVATIVES[name])(x)


# Recurrences in `x` and the result `y`. Differentiating the approximations yields NaN at extremes.
DERIVATIVES: dict[str, Elementwise] = {
    "I0": lambda x, y: evaluate_bessel_function("I1", x),
    "I0e": lambda x, y: evaluate_bessel_function("I1e", x) - lax.sign(x) * y,
    "I1": lambda x, y: compute_order_one_derivative(evaluate_bessel_function("I0", x), x, y),
    "I1e": lambda x, y: (
        compute_order_one_derivative(evaluate_bessel_function("I0e", x), x, y) - lax.sign(x) * y
    ),
    "J0": lambda x, y: -evaluate_bessel_function("J1", x),
    "J1": lambda x, y: compute_order_one_derivative(evaluate_bessel_function("J0", x), x, y),
    "K0": lambda x, y: -evaluate_bessel_function("K1", x),
    "K0e": lambda x, y: y - evaluate_bessel_function("K1e", x),
    "K1": lambda x, y: -evaluate_bessel_function("K0", x) - y / x,
    "K1e": lambda x, y: y * (1 - 1 / x) - evaluate_bessel_function("K0e", x),
    "Y0": lambda x, y: -evaluate_bessel_function("Y1", x),
    "Y1": lambda x, y: evaluate_bessel_function("Y0", x) - y / x,
}

register_elementwise_kernels(
    {
        f"Bessel{name}": make_float32_wrapper(functools.partial(evaluate_bessel_function, name))
        for name in DERIVATIVES
    }
)
