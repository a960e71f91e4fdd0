"""Ops that compute the shape of a broadcast, and the axes over which its gradient is summed."""

import collections
import itertools
from collections.abc import Sequence

import attrs
import jax
import jax.numpy as jnp

from graphlax import Graph, InvalidArgumentError, Node, XlaOpKernelContext, is_known_equal
from graphlax_array.arguments import get_optional_attr, read_constant_shape
from graphlax_array.registry import family

# Marks a BroadcastGradientArgs whose consumers are unaffected by a sum over an axis of size 1.
_IS_ONLY_SUMMED = "_is_only_summed"


def _align_shapes(a: Sequence[int], b: Sequence[int]) -> list[tuple[int, int]]:
    """Return the sizes in `a` and `b` of each axis of their broadcast."""
    pairs = list(itertools.zip_longest(a[::-1], b[::-1], fillvalue=1))[::-1]
    for x, y in pairs:
        if not (_is_first_size_kept(x, y) or _is_first_size_kept(y, x) or x == y or 1 in (x, y)):
            raise InvalidArgumentError(
                f"Incompatible shapes: s0 and s1 must be broadcastable, got s0={list(a)} and "
                f"s1={list(b)}"
            )
    return pairs


def _is_first_size_kept(size: int, other_size: int) -> bool:
    """Return whether broadcasting with `other_size` is known to leave `size` unchanged."""
    return is_known_equal(other_size, 1) or is_known_equal(other_size, size)


def _is_size_expanded(size: int, other_size: int) -> bool:
    return not _is_first_size_kept(size, other_size) and size == 1


@family.kernel("BroadcastArgs")
def lower_broadcast_args(ctx: XlaOpKernelContext) -> jax.Array:
    pairs = _align_shapes(read_constant_shape(ctx, "s0"), read_constant_shape(ctx, "s1"))
    return jnp.array([y if _is_size_expanded(x, y) else x for x, y in pairs], ctx.input_dtype("s0"))


@family.kernel("BroadcastGradientArgs")
def lower_broadcast_gradient_args(ctx: XlaOpKernelContext) -> list[jax.Array]:
    """Return the axes of size 1 of each operand, or no axes if the shapes are equal."""
    a, b = read_constant_shape(ctx, "s0"), read_constant_shape(ctx, "s1")
    pairs, is_only_summed = _align_shapes(a, b), get_optional_attr(ctx, _IS_ONLY_SUMMED, False)

    def is_reduced(size: int, other_size: int) -> bool:
        return _is_size_expanded(size, other_size) if is_only_summed else size == 1 and a != b

    return [
        jnp.array(
            [axis for axis, pair in enumerate(pairs) if is_reduced(*pair[::order])],
            ctx.input_dtype("s0"),
        )
        for order in (1, -1)
    ]


@family.graph_pass("BroadcastGradientArgs")
def mark_summed_gradient_axes(graph: Graph) -> Graph:
    """Mark each BroadcastGradientArgs that may omit the axes in which both operands have size 1.

    Otherwise the gradient of every broadcast would need a guard that the batch size is not 1.
    """
    # For each node: its consumers with their input indices. A result of `graph` has the op "".
    uses = collections.defaultdict(list)
    for node in (*graph.nodes, Node("", "", graph.results)):
        for index, tensor in enumerate(node.inputs):
            uses[tensor.node].append((node, index))

    def is_only_reshaped(node: Node) -> bool:
        return all((user.op, index) == ("Reshape", 0) for user, index in uses[node.name])

    def mark_node(node: Node) -> Node:
        is_only_summed = node.op == "BroadcastGradientArgs" and all(
            (user.op, index) == ("Sum", 1) and (user.attrs["keep_dims"] or is_only_reshaped(user))
            for user, index in uses[node.name]
        )
        if not is_only_summed:
            return node
        return attrs.evolve(node, attrs={**node.attrs, _IS_ONLY_SUMMED: True})

    return attrs.evolve(graph, nodes=tuple(map(mark_node, graph.nodes)))
