"""Threads state into and out of kernels, branches, loops and subgraphs.

Packing replaces each resource with an indexed slot and lists the slots' contents beside the values.
The result is a plain pytree, and two handles to one resource still alias after unpacking.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import jax

from graphlax.values import Resource, pytree, static


@pytree
@attrs.frozen
class Slot:
    index: int = static()


class PackedState(NamedTuple):
    values: Any
    contents: list[Any]


def pack_state(
    values: Any, resources: Sequence[Resource] = ()
) -> tuple[PackedState, list[Resource]]:
    """Pack `values`. `resources` keep their indices, and new resources in `values` follow."""
    slots = {resource: Slot(index) for index, resource in enumerate(resources)}
    leaves, structure = jax.tree.flatten(values)
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Resource):
            leaves[index] = slots.setdefault(leaf, Slot(len(slots)))
    return PackedState(jax.tree.unflatten(structure, leaves), [x.value for x in slots]), list(slots)


def unpack_state(
    packed: PackedState, resources: Sequence[Resource] = ()
) -> tuple[Any, list[Resource]]:
    """Unpack `packed` into `resources`, and create new resources for the remaining slots."""
    all_resources = [*resources, *(Resource(None) for _ in packed.contents[len(resources) :])]
    for resource, content in zip(all_resources, packed.contents, strict=True):
        resource.value = content
    if not all_resources:
        return packed.values, all_resources
    leaves, structure = jax.tree.flatten(packed.values, is_leaf=lambda x: isinstance(x, Slot))
    restored = [all_resources[leaf.index] if isinstance(leaf, Slot) else leaf for leaf in leaves]
    return jax.tree.unflatten(structure, restored), all_resources
