"""The pass that turns TF1's Switch and Merge graphs into While, If and Case nodes.

1. `frames` finds the nodes of each loop, and `saved_handles` rewrites the handles that a loop
   saves for its gradient.
2. `liveness` computes when each node runs, and converts the graph to guarded `steps`.
3. `schedule` groups steps into conditionals, and `builder` and `loops` build functions from them.
"""

import attrs

from graphlax import Graph, Node
from graphlax_control_flow.registry import family
from graphlax_control_flow.tf1.builder import FunctionBuilder
from graphlax_control_flow.tf1.frames import build_frame_tree
from graphlax_control_flow.tf1.liveness import Liveness
from graphlax_control_flow.tf1.saved_handles import share_saved_handles

REF_OPS = {f"Ref{op}": op for op in ("Enter", "Exit", "Switch", "Merge", "NextIteration")}


@family.graph_pass(*REF_OPS, *REF_OPS.values(), "LoopCond", "ControlTrigger", "_SwitchN")
def structure_control_flow(graph: Graph) -> Graph:
    nodes = share_saved_handles([_replace_ref_op(node) for node in graph.nodes])
    liveness = Liveness(nodes, graph.results)
    liveness.visit_members(build_frame_tree(nodes, graph.results), base={})
    results = [
        liveness.require_live_value(tensor, {}, f"result:{i}")
        for i, tensor in enumerate(graph.results)
    ]
    function = FunctionBuilder(graph.name, liveness.dtypes)
    function.add_steps(liveness.steps, results)
    return attrs.evolve(function.build_graph(results), arguments=graph.arguments)


def _replace_ref_op(node: Node) -> Node:
    """Replace a Ref op by its plain form, since a ref is a resource and flows like any value."""
    return attrs.evolve(node, op=REF_OPS[node.op]) if node.op in REF_OPS else node
