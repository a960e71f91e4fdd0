"""Resolves a kernel's queries against the program that has been lowered so far."""

from typing import TYPE_CHECKING, Any

import jax
from jax import lax

from graphlax.errors import UnsupportedOpError
from graphlax.graph import Node, Tensor
from graphlax.ir.values import make_constant
from graphlax.lowering import capacities
from graphlax.lowering.kernel_queries import (
    RANDOM_IN_PURE_FUNCTION,
    CallQuery,
    CapacityQuery,
    ConstantQuery,
    GraphBreakQuery,
    LengthQuery,
    Query,
    RandomKeyQuery,
    ShapeArithmeticQuery,
    StaticResult,
    TryConstantQuery,
)
from graphlax.lowering.shape_environment import Frame, NodePath
from graphlax.lowering.size_evaluation import is_shape_arithmetic
from graphlax.lowering.state_threading import pack_state, unpack_state
from graphlax.op_defs import CALLS
from graphlax.values import Undefined

if TYPE_CHECKING:
    from graphlax.lowering.lower_graph import Lowering


def resolve_query(lowering: "Lowering", node: Node, query: Query) -> Any:
    shape_env, insertion_point = lowering.shape_env, lowering.insertion_point
    match query:
        case TryConstantQuery(var):
            return StaticResult(shape_env.try_evaluate_constant(insertion_point.builder, var))
        case ShapeArithmeticQuery(var):
            return StaticResult(is_shape_arithmetic(insertion_point.builder, var))
        case ConstantQuery(var, speculated_value, input_name):
            return StaticResult(
                shape_env.resolve_value(
                    insertion_point,
                    var,
                    _describe_queried_value(node, input_name),
                    speculated_value,
                )
            )
        case GraphBreakQuery(size, intermediates):
            leaves, structure = jax.tree.flatten(intermediates)
            size, resolved = shape_env.query_value(
                insertion_point, size, _describe_queried_value(node), leaves
            )
            return StaticResult(size), jax.tree.unflatten(structure, resolved)
        case LengthQuery(var):
            if (
                shape_env.max_list_length
                and not lowering.kernels.options.padded_outputs
                and var.value is None
                and _is_output_only_returned(insertion_point.node_path)
            ):
                capacities.emit_capacity_guard(insertion_point, var, shape_env.max_list_length)
                return StaticResult(make_constant(shape_env.max_list_length))
            description = "the length of a list (max_list_size applies only to a returned list)"
            return StaticResult(shape_env.resolve_value(insertion_point, var, description))
        case CapacityQuery(required_length, current_capacity):
            return StaticResult(
                capacities.choose_capacity(
                    shape_env, insertion_point, required_length, current_capacity
                )
            )
        case RandomKeyQuery():
            if isinstance(lowering.random.value, Undefined):
                raise UnsupportedOpError(RANDOM_IN_PURE_FUNCTION.format(op=node.op))
            key, draw_count, _ = lowering.random.value
            incremented = insertion_point.builder.emit_call(
                lax.add, draw_count, make_constant(1, draw_count.dtype)
            )
            lowering.random.value = lowering.random.value._replace(draw_count=incremented)
            return key, draw_count
        case CallQuery(packed, function):
            operands, resources = unpack_state(packed)
            return pack_state(lowering.lower_call(function, operands), resources)[0]


def _is_output_only_returned(node_path: NodePath) -> bool:
    """Return whether output 0 of the node at `node_path` is used only as a model output."""
    indices = [0]
    frames = [part for part in node_path if isinstance(part, Frame)]
    for node, graph in reversed(frames):
        tensors = {Tensor(node.name, index) for index in indices}
        for user in graph.nodes:
            if not tensors.isdisjoint(user.inputs):
                if user.op != "Identity":
                    return False
                tensors.add(Tensor(user.name))
        indices = [i for i, result in enumerate(graph.results) if result in tensors]
    return all(node.op in CALLS for node, _ in frames[:-1])


def _describe_queried_value(node: Node, input_name: str | None = None) -> str:
    if input_name is None:
        return f"a size computed from the values of {', '.join(map(str, node.inputs))}"
    assert node.definition is not None
    names = [x.name for x in node.definition.inputs for _ in x.get_dtypes(node.attrs)]
    return f"the value of its input {input_name!r} ({node.inputs[names.index(input_name)]})"
