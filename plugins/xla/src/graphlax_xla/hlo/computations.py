"""The scalar functions that reductions, scatters and sorts take as parameters.

`lax` has fast, differentiable forms of these operations only for common functions. So a function
is traced, and matched by its primitives.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr

Computation = Callable[..., Sequence[Any]]

MONOIDS = {
    "add": lax.add,
    "mul": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
}


def trace_computation(computation: Computation, dtypes: Sequence[Any]) -> Any:
    return jax.make_jaxpr(computation)(*(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes))


def select_update(_: Any, update: Any) -> Any:
    return update


def match_computation(computation: Computation, dtype: Any) -> Callable[[Any, Any], Any] | None:
    """Return the member of `MONOIDS`, or `select_update`, that equals `computation`, or None."""
    return _match_jaxpr(trace_computation(computation, [dtype, dtype]).jaxpr)


def _match_jaxpr(jaxpr: Jaxpr) -> Callable[[Any, Any], Any] | None:
    if jaxpr.outvars == jaxpr.invars[1:]:
        return select_update
    if len(jaxpr.eqns) != 1:
        return None
    (equation,) = jaxpr.eqns
    if (list(equation.invars), list(equation.outvars)) != (jaxpr.invars, jaxpr.outvars):
        return None
    callee = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}.get(equation.primitive.name)
    if callee:
        return _match_jaxpr(equation.params[callee].jaxpr)
    return MONOIDS.get(equation.primitive.name)
