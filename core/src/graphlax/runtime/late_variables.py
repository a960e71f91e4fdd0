"""Rejects a gradient by a `VariableDict` that was read before tracing found all variables.

Running with such a dict is correct, since the missing variables have their current values. Its
gradient would omit them. Differentiation is detected by a JVP rule on the dict's leaves, so a dict
that has no leaf yet gets an empty array as its `gradient_probe`.
"""

from typing import Any, NoReturn

import jax
import numpy as np

from graphlax.errors import TransformationError
from graphlax.linear_maps import is_inexact
from graphlax.model import Model, Source
from graphlax.runtime.variable_dict import VariableDict


def make_gradient_probe(source: Source, variables: VariableDict) -> np.ndarray | None:
    is_needed = not any(map(is_inexact, variables.values())) and source.may_create_variables
    return np.zeros(0, np.float32) if is_needed else None


def guard_differentiation(variables: VariableDict, model: Model) -> None:
    """Make a derivative by `variables` raise if they lack a trainable variable of `model`."""
    missing = [x.name for x in model.variables if x.trainable and x.name not in variables]
    if not missing or variables.is_read_only:  # A transformation passes a mutable copy.
        return

    def raise_missing_variable_error(*_: Any) -> NoReturn:
        raise TransformationError(
            f"`variables` lacks the trainable variable {missing[0]!r}, which would get no "
            "gradient. Call f.trace(*args) before reading f.variables or, to differentiate by "
            "some variables only, pass them in a plain dict."
        )

    leaves = [x for x in jax.tree.leaves(variables) if hasattr(x, "dtype") and is_inexact(x)]
    if not leaves:
        raise_missing_variable_error()
    guard = jax.custom_jvp(lambda *arrays: arrays)
    guard.defjvp(raise_missing_variable_error)
    guard(*leaves)
