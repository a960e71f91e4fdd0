import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.function import Defun

import graphlax
from graphlax.importers import import_file
from graphlax.op_defs import ArgDef, OpDef

tf1 = tf.compat.v1
X = np.float32([1, 2])
FLOAT_ATTR = "attr { key: 'T' value { type: DT_FLOAT } }"
INPUT_NODE = "node { name: 'x' op: 'Placeholder' attr { key: 'dtype' value { type: DT_FLOAT } } }"
NEGATE_NODE = f"node {{ name: 'y' op: 'Neg' input: 'x' {FLOAT_ATTR} }}"


def import_graph(path, *args, **options):
    return import_file(path, **options).bind_arguments(args, {})[0].graph


def test_nodes_are_pruned_sorted_and_get_default_attributes(graph_writer):
    path = graph_writer(f"""
        node {{ name: 'z' op: 'MatMul' input: ['y', 'x:0'] device: '/job:ps' {FLOAT_ATTR}
               attr {{ key: '_output_shapes' value {{ list {{ shape {{ }} }} }} }} }}
        node {{ name: 'dead' op: 'NoSuchOp' input: 'nowhere' }}
        {NEGATE_NODE} {INPUT_NODE}""")
    nodes = import_graph(path, X, outputs=["z"]).nodes
    assert [node.op for node in nodes] == ["_Arg", "Neg", "MatMul"]
    assert nodes[-1].attrs["transpose_a"] is False
    assert "_output_shapes" not in nodes[-1].attrs


def test_text_format_pb_file_with_bom_and_crlf_is_parsed(tmp_path):
    (tmp_path / "graph.pb").write_text(f"{INPUT_NODE}\r\n# A comment.\r{NEGATE_NODE}", "utf-8-sig")
    assert graphlax.load(tmp_path, outputs="y")(x=2) == [-2]


def test_non_utf8_text_raises_an_encoding_error(tmp_path):
    (tmp_path / "graph.pbtxt").write_text(f"{INPUT_NODE}\n{NEGATE_NODE}", "utf-16")
    with pytest.raises(graphlax.ModelFormatError, match=r"graph\.pbtxt.*utf-8"):
        graphlax.load(tmp_path, outputs="y")


@pytest.mark.parametrize(("producer", "shape"), [(21, None), (22, ())])
def test_empty_shape_is_unknown_in_old_files(graph_writer, producer, shape):
    scalar = INPUT_NODE[:-1] + "attr { key: 'shape' value { shape { } } } }"
    source = import_file(
        graph_writer(f"{scalar} versions {{ producer: {producer} }}"), outputs=["x"]
    )
    assert source.bind_arguments((1.0,), {})[0].inputs[0].shape == shape


@pytest.mark.parametrize(
    "dtype", ["float16", ml_dtypes.bfloat16, "float64", "int8", "uint64", "complex64", "bool"]
)
def test_truncated_constant_is_padded_with_its_last_value(graph_writer, tf1_graph, dtype):
    values = np.array([0, 1], dtype)
    proto = tf.make_tensor_proto(values[0])
    proto.MergeFrom(tf.make_tensor_proto(values[1]))
    proto.tensor_shape.dim.add(size=4)
    tf.constant(values, name="c")
    graph_def = tf1_graph.as_graph_def()
    graph_def.node[0].attr["value"].tensor.CopyFrom(proto)
    (node,) = import_graph(graph_writer(graph_def), outputs=["c"]).nodes
    np.testing.assert_array_equal(node.attrs["value"], values[[0, 1, 1, 1]], strict=True)


def test_splat_constant_is_a_broadcast_view(graph_writer, tf1_graph):
    tf.constant(7.0, shape=[1000, 1000], name="c")
    (node,) = import_graph(graph_writer(tf1_graph.as_graph_def()), outputs=["c"]).nodes
    assert (node.attrs["value"].strides, node.attrs["value"][5, 5]) == ((0, 0), 7)


def test_intermediate_tensors_and_default_placeholders_can_be_fed(graph_writer, tf1_graph):
    x = tf1.placeholder(tf.float32, [2], "x")
    a, b = tf.unstack(x, name="parts")
    tf.add(a * tf1.placeholder_with_default(10.0, [], "scale"), b, "y")
    path = graph_writer(tf1_graph.as_graph_def())
    assert graphlax.load(path, outputs=["y"])(X) == [12]
    assert graphlax.load(path, inputs=["scale", "parts:1", "x:0"], outputs=["y"])(2, 5, X) == [7]
    with pytest.raises(graphlax.InvalidArgumentError, match="x:0"):
        import_file(path, inputs=["parts:1"], outputs=["y"])
    with pytest.raises(graphlax.ModelFormatError, match="did you mean 'scale'"):
        import_file(path, inputs=["scael"], outputs=["y"])
    with pytest.raises(graphlax.ModelFormatError, match="'parts:2' must be less than 2"):
        import_file(path, outputs=["parts:2"])


