"""Graphs that are very long or deeply nested, or whose tensors exceed the size limit."""

import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax import limits
from graphlax.testing import assert_same

FLOAT = tf.float32.as_datatype_enum
OVERSIZED_ELEMENT_COUNT = np.int64(10**12)


def load_graph(graph, output, directory):
    path = directory / "model.pb"
    path.write_bytes(graph.SerializeToString())
    return graphlax.load(path, inputs=["x:0"], outputs=[output])


def make_placeholder_graph():
    graph = tf.compat.v1.GraphDef()
    graph.node.add(name="x", op="Placeholder").attr["dtype"].type = FLOAT
    return graph


def test_long_chain_of_ops_runs(tmp_path):
    graph, length = make_placeholder_graph(), 5_000
    for i in range(length):
        inputs = [graph.node[-1].name, "x"]
        graph.node.add(name=f"sum{i}", op="AddV2", input=inputs).attr["T"].type = FLOAT
    assert load_graph(graph, graph.node[-1].name, tmp_path)(np.float32(1)) == [length + 1]


def test_branches_nested_to_max_depth_run(tmp_path):
    graph, last_level = make_placeholder_graph(), limits.MAX_FUNCTION_DEPTH - 1

    def configure_if_node(node, level):
        node.op = "If"
        node.input.extend(["x", "x"])
        node.attr["Tcond"].type = FLOAT
        node.attr["Tin"].list.type.append(FLOAT)
        node.attr["Tout"].list.type.append(FLOAT)
        node.attr["then_branch"].func.name = f"level{level}"
        node.attr["else_branch"].func.name = f"level{last_level}"

    configure_if_node(graph.node.add(name="y"), 0)
    for level in range(last_level + 1):
        function = graph.library.function.add(signature={"name": f"level{level}"})
        function.signature.input_arg.add(name="x", type=FLOAT)
        function.signature.output_arg.add(name="result", type=FLOAT)
        function.ret["result"] = "x" if level == last_level else "y:output:0"
        if level < last_level:
            configure_if_node(function.node_def.add(name="y"), level + 1)
    assert_same(load_graph(graph, "y:0", tmp_path)(np.float32(2)), [np.float32(2)])


def make_long_list(n, **options):
    return tf.TensorArray(tf.float32, tf.cast(n // 1000, tf.int32), **options)


OVERSIZED_FUNCTIONS = {
    "fill": lambda n: tf.reduce_sum(tf.fill([n], 1.0)),
    "range": lambda n: tf.range(n),
    "tile": lambda n: tf.tile([1.0, 2.0], [n]),
    "size-of-a-size": lambda n: tf.zeros([tf.reduce_max(tf.range(n)) % 3]),
    "list": lambda n: make_long_list(n, element_shape=[1000]).stack(),
}


@pytest.mark.parametrize("name", OVERSIZED_FUNCTIONS)
def test_oversized_tensor_raises_limit_error(name):
    with pytest.raises(graphlax.LimitError, match="larger than 256 GiB"):
        graphlax.convert(OVERSIZED_FUNCTIONS[name])(OVERSIZED_ELEMENT_COUNT)
