"""Programs for the ablation only. Each exercises a pass that the other workloads barely reach."""

import numpy as np
import tensorflow as tf

from benchmarks.workloads.tables import (
    PASS_PROBES,
    SizeSelector,
    Workload,
    make_weight,
    register_workload,
    sample_integers,
    sample_normal_array,
)


@register_workload(PASS_PROBES)
def build_rnn_small_batch(select_size: SizeSelector) -> Workload:
    weights = make_weight(16, 16)

    def run_rnn(inputs: tf.Tensor) -> tf.Tensor:
        return tf.scan(lambda state, x: tf.tanh(state @ weights + x), inputs)

    return run_rnn, [sample_normal_array(select_size(300, 3000), 4, 16)]


@register_workload(PASS_PROBES)
def build_gated_narrow_rows(select_size: SizeSelector) -> Workload:
    def run_recurrence(inputs: tf.Tensor) -> tf.Tensor:
        return tf.scan(lambda state, x: tf.tanh(state * x[:, :1] + x), inputs)

    return run_recurrence, [sample_normal_array(select_size(200, 2000), 64, 10)]


@register_workload(PASS_PROBES)
def build_gradient_descent(select_size: SizeSelector) -> Workload:
    def fit_weights(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        weights = tf.zeros([16, 4])
        for _ in tf.range(100):
            weights -= 0.001 * tf.matmul(x, tf.tanh(x @ weights) - y, transpose_a=True)
        return weights

    row_count = select_size(250, 1000)
    return fit_weights, [sample_normal_array(row_count, 16), sample_normal_array(row_count, 4)]


@register_workload(PASS_PROBES)
def build_checked_gather(select_size: SizeSelector) -> Workload:
    return tf.gather, [sample_normal_array(100), sample_integers(100, select_size(20_000, 200_000))]


@register_workload(PASS_PROBES)
def build_elementwise_chain(select_size: SizeSelector) -> Workload:
    def apply_chain(x: tf.Tensor) -> tf.Tensor:
        for _ in range(select_size(200, 1000)):
            x = tf.tanh(x) * np.float32(1.5) + np.float32(0.1)
        return x

    return apply_chain, [sample_normal_array(64)]
