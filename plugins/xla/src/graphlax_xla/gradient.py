"""SymbolicGradient: the gradient of a function attribute, derived by JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphlax import InvalidArgumentError, UnsupportedOpError, XlaOpKernelContext
from graphlax_xla.registry import family


@family.kernel("SymbolicGradient")
def lower_symbolic_gradient(ctx: XlaOpKernelContext) -> list[jax.Array]:
    """Lower SymbolicGradient. `input` is the arguments of `f`, then one cotangent per result."""
    function, inputs = ctx.attr("f"), ctx.inputs("input")
    argument_count = len(function.arguments)
    if len(inputs) != argument_count + len(function.results):
        raise InvalidArgumentError(
            f"input must contain the {argument_count} arguments of f and "
            f"{len(function.results)} cotangents, got {len(inputs)} tensors"
        )
    if not all(isinstance(value, jax.Array) for value in inputs):
        raise UnsupportedOpError(
            f"input must contain only tensors, got types {[type(x).__name__ for x in inputs]}"
        )
    arguments = inputs[:argument_count]
    _, pullback = jax.vjp(ctx.pure_function(function), *arguments)
    gradients = pullback([_convert_cotangent(cotangent) for cotangent in inputs[argument_count:]])
    return [
        gradient.conj() if _has_inexact_dtype(argument) else jnp.zeros_like(argument)
        for argument, gradient in zip(arguments, gradients, strict=True)
    ]


def _convert_cotangent(cotangent: jax.Array) -> Any:
    """Convert `cotangent` to JAX's convention: conjugated, or float0 for a discrete dtype."""
    if _has_inexact_dtype(cotangent):
        return cotangent.conj()
    return np.zeros(cotangent.shape, jax.dtypes.float0)


def _has_inexact_dtype(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)
