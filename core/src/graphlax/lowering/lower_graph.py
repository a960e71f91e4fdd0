"""Lowers the nodes of a graph, in order, into a builder."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from graphlax import errors
from graphlax.control_flow import Branch, Call, ControlFlowOp, Loop
from graphlax.graph import Graph, Node, Tensor, get_node_location
from graphlax.ir.builder import Builder
from graphlax.ir.ops import PaddingGuardFailure, StaticFailure
from graphlax.ir.values import make_constant
from graphlax.lowering import conditional, while_loop
from graphlax.lowering.kernel_splicing import KernelSplicer
from graphlax.lowering.kernel_table import KernelTable
from graphlax.lowering.random_state import has_seed, load_counter, store_counter
from graphlax.lowering.shape_environment import (
    DataDependentShape,
    Frame,
    InsertionPoint,
    NodePath,
    ShapeEnvironment,
)
from graphlax.lowering.state_threading import pack_state, unpack_state
from graphlax.op_defs import CALLS
from graphlax.values import UNDEFINED, Resource, Text, Undefined

Environment = dict[Tensor, Any]

PASSIVE_OPS = frozenset({"Const", "Identity", "IdentityN", "NoOp"})
STRUCTURAL_OPS = PASSIVE_OPS | CALLS | {"VarHandleOp", "_ReadRef"}


@attrs.define
class Lowering:
    """The state of one lowering. Its values are `Var`s, resources, and pytrees of these."""

    kernels: KernelTable
    shape_env: ShapeEnvironment
    builder: Builder
    # Contains a `RandomState`, or UNDEFINED in a pure function.
    random: Resource
    node_path: NodePath = ()
    location: str = ""
    # The carry fixpoint of each lowered loop, keyed by its node path and operand types.
    carry_hints: dict[Any, Any] = attrs.field(factory=dict)

    @property
    def insertion_point(self) -> InsertionPoint:
        return InsertionPoint(self.builder, self.node_path, self.location)

    def lower_call(self, graph: Graph, operands: Sequence[Any]) -> list[Any]:
        if len(operands) != len(graph.arguments):
            counts = f"{len(graph.arguments)} arguments, got {len(operands)}"
            raise errors.InvalidArgumentError(f"function {graph.name!r} requires {counts}")
        environment = dict(zip(map(Tensor, graph.arguments), operands, strict=True))
        for node in graph.nodes:
            self.lower_node(node, graph, environment)
        return [environment[result] for result in graph.results]

    def lower_node(
        self,
        node: Node,
        graph: Graph,
        environment: Environment,
        *,
        should_lower_control_flow: bool = True,
    ) -> Any:
        """Lower `node`, and add its outputs to `environment`.

        If `should_lower_control_flow` is false, return a control-flow op instead of lowering it.
        """
        if node.op == "_Arg":
            return None
        with self._enter_node(node, graph):
            operands = [environment[tensor] for tensor in node.inputs]
            lower = evaluate_structural_op if node.op in STRUCTURAL_OPS else self._lower_kernel
            outputs = lower(node, operands)
            if isinstance(outputs, ControlFlowOp):
                if not should_lower_control_flow:
                    return outputs
                outputs = self._lower_control_flow(outputs)
        environment.update((Tensor(node.name, i), output) for i, output in enumerate(outputs))
        return None

    @contextlib.contextmanager
    def _enter_node(self, node: Node, graph: Graph) -> Iterator[None]:
        outer = self.node_path, self.location, self.builder.source
        self.builder.source = node.name
        self.node_path = (*self.node_path, Frame(node, graph))
        self.location = get_node_location(node, graph)
        try:
            yield
        except errors.Error as error:
            raise error.set_location(self.location) from error.__cause__
        finally:
            self.node_path, self.location, self.builder.source = outer

    @contextlib.contextmanager
    def enter_scope(self, label: Any, builder: Builder | None = None) -> Iterator[None]:
        """Append `label` to the node path and, if `builder` is given, lower into it."""
        outer = self.node_path, self.builder
        self.node_path, self.builder = (*self.node_path, label), builder or self.builder
        try:
            yield
        finally:
            self.node_path, self.builder = outer

    def defer_error(self, error: errors.Error) -> None:
        """Turn `error` into a check that always fails, so that it raises only if this code runs."""
        message, location = error.message, error.where or self.location
        # With symbolic input dimensions, only a lowering for the exact shapes confirms the error.
        failure = (
            PaddingGuardFailure(lambda: message, location, set())
            if self.shape_env.scope.input_symbols
            else StaticFailure(lambda: message, location)
        )
        self.builder.add_check(make_constant(False), failure)

    def _lower_control_flow(self, control_flow_op: ControlFlowOp) -> list[Any]:
        try:
            match control_flow_op:
                case Call():
                    return self.lower_call(control_flow_op.function, control_flow_op.operands)
                case Branch():
                    return conditional.lower_conditional(self, control_flow_op)
                case Loop():
                    return while_loop.lower_while_loop(self, control_flow_op)
        except DataDependentShape as error:
            error.outermost_control_flow_op = control_flow_op
            raise

    def _lower_kernel(self, node: Node, operands: list[Any]) -> Any:
        counters = [load_counter(self.builder, self.random, node)] if has_seed(node) else []
        packed, resources = pack_state(operands, counters)
        outputs = KernelSplicer(self, node, packed).splice_kernel()
        values = unpack_state(outputs, resources)[0]
        for counter in counters:
            store_counter(self.builder, self.random, node, counter)
        return values


def evaluate_structural_op(node: Node, operands: list[Any]) -> Any:
    """Return the outputs of an op that computes nothing, for compile-time or run-time values."""
    match node.op:
        case "Const":
            value = node.attrs["value"]
            return [value if isinstance(value, Text) else make_constant(value)]
        case op if op in CALLS:
            return Call(node.attrs["f"], operands)
        case "VarHandleOp":  # Inside a function. The importer turns the others into arguments.
            return [Resource(UNDEFINED)]
        case "_ReadRef" if isinstance(operands[0], Resource):
            if isinstance(operands[0].value, Undefined):
                name = node.inputs[0].node
                raise errors.InvalidArgumentError(f"variable {name!r} is uninitialized")
            return [operands[0].value]
    return operands
