"""Init ops and resource initializers leave the variables as TensorFlow's loaders do."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax

tf1 = tf.compat.v1


def add_control_dependency(operation, build_operation):
    with tf.control_dependencies([operation]):
        return tf.group(build_operation())


def initialize_table():
    tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["key"], [1.0]), 0.0)
    return tf1.tables_initializer()


def increment_variable_in_loop(used, _):
    def run_body(index):
        with tf.control_dependencies([used.assign_add([1.0, 1.0])]):
            return index + 1

    return tf.while_loop(lambda index: index < 3, run_body, [0])


INIT_OPS = {
    "order-through-table": lambda used, _: add_control_dependency(
        add_control_dependency(used.assign([1.0, 8.0]), initialize_table),
        lambda: used.assign_add([1.0, 1.0]),
    ),
    "other-variable": lambda used, other: add_control_dependency(
        tf1.scatter_update(other, [1], [7.0]), lambda: used.assign(other.read_value())
    ),
    "unused-unsupported-op": lambda used, other: [
        used.assign_sub([1.0, 1.0]),
        other.assign(tf.strings.to_number(["1", "2"])),
    ],
    "loop": increment_variable_in_loop,
}


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize("case", INIT_OPS)
def test_init_op_matches_tensorflow(tmp_path, tf1_graph, case, use_resource):
    directory = str(tmp_path / "model")
    used, other = (
        tf1.get_variable(name, initializer=[2.0, 3.0], use_resource=use_resource) for name in "ab"
    )
    output, init_op = used + 0, tf.group(INIT_OPS[case](used, other))
    with tf1.Session() as session:
        session.run(tf1.global_variables_initializer())
        tf1.saved_model.simple_save(session, directory, {"x": other + 0}, {"y": output}, init_op)
    with tf.Graph().as_default(), tf1.Session() as session:
        tf1.saved_model.load(session, ["serve"], directory)
        expected = session.run(output.name)
    loaded = graphlax.load(directory, outputs=[output.name])
    np.testing.assert_array_equal(loaded()[0], expected, strict=True)
    assert list(loaded.variables) == ["a"]


class InitializedResource(tf.saved_model.experimental.TrackableResource):
    def __init__(self, name, initialize):
        super().__init__()
        self._name, self._initialize_handle = name, initialize
        self.handle = self.resource_handle

    def _create_resource(self):
        return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name=self._name)

    def _initialize(self):
        self._initialize_handle(self.resource_handle)


def test_resource_initializers_run_in_order(tmp_path):
    root = tf.Module()
    root.v = variable = tf.Variable(3.0)
    root.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["key"], [1.0]), 0.0)
    root.first = InitializedResource("first", lambda _: variable.assign_add(1.0))
    root.second = InitializedResource(
        "second", lambda handle: tf.raw_ops.AssignVariableOp(resource=handle, value=variable * 10)
    )
    root.third = InitializedResource("third", lambda _: variable.assign(variable * 2))

    @tf.function(input_signature=[])
    def read_variables():
        return variable + tf.raw_ops.ReadVariableOp(resource=root.second.handle, dtype=tf.float32)

    root.read = read_variables
    tf.saved_model.save(root, tmp_path, read_variables)
    reference = tf.saved_model.load(tmp_path)
    expected = reference.read().numpy()
    assert graphlax.load(tmp_path)() == {"output_0": expected}
    assert jax.jit(lambda: graphlax.load(tmp_path, function="read")())() == expected