def test_library_function_is_callable_as_an_op(graph_writer):
    path = graph_writer(f"""{INPUT_NODE} node {{ name: 'y' op: 'Both' input: 'x' }}
        library {{ function {{
          signature {{ name: 'Both' input_arg {{ name: 'a' type: DT_FLOAT }}
            output_arg {{ name: 'p' type: DT_FLOAT }} output_arg {{ name: 'q' type: DT_FLOAT }} }}
          node_def {{ name: 'n' op: 'Neg' input: 'a' {FLOAT_ATTR} }}
          ret {{ key: 'p' value: 'a' }} ret {{ key: 'q' value: 'n:y:0' }} }} }}""")
    assert graphlax.load(path, outputs=["y:1", "y:0"])(3) == [-3, 3]


def test_defun_runs_stateful_nodes_and_uses_grad_func(graph_writer, tf1_graph):
    @Defun(tf.float32, tf.float32, tf.float32)
    def compute_gradients(a, b, dy):
        return 7 * dy, a * dy

    @Defun(tf.float32, tf.float32, grad_func=compute_gradients)
    def add_operands_with_assertion(a, b):
        tf.Assert(a > 0, ["not positive"])
        return a + b

    inputs = [tf1.placeholder(tf.float32, [], name) for name in "ab"]
    y = tf.square(add_operands_with_assertion(*inputs), "y")
    loaded = graphlax.load(graph_writer(tf1_graph.as_graph_def()), inputs=["a", "b"], outputs=["y"])
    with tf1.Session() as session:
        expected = session.run(tf.gradients(y, inputs), {"a:0": 2, "b:0": 3})
        with pytest.raises(tf.errors.InvalidArgumentError):
            session.run(y, {"a:0": -2, "b:0": 3})
    assert list(jax.grad(lambda a, b: loaded(a, b)[0], (0, 1))(2.0, 3.0)) == expected
    with pytest.raises(graphlax.InvalidArgumentError, match="not positive"):
        loaded(-2, 3)


def test_custom_op_uses_the_plugin_definition(graph_writer):
    path = graph_writer(f"{INPUT_NODE} node {{ name: 'y' op: 'CustomOp' input: 'x' }}")
    float32 = np.dtype("float32")
    definition = OpDef("CustomOp", (ArgDef("a", float32),), (ArgDef("b", float32),), {"k": 3})
    assert import_graph(path, X, outputs=["y"]).nodes[-1].definition is None
    node = import_graph(path, X, outputs=["y"], definitions={"CustomOp": definition}).nodes[-1]
    assert (node.definition, node.attrs) == (definition, {"k": 3})


def read_variable_after_assignment(v):
    with tf.control_dependencies([tf1.assign_add(v, 1.0)]):
        return [v * 2]


def read_variable_between_assignments(v):
    before = v * 2
    with tf.control_dependencies([before]):
        return [before, v + tf1.assign(v, 5.0)]


def fetch_refs_after_assignments(v):
    first = tf1.assign_add(v, 1.0)
    with tf.control_dependencies([first]):
        return [first, tf1.assign_add(v, 1.0)]


def read_variable_in_loop(v):
    def run_body(i, total):
        with tf.control_dependencies([tf1.assign_add(v, tf.cast(i, tf.float32))]):
            total += v
        with tf.control_dependencies([total]):
            return i + 1, total

    return tf1.while_loop(lambda i, _: i < 4, run_body, [0, 0.0], parallel_iterations=1)


def write_variable_in_branch(v):
    branch_result = tf1.cond(
        v > 1.5, lambda: tf1.assign(v, 0.0) + 0, lambda: tf1.assign_add(v, 1.0) + 0
    )
    return [branch_result + v]


@pytest.mark.parametrize(
    "build_fetches",
    [
        read_variable_after_assignment,
        read_variable_between_assignments,
        fetch_refs_after_assignments,
        read_variable_in_loop,
        write_variable_in_branch,
    ],
)
def test_ref_variable_reads_match_tensorflow(tmp_path, tf1_graph, build_fetches):
    fetches = [tensor.name for tensor in build_fetches(tf1.get_variable("v", initializer=1.0))]
    with tf1.Session() as session:
        session.run(tf1.global_variables_initializer())
        prefix = tf1.train.Saver().save(session, str(tmp_path / "model"))
        loaded = graphlax.load(prefix, outputs=fetches)
        for _ in range(2):
            assert loaded() == session.run(fetches)


def test_operation_as_an_output_runs_and_returns_none(graph_writer, tf1_graph):
    v = tf1.get_variable("v", initializer=4.0)
    tf.group(v.initializer, name="init")
    loaded = graphlax.load(graph_writer(tf1_graph.as_graph_def()), outputs=["init"])
    assert loaded() == [None]
    assert loaded.variables == {"v": 4}


def test_string_placeholder_is_an_input(graph_writer, tf1_graph):
    tf.identity(tf1.placeholder(tf.string, [], "wav"), "copy")
    function = graphlax.load(graph_writer(tf1_graph.as_graph_def()), outputs=["copy"])
    assert function(b"RIFF")[0].item() == b"RIFF"


def test_loading_a_graph_does_not_import_tensorflow(affine_directory):
    code = "import sys, graphlax; graphlax.load(sys.argv[1]); print('tensorflow' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code, affine_directory]).strip() == b"False"
    )
