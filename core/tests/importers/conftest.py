import numpy as np
import pytest
import tensorflow as tf

from graphlax import testing

tf1 = tf.compat.v1


@pytest.fixture
def tf1_graph():
    """A default graph with TF1's ref variables and control flow."""
    with testing.tf1_graph() as graph, tf1.variable_scope("", use_resource=False):
        yield graph


@pytest.fixture
def graph_writer(tmp_path):
    """A function that writes a message, or its text format, to a file and returns the path."""

    def write_graph(content, name=None):
        is_text = isinstance(content, str)
        path = tmp_path / (name or ("graph.pbtxt" if is_text else "graph.pb"))
        path.write_bytes(content.encode() if is_text else content.SerializeToString())
        return path

    return write_graph


class Affine(tf.Module):
    def __init__(self):
        self.w = tf.Variable(np.float32([[1, 2], [3, 4]]), name="w")
        self.b = tf.Variable(np.float32([10, 20]), name="b", trainable=False)

    @tf.function(input_signature=[tf.TensorSpec([None, 2])])
    def __call__(self, x):
        return {"y": x @ self.w + self.b}


@pytest.fixture(scope="session")
def affine_directory(tmp_path_factory):
    """A TF2 SavedModel, as version 7 of a servable. Tests that corrupt it copy it first."""
    directory = tmp_path_factory.mktemp("affine") / "7"
    module = Affine()
    tf.saved_model.save(module, directory, signatures=module.__call__)
    return directory
