"""Constraints on a list that are run-time values: its element shape and its maximum length.

Each is an int32 array that stores its value plus 1. So 0 means "unconstrained", and the zero rows
that pad a list of lists constrain nothing.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphlax.context import XlaOpKernelContext
from graphlax.errors import InvalidArgumentError
from graphlax.graph import PartialShape
from graphlax.tensor_array import shapes


def encode_constraint(value: Any) -> jax.Array:
    """Encode `value`, which is a size or a vector of sizes with -1 for "unconstrained"."""
    return jnp.asarray(value, np.int32) + 1


def encode_runtime_shape(ctx: XlaOpKernelContext, shape_tensor: Any) -> jax.Array | None:
    """Check and encode `shape_tensor`. Return None if it is a constant or means "any rank"."""
    if ctx.try_constant(shape_tensor) is not None:
        return None
    if shape_tensor.ndim > 1:
        actual = f"a tensor of shape {list(shape_tensor.shape)}"
        raise InvalidArgumentError(shapes.INVALID_SHAPE_MESSAGE.format(actual))
    is_valid = shape_tensor >= -1 if shape_tensor.ndim else shape_tensor == -1
    ctx.check(is_valid, shapes.INVALID_SHAPE_MESSAGE, shape_tensor)
    return encode_constraint(shape_tensor) if shape_tensor.ndim else None


def is_shape_compatible(encoded: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Return whether `shape` satisfies the constraint `encoded`, which has the same rank."""
    return ((encoded == 0) | (encoded == encode_constraint(shape))).all()


def check_shape(ctx: XlaOpKernelContext, encoded: jax.Array, shape: tuple[int, ...]) -> None:
    """Check at run time that `shape` satisfies the constraint `encoded`."""
    shapes.merge_shapes((None,) * len(encoded), shape)
    message = "incompatible element shapes: element_shape={} must match the actual shape {}"
    ctx.check(
        is_shape_compatible(encoded, shape), message, encoded - 1, jnp.asarray(shape, np.int32)
    )


def resolve_shape(ctx: XlaOpKernelContext, encoded: jax.Array) -> PartialShape:
    """Return the constraint `encoded` as a static shape. This is a graph break."""
    return shapes.decode_shape(ctx.constant(encoded) - 1)
