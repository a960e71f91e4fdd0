"""Optionals, in which a branch saves its intermediate values for the gradient.

All branches of a conditional share the same outputs for this, so one optional may contain a matrix
after one branch and a shape after the other. So `Optional` stores one alternative per branch.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs
import jax
import numpy as np
from jax import lax

import graphlax
from graphlax import DType, Graph, Node, PartialShape, XlaOpKernelContext
from graphlax_control_flow.registry import family

Components = tuple[Any, ...]

# The attribute that stores the index of the branch that contains a node.
BRANCH_ATTR = "_branch"
# The tags that are not branch indices.
NO_BRANCH, EMPTY = -1, -2

EMPTY_MESSAGE = "input 'optional' must have a value, got an empty optional"


@graphlax.pytree
@attrs.frozen
class Optional(graphlax.Composite):
    """Contains `alternatives[tag]`, or no value if `tag` is `EMPTY`."""

    tag: jax.Array
    alternatives: dict[int, Components]

    def widen(self, other: Self) -> Self:
        alternatives = dict(self.alternatives)
        for tag, other_components in other.alternatives.items():
            alternatives[tag] = graphlax.widen(
                alternatives.get(tag, graphlax.UNDEFINED), other_components
            )
        return attrs.evolve(self, alternatives=alternatives)

    def zeros_like(self) -> Self:
        zeros = {
            tag: tuple(map(graphlax.zeros_like, components))
            for tag, components in self.alternatives.items()
        }
        return attrs.evolve(self, alternatives=zeros)

    def add(self, ctx: XlaOpKernelContext, other: Self) -> Self:
        if bool(self.alternatives) != bool(other.alternatives):
            raise graphlax.InvalidArgumentError(
                "optional inputs must both have a value or both be empty, "
                f"but only the {'second' if self.alternatives else 'first'} is empty"
            )
        sums, add = dict(self.alternatives), functools.partial(graphlax.add, ctx)
        for tag, components in self.alternatives.items():
            addends = {
                t: x
                for t, x in other.alternatives.items()
                if _get_component_types(x) == _get_component_types(components)
            }
            if addends and _has_uniform_array_types(addends):
                sums[tag] = tuple(map(add, components, _select_alternative(other.tag, addends)))
            elif addends:
                sums[tag] = tuple(map(add, components, addends.get(tag) or addends[min(addends)]))
        return attrs.evolve(self, alternatives=sums)


@family.graph_pass()
def label_branches(graph: Graph) -> Graph:
    """Set `BRANCH_ATTR` on the optional ops in each branch of the conditionals in `graph`.

    The gradient of a conditional reads in its nth branch what the conditional's nth branch saved.
    """

    def label_branch(branch: Graph, index: int) -> Graph:
        ops = "OptionalFromValue", "OptionalGetValue"
        nodes = tuple(
            _copy_with_attrs(x, {BRANCH_ATTR: index}) if x.op in ops else x for x in branch.nodes
        )
        return branch if nodes == branch.nodes else attrs.evolve(branch, nodes=nodes)

    def label_node_branches(node: Node) -> Node:
        if node.op in ("If", "StatelessIf"):
            names = enumerate(["else_branch", "then_branch"])
            return _copy_with_attrs(
                node, {name: label_branch(node.attrs[name], i) for i, name in names}
            )
        if node.op in ("Case", "StatelessCase"):
            branches = enumerate(node.attrs["branches"])
            return _copy_with_attrs(
                node, {"branches": tuple(label_branch(branch, i) for i, branch in branches)}
            )
        return node

    return attrs.evolve(graph, nodes=tuple(map(label_node_branches, graph.nodes)))


@family.kernel("OptionalNone")
def lower_optional_none(ctx: XlaOpKernelContext) -> Optional:
    return Optional(lax.full((), EMPTY, np.int32), {})


@family.kernel("OptionalFromValue", handles_text=True)
def lower_optional_from_value(ctx: XlaOpKernelContext) -> Optional:
    tag = _get_branch_index(ctx)
    return Optional(lax.full((), tag, np.int32), {tag: tuple(ctx.inputs())})


@family.kernel("OptionalHasValue")
def lower_optional_has_value(ctx: XlaOpKernelContext) -> jax.Array:
    return _get_optional_input(ctx).tag != EMPTY


@family.kernel("OptionalGetValue", handles_text=True)
def lower_optional_get_value(ctx: XlaOpKernelContext) -> Components:
    optional, branch = _get_optional_input(ctx), _get_branch_index(ctx)
    types = list(zip(ctx.attr("output_types"), ctx.attr("output_shapes"), strict=True))
    compatible = {
        tag: x for tag, x in optional.alternatives.items() if _are_components_compatible(x, types)
    }
    mismatch_message = (
        f"input 'optional' must have the expected types output_types={ctx.attr('output_types')} "
        f"and output_shapes={ctx.attr('output_shapes')}, got components of (shape, dtype) "
        f"{list(map(_get_component_types, optional.alternatives.values()))}"
    )
    if not compatible:
        raise graphlax.InvalidArgumentError(
            mismatch_message if optional.alternatives else EMPTY_MESSAGE
        )
    has_compatible_value = lax.eq(optional.tag, np.int32(min(compatible)))
    for tag in sorted(compatible)[1:]:
        has_compatible_value |= optional.tag == tag
    ctx.check(
        has_compatible_value,
        lambda tag: EMPTY_MESSAGE if tag == EMPTY else mismatch_message,
        optional.tag,
    )

    # A select would lose constants, such as saved shapes, so a gradient speculates on its branch.
    speculated_tag = np.int32(branch) if branch in compatible and branch != NO_BRANCH else None
    if len(compatible) == 1 or (speculated_tag is None and _has_uniform_array_types(compatible)):
        return _select_alternative(optional.tag, compatible)
    return compatible.get(
        int(ctx.constant(optional.tag, speculate=speculated_tag)), compatible[min(compatible)]
    )


def _copy_with_attrs(node: Node, attributes: Mapping[str, Any]) -> Node:
    return attrs.evolve(node, attrs={**node.attrs, **attributes})


def _get_branch_index(ctx: XlaOpKernelContext) -> int:
    return int(ctx.attr(BRANCH_ATTR)) if ctx.has_attr(BRANCH_ATTR) else NO_BRANCH


def _get_optional_input(ctx: XlaOpKernelContext) -> Optional:
    value = ctx.input("optional")
    if not isinstance(value, Optional):
        raise graphlax.InvalidArgumentError(
            f"input 'optional' must be an Optional variant, got {type(value).__name__}"
        )
    return value


def _are_components_compatible(
    components: Components, types: Sequence[tuple[DType, PartialShape]]
) -> bool:
    def is_component_compatible(value: Any, dtype: DType, shape: PartialShape) -> bool:
        if isinstance(value, graphlax.Undefined):
            return True
        if isinstance(dtype, graphlax.Opaque) or not isinstance(value, jax.Array):
            return isinstance(dtype, graphlax.Opaque) and not isinstance(value, jax.Array)
        sizes = value.shape if shape is None else shape
        return (value.dtype, value.ndim) == (dtype, len(sizes)) and all(
            size in (None, actual) for size, actual in zip(sizes, value.shape, strict=True)
        )

    return len(components) == len(types) and all(
        is_component_compatible(value, *expected)
        for value, expected in zip(components, types, strict=True)
    )


def _get_component_types(components: Components) -> tuple[Any, ...]:
    return tuple((x.shape, x.dtype) if isinstance(x, jax.Array) else type(x) for x in components)


def _has_uniform_array_types(alternatives: Mapping[int, Components]) -> bool:
    """Return whether all `alternatives` are arrays of equal types, as a select requires."""
    arrays = (isinstance(x, jax.Array) for components in alternatives.values() for x in components)
    return all(arrays) and len(set(map(_get_component_types, alternatives.values()))) == 1


def _select_alternative(tag: jax.Array, alternatives: Mapping[int, Components]) -> Components:
    (_, selected), *others = alternatives.items()
    for key, components in others:
        selected = tuple(
            lax.select(tag == key, *xs) for xs in zip(components, selected, strict=True)
        )
    return selected
