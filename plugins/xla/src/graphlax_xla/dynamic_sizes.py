"""Bounded dynamic sizes. XLA pads such an axis to its bound; here it has its true size."""

import attrs
import jax
from jax import lax

from graphlax import Graph, InvalidArgumentError, Node, UnsupportedOpError, XlaOpKernelContext
from graphlax_xla.registry import family

SET_SIZE_OP, REMOVE_SIZE_OP = "XlaSetDynamicDimensionSize", "XlaRemoveDynamicDimensionSize"


@family.kernel("XlaSetBound")
def lower_set_bound(ctx: XlaOpKernelContext) -> jax.Array:
    return ctx.input("input")


@family.kernel(SET_SIZE_OP)
def lower_set_dynamic_dimension_size(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("input")
    axis, size = ctx.constant_input("dim_index").item(), ctx.constant_input("size").item()
    if not (0 <= axis < x.ndim and 0 <= size <= x.shape[axis]):
        raise InvalidArgumentError(
            f"dim_index must be in the range [0, {x.ndim}) and size in [0, "
            f"input.shape[dim_index]], got dim_index={axis}, size={size} and "
            f"input.shape={list(x.shape)}"
        )
    return lax.slice_in_dim(x, 0, size, axis=axis)


@family.graph_pass(REMOVE_SIZE_OP)
def restore_dimension_bounds(graph: Graph) -> Graph:
    """Replace each XlaRemoveDynamicDimensionSize by the tensor from before its size was set.

    The op restores an axis to its bound, which is available only in the graph.
    """
    nodes = {node.name: node for node in graph.nodes}
    dynamic_node_names: set[str] = set()

    def has_same_axis(a: Node, b: Node) -> bool:
        first, second = (nodes[node.inputs[1].node].attrs.get("value") for node in (a, b))
        return first is not None and first == second

    def replace_with_identity(node: Node) -> Node:
        source = node.inputs[0]
        if (setter := nodes[source.node]).op == SET_SIZE_OP and has_same_axis(setter, node):
            source = setter.inputs[0]
        if source.node in dynamic_node_names:
            raise UnsupportedOpError(
                f"{REMOVE_SIZE_OP} must be directly after a {SET_SIZE_OP} with the same "
                f"dim_index, got an input from {setter.op!r} node {setter.name!r}",
                where=f"node {node.name!r} in function {graph.name!r}",
            )
        return Node(node.name, "Identity", (source,), {"T": node.attrs["T"]}, node.control_inputs)

    for node in graph.nodes:
        if node.op == REMOVE_SIZE_OP:
            nodes[node.name] = replace_with_identity(node)
        elif node.op == SET_SIZE_OP or any(
            tensor.node in dynamic_node_names for tensor in node.inputs
        ):
            dynamic_node_names.add(node.name)
    return attrs.evolve(graph, nodes=tuple(nodes.values()))
