"""Inserts a `_ReadRef` wherever a TF1 ref variable is used as a value.

TensorFlow reads a ref without copying, and assigns in place. So `variable/read`, and a copy of it
that enters a loop or a branch, have the variable's value at the time when they are *used*. If a
variable is written, such nodes therefore remain refs, and each consumer gets its own read.
"""

from collections.abc import Mapping

import attrs

from graphlax.graph import Graph, Node, Tensor
from graphlax.importers.graph_def.toposort import MERGE_OPS
from graphlax.op_defs import DType

REF_ALIAS_OPS = {"Identity": "RefIdentity", "Switch": "RefSwitch", "Enter": "RefEnter"}
READ_ONLY_REF_OPS = {
    *REF_ALIAS_OPS.values(),
    "RefMerge",
    "RefExit",
    "RefNextIteration",
    "IsVariableInitialized",
}
# A control edge from one of these orders no write, and would put the read in the wrong frame.
UNORDERED_OPS = {"_Arg", "Const", "Switch", "RefSwitch", "Enter", "RefEnter"}


def insert_ref_reads(graph: Graph, variables: Mapping[str, DType]) -> Graph:
    """Return `graph` with explicit reads. `variables` maps each ref variable node to its dtype."""
    dtypes = dict(variables)
    dtypes |= {n.name: n.attrs["dtype"] for n in graph.nodes if n.op == "TemporaryVariable"}
    if not dtypes:
        return graph
    origins = _find_ref_origins(graph, dtypes, aliased=set(dtypes))
    written = {
        origins[tensor.node]
        for node in graph.nodes
        if node.op not in READ_ONLY_REF_OPS
        for tensor, is_ref in _list_inputs_with_ref_flags(node)
        if is_ref and tensor.node in origins
    }
    origins = _find_ref_origins(graph, dtypes, aliased=written)
    ops = {node.name: node.op for node in graph.nodes}
    nodes: list[Node] = []

    def insert_read(tensor: Tensor, name: str, control_inputs: tuple[str, ...]) -> Tensor:
        is_index = ops[tensor.node] == "RefMerge" and tensor.output == 1
        if tensor.node not in origins or is_index:
            return tensor
        nodes.append(
            Node(name, "_ReadRef", (tensor,), {"T": dtypes[origins[tensor.node]]}, control_inputs)
        )
        return Tensor(name)

    for node in graph.nodes:
        if node.name in dtypes:
            nodes.append(node)
            continue
        if node.name in origins and node.op in REF_ALIAS_OPS:
            node = attrs.evolve(node, op=REF_ALIAS_OPS[node.op])
        control_inputs = node.control_inputs
        if node.op not in MERGE_OPS and any(origins.get(t.node) in written for t in node.inputs):
            producers = [name for name, _ in node.inputs if ops[name] not in UNORDERED_OPS]
            control_inputs = tuple(dict.fromkeys([*control_inputs, *producers]))
        inputs = tuple(
            tensor if is_ref else insert_read(tensor, f"{node.name}:read_{index}", control_inputs)
            for index, (tensor, is_ref) in enumerate(_list_inputs_with_ref_flags(node))
        )
        nodes.append(node if inputs == node.inputs else attrs.evolve(node, inputs=inputs))

    # A fetched ref returns the variable's value at the end of the run.
    fetched = [name for name, _ in graph.results if ops[name] not in UNORDERED_OPS]
    final_control_inputs = tuple(dict.fromkeys([*fetched, *graph.targets])) if written else ()
    results = tuple(
        insert_read(tensor, f":result_{i}", final_control_inputs)
        for i, tensor in enumerate(graph.results)
    )
    return attrs.evolve(graph, nodes=tuple(nodes), results=results)


def _find_ref_origins(
    graph: Graph, variables: Mapping[str, DType], aliased: set[str]
) -> dict[str, str]:
    """Map each node that outputs a ref to its variable.

    The variables in `aliased` are also followed through the ops of `REF_ALIAS_OPS`.
    """
    origins = {name: name for name in variables}
    for node in graph.nodes:
        origin = origins.get(node.inputs[0].node) if node.inputs else None
        if origin is None or node.name in origins or node.definition is None:
            continue
        has_ref_output = any(output.is_ref for output in node.definition.outputs)
        is_alias = node.op in REF_ALIAS_OPS and node.attrs.get("is_constant", True)
        if has_ref_output or (is_alias and origin in aliased):
            origins[node.name] = origin
    return origins


def _list_inputs_with_ref_flags(node: Node) -> list[tuple[Tensor, bool]]:
    """Return each input of `node`, paired with whether the op takes it as a ref."""
    if node.definition is None:
        return [(tensor, False) for tensor in node.inputs]
    ref_flags = (
        arg_def.is_ref for arg_def in node.definition.inputs for _ in arg_def.get_dtypes(node.attrs)
    )
    return list(zip(node.inputs, ref_flags, strict=True))
