"""Deep copies of models, which share the immutable graphs and arrays but not the resources."""

from collections.abc import Iterable
from typing import Any

import attrs

from graphlax import variable_store
from graphlax.model import Model, Variable
from graphlax.values import Resource


def copy_variables(variables: Iterable[Variable], memo: dict[int, Any]) -> dict[str, Variable]:
    """Return copies by name. A resource is copied once for each `memo` of `copy.deepcopy`."""
    with variable_store.lock:
        return {
            variable.name: attrs.evolve(
                variable,
                resource=memo.setdefault(
                    id(variable.resource), Resource(variable_store.read_value(variable.resource))
                ),
            )
            for variable in variables
        }


def replace_variables(model: Model, variables: dict[str, Variable]) -> Model:
    """Return `model` with each variable replaced by the one of that name in `variables`."""
    return attrs.evolve(model, variables=tuple(variables[x.name] for x in model.variables))
