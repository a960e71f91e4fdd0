"""Solves and decompositions: of one matrix, and of a batch of small matrices."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.kernels import Builder
from benchmarks.workloads.tables import Workload, sample_normal_array

SINGLE_SHAPES = {"small": (4, 4), "large": (384, 384)}
BATCH_SHAPES = {"small": (64, 3, 3), "large": (20000, 3, 3)}


def make_builder(function: Callable[..., Any], shapes: dict[str, Any] = SINGLE_SHAPES) -> Builder:
    """Return a builder that applies `function` to positive definite matrices of `shapes`."""

    def build_workload(size: str) -> Workload:
        factor = sample_normal_array(*shapes[size])
        row_count = factor.shape[-1]
        matrices = factor @ factor.mT / row_count + np.eye(row_count, dtype=np.float32)
        return tf.function(lambda a: function(a)), (matrices,)

    return build_workload


def solve_system(a: tf.Tensor) -> Any:
    return tf.linalg.solve(a, a[..., :2])


def build_tridiagonal_solve(size: str) -> Workload:
    batch_size, row_count = {"small": (1, 32), "large": (256, 1024)}[size]
    diagonals = sample_normal_array(batch_size, 3, row_count) + np.float32([[0], [5], [0]])
    function = tf.function(lambda d, b: tf.linalg.tridiagonal_solve(d, b))
    return function, (diagonals, sample_normal_array(batch_size, row_count, 1))


CASES = {
    "solve": make_builder(solve_system),
    "solve_many": make_builder(solve_system, BATCH_SHAPES),
    "inverse": make_builder(tf.linalg.inv),
    "inverse_many": make_builder(tf.linalg.inv, BATCH_SHAPES),
    "triangular_solve": make_builder(lambda a: tf.linalg.triangular_solve(a, a)),
    "triangular_solve_many": make_builder(lambda a: tf.linalg.triangular_solve(a, a), BATCH_SHAPES),
    "cholesky": make_builder(tf.linalg.cholesky),
    "cholesky_many": make_builder(tf.linalg.cholesky, BATCH_SHAPES),
    "determinant_many": make_builder(tf.linalg.det, BATCH_SHAPES),
    "log_determinant": make_builder(tf.linalg.slogdet),
    "qr": make_builder(tf.linalg.qr),
    "singular_values": make_builder(lambda a: tf.linalg.svd(a, compute_uv=False)),
    "eigenvalues": make_builder(tf.linalg.eigvalsh),
    "square_root": make_builder(tf.linalg.sqrtm, {"small": (4, 4), "large": (128, 128)}),
    "tridiagonal_solve": build_tridiagonal_solve,
}
