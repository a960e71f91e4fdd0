"""Dynamic slices and updates of a large array, whose derivatives access only the slice.

With JAX's own rules, each iteration of a backward pass would traverse the whole array.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from graphlax.compat.workarounds.ordered_read import read_in_order
from graphlax.ir.dynamic_slices import read_slice, write_slice
from graphlax.ir.indexed_access import MAX_SMALL_ARRAY_SIZE
from graphlax.ir.ops import Apply
from graphlax.ir.values import Shape
from graphlax.linear_maps import (
    get_abstract_types,
    instantiate_zeros,
    is_inexact,
    linear_map,
)


def is_slice_of_large_array(op: Apply) -> bool:
    if op.name not in ("dynamic_slice", "dynamic_update_slice"):
        return False
    return is_inexact(op.output) and op.operands[0].size > MAX_SMALL_ARRAY_SIZE


def bind_slice(op: Apply, operands: Sequence[Any]) -> Any:
    if op.name == "dynamic_slice":
        return _read_slice(op.output.shape, operands[0], list(operands[1:]))
    return _write_slice(*operands[:2], list(operands[2:]))


def _read_plain_slice(shape: Shape, array: Any, starts: Sequence[Any]) -> Any:
    return read_slice(array, starts, shape)


def _gather_slice(shape: Shape, array: Any, starts: Any) -> Any:
    axes = tuple(range(len(shape)))
    dimension_numbers = lax.GatherDimensionNumbers(axes, (), axes)
    return lax.gather(array, starts, dimension_numbers, shape, unique_indices=True, mode="clip")


_read_slice = jax.custom_jvp(_read_plain_slice, nondiff_argnums=[0])
_write_slice = jax.custom_jvp(write_slice)


@_read_slice.defjvp
def _differentiate_slice_read(shape: Shape, primals: Any, tangents: Any) -> Any:
    """Gather the tangent: XLA accumulates a gather's transpose in place, but not a slice's."""
    with jax.enable_x64(True):
        tangent = _gather_slice(shape, tangents[0], jnp.stack(primals[1]))
        return _read_slice(shape, *primals), tangent


@functools.partial(_write_slice.defjvp, symbolic_zeros=True)
def _differentiate_slice_write(primals: Any, tangents: Any) -> Any:
    array, update = types = get_abstract_types(primals[:2])

    def compute_tangent(starts: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        array_tangent, update_tangent = instantiate_zeros(tangents, types)
        return [write_slice(array_tangent, update_tangent, starts)]

    def compute_cotangents(starts: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        gather = functools.partial(_gather_slice, update.shape)
        cotangent, read = read_in_order(gather, cotangents[0], jnp.stack(starts))
        return [write_slice(cotangent, jnp.zeros_like(read), starts), read]

    with jax.enable_x64(True):
        [tangent] = linear_map(
            compute_tangent, compute_cotangents, primals[2], tangents[:2], (array,)
        )
        return _write_slice(*primals), tangent
