"""Compile-time validation of a node's shapes and attributes."""

import jax
from jax import lax

from graphlax import InvalidArgumentError
from graphlax_nn.arrays import are_static


def check_argument(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidArgumentError(message)


def require_shape(x: jax.Array, shape: tuple[int, ...], name: str) -> jax.Array:
    """Return `x`, with the dimensions of `shape` in place of symbolic ones that a guard equates."""
    check_argument(x.shape == shape, f"{name} must have shape {list(shape)}, got {list(x.shape)}")
    if all(a is b or are_static((a, b)) for a, b in zip(x.shape, shape, strict=True)):
        return x
    return lax.slice(x, [0] * x.ndim, shape)
