"""Protects gradients from ops that a pass executes speculatively."""

from collections.abc import Iterable

import jax.numpy as jnp
from jax import lax

from graphlax.extend import Builder, ValueMap, Var


def mask_gradients(builder: Builder, variables: Iterable[Var], is_needed: Var) -> ValueMap:
    """Map `variables` to copies that propagate gradients only if `is_needed` is true.

    Speculatively executed code reads the copies, because it may turn a zero cotangent into NaN.
    """
    return ValueMap(
        (
            var,
            builder.emit_call(
                lax.select, is_needed, var, builder.emit_call(lax.stop_gradient, var)
            ),
        )
        for var in variables
        if var.value is None and jnp.issubdtype(var.dtype, jnp.inexact)
    )
