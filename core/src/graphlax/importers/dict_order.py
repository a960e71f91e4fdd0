"""Pytree functions that preserve the key order of dicts.

JAX sorts the keys of a dict. TensorFlow preserves their order, and a function can depend on it.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import jax


@attrs.frozen
class _OrderedDictNode:
    """A pytree node that unflattens to a dict with its keys in `key_order`."""

    dict_factory: Callable[[Any], Any]
    key_order: tuple[Any, ...]
    sorted_values: list[Any]


def _unflatten_dict(aux_data: tuple[Any, Any], sorted_values: Any) -> Any:
    dict_factory, key_order = aux_data
    values = dict(zip(sorted(key_order), sorted_values, strict=True))
    return dict_factory((key, values[key]) for key in key_order)


jax.tree_util.register_pytree_node(
    _OrderedDictNode, lambda x: (x.sorted_values, (x.dict_factory, x.key_order)), _unflatten_dict
)


def flatten_in_order(
    nest: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> tuple[list[Any], jax.tree_util.PyTreeDef]:
    """Flatten `nest` like `jax.tree.flatten`, with a structure that preserves dict key order."""

    def is_unsorted_dict(value: Any) -> bool:
        is_dict = type(value) in (dict, defaultdict) and not is_leaf(value)
        return is_dict and list(value) != sorted(value)

    def wrap_unsorted_dict(value: Any) -> Any:
        if not is_unsorted_dict(value):
            return 0
        dict_factory: Any = (
            dict if type(value) is dict else partial(defaultdict, value.default_factory)
        )
        return _OrderedDictNode(
            dict_factory, tuple(value), [wrap_unsorted_dicts(value[key]) for key in sorted(value)]
        )

    def wrap_unsorted_dicts(tree: Any) -> Any:
        return jax.tree.map(
            wrap_unsorted_dict,
            tree,
            is_leaf=lambda value: is_leaf(value) or is_unsorted_dict(value),
        )

    return jax.tree.leaves(nest, is_leaf), jax.tree.structure(wrap_unsorted_dicts(nest))


def map_leaves_in_order(
    function: Callable[[Any], Any], nest: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> Any:
    leaves, structure = flatten_in_order(nest, is_leaf)
    return structure.unflatten(map(function, leaves))
