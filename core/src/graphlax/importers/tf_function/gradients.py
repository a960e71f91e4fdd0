"""Traces the Python gradient functions that `tf.custom_gradient` registered."""

from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops

from graphlax.errors import UnsupportedOpError
from graphlax.graph import Node, Tensor
from graphlax.importers.graph_def.bodies import Body
from graphlax.importers.graph_def.captures import Capture
from graphlax.importers.graph_def.gradients import GradientRule
from graphlax.importers.graph_def.library import get_function_defs
from graphlax.importers.graph_def.schemas import Proto
from graphlax.importers.tf_function.captures import read_captured_constant
from graphlax.importers.tf_function.variables import VariableSet

# A gradient rule may call its own forward function, so the tracing depth must be bounded.
MAX_DERIVATIVE_ORDER = 3


class GradientRuleTracer:
    """A `RuleFinder` that traces each rule and adds the resulting FunctionDefs to `functions`."""

    def __init__(self, graph: Any, functions: dict[str, Proto], variables: VariableSet) -> None:
        self._functions = functions
        self._variables = variables
        self._pending_graphs = [(graph, 0)]
        # For each function, its FuncGraph and the order of the derivative that it belongs to.
        self._graphs: dict[str, tuple[Any, int]] = {}
        # The rules that were returned, by the names of the function and the node.
        self.traced_rules: dict[tuple[str, str], GradientRule] = {}

    def __call__(self, registered_name: str, node: Node, body: Body) -> GradientRule | None:
        self._index_nested_graphs()
        graph, order = self._graphs.get(body.name, (None, MAX_DERIVATIVE_ORDER))
        if order == MAX_DERIVATIVE_ORDER:
            return None
        try:
            concrete, differentiated_indices = _trace_gradient_rule(
                registered_name, graph.get_operation_by_name(node.name)
            )
        except Exception:  # The user's code may raise anything; only differentiation needs it.
            return None
        name = concrete.function_def.signature.name
        self._functions |= get_function_defs(concrete.graph.as_graph_def())
        self._functions[name] = concrete.function_def
        self._graphs[name] = concrete.graph, order + 1
        self._pending_graphs.append(self._graphs[name])
        captures = (
            self._resolve_capture(tensor, f":{name}/{index}", concrete.variables)
            for index, tensor in enumerate(concrete.captured_inputs)
        )
        rule = self.traced_rules[body.name, node.name] = GradientRule(
            name, differentiated_indices, tuple(captures)
        )
        return rule

    def _index_nested_graphs(self) -> None:
        while self._pending_graphs:
            graph, order = self._pending_graphs.pop()
            for key, function in graph._functions.items():
                # A TF1 `Defun` keeps no graph.
                name = tf.compat.as_str(key)
                if name not in self._graphs and hasattr(function, "graph"):
                    self._graphs[name] = function.graph, order
                    self._pending_graphs.append(self._graphs[name])

    def _resolve_capture(self, tensor: Any, name: str, variables: Any) -> Capture | Node:
        if not tf.is_symbolic_tensor(tensor):
            variable = tensor.dtype == tf.resource and self._variables.resolve_handle(
                tensor, variables
            )
            return Capture(variable=variable) if variable else read_captured_constant(name, tensor)
        owners = frozenset(key for key, (graph, _) in self._graphs.items() if graph is tensor.graph)
        if not owners:
            raise UnsupportedOpError(
                f"captured tensor {tensor.name!r} must belong to a function of the model, got a "
                f"tensor of graph {getattr(tensor.graph, 'name', tensor.graph)!r}"
            )
        source_tensor = Tensor(tensor.op.name, tensor.value_index)
        parameters = self._functions[min(owners)].signature.input_arg
        for placeholder, parameter in zip(tensor.graph.inputs, parameters, strict=False):
            if placeholder is tensor:
                source_tensor = Tensor(parameter.name)
        return Capture(functions=owners, tensor=source_tensor)


def _trace_gradient_rule(registered_name: str, op: Any) -> tuple[Any, tuple[int, ...]]:
    """Trace the gradient of `op`, with one cotangent per input of the `_CustomGradient` node.

    Return the ConcreteFunction, and the indices of the inputs that have a gradient.
    """
    gradient_function = ops.gradient_registry.lookup(registered_name)
    forward_outputs = [] if op.type == "IdentityN" else list(op.outputs)
    differentiated_indices: list[int] = []

    def compute_gradients(*cotangents: Any) -> list[Any]:
        gradients = tf.nest.flatten(gradient_function(op, *cotangents[: len(op.outputs)]))
        pairs = zip(gradients, op.inputs, strict=True)
        defined_gradients = {
            i: (dx, x) for i, (dx, x) in enumerate(pairs, len(forward_outputs)) if dx is not None
        }
        differentiated_indices[:] = defined_gradients
        return [tf.convert_to_tensor(dx, x.dtype) for dx, x in defined_gradients.values()]

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in [*forward_outputs, *op.inputs]]
    concrete = tf.function(compute_gradients, autograph=False).get_concrete_function(*specs)
    return concrete, tuple(differentiated_indices)
