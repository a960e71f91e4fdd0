"""While, If and Case. The core compiles the `Loop` or `Branch` that each kernel returns."""

import math
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import graphlax
from graphlax import Graph, HostKernelContext, Node, Opaque, Tensor, XlaOpKernelContext
from graphlax_control_flow.registry import family

# Marks an If that was built from Switch nodes, which require a scalar predicate.
SCALAR_PREDICATE_ATTR = "_scalar_predicate"

IF_OPS = ("If", "StatelessIf", "XlaIf")


@family.kernel(
    "While", "StatelessWhile", "XlaWhile", ignore=["output_shapes", "parallel_iterations"]
)
def lower_while(ctx: XlaOpKernelContext) -> graphlax.Loop:
    return graphlax.Loop(ctx.attr("cond"), ctx.attr("body"), ctx.inputs())


@family.kernel(*IF_OPS, ignore=["output_shapes"])
def lower_if(ctx: XlaOpKernelContext) -> graphlax.Branch:
    predicate = ctx.input("cond", rank=0 if ctx.has_attr(SCALAR_PREDICATE_ATTR) else None)
    index = lax.convert_element_type(compute_truth_value(predicate, "cond"), np.int32)
    branches = ctx.attr("else_branch"), ctx.attr("then_branch")
    return graphlax.Branch(index, branches, ctx.inputs()[1:])


@family.kernel("Case", "StatelessCase", ignore=["output_shapes"])
def lower_case(ctx: XlaOpKernelContext) -> graphlax.Branch:
    """Lower Case. A `branch_index` that is out of range selects the last branch."""
    index, branches = ctx.input("branch_index", rank=0), ctx.attr("branches")
    last_index = np.int32(len(branches) - 1)
    index = lax.select(index < 0, last_index, lax.min(index, last_index))
    return graphlax.Branch(index, branches, ctx.inputs("input"))


@family.graph_pass("BatchFunction")
def replace_batch_functions(graph: Graph) -> Graph:
    """Replace each BatchFunction by a call, since there are no concurrent requests to batch."""

    def convert_node_to_call(node: Node) -> Node:
        types = {"Tin": node.attrs["Tin"] + node.attrs["Tcaptured"], "Tout": node.attrs["Tout"]}
        return attrs.evolve(node, op="PartitionedCall", attrs={"f": node.attrs["f"], **types})

    nodes = (
        convert_node_to_call(node) if node.op == "BatchFunction" else node for node in graph.nodes
    )
    return attrs.evolve(graph, nodes=tuple(nodes))


@family.graph_pass()
def convert_string_predicates(graph: Graph) -> Graph:
    """Insert a ToBool before each If whose predicate is a string, so that the host evaluates it."""

    def has_string_predicate(node: Node) -> bool:
        return node.op in IF_OPS and node.attrs.get("Tcond") is Opaque.STRING

    def rewrite_node(node: Node) -> list[Node]:
        if not has_string_predicate(node):
            return [node]
        to_bool = Node(f"{node.name}/_to_bool", "ToBool", node.inputs[:1], {"T": Opaque.STRING})
        inputs = (Tensor(to_bool.name), *node.inputs[1:])
        return [
            to_bool,
            attrs.evolve(node, inputs=inputs, attrs={**node.attrs, "Tcond": np.dtype(bool)}),
        ]

    if not any(map(has_string_predicate, graph.nodes)):
        return graph
    return attrs.evolve(graph, nodes=tuple(x for node in graph.nodes for x in rewrite_node(node)))


@family.host_kernel("ToBool")
def convert_strings_to_bool(ctx: HostKernelContext) -> bool:
    strings = ctx.input("input")
    return bool(strings.size if strings.ndim else strings.item())


@family.kernel("ToBool", handles_text=True)
def lower_to_bool(ctx: XlaOpKernelContext) -> jax.Array:
    return compute_truth_value(ctx.input("input"), "input")


@family.kernel("DeviceIndex")
def lower_device_index(ctx: XlaOpKernelContext) -> jax.Array:
    """Return the CPU's index, since other branches contain non-portable ops such as CudnnRNN."""
    return lax.full((), [*ctx.attr("device_names"), "CPU"].index("CPU"), np.int32)


@family.kernel("FakeParam", ignore=["shape"])
def lower_fake_param(ctx: XlaOpKernelContext) -> graphlax.Undefined:
    return graphlax.UNDEFINED


def compute_truth_value(value: Any, input_name: str) -> jax.Array:
    """Return the truth value of the tensor `value`.

    A scalar is true unless it is zero or the empty string. Any other tensor is true unless empty.
    """
    if not hasattr(value, "dtype") and not isinstance(value, graphlax.Text):
        raise graphlax.UnsupportedOpError(
            f"{input_name} must be a tensor, got {type(value).__name__}"
        )
    if value.shape:
        return jnp.asarray(math.prod(value.shape), np.int64) > 0
    if isinstance(value, graphlax.Text):
        return lax.full((), bool(value.items[0]), bool)
    return value if value.dtype == bool else value != 0
