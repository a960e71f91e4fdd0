"""EditDistance of string tokens, which the compiled kernel computes on integer ids."""

import itertools

import attrs
import numpy as np

from graphlax import Graph, HostKernelContext, Node, Opaque, Tensor
from graphlax_strings.arrays import map_elements
from graphlax_strings.registry import family

family.define_op("_InternStrings", inputs=["strings: N * string"], outputs=["ids: N * int64"])

# The indices of `hypothesis_values` and `truth_values` among the inputs.
VALUE_INPUT_INDICES = (1, 4)


@family.host_kernel("_InternStrings")
def intern_strings(ctx: HostKernelContext) -> list[np.ndarray]:
    """Replace each string by an id. Equal strings get equal ids, across all inputs."""
    distinct = dict.fromkeys(itertools.chain.from_iterable(x.flat for x in ctx.inputs()))
    id_by_string = {string: index for index, string in enumerate(distinct)}
    return [map_elements(id_by_string.__getitem__, x, np.int64) for x in ctx.inputs()]


@family.graph_pass()
def intern_edit_distance_tokens(graph: Graph) -> Graph:
    if not any(map(_is_string_edit_distance, graph.nodes)):
        return graph
    return attrs.evolve(graph, nodes=tuple(x for node in graph.nodes for x in _rewrite_node(node)))


def _is_string_edit_distance(node: Node) -> bool:
    return node.op == "EditDistance" and node.attrs.get("T") is Opaque.STRING


def _rewrite_node(node: Node) -> list[Node]:
    if not _is_string_edit_distance(node):
        return [node]
    inputs = list(node.inputs)
    tokens = tuple(inputs[index] for index in VALUE_INPUT_INDICES)
    intern_node = Node(f"{node.name}/_intern", "_InternStrings", tokens, {"N": len(tokens)})
    for output, index in enumerate(VALUE_INPUT_INDICES):
        inputs[index] = Tensor(intern_node.name, output)
    attributes = {**node.attrs, "T": np.dtype(np.int64)}
    return [intern_node, attrs.evolve(node, inputs=tuple(inputs), attrs=attributes)]
