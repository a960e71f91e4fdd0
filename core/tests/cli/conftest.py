import json
import shlex

import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner

from graphlax.cli import main
from graphlax.testing import tf1_graph

tf1 = tf.compat.v1


class RecurrentModel(tf.Module):
    def __init__(self):
        self.weights = tf.Variable(np.float32([[0.5, -1], [1, 0.25]]), name="weights")
        self.calls = tf.Variable(0, name="calls")

    @tf.function(input_signature=[tf.TensorSpec([None, 4, 2], name="steps")])
    def __call__(self, steps):
        state = tf.zeros_like(steps[:, 0])
        for step in tf.transpose(steps, [1, 0, 2]):
            state = tf.tanh(state @ self.weights + step)
        return {"state": state}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64, name="ids")])
    def look_up_rows(self, ids):
        tf.print("looking up", ids)
        return {"rows": tf.gather(self.weights, ids), "calls": self.calls.assign_add(1)}

    @tf.function(input_signature=[tf.TensorSpec([None], name="x")])
    def add_noise(self, x):
        return {"y": x + tf.random.uniform(tf.shape(x))}

    @tf.function(input_signature=[tf.TensorSpec([None], name="x")])
    def find_positives(self, x):
        return {"y": tf.where(x > 0)}


def write_frozen_graph(path):
    """Write a TF1 loop with a branch, after a string input. Its batch size must be 1."""
    with tf1_graph() as graph:
        raw = tf.io.decode_raw(tf1.placeholder(tf.string, [], "bytes"), tf.float32, name="raw")
        x = tf.reshape(raw, [-1, 3])

        def run_body(i, total):
            joined = tf.concat([x, total], 1)
            step = tf1.cond(i > 0, lambda: tf.sin(joined[:, :3]), lambda: joined[:, :3], name="if")
            return i + 1, total + step[:1]

        _, total = tf1.while_loop(lambda i, _: i < 3, run_body, [0, tf.zeros([1, 3])], name="sum")
        tf.identity(total, "y")
    path.write_bytes(graph.as_graph_def().SerializeToString())


def write_checkpoint(prefix):
    with tf.Graph().as_default(), tf1.Session() as session:
        scale = tf1.get_variable("scale", initializer=[2.0, 3.0], use_resource=False)
        y = tf.multiply(tf1.placeholder(tf.float32, [None, 2], "x"), scale, "y")
        tf.reduce_sum(y - tf1.placeholder(tf.float32, [None, 2], "labels"), name="loss")
        tf.identity(y, "prediction")
        session.run(scale.initializer)
        tf1.train.Saver().save(session, str(prefix))


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    directory, module = tmp_path_factory.mktemp("models"), RecurrentModel()
    signatures = {
        name: getattr(module, name) for name in ("look_up_rows", "add_noise", "find_positives")
    }
    tf.saved_model.save(
        module, directory / "rnn" / "1", {"serving_default": module.__call__} | signatures
    )
    write_frozen_graph(directory / "frozen.pb")
    write_checkpoint(directory / "model.ckpt")
    return directory


@pytest.fixture
def recurrent_model():
    return RecurrentModel()


@pytest.fixture
def cli(model_directory, tmp_path, monkeypatch):
    """Runs a command line in a temporary directory, where `models` links to `model_directory`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").symlink_to(model_directory)

    def invoke_main(line, expected_status=0):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == expected_status, result.output
        return json.loads(result.stdout) if "--json" in line else result.output

    return invoke_main
