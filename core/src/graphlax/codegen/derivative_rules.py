"""TensorFlow's derivatives, for the primitives whose JAX rules overflow or drop a NaN."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from graphlax.compat.workarounds.barriers import hide_producer
from graphlax.ir.ops import Apply
from graphlax.linear_maps import is_zero


def has_derivative_rule(op: Apply) -> bool:
    if op.name not in _RULES or op.instruction.is_relaxed or op.operands[-1].value is not None:
        return False
    return bool(jnp.issubdtype(op.output.dtype, jnp.floating))


def bind_op_with_derivative_rule(
    op: Apply, bind: Callable[..., Sequence[Any]], operands: Sequence[Any]
) -> Any:
    """Return `bind(operands)[0]`, with the derivative of `op` from `_RULES`."""
    function = jax.custom_jvp(lambda *arrays: bind(arrays)[0])

    @functools.partial(function.defjvp, symbolic_zeros=True)
    def compute_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        with jax.enable_x64(True):
            [output] = bind(primals)
            return output, _RULES[op.name](op, output, *primals, *tangents)

    return function(*operands)


def _differentiate_quotient(op: Apply, quotient: Any, x: Any, y: Any, dx: Any, dy: Any) -> Any:
    """Return the tangent of `x / y`. JAX's factor `y ** -2` overflows long before it does."""
    terms = [] if is_zero(dx) else [dx / y]
    if not is_zero(dy):  # XLA would merge the two divisions into one by `y * y`.
        terms.append(dy * (-hide_producer(quotient) / y))
    return jnp.broadcast_to(sum(terms[1:], terms[0]), quotient.shape)


def _differentiate_extremum(op: Apply, extremum: Any, x: Any, dx: Any) -> Any:
    """Return the mean of `dx` over the tied extrema. A NaN in `x` makes the weights 0 / 0."""
    axes = op.params["axes"]
    is_extremum = hide_producer((x == jnp.expand_dims(extremum, axes)).astype(x.dtype))
    return (dx * (is_extremum / is_extremum.sum(axes, keepdims=True))).sum(axes)


_RULES: dict[str, Callable[..., Any]] = {
    "div": _differentiate_quotient,
    "reduce_max": _differentiate_extremum,
    "reduce_min": _differentiate_extremum,
}
