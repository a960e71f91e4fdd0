"""Gamma, error and zeta functions, and the Dawson, exponential, Fresnel and Spence integrals."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from graphlax_math.arrays import make_scalar, select_elements, widen_low_precision_float
from graphlax_math.elementwise import (
    Elementwise,
    attach_derivative,
    attach_tangent_rules,
    register_elementwise_kernels,
)

# The sampling interval of Dawson's integral. The error is about exp(-(pi / 2 / step)^2).
DAWSON_STEP = 0.25
# Above this argument, the asymptotic series of the exponential integral is accurate to 13 digits.
MAX_EXPINT_SERIES_ARGUMENT = 32


def evaluate_polynomial(x: Array, coefficients: list[float]) -> Array:
    """Evaluate at `x` the polynomial whose `coefficients` start with the constant term."""
    return jnp.polyval(np.array(coefficients[::-1], x.dtype), x)


def make_float32_wrapper(function: Elementwise) -> Elementwise:
    """Return `function` evaluated in at least float32. It is inaccurate in half precision."""
    return lambda x: function(widen_low_precision_float(x)).astype(x.dtype)


def make_broadcasting_wrapper(function: Elementwise) -> Elementwise:
    """Return `function`, which requires equal shapes, with its operands broadcast first."""
    return lambda *operands: function(*jnp.broadcast_arrays(*operands))


compute_digamma = attach_derivative(
    lambda x: select_elements(x == 0, -np.inf, lax.digamma(x)),
    lambda x, _: select_elements(x == 0, np.inf, compute_polygamma(jnp.ones_like(x), x)),
)
# XLA's approximation is not exact at the two roots.
compute_log_gamma = attach_derivative(
    lambda x: select_elements((x == 1) | (x == 2), 0, lax.lgamma(x)),
    lambda x, _: compute_digamma(widen_low_precision_float(x)).astype(x.dtype),
)


def compute_erf(x: Array) -> Array:
    """Return erf(x). Like TensorFlow's kernel, return NaN where float64 `x * x` overflows."""
    if x.dtype != np.float64:
        return lax.erf(x)
    return lax.erf(x) + select_elements(x * x == np.inf, np.nan, jnp.zeros_like(x))


def compute_spence_derivative(x: Array, _: Array) -> Array:
    return select_elements(x == 1, -1, lax.log(x) / select_elements(x == 1, 1, 1 - x))


def compute_dawson(x: Array) -> Array:
    """Return Dawson's integral of `x`.

    This uses the Taylor series near 0, and else Rybicki's sum of Gaussians at odd samples near `x`.
    """
    is_small = lax.abs(x) < 0.5
    terms = [(-2) ** k / math.prod(range(1, 2 * k + 2, 2)) for k in range(14)]
    small = select_elements(is_small, x, 0)
    series = small * evaluate_polynomial(small * small, terms)

    is_asymptotic = lax.abs(x) > 1e9
    large = select_elements(is_asymptotic, 0, x)[..., None]
    nearest_even = 2 * jnp.round(large / (2 * DAWSON_STEP))
    odd = np.arange(-27, 28, 2).astype(x.dtype)
    distance = (large - nearest_even * DAWSON_STEP) - odd * DAWSON_STEP
    total = jnp.sum(lax.exp(-distance * distance) / (nearest_even + odd), axis=-1)
    tail = 0.5 / select_elements(is_asymptotic, x, 1)
    return select_elements(
        is_small, series, select_elements(is_asymptotic, tail, total / math.sqrt(math.pi))
    )


def compute_exponential_integral(x: Array) -> Array:
    """Return Ei(x), by the power series or the asymptotic series.

    Both are scaled so that their terms are representable in float32.
    """
    is_small = x <= MAX_EXPINT_SERIES_ARGUMENT
    small, large = (
        select_elements(is_small, x, 1),
        select_elements(is_small, MAX_EXPINT_SERIES_ARGUMENT, x),
    )
    power_terms = [
        0,
        *(MAX_EXPINT_SERIES_ARGUMENT**k / (k * math.factorial(k)) for k in range(1, 96)),
    ]
    asymptotic_terms = [
        math.factorial(k) / MAX_EXPINT_SERIES_ARGUMENT**k for k in range(MAX_EXPINT_SERIES_ARGUMENT)
    ]
    series = (
        np.euler_gamma
        + lax.log(small)
        + evaluate_polynomial(small / MAX_EXPINT_SERIES_ARGUMENT, power_terms)
    )
    tail = (
        lax.exp(large)
        / large
        * evaluate_polynomial(MAX_EXPINT_SERIES_ARGUMENT / large, asymptotic_terms)
    )
    return select_elements(is_small, series, tail)


