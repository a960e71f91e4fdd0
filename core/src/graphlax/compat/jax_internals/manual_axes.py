"""Reads and overwrites the mesh axes that a value's type varies over inside `shard_map`."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def get_varying_axes(value: Any) -> frozenset[Any]:
    return frozenset(jax.typeof(value).manual_axis_type.varying)


def set_varying_axes(value: Any, axes: frozenset[Any]) -> Any:
    """Return `value` with a type that varies over `axes`. No data moves between devices."""
    return _retype.bind(value, axes=axes)


def _infer_output_type(aval: Any, *, axes: frozenset[Any]) -> Any:
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())
    varying = aval.manual_axis_type.update(varying=axes)
    return aval.update(sharding=sharding, manual_axis_type=varying)


def _compute_transpose(cotangent: Any, operand: Any, *, axes: frozenset[Any]) -> list[Any]:
    return [set_varying_axes(cotangent, operand.aval.manual_axis_type.varying)]


_retype = Primitive("retype")
_retype.def_impl(lambda value, *, axes: value)
_retype.def_abstract_eval(_infer_output_type)
ad.deflinear2(_retype, _compute_transpose)
batching.defvectorized(_retype)
mlir.register_lowering(_retype, lambda context, value, *, axes: [value])
