"""Exchanges variable values with the caller, who never shares a buffer with the model.

A shared buffer would be deleted when the caller donates it to a jitted function.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import jax

from graphlax import variable_store
from graphlax.compat.jax_internals import tracing
from graphlax.errors import InvalidArgumentError, TransformationError, suggest_name
from graphlax.importers import arguments
from graphlax.model import Source, Variable
from graphlax.op_defs import Opaque
from graphlax.runtime import late_variables
from graphlax.runtime.device_arrays import copy_to_device
from graphlax.runtime.variable_dict import VariableDict
from graphlax.tables.construction import Table
from graphlax.values import Resource, is_tensor

# The caller's copy of each stored value, keyed by that value's id until it is collected.
_copies: dict[int, jax.Array] = {}


def read_resources(resources: Sequence[Resource]) -> list[Any]:
    """Return the stored values, and record it if they become constants of a caller's trace."""
    if resources and tracing.is_staging():
        return variable_store.capture_values(resources)
    return variable_store.read_values(resources)


def make_snapshot(source: Source, variables: Sequence[Variable]) -> VariableDict:
    """Return copies of the values of those `variables` that are numeric and initialized."""
    variables = [x for x in variables if not isinstance(x.spec.dtype, Opaque)]
    pairs = zip(variables, read_resources([x.resource for x in variables]), strict=True)
    snapshot = VariableDict(
        {x.name: _get_cached_copy(value) for x, value in pairs if is_tensor(value)}
    )
    snapshot.gradient_probe = late_variables.make_gradient_probe(source, snapshot)
    snapshot.is_read_only = True
    return snapshot


def _get_cached_copy(value: jax.Array) -> jax.Array:
    copy = _copies.get(id(value))
    if copy is None:
        weakref.finalize(value, _copies.pop, id(value), None)
    if copy is None or copy.is_deleted():
        copy = _copies[id(value)] = copy_to_device(value)
    return copy


def convert_variable_values(source: Source, values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the caller's `values` to arrays of the variables' dtypes.

    Shapes are not checked, since under `shard_map` a value may be one shard of its variable.
    """
    if not isinstance(values, Mapping):
        raise InvalidArgumentError(f"variables must be a dict, got {type(values).__name__}")
    variables = _index_variables_by_name(source)
    if unknown := values.keys() - variables.keys():
        name = str(min(unknown, key=str))
        raise InvalidArgumentError(
            f"variables has the unknown key {name!r}{suggest_name(name, variables)}; "
            f"the variables of {source.name} are {list(variables)}"
        )
    return {name: _convert_value(value, variables[name]) for name, value in values.items()}


def _index_variables_by_name(source: Source) -> dict[str, Variable]:
    return {variable.name: variable for variable in source.variables}


def _convert_value(value: Any, variable: Variable) -> Any:
    spec = variable.spec
    if variable.is_table:
        if not isinstance(value, Table) or value.spec != variable.resource.value.spec:
            raise InvalidArgumentError(
                f"variables[{spec.name!r}] must be a table that `apply` returned for that key, got "
                f"{type(value).__name__}"
            )
        return value
    if isinstance(value, jax.Array):
        if value.dtype == spec.dtype:
            return value
        if (
            spec.dtype in arguments.NARROWED_DTYPES
            and value.dtype == arguments.NARROWED_DTYPES[spec.dtype]
        ):
            raise TransformationError(
                f"variable {spec.name!r} must have dtype {spec.dtype}, but JAX has narrowed it to "
                f"{value.dtype}. Pass it under `with jax.enable_x64(True):`"
            )
    return arguments.conform_to_spec(value, attrs.evolve(spec, shape=None))


def assign_variable_values(source: Source, values: Mapping[str, Any]) -> None:
    """Set the variables that `values` names, either all of them or none."""
    values, variables = convert_variable_values(source, values), _index_variables_by_name(source)
    for name, value in values.items():
        _check_assigned_value(value, variables[name])
    resources = [variables[name].resource for name in values]
    with variable_store.lock:
        old_values = variable_store.read_values(resources)
        new_values = [
            _copy_assigned_value(old, value)
            for old, value in zip(old_values, values.values(), strict=True)
        ]
        variable_store.compare_and_set(resources, old_values, new_values)


def _copy_assigned_value(old: Any, value: Any) -> Any:
    if isinstance(value, Table):  # It is immutable.
        return value
    return old if _copies.get(id(old)) is value else copy_to_device(value)


def _check_assigned_value(value: Any, variable: Variable) -> None:
    if variable.is_table:
        return
    if isinstance(value, jax.core.Tracer):
        raise TransformationError(
            f"variable {variable.name!r} must be assigned a concrete array, got a tracer of type "
            f"{value.aval}. Pass it to `apply` instead."
        )
    spec, current = variable.spec, variable.resource.value
    # A graph can itself change a variable's shape, with `validate_shape=False`.
    has_declared_shape = not is_tensor(current) or spec.is_compatible_shape(current.shape)
    if has_declared_shape and not spec.is_compatible_shape(value.shape):
        raise InvalidArgumentError(
            f"variable {spec.name!r} must have type {spec.type}, got shape {list(value.shape)}"
        )
