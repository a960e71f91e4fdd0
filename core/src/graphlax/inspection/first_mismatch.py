"""Finds the first node whose kernel returns other values than TensorFlow's.

A graph pass inserts a comparison node after each node, also in loops and branches. At run time it
runs the node in TensorFlow on the same inputs, so rounding errors do not accumulate.
"""

from collections import Counter
from collections.abc import Sequence

import attrs
import numpy as np

from graphlax.comparison import describe_difference
from graphlax.context import XlaOpKernelContext
from graphlax.family import OpFamily
from graphlax.graph import Graph, Node, Tensor
from graphlax.host_context import HostKernelContext
from graphlax.inspection.tensorflow_oracle import run_node
from graphlax.lowering.graph_passes import get_called_functions
from graphlax.op_defs import DType, Opaque
from graphlax.registry import CORE_OPS
from graphlax.values import is_tensor

COMPARE_OP = "_CompareWithTensorFlow"
# Later executions of a node in a loop are not compared.
MAX_EXECUTION_COUNT = 64


@attrs.frozen
class Mismatch:
    node: str
    op: str
    function: str
    # Which execution of the node differs, starting at 1.
    execution_number: int
    difference: str


class MismatchFinder:
    """Run the model with `family` among its families, and then read `mismatch`."""

    def __init__(self, tolerance: float) -> None:
        self.mismatch: Mismatch | None = None
        self.family = OpFamily("check")
        self.family.define_op(COMPARE_OP, inputs=["values: list(T)"], stateful=True)
        self.family.graph_pass()(self._insert_comparisons)
        self.family.kernel(COMPARE_OP)(self._lower_comparison)
        self.family.host_kernel(COMPARE_OP, attributes=["node", "function"])(self._compare_on_host)
        self._tolerance = tolerance
        self._execution_counts: Counter[Node] = Counter()

    def _insert_comparisons(self, graph: Graph) -> Graph:
        nodes, targets = [], list(graph.targets)
        for node in graph.nodes:
            nodes.append(node)
            if dtypes := _get_tensor_dtypes(node):
                outputs = (Tensor(node.name, i) for i in range(len(node.output_dtypes)))
                attributes = {"T": dtypes, "node": node, "function": graph.name}
                name = f"{node.name}:compare"
                nodes.append(Node(name, COMPARE_OP, (*node.inputs, *outputs), attributes))
                targets.append(name)
        return attrs.evolve(graph, nodes=tuple(nodes), targets=tuple(targets))

    def _lower_comparison(self, ctx: XlaOpKernelContext) -> None:
        node, function = ctx.attr("node"), ctx.attr("function")
        if all(map(is_tensor, ctx.inputs())):
            ctx.effect(lambda *values: self._compare_node(node, function, values), *ctx.inputs())

    def _compare_on_host(self, ctx: HostKernelContext) -> None:
        self._compare_node(ctx.attr("node"), ctx.attr("function"), ctx.inputs())

    def _compare_node(self, node: Node, function: str, values: Sequence[np.ndarray]) -> None:
        self._execution_counts[node] += 1
        execution_count = self._execution_counts[node]
        if self.mismatch or execution_count > MAX_EXECUTION_COUNT:
            return
        inputs, outputs = values[: len(node.inputs)], values[len(node.inputs) :]
        for actual, expected in zip(outputs, run_node(node, inputs) or (), strict=False):
            if difference := describe_difference(actual, expected, self._tolerance):
                self.mismatch = Mismatch(node.name, node.op, function, execution_count, difference)
                return


def _get_tensor_dtypes(node: Node) -> tuple[DType, ...] | None:
    """Return the input and output dtypes of `node` if it is a pure function of tensors."""
    definition = node.definition
    if not definition or definition.is_stateful:
        return None
    if node.op in CORE_OPS or get_called_functions(node):
        return None
    dtypes = [dtype for argument in definition.inputs for dtype in argument.get_dtypes(node.attrs)]
    dtypes += node.output_dtypes
    tensor_dtypes = tuple(x for x in dtypes if isinstance(x, np.dtype) or x is Opaque.STRING)
    return tensor_dtypes if len(tensor_dtypes) == len(dtypes) else None
