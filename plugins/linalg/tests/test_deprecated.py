"""Deprecated ops, which only old graphs can contain, each compared with its replacement."""

import numpy as np
import tensorflow as tf

from graphlax.testing import Case, normal, table

A, B = normal(2, 3, 3) + np.float32(5 * np.eye(3)), normal(2, 3, 1)
DIAGONAL = np.diag(np.float32([3, 1, 2]))


def make_deprecated_op_case(name, replacement=None, **inputs):
    replacement = replacement or getattr(tf.raw_ops, name.removeprefix("Batch"))

    def run_op(*args):
        arguments = dict(zip(inputs, args, strict=True))
        if tf.executing_eagerly():
            return replacement(**arguments)
        # TensorFlow rejects a deprecated op unless the graph has an old producer version.
        tf.import_graph_def(tf.compat.v1.GraphDef(versions={"producer": 1}))
        return getattr(tf.raw_ops, name)(**arguments)

    case = Case(run_op, *inputs.values(), modes=["direct"])
    case.op = name
    return case


def compute_packed_eigenpairs(input):
    values, vectors = tf.linalg.eigh(input)
    return tf.concat([values[None], vectors], 0)


CASES = [
    make_deprecated_op_case("BatchCholesky", input=A),
    make_deprecated_op_case("BatchCholeskyGrad", l=A, grad=A),
    make_deprecated_op_case("BatchMatrixDeterminant", input=A),
    make_deprecated_op_case("BatchMatrixInverse", input=A),
    make_deprecated_op_case("BatchMatrixSolve", matrix=A, rhs=B),
    make_deprecated_op_case("BatchMatrixSolveLs", matrix=A, rhs=B, l2_regularizer=np.float64(1)),
    make_deprecated_op_case("BatchMatrixTriangularSolve", matrix=A, rhs=B),
    make_deprecated_op_case("BatchSelfAdjointEig", compute_packed_eigenpairs, input=DIAGONAL),
    make_deprecated_op_case("BatchSelfAdjointEigV2", input=DIAGONAL),
    make_deprecated_op_case("BatchSvd", input=DIAGONAL),
    make_deprecated_op_case("MatrixExponential", tf.linalg.expm, input=np.float64(A)),
    make_deprecated_op_case("SelfAdjointEig", compute_packed_eigenpairs, input=DIAGONAL),
]
test_matches_tensorflow = table({case.op: case for case in CASES})
