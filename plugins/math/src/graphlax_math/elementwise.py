"""Broadcasting, registration and derivative rules for elementwise kernels."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from graphlax import XlaOpKernelContext
from graphlax_math.arrays import is_float
from graphlax_math.registry import family

Elementwise = Callable[..., Array]


def align_ranks(*operands: Array) -> list[Array]:
    """Broadcast `operands` to one rank. `lax` broadcasts scalars and size-1 dimensions itself."""
    rank = len(lax.broadcast_shapes(*(x.shape for x in operands)))
    return [lax.broadcast_to_rank(x, rank) if x.ndim else x for x in operands]


def attach_tangent_rules(function: Elementwise, *rules: Elementwise | None) -> Elementwise:
    """Return `function` with TensorFlow's derivative, for use where JAX's differs.

    `rules[i]` maps `(tangent of operand i, result, *operands)` to one term of the result's tangent.
    None means a zero derivative. Operands that are not real floats bypass the rules.
    """
    differentiable = jax.custom_jvp(function)

    def compute_jvp(operands: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        result = differentiable(*operands)
        terms = [
            jnp.broadcast_to(rule(tangent, result, *operands), result.shape)
            for rule, tangent in zip(rules, tangents, strict=True)
            if rule and not isinstance(tangent, SymbolicZero)
        ]
        return result, functools.reduce(lax.add, terms) if terms else jnp.zeros_like(result)

    differentiable.defjvp(compute_jvp, symbolic_zeros=True)
    return lambda *operands: (differentiable if is_float(operands[0]) else function)(*operands)


def attach_derivative(function: Elementwise, derivative: Elementwise) -> Elementwise:
    """Return the unary `function` with the derivative `derivative(x, result)`."""
    return attach_tangent_rules(function, lambda dx, y, x: dx * derivative(x, y))


def register_elementwise_kernels(table: Mapping[str, Elementwise]) -> None:
    """Register each op of `table`. Its function receives the inputs in order, ranks aligned."""

    @family.kernel(*table)
    def lower_elementwise_op(ctx: XlaOpKernelContext) -> Array:
        return table[ctx.op](*align_ranks(*ctx.inputs()))
