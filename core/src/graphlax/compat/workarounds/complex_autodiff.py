"""`real`, `imag` and `abs` of complex128 values, with derivatives that keep 64-bit precision.

JAX transposes these ops under the caller's `jax_enable_x64`, so the zero that it creates for the
other component may have 32 bits.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.ir.ops import Apply
from graphlax.linear_maps import get_abstract_types, linear_map


def needs_x64_transpose(op: Apply) -> bool:
    return op.name in _OPS and op.operands[0].dtype == np.complex128


def bind_complex_op(op: Apply, x: Any) -> Any:
    return _OPS[op.name](x)


def _attach_derivative(function: Any, derivative: Any) -> Any:
    """Give the complex-to-real `function` the tangent `real(derivative(x) * dx)`."""

    def compute_tangent(factor: Any, tangents: Any) -> list[Any]:
        return [lax.real(factor[0] * tangents[0])]

    def compute_cotangent(factor: Any, cotangents: Any) -> list[Any]:
        return [factor[0] * cotangents[0]]

    def compute_jvp(primals: Any, tangents: Any) -> Any:
        with jax.enable_x64(True):
            result = wrapped(*primals)
            factor = jnp.broadcast_to(derivative(*primals), result.shape)
            return result, linear_map(
                compute_tangent, compute_cotangent, [factor], tangents, get_abstract_types([result])
            )[0]

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(compute_jvp)
    return wrapped


_OPS: dict[str, Any] = {
    "real": _attach_derivative(lax.real, lambda x: np.complex128(1)),
    "imag": _attach_derivative(lax.imag, lambda x: np.complex128(-1j)),
    "abs": _attach_derivative(
        lax.abs, lambda x: lax.conj(x) / jnp.where(x == 0, 1, _OPS["abs"](x))
    ),
}
