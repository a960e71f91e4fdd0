"""The For op, lowered to a While whose first variables are the index, the limit and the step."""

from collections.abc import Sequence

import numpy as np

import graphlax
from graphlax import DType, Graph, Node, Tensor, XlaOpKernelContext
from graphlax_control_flow.registry import family

INDEX_DTYPE, BOOL_DTYPE = np.dtype(np.int32), np.dtype(bool)
CALL_OP = "StatefulPartitionedCall"


@family.kernel("For")
def lower_for(ctx: XlaOpKernelContext) -> graphlax.Call:
    """Lower `for index in range(start, limit, delta): values = body(index, *values)`."""
    start, limit, delta = (ctx.input(name, rank=0) for name in ("start", "limit", "delta"))
    is_valid = (start == limit) | ((delta > 0) & (start < limit)) | ((delta < 0) & (start > limit))
    ctx.check(
        is_valid,
        "delta must have the sign of limit - start, got start={}, limit={} and delta={}",
        start,
        limit,
        delta,
    )
    return graphlax.Call(_build_while_function(ctx.attr("body"), ctx.attr("T")), ctx.inputs())


def _build_while_function(body: Graph, dtypes: tuple[DType, ...]) -> Graph:
    operand_dtypes = (INDEX_DTYPE, INDEX_DTYPE, INDEX_DTYPE, *dtypes)
    arguments = [
        Node(f"argument_{i}", "_Arg", attrs={"T": x}) for i, x in enumerate(operand_dtypes)
    ]
    index, limit, delta, *values = operands = tuple(Tensor(node.name) for node in arguments)

    def make_function(role: str, nodes: Sequence[Node], results: Sequence[Tensor]) -> Graph:
        names = tuple(node.name for node in arguments)
        return Graph(f"{body.name}:{role}", names, (*arguments, *nodes), tuple(results))

    def make_binary_node(name: str, op: str, *inputs: Tensor) -> Node:
        return Node(name, op, inputs, {"T": INDEX_DTYPE})

    condition_nodes = [
        Node("zero", "Const", attrs={"value": np.zeros((), INDEX_DTYPE), "dtype": INDEX_DTYPE}),
        make_binary_node("is_ascending", "Greater", delta, Tensor("zero")),
        make_binary_node("is_below", "Less", index, limit),
        make_binary_node("is_above", "Greater", index, limit),
        Node(
            "predicate",
            "SelectV2",
            tuple(map(Tensor, ["is_ascending", "is_below", "is_above"])),
            {"T": BOOL_DTYPE},
        ),
    ]
    call_attrs = {"f": body, "Tin": (INDEX_DTYPE, *dtypes), "Tout": dtypes}
    body_nodes = [
        make_binary_node("next", "AddV2", index, delta),
        Node("call", CALL_OP, (index, *values), call_attrs),
    ]
    updates = [Tensor("next"), limit, delta, *(Tensor("call", i) for i in range(len(values)))]
    functions = {
        "cond": make_function("cond", condition_nodes, [Tensor("predicate")]),
        "body": make_function("body", body_nodes, updates),
    }
    loop = Node("loop", "While", operands, {"T": operand_dtypes, **functions})
    return make_function("for", [loop], [Tensor("loop", i) for i in range(3, len(operands))])
