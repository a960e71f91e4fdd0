"""Determines whether TensorFlow inlines the functions of a node."""

from collections.abc import Mapping

from graphlax.control_flow import is_conditional, is_loop
from graphlax.graph import Node
from graphlax.importers.graph_def.schemas import Proto
from graphlax.op_defs import CALLS


def is_non_inlined_call(node: Node, proto: Proto, functions: Mapping[str, Proto]) -> bool:
    """Return whether `node` is not inlined, so that TensorFlow computes even its unused inputs."""
    if node.op in CALLS:
        function = functions[node.attrs["f"].name]
        is_compiled = _is_flag_set(proto, "_XlaMustCompile") or _is_flag_set(
            function, "_XlaMustCompile"
        )
        return is_compiled or _is_flag_set(function, "_noinline")
    # Only TensorFlow's own ops have the attribute, so a plugin's op is always treated as inlined.
    if node.custom_definition is None and (is_loop(node) or is_conditional(node)):
        return not _is_flag_set(proto, "_lower_using_switch_merge")
    return False


def _is_flag_set(proto: Proto, attribute: str) -> bool:
    return attribute in proto.attr and proto.attr[attribute].b
