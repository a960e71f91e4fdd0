"""Reciprocals and square roots, whose derivatives have a pole at zero.

TensorFlow propagates a zero gradient as zero even at the pole, so the gradient of a masked result
stays finite.
"""

import functools
from collections.abc import Sequence

import jax
from jax import Array, lax

from graphlax import linear_map
from graphlax_math.arrays import conjugate_complex_array, make_scalar, select_elements
from graphlax_math.elementwise import (
    Elementwise,
    attach_tangent_rules,
    register_elementwise_kernels,
)


def compute_reciprocal(x: Array) -> Array:
    return lax.div(make_scalar(1, x), x)


# Per op: the function, and its input gradient given the result `y` and its gradient `dy`.
FUNCTIONS: dict[str, tuple[Elementwise, Elementwise]] = {
    "Reciprocal": (compute_reciprocal, lambda y, dy: -dy * conjugate_complex_array(y * y)),
    "Rsqrt": (
        lax.rsqrt,
        lambda y, dy: dy * conjugate_complex_array(y) * conjugate_complex_array(y * y) * -0.5,
    ),
    "Sqrt": (lax.sqrt, lambda y, dy: dy * 0.5 / conjugate_complex_array(y)),
}
FUNCTIONS["Inv"] = FUNCTIONS["Reciprocal"]


def compute_input_gradient(gradient: Elementwise, y: Array, dy: Array) -> Array:
    """Return `gradient(y, dy)`, with NaN replaced by 0 where `dy` is 0."""
    dx = gradient(y, dy)
    return select_elements((dy == 0) & (dx != dx), 0, dx)


def compute_tangent(gradient: Elementwise, dx: Array, y: Array, _: Array) -> Array:
    """Return the tangent of `y`, as a linear map of `dx` that is its own transpose.

    JAX cannot derive the transpose, because the map selects on the values of `dx`.
    """

    def scale_tangent(results: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        return [compute_input_gradient(gradient, results[0], tangents[0])]

    return linear_map(
        scale_tangent, scale_tangent, [y], [dx], (jax.ShapeDtypeStruct(y.shape, y.dtype),)
    )[0]


for op, (function, gradient) in FUNCTIONS.items():
    register_elementwise_kernels(
        {
            op: attach_tangent_rules(function, functools.partial(compute_tangent, gradient)),
            f"{op}Grad": functools.partial(compute_input_gradient, gradient),
        }
    )
