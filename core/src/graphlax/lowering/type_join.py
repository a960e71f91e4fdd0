"""Joins the abstract types of values where control flow merges."""

import itertools
from typing import Any

import jax

from graphlax.dimensions.dimension import iterate_dimensions
from graphlax.ir.builder import Builder
from graphlax.ir.values import Var, collapse_broadcast, make_constant
from graphlax.lowering import bounded_joins
from graphlax.lowering.state_threading import PackedState
from graphlax.values import UNDEFINED, widen


def get_abstract_type(value: Any) -> tuple[Any, ...]:
    """Return a key that is equal for values that fit the same `lax` carry or branch result."""
    if isinstance(value, Var):
        return value.shape, value.dtype
    leaves, structure = jax.tree.flatten(value)
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)


def unify_input_dimensions(a: Any, b: Any) -> None:
    """Add a guard that equates two input dimensions of `a` and `b`, if they are equal now."""
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=False):
        for sizes in zip(x.shape, y.shape, strict=False):
            for dimension in iterate_dimensions(sizes):
                dimension.scope.assume_equal_if_likely(*sizes)


def describe_type(value: Any) -> str:
    if isinstance(value, Var):
        return value.type
    types = ", ".join(leaf.type for leaf in jax.tree.leaves(value))
    return f"{type(value).__name__}({types})"


def widen_state(builder: Builder, state: PackedState, other_state: PackedState) -> PackedState:
    """Return `state`, widened to a type that can also represent `other_state` if one exists."""
    values = zip(state.values, other_state.values, strict=True)
    # Either state may contain resources that the other lacks.
    contents = itertools.zip_longest(state.contents, other_state.contents, fillvalue=UNDEFINED)
    return PackedState(
        [_widen_value(builder, *pair) for pair in values],
        [_widen_value(builder, *pair) for pair in contents],
    )


def _widen_value(builder: Builder, value: Any, other: Any) -> Any:
    if bounded_joins.is_bounded(other) and bounded_joins.find_varying_axes(value, other):
        return bounded_joins.widen_array(builder, value, other)
    if (
        isinstance(value, Var)
        or other == UNDEFINED
        or get_abstract_type(value) == get_abstract_type(other)
    ):
        return value
    abstract_other = jax.tree.map(
        lambda x: x.to_abstract_value() if x.value is None else x.value, other
    )

    def widen_value_to_common_type(value: Any) -> Any:
        return jax.tree.map(_convert_constant_to_broadcast, widen(value, abstract_other))

    return builder.emit_call(widen_value_to_common_type, value)


def _convert_constant_to_broadcast(leaf: Any) -> Any:
    """Return a constant `leaf` as a broadcast, so that JAX does not materialize repeats."""
    if isinstance(leaf, jax.core.Tracer):
        return leaf
    value = make_constant(leaf).value
    assert value is not None
    return jax.numpy.broadcast_to(collapse_broadcast(value), leaf.shape)


def find_first_mismatch(a: PackedState, b: PackedState) -> tuple[int | None, Any, Any] | None:
    """Return the index and the values of the first pair whose abstract types differ.

    The index is None for the content of a resource.
    """
    for index, (x, y) in enumerate(zip(a.values, b.values, strict=True)):
        if get_abstract_type(x) != get_abstract_type(y):
            return index, x, y
    for x, y in zip(a.contents, b.contents, strict=False):
        if get_abstract_type(x) != get_abstract_type(y):
            return None, x, y
    return None
