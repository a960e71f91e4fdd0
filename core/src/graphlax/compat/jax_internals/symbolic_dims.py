"""What a class needs for JAX to accept its instances as symbolic dimensions."""

import sys
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

_JaxDimension: Any = type(jax.export.symbolic_shape("n")[0])
_ABSTRACT_VALUE = jax.core.ShapedArray((), np.dtype(np.int64), weak_type=True)


class SymbolicDimension(_JaxDimension):
    """A base class that inherits only the conversion to an array, by the primitive `dim_as_value`.

    A subclass must override the arithmetic, the comparisons, `max`, `rmax`, `min` and `rmin`.
    """

    __slots__ = ()
    # JAX reads these from a type that it has not registered as a Python scalar.
    dtype, aval = _ABSTRACT_VALUE.dtype, _ABSTRACT_VALUE

    def __init__(self) -> None:
        """Skip the constructor of JAX's class."""


def get_trace_state() -> Any:
    """Return a value that identifies the current trace. A shape rule has another one, or None."""
    try:
        return get_opaque_trace_state()
    except AssertionError:  # In JAX 0.12, no trace is current during a shape rule.
        return None


def is_compared_by_jax() -> bool:
    """Return whether JAX's own code invoked the comparison that is running.

    JAX takes `a == b` to mean that two dimensions are always equal, and otherwise emits code that
    is valid whether or not they are. Other code may assume that they differ.
    """
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals["__name__"].startswith("graphlax.dimensions."):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith(("jax.", "opt_einsum."))
