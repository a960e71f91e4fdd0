"""Builds functions from guarded steps."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphlax import DType, Graph, Node, Tensor
from graphlax_control_flow.functional import SCALAR_PREDICATE_ATTR
from graphlax_control_flow.tf1.effects import add_control_edges
from graphlax_control_flow.tf1.schedule import schedule_steps
from graphlax_control_flow.tf1.steps import Predicate, Step, find_free_tensors


def make_fake_param(name: str, dtype: DType | None) -> Node:
    return Node(name, "FakeParam", attrs={"dtype": dtype, "shape": None})


class FunctionBuilder:
    """Builds a `Graph` incrementally. Its methods take tensors by the names that steps use.

    New nodes have a colon in their name, so they cannot collide with TensorFlow's node names.
    """

    def __init__(
        self, name: str, dtypes: Mapping[Tensor, DType | None], arguments: Sequence[Tensor] = ()
    ) -> None:
        self.name, self.dtypes = name, dtypes
        self._arguments = tuple(map(str, arguments))
        self._nodes = [Node(str(t), "_Arg", attrs={"T": dtypes.get(t)}) for t in arguments]
        self._bindings = {tensor: Tensor(str(tensor)) for tensor in arguments}

    def bind_tensors(self, tensors: Iterable[Tensor], values: Iterable[Tensor]) -> None:
        """Bind each of `tensors` to the current binding of the corresponding one of `values`."""
        self._bindings.update(zip(tensors, self._resolve_tensors(values), strict=True))

    def unbind_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Remove the bindings of `tensors`, so that later steps can recompute them."""
        for tensor in tensors:
            del self._bindings[tensor]

    def get_dtypes(self, tensors: Iterable[Tensor]) -> tuple[DType | None, ...]:
        return tuple(map(self.dtypes.get, tensors))

    def add_node(self, node: Node, outputs: Sequence[Tensor] = ()) -> None:
        """Append `node`, and bind `outputs` to its outputs."""
        inputs = self._resolve_tensors(node.inputs)
        self._nodes.append(Node(node.name, node.op, inputs, node.attrs, (), node.custom_definition))
        self._bindings.update({tensor: Tensor(node.name, i) for i, tensor in enumerate(outputs)})

    def add_steps(self, steps: Sequence[Step], results: Iterable[Tensor]) -> None:
        """Append all of `steps`, such that `results` can be read afterwards."""
        blocks = list(schedule_steps(steps))
        block_indices = {step.name: index for index, block in enumerate(blocks) for step in block}
        outputs: list[dict[Tensor, None]] = [{} for _ in blocks]
        for tensor in [*(t for block in blocks for t in find_free_tensors(block, ())), *results]:
            if tensor.node in block_indices:
                outputs[block_indices[tensor.node]][tensor] = None
        for block, tensors in zip(blocks, outputs, strict=True):
            if predicate := block[0].conditional_predicate:
                self._add_conditional(predicate, block, list(tensors))
            else:
                block[0].emit_nodes(self)

    def build_graph(self, results: Iterable[Tensor]) -> Graph:
        results = self._resolve_tensors(results)
        read_names = {
            t.node for tensors in (results, *(n.inputs for n in self._nodes)) for t in tensors
        }
        nodes = [
            n for n in self._nodes if n.name in read_names or n.op not in ("Const", "FakeParam")
        ]
        targets = tuple(
            node.name for node in nodes if node.name not in read_names and node.op != "_Arg"
        )
        return Graph(self.name, self._arguments, tuple(add_control_edges(nodes)), results, targets)

    def _resolve_tensors(self, tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self._bindings.get(tensor, tensor) for tensor in tensors)

    def _add_conditional(
        self, predicate: Predicate, block: Sequence[Step], outputs: Sequence[Tensor]
    ) -> None:
        branch_parts = [
            _extract_branch(block, outputs, predicate, branch_index)
            for branch_index in range(predicate.branch_count)
        ]
        reads = (find_free_tensors(steps, filter(None, results)) for steps, results in branch_parts)
        operands = list(dict.fromkeys(tensor for tensors in reads for tensor in tensors))
        name = f"{block[0].name}:cond"
        branches = tuple(
            self._build_branch(f"{name}:{branch_index}", operands, steps, results, outputs)
            for branch_index, (steps, results) in enumerate(branch_parts)
        )
        if not any(branch.results or branch.targets for branch in branches):
            return
        attributes: dict[str, Any] = {
            "Tin": self.get_dtypes(operands),
            "Tout": self.get_dtypes(outputs),
        }
        if (dtype := self.dtypes.get(predicate.tensor)) == np.int32:
            op, attributes["branches"] = "Case", branches
        else:
            op, attributes["Tcond"], attributes[SCALAR_PREDICATE_ATTR] = "If", dtype, True
            attributes["else_branch"], attributes["then_branch"] = branches
        self.add_node(Node(name, op, (predicate.tensor, *operands), attributes), outputs)

    def _build_branch(
        self,
        name: str,
        operands: Sequence[Tensor],
        steps: Sequence[Step],
        results: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
    ) -> Graph:
        function = FunctionBuilder(name, self.dtypes, operands)
        function.add_steps(steps, filter(None, results))
        for result, output in zip(results, outputs, strict=True):
            if result is None:
                function.add_node(
                    make_fake_param(f"{output}:dead", self.dtypes.get(output)), [output]
                )
        return function.build_graph(r or output for r, output in zip(results, outputs, strict=True))


def _extract_branch(
    block: Sequence[Step], outputs: Sequence[Tensor], predicate: Predicate, branch_index: int
) -> tuple[list[Step], list[Tensor | None]]:
    """Return the steps of one branch, and its value for each of `outputs`, or None if dead."""
    steps = [
        step.assume_predicates([predicate])
        for step in block
        if step.guard.get(predicate) == branch_index
    ]
    step_names = {step.name for step in steps}
    joined = {
        step.name: step.inputs[branch_index] for step in block if step.inputs and not step.guard
    }
    return steps, [
        tensor if tensor.node in step_names else joined.get(tensor.node) for tensor in outputs
    ]
