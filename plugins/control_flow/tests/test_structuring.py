"""The graphs that the TF1 pass produces, and the errors that it raises."""

import attrs
import numpy as np
import pytest

import graphlax
from graphlax import Graph, Node, Tensor
from graphlax_control_flow.tf1 import structure_control_flow

FLOAT = np.dtype(np.float32)
LOOP = """
    enter = Enter x; limit = Enter y; merge = Merge enter next
    less = Less merge limit; test = LoopCond less; switch = Switch merge test
    step = Add switch:1 limit; next = NextIteration step; out = Exit switch
"""


def parse_graph(text, result="out"):
    """Parse statements of the form `name = Op input input:1`. The arguments are x, y, p and q."""
    nodes = [Node(name, "_Arg", attrs={"T": FLOAT}) for name in "xy"]
    nodes += [Node(name, "_Arg", attrs={"T": np.dtype(bool)}) for name in "pq"]
    for statement in filter(str.strip, text.replace("\n", ";").split(";")):
        name, _, op, *inputs = statement.split()
        tensors = tuple(Tensor(x.partition(":")[0], int(x.partition(":")[2] or 0)) for x in inputs)
        attributes = {"T": FLOAT, "N": len(inputs), "frame_name": "loop"}
        nodes.append(Node(name, op, tensors, attributes))
    return Graph("model", tuple("xypq"), tuple(nodes), (Tensor(result),))


def list_ops(graph):
    return [node.op for node in graph.nodes if node.op != "_Arg"]


def test_a_loop_returns_its_invariants_unchanged():
    (loop,) = (
        node for node in structure_control_flow(parse_graph(LOOP)).nodes if node.op == "While"
    )
    body = loop.attrs["body"]
    assert loop.inputs == (Tensor("x"), Tensor("y"))
    assert list_ops(loop.attrs["cond"]) == ["Less", "Identity"]
    assert list_ops(body) == ["Add"]
    assert body.results == (Tensor("step"), Tensor(body.arguments[1]))


def test_a_conditional_is_not_split_by_node_order():
    graph = parse_graph("""
        s = Switch x p; a = Sin s:1; m = Merge s a; use = Exp m
        late = Cos y; t = Switch late p; b = Tanh t; n = Merge b t:1; out = Add use n
    """)
    assert list_ops(structure_control_flow(graph)) == ["Cos", "If", "Exp", "Add"]


def test_a_step_is_deferred_to_the_conditional_that_uses_it():
    graph = parse_graph("""
        s = Switch x p; a = Sin s:1; early = Cos s:1; m = Merge s a; use = Exp m
        t = Switch use p; b = Mul t:1 early; out = Merge t b
    """)
    branches = [x.attrs["then_branch"] for x in structure_control_flow(graph).nodes if x.op == "If"]
    assert list(map(list_ops, branches)) == [["Sin"], ["Cos", "Mul"]]


def test_long_graphs_are_structured_without_recursion():
    count = 1500
    statements = (
        f"s{i} = Switch m{i} p; a{i} = Sin s{i}:1; m{i + 1} = Merge s{i} a{i}" for i in range(count)
    )
    graph = parse_graph(";".join(["m0 = Sin x", *statements]), f"m{count}")
    assert list_ops(structure_control_flow(graph)) == ["Sin", *["If"] * count]


MALFORMED = {
    "not inside a loop": parse_graph("out = Exit x"),
    "different frames": parse_graph(LOOP.replace("switch:1 limit", "switch:1 y")),
    "output 'step:0' must be outside every loop": parse_graph(LOOP, "step"),
    "0 LoopCond nodes": parse_graph(LOOP.replace("LoopCond", "Identity")),
    "one Enter and one NextIteration": parse_graph(LOOP.replace("enter next", "enter limit next")),
    "must be a Merge, got op 'Exit'": parse_graph(LOOP.replace("Exit switch", "Exit next")),
    "only on the predicate of the loop": parse_graph(LOOP.replace("Exit switch", "Exit switch:1")),
    "depends on itself": parse_graph(
        LOOP + "again = Enter out; sum = Add switch again; last = Exit sum", "last"
    ),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_malformed_control_flow_raises(message):
    with pytest.raises(graphlax.ModelFormatError, match=message):
        structure_control_flow(MALFORMED[message])


def test_targets_are_kept():
    graph = attrs.evolve(
        parse_graph("s = Switch x p; check = CheckNumerics s:1", "x"), targets=("check",)
    )
    structured = structure_control_flow(graph)
    (conditional,) = (node for node in structured.nodes if node.op == "If")
    assert structured.targets == (conditional.name,)
    assert conditional.attrs["then_branch"].targets == ("check",)
