"""Validates reachable nodes against their op definitions, so that later stages need not."""

import numpy as np

from graphlax import limits
from graphlax.errors import LimitError, ModelFormatError
from graphlax.graph import Graph, Node, describe_node
from graphlax.op_defs import CALLS, ArgDef, Opaque
from graphlax.values import Text


def check_node(node: Node) -> None:
    """Check the attributes that determine the number and dtypes of the inputs and outputs."""
    if definition := node.definition:
        for argument in (*definition.inputs, *definition.outputs):
            _check_argument_attributes(argument, node)
    if node.op == "Const":
        value = node.attrs.get("value")
        if not isinstance(value, np.ndarray | Text):
            raise ModelFormatError(f"attribute 'value' must be a tensor, got {value!r}")
        dtype = Opaque.STRING if isinstance(value, Text) else value.dtype
        if str(dtype) != str(node.attrs["dtype"]):
            raise ModelFormatError(
                f"attribute 'value' must have dtype {node.attrs['dtype']}, got {dtype}"
            )
    if node.op in CALLS:
        function = node.attrs.get("f")
        declared = len(node.attrs["Tin"]), len(node.attrs["Tout"])
        if not isinstance(function, Graph):
            raise ModelFormatError(f"attribute 'f' must be a function, got {function!r}")
        if declared != (len(function.arguments), len(function.results)):
            raise ModelFormatError(
                f"attributes 'Tin' and 'Tout' must have lengths {len(function.arguments)} and "
                f"{len(function.results)}, the argument and result counts of function "
                f"{function.name!r}, got {declared}"
            )


def _check_argument_attributes(argument: ArgDef, node: Node) -> None:
    def check_attribute(name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            if name not in node.attrs:
                raise ModelFormatError(
                    f"required attribute {name!r} is missing; it must be {expected}"
                )
            raise ModelFormatError(
                f"attribute {name!r} must be {expected}, got {node.attrs[name]!r}"
            )

    if name := argument.type_attr:
        check_attribute(name, isinstance(node.attrs.get(name), np.dtype | Opaque), "a dtype")
    if name := argument.type_list_attr:
        dtypes = node.attrs.get(name)
        is_valid = isinstance(dtypes, tuple) and all(
            isinstance(t, np.dtype | Opaque) for t in dtypes
        )
        check_attribute(name, is_valid, "a list of dtypes")
    if name := argument.number_attr:
        count = node.attrs.get(name)
        check_attribute(name, isinstance(count, int) and count >= 0, "a non-negative integer")
        if node.attrs[name] > limits.MAX_LIST_LENGTH:
            raise LimitError(
                f"attribute {name!r} is {count:,}, which exceeds "
                f"MAX_LIST_LENGTH={limits.MAX_LIST_LENGTH:,}"
            )


def check_edges(graph: Graph) -> None:
    """Check that each node of `graph` has its op's number of inputs, and that each input exists."""
    output_counts = {n.name: len(n.output_dtypes) for n in graph.nodes if n.definition}

    def check_tensors_exist(tensors: tuple[tuple[str, int], ...]) -> None:
        for name, output in tensors:
            if output >= output_counts.get(name, output + 1):
                raise ModelFormatError(
                    f"output index of node {name!r} must be less than {output_counts[name]}, got "
                    f"{output}"
                )

    check_tensors_exist(graph.results)
    for node in graph.nodes:
        try:
            check_tensors_exist(node.inputs)
            if definition := node.definition:
                expected = sum(len(arg_def.get_dtypes(node.attrs)) for arg_def in definition.inputs)
                if len(node.inputs) != expected:
                    raise ModelFormatError(
                        f"op {node.op!r} requires {expected} inputs, got {len(node.inputs)}"
                    )
        except ModelFormatError as error:
            raise error.set_location(describe_node(node.name, node.op, graph.name)) from None