def compute_spence(x: Array) -> Array:
    """Return the dilogarithm of `1 - x`, reduced to [0, 1/2] by inversion and reflection."""
    y = select_elements(x > 1, 1 / x, x)
    is_low = y < 0.5
    low = select_elements(is_low, y, 0.5)
    series = evaluate_polynomial(
        select_elements(is_low, y, 1 - y), [0, *(1 / k**2 for k in range(1, 48))]
    )
    reflected = math.pi**2 / 6 - select_elements(x == 0, 0, lax.log(low) * lax.log1p(-low)) - series
    value = select_elements(is_low, reflected, series)
    return select_elements(x > 1, -0.5 * lax.log(x) ** 2 - value, value)


def is_gamma_cdf_zero(a: Array, x: Array) -> Array:
    """Return whether the gamma distribution of shape `a` has no probability mass below `x`."""
    return (x == 0) | ((a == np.inf) & (x > 0))


def compute_igamma(a: Array, x: Array) -> Array:
    return select_elements(
        is_gamma_cdf_zero(a, x), 0, select_elements(a > 0, lax.igamma(a, x), np.nan)
    )


def compute_igammac(a: Array, x: Array) -> Array:
    value = select_elements(
        x == np.inf, 0, select_elements(is_gamma_cdf_zero(a, x), 1, lax.igammac(a, x))
    )
    return select_elements(a > 0, value, np.nan)


def compute_igamma_grad_a(a: Array, x: Array) -> Array:
    return select_elements(
        is_gamma_cdf_zero(a, x) | ((x == np.inf) & (a > 0)), 0, lax.igamma_grad_a(a, x)
    )


def compute_hurwitz_zeta(x: Array, q: Array) -> Array:
    value = select_elements(x == np.inf, lax.pow(lax.max(q, make_scalar(0, q)), -x), lax.zeta(x, q))
    return select_elements(x < 1, np.nan, select_elements((x > 1) & (q == np.inf), 0, value))


compute_zeta: Elementwise = attach_tangent_rules(
    compute_hurwitz_zeta, None, lambda dq, _, x, q: dq * (-x * compute_zeta(x + 1, q))
)


def compute_polygamma(order: Array, x: Array) -> Array:
    is_zero = (x == np.inf) & (order > 0) & (order == lax.floor(order))
    value = select_elements(is_zero, 0, lax.polygamma(lax.stop_gradient(order), x))
    value = select_elements(
        order == np.inf, select_elements(x <= 1, np.inf, jnp.full_like(x, np.nan)), value
    )
    return select_elements(
        (order == 0) & (x == 0), np.nan, value
    )  # Although Digamma returns -inf there.


def compute_betainc(a: Array, b: Array, x: Array) -> Array:
    """Return the regularized incomplete beta function.

    If `a` or `b` is 0, all the mass is at one endpoint, and TensorFlow counts it only if that is 0.
    """
    value = lax.betainc(lax.stop_gradient(a), lax.stop_gradient(b), x)
    return select_elements(
        ((a == 0) | (b == 0)) & (value == value), (a == 0).astype(x.dtype), value
    )


register_elementwise_kernels(
    {
        "Betainc": make_broadcasting_wrapper(compute_betainc),
        "Dawsn": compute_dawson,
        "Digamma": make_float32_wrapper(compute_digamma),
        "Erf": compute_erf,
        "Erfc": lax.erfc,
        "Erfinv": lax.erf_inv,
        "Expint": attach_derivative(compute_exponential_integral, lambda x, _: lax.exp(x) / x),
        "FresnelCos": lambda x: special.fresnel(x)[1],
        "FresnelSin": lambda x: special.fresnel(x)[0],
        "Igamma": make_broadcasting_wrapper(compute_igamma),
        "IgammaGradA": make_broadcasting_wrapper(compute_igamma_grad_a),
        "Igammac": make_broadcasting_wrapper(compute_igammac),
        "Lgamma": compute_log_gamma,
        "Ndtri": attach_derivative(
            special.ndtri, lambda _, y: math.sqrt(2 * math.pi) * lax.exp(y * y / 2)
        ),
        "Polygamma": make_broadcasting_wrapper(compute_polygamma),
        "Spence": attach_derivative(compute_spence, compute_spence_derivative),
        "Zeta": make_broadcasting_wrapper(compute_zeta),
    }
)
