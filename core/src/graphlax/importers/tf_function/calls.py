"""The arguments of a call of a function that declares no signature."""

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from graphlax.errors import UnsupportedOpError
from graphlax.host_values import convert_to_string_array, is_string_array
from graphlax.importers.arguments import convert_value_to_array, is_abstract_array
from graphlax.importers.dict_order import flatten_in_order
from graphlax.importers.nests import RaggedTensor, SparseTensor
from graphlax.importers.signatures import Signature, get_positional_names, make_dense_shape_spec
from graphlax.importers.tf_function.nests import (
    convert_nest_to_pytree,
    is_composite,
    make_spec,
    restore_composites,
)
from graphlax.model import TensorSpec
from graphlax.op_defs import DType, Opaque

# The shape of each array of a call.
Shapes = tuple[tuple[int | None, ...], ...]

_PLAIN_LEAF_TYPES = np.ndarray, jax.Array, int, float, np.generic


class CallArguments:
    """A call's arguments, split into arrays and static values as `tf.function` splits them."""

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._tree = (args, dict(kwargs))
        self._leaves, structure = jax.tree.flatten(self._tree)
        if not all(isinstance(leaf, _PLAIN_LEAF_TYPES) for leaf in self._leaves):
            self._tree = convert_nest_to_pytree(self._tree)
            self._leaves, structure = jax.tree.flatten(self._tree)
        self._leaf_arrays = [
            [_convert_array_argument(tensor, index) for tensor in _list_tensors(leaf)]
            for index, leaf in enumerate(self._leaves)
        ]
        self.arrays = [array for arrays in self._leaf_arrays for array in arrays]
        pairs = list(zip(self._leaves, self._leaf_arrays, strict=True))
        leaf_keys = (
            _make_composite_key(x) if arrays else _make_static_key(x) for x, arrays in pairs
        )
        self.shapes: Shapes = tuple(map(_get_traced_shape, self.arrays))
        array_types = ((array.dtype, array.ndim) for array in self.arrays)
        # Calls that differ only in the sizes of dense arrays have equal structure keys.
        self.structure_key: Hashable = structure, tuple(leaf_keys), tuple(array_types)

    @property
    def is_relaxable(self) -> bool:
        """Whether each input is concrete and dense."""
        return not any(is_abstract_array(leaf) or is_composite(leaf) for leaf in self._leaves)

    def make_specs(self, function: Any) -> list[TensorSpec]:
        names = get_positional_names(_get_parameter_names(function), len(self._tree[0]))
        paths = [path for path, _ in jax.tree.leaves_with_path(self._tree)]
        specs = []
        for (_, key, *rest), leaf, arrays in zip(
            paths, self._leaves, self._leaf_arrays, strict=True
        ):
            is_keyword = isinstance(key, jax.tree_util.DictKey)
            name = key.key if is_keyword else names[key.idx]
            name += jax.tree_util.keystr(tuple(rest))
            specs += [TensorSpec(name, _get_dtype(x), _get_traced_shape(x)) for x in arrays]
            if isinstance(leaf, tf.SparseTensor):  # The trace depends on its static shape.
                specs[-1] = make_dense_shape_spec(name, make_spec(name, leaf).shape)
        return specs

    def make_signature_factory(
        self, function: Any, specs: Sequence[TensorSpec]
    ) -> Callable[[], Signature]:
        """Return a function that builds this call's signature from its `specs`.

        It references no array. It is deferred because it runs the constructors of custom pytrees.
        """
        remaining = iter(specs)
        leaves = [
            _make_leaf_parameter(leaf, [next(remaining) for _ in arrays])
            for leaf, arrays in zip(self._leaves, self._leaf_arrays, strict=True)
        ]
        return functools.partial(_make_signature, function, jax.tree.structure(self._tree), leaves)

    def rebuild_arguments(self, tensors: Sequence[Any]) -> Any:
        """Return `(args, kwargs)` with `tensors` substituted for `arrays`."""
        remaining = iter(tensors)
        leaves = []
        for leaf, arrays in zip(self._leaves, self._leaf_arrays, strict=True):
            leaf_tensors = [next(remaining) for _ in arrays]
            if is_composite(leaf):
                leaves.append(tf.nest.pack_sequence_as(leaf, leaf_tensors, expand_composites=True))
            else:
                leaves.append(leaf_tensors[0] if leaf_tensors else leaf)
        return restore_composites(flatten_in_order(self._tree)[1].unflatten(leaves))


def _make_signature(function: Any, structure: Any, leaves: list[Any]) -> Signature:
    args, kwargs = structure.unflatten(leaves)
    names = _get_parameter_names(function)
    parameters = dict(zip(get_positional_names(names, len(args)), args, strict=True)) | kwargs
    all_names = get_positional_names(names, max(len(names), len(args)))
    positional = tuple(itertools.takewhile(parameters.__contains__, all_names))
    return Signature(parameters, positional, is_concrete=False)


def _make_leaf_parameter(leaf: Any, specs: list[TensorSpec]) -> Any:
    """Return the parameter that matches `leaf`, whose tensors have `specs`."""
    if isinstance(leaf, tf.SparseTensor):
        return SparseTensor(*specs)
    if isinstance(leaf, tf.RaggedTensor):
        return RaggedTensor(specs[0], tuple(specs[1:]))
    if is_composite(leaf):
        return tuple(specs)
    return specs[0] if specs else leaf


def _list_tensors(leaf: Any) -> list[Any]:
    if isinstance(leaf, np.ndarray | jax.Array | jax.ShapeDtypeStruct):
        return [leaf]
    if is_composite(leaf):
        return list(tf.nest.flatten(leaf, expand_composites=True))
    # A `tf.Variable` is passed unconverted, so that the function can assign to it.
    is_static = isinstance(leaf, str | bytes | type | tf.Variable)
    return [leaf] if hasattr(leaf, "__array__") and not is_static else []


def _convert_array_argument(tensor: Any, leaf_index: int) -> Any:
    array = convert_value_to_array(tensor)
    if isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "OSUT":
        return convert_to_string_array(tensor, f"leaf {leaf_index}")
    if not isinstance(array.dtype, np.dtype) or array.dtype.kind in "OMm":
        raise UnsupportedOpError(
            f"leaf {leaf_index} of the flattened arguments must be numeric or a string, "
            f"got dtype {array.dtype}"
        )
    return array


def _get_dtype(array: Any) -> DType:
    return Opaque.STRING if is_string_array(array) else np.dtype(array.dtype)


def _get_traced_shape(array: Any) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in array.shape)


def _make_static_key(value: Any) -> Any:
    if isinstance(value, float | complex):
        return repr(value)  # As keys, NaN must equal NaN, and -0.0 must differ from 0.0.
    try:
        return type(value), hash(value), value
    except TypeError:
        return id(value)


def _make_composite_key(value: Any) -> Hashable:
    return tf.type_spec_from_value(value) if is_composite(value) else None


def _get_parameter_names(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
