"""Imports `tf.custom_gradient`, `gradient_override_map` and `grad_func` as `_CustomGradient`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import attrs

from graphlax.errors import Error
from graphlax.graph import Graph, Node, Tensor
from graphlax.importers.graph_def.captures import Capture, is_forwarding_node
from graphlax.importers.graph_def.nodes import make_argument_node, make_call_node
from graphlax.op_defs import DType

if TYPE_CHECKING:
    from graphlax.importers.graph_def.bodies import Body


@attrs.frozen
class GradientRule:
    """A library function that maps cotangents and `captures` to gradients."""

    function: str
    differentiated_indices: tuple[int, ...]
    # A `Node` entry is a captured constant.
    captures: tuple[Capture | Node, ...]


# Takes the registered name of a gradient, the node that references it, and that node's body.
RuleFinder = Callable[[str, Node, "Body"], GradientRule | None]


def apply_custom_gradient(node: Node, registered_name: bytes, body: Body) -> Node:
    """Return the replacement for a `node` whose `_gradient_op_type` is `registered_name`."""
    name = registered_name.decode(errors="replace")
    definition = node.definition
    # A call's registered gradient is just the derivative of its function.
    if is_forwarding_node(node) or name == node.op or not definition or definition.is_stateful:
        return node
    if node.op == "IdentityN":
        gradient_node = attrs.evolve(node, op="_CustomGradient", attrs={"T": node.attrs["T"]})
    else:
        forward = body.add_node(attrs.evolve(node, name=f"{node.name}:forward"))
        outputs = tuple(Tensor(forward.node, index) for index in range(len(node.output_dtypes)))
        dtypes = node.output_dtypes + tuple(map(body.get_dtype, node.inputs))
        gradient_node = Node(node.name, "_CustomGradient", outputs + node.inputs, {"T": dtypes})

    # If the rule fails to import, the forward computation is unaffected.
    with contextlib.suppress(Error):
        rule = body.library.find_rule(name, node, body)
        if rule and not any(
            capture.name in body.library.unreachable_captures for capture in rule.captures
        ):
            return _attach_gradient_rule(gradient_node, rule, body)
    assert gradient_node.definition is not None
    return attrs.evolve(
        gradient_node, attrs={**gradient_node.definition.defaults, **gradient_node.attrs}
    )


def apply_gradient_function(function: Graph, gradient: Graph) -> Graph:
    """Return the `Defun` `function` with `gradient`, its `grad_func`, as its custom gradient.

    The arguments of `gradient` are the inputs of `function`, followed by the cotangents.
    """
    inputs = tuple(map(Tensor, function.arguments))
    forward = make_call_node(":forward", function, inputs)
    outputs = tuple(Tensor(forward.name, i) for i in range(len(function.results)))
    # TensorFlow cannot use such a gradient either, as when the Defun has captured a tensor.
    if (len(gradient.arguments), len(gradient.results)) != (len(inputs + outputs), len(inputs)):
        return function

    dtypes = forward.attrs["Tin"]
    unused = [make_argument_node(f":cotangent_{i}", dtype) for i, dtype in enumerate(dtypes)]
    captures, cotangents = gradient.arguments[: len(inputs)], gradient.arguments[len(inputs) :]
    rule = attrs.evolve(
        gradient,
        arguments=(*cotangents, *(node.name for node in unused), *captures),
        nodes=(*unused, *gradient.nodes),
    )
    attributes = {"T": forward.attrs["Tout"] + dtypes}
    gradient_node = Node(":gradient", "_CustomGradient", outputs + inputs, attributes)
    gradient_node = _attach_gradient(
        gradient_node, rule, range(len(outputs), len(gradient_node.inputs)), inputs, dtypes
    )
    return attrs.evolve(
        function,
        nodes=(*map(make_argument_node, function.arguments, dtypes), forward, gradient_node),
        results=tuple(Tensor(gradient_node.name, tensor.output) for tensor in outputs),
        targets=(forward.name,) if function.targets else (),
    )


def _attach_gradient_rule(gradient_node: Node, rule: GradientRule, body: Body) -> Node:
    gradient = body.library.get_function(rule.function)
    arity = len(gradient_node.inputs) + len(rule.captures), len(rule.differentiated_indices)
    if arity != (len(gradient.arguments), len(gradient.results)):
        raise Error(
            f"gradient function {rule.function!r} must have {arity[0]} arguments and {arity[1]} "
            f"results, got {len(gradient.arguments)} and {len(gradient.results)}"
        )

    argument_dtypes = {node.name: node.attrs["T"] for node in gradient.nodes if node.op == "_Arg"}
    dtypes = tuple(
        argument_dtypes[name] for name in gradient.arguments[len(gradient_node.inputs) :]
    )

    def resolve_capture(capture: Capture | Node, dtype: DType) -> Tensor:
        if isinstance(capture, Node):
            return body.add_node(capture)
        node, output = capture.tensor
        if (
            body.name in capture.functions
            and node == gradient_node.name
            and output < len(gradient_node.inputs)
        ):
            return gradient_node.inputs[output]
        return body.resolve_capture(attrs.evolve(capture, dtype=dtype), gradient_node.name)

    captures = tuple(map(resolve_capture, rule.captures, dtypes))
    return _attach_gradient(gradient_node, gradient, rule.differentiated_indices, captures, dtypes)


def _attach_gradient(
    gradient_node: Node,
    gradient: Graph,
    differentiated_indices: Iterable[int],
    captures: tuple[Tensor, ...],
    dtypes: tuple[DType, ...],
) -> Node:
    attributes = {
        "T": gradient_node.attrs["T"],
        "Tcaptures": dtypes,
        "gradient": gradient,
        "differentiated": tuple(differentiated_indices),
    }
    return attrs.evolve(gradient_node, inputs=gradient_node.inputs + captures, attrs=attributes)
