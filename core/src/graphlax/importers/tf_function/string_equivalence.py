"""Compares a trace whose strings are constants with one in which they are inputs."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graphlax.importers.tf_function.relaxation import is_seeded, list_nodes
from graphlax.importers.tf_function.traces import Trace

_FORWARDING_OPS = frozenset({"Placeholder", "Identity", "NoOp"})
_STRING = tf.string.as_datatype_enum


def are_traces_equivalent(
    static_trace: Trace, input_trace: Trace, arrays: Sequence[np.ndarray]
) -> bool:
    """Return whether `input_trace` is `static_trace` with the constants `arrays` as inputs.

    A scalar that no constant contains is rejected, since `is` may have compared it unobserved.
    """
    static_nodes, input_nodes = list_nodes(static_trace), list_nodes(input_trace)
    static_strings, input_strings = map(_collect_string_constants, (static_nodes, input_nodes))
    argument_strings = {item for array in arrays for item in array.flat}
    static_model, input_model = static_trace.model, input_trace.model
    return (
        all(array.ndim > 0 or array.item() in static_strings for array in arrays)
        and static_strings - argument_strings == input_strings - argument_strings
        and (static_model.structure, static_model.outputs)
        == (input_model.structure, input_model.outputs)
        and not any(map(is_seeded, static_nodes))  # Each trace has its own counters.
        and _summarize_nodes(static_nodes) == _summarize_nodes(input_nodes)
    )


def _is_string_literal(node: Any) -> bool:
    """Return whether `node` is a string constant, or stacks strings as a Python list does."""
    dtype_attribute = {"Const": "dtype", "Pack": "T"}.get(node.op)
    return dtype_attribute is not None and node.attr[dtype_attribute].type == _STRING


def _collect_string_constants(nodes: Sequence[Any]) -> set[bytes]:
    constants = (x for x in nodes if x.op == "Const" and _is_string_literal(x))
    return {item for node in constants for item in node.attr["value"].tensor.string_val}


def _summarize_nodes(nodes: Sequence[Any]) -> set[Hashable]:
    """Return the computations in `nodes`, without the nodes and edges that only pass strings."""
    kept = [x for x in nodes if x.op not in _FORWARDING_OPS and not _is_string_literal(x)]
    names = {node.name for node in kept if node.op not in ("Const", "Pack")}

    def summarize_node(node: Any) -> Hashable:
        if any(x.HasField("func") or x.list.func for x in node.attr.values()):
            return node.op  # Its operands and attributes include the captured inputs.
        attributes = frozenset(
            (key, value.SerializeToString(deterministic=True))
            for key, value in node.attr.items()
            if not key.startswith("_")
        )
        operands = tuple(x if x.partition(":")[0] in names else None for x in node.input)
        return node.op, attributes, operands

    return set(map(summarize_node, kept))
