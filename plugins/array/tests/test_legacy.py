"""Ops that TensorFlow runs only in TF1 graphs, some only at early GraphDef versions."""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import graphlax
from graphlax.testing import Case, assert_same, normal, table

X = normal(2, 4, 4)


class LegacyOpCase(Case):
    """One op on constants and an input, in a GraphDef of an early version."""

    def __init__(self, op, *constants, **attributes):
        self.op, self.constants, self.attributes = op, constants, attributes

    def build_graph_def(self):
        graph = tf.Graph()
        with graph.as_default():
            tf.compat.v1.placeholder(tf.float32, X.shape, name="x")
            names = [tf.constant(value).op.name for value in self.constants]
        graph_def = graph.as_graph_def()
        graph_def.versions.producer = 2
        node = graph_def.node.add(name="y", op=self.op, input=["x", *names])
        node.attr["T"].type = tf.float32.as_datatype_enum
        for name, value in self.attributes.items():
            node.attr[name].i = value
        return graph_def

    def check(self):
        graph_def = self.build_graph_def()
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            tf.import_graph_def(graph_def, name="")
            expected = session.run(["y:0"], {"x:0": X})
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "graph.pb")
            path.write_bytes(graph_def.SerializeToString())
            assert_same(graphlax.load(path, inputs=["x:0"], outputs=["y:0"])(X), expected)


class RefOpCase(LegacyOpCase):
    """One op on a reference to a variable that holds the input."""

    def build_graph_def(self):
        with tf.Graph().as_default() as graph:
            x = tf.compat.v1.placeholder(tf.float32, X.shape, name="x")
            variable = tf.raw_ops.VariableV2(shape=X.shape, dtype=tf.float32)
            alias = getattr(tf.raw_ops, self.op)(input=tf.raw_ops.Assign(ref=variable, value=x))
            tf.identity(tf.raw_ops.AssignAdd(ref=alias, value=x), name="y")
        return graph.as_graph_def()


CASES = {
    "ref-identity": RefOpCase("RefIdentity"),
    "debug-ref-identity": RefOpCase("DebugGradientRefIdentity"),
    "batch-matrix-diag": LegacyOpCase("BatchMatrixDiag"),
    "batch-matrix-diag-part": LegacyOpCase("BatchMatrixDiagPart"),
    "batch-matrix-set-diag": LegacyOpCase("BatchMatrixSetDiag", normal(2, 4)),
    "batch-matrix-band-part": LegacyOpCase("BatchMatrixBandPart", np.int64(1), np.int64(0)),
    "quantize-and-dequantize": LegacyOpCase("QuantizeAndDequantize", num_bits=4),
}
test_matches_tensorflow = table(CASES)
