"""Filters and dynamic programmes over sequences."""

import numpy as np
import tensorflow as tf

from benchmarks.workloads.tables import (
    LOOPS,
    SizeSelector,
    Workload,
    make_weight,
    register_workload,
    sample_integers,
    sample_normal_array,
)


@register_workload(LOOPS)
def build_discounted_returns(select_size: SizeSelector) -> Workload:
    def discount_rewards(rewards):
        return tf.scan(lambda future, reward: reward + 0.99 * future, rewards, reverse=True)

    return discount_rewards, (sample_normal_array(select_size(20000, 200000), 16),)


@register_workload(LOOPS)
def build_hidden_markov_likelihood(select_size: SizeSelector) -> Workload:
    transitions, emissions = make_weight(16, 16), make_weight(40, 16)

    def update_alpha(alpha, frame):
        observed = tf.nn.log_softmax(frame[None] @ emissions)[0]
        return tf.reduce_logsumexp(alpha[:, None] + tf.nn.log_softmax(transitions), 0) + observed

    return (lambda x: tf.foldl(update_alpha, x, tf.zeros([16]))), (
        sample_normal_array(select_size(3000, 30000), 40),
    )


@register_workload(LOOPS)
def build_kalman_filter(select_size: SizeSelector) -> Workload:
    motion = tf.constant(np.eye(4) + 0.1 * np.eye(4, k=2), tf.float32)
    sensor = tf.eye(2, 4)

    def update_belief(belief, reading):
        mean, covariance = belief
        mean = motion @ mean
        covariance = motion @ covariance @ tf.transpose(motion) + 0.01 * tf.eye(4)
        innovation = sensor @ covariance @ tf.transpose(sensor) + 0.5 * tf.eye(2)
        gain = tf.transpose(tf.linalg.solve(innovation, sensor @ covariance))
        mean += gain @ (reading[:, None] - sensor @ mean)
        return mean, covariance - gain @ sensor @ covariance

    def filter_readings(readings):
        return tf.scan(update_belief, readings, (tf.zeros([4, 1]), tf.eye(4)))[0]

    return filter_readings, (sample_normal_array(select_size(1000, 10000), 2),)


@register_workload(LOOPS)
def build_viterbi_path(select_size: SizeSelector) -> Workload:
    transitions = make_weight(24, 24)

    def decode_path(scores):
        def update_scores(state, row):
            paths = state[0][:, None] + transitions
            return row + tf.reduce_max(paths, 0), tf.argmax(paths, 0, tf.int32)

        best, backpointers = tf.scan(
            update_scores, scores[1:], (scores[0], tf.zeros([24], tf.int32))
        )
        last = tf.argmax(best[-1], output_type=tf.int32)
        return tf.scan(lambda tag, row: row[tag], backpointers, last, reverse=True)

    return decode_path, (sample_normal_array(select_size(1000, 10000), 24),)


@register_workload(LOOPS)
def build_edit_distance(select_size: SizeSelector) -> Workload:
    def compute_distance(a, b):
        def compute_row(above, letter):
            def compute_cell(left, column):
                diagonal, up, other = column
                change = diagonal + tf.cast(letter != other, tf.int32)
                return tf.minimum(change, tf.minimum(left, up) + 1)

            first = above[0] + 1
            return tf.concat([[first], tf.scan(compute_cell, (above[:-1], above[1:], b), first)], 0)

        return tf.foldl(compute_row, a, tf.range(len(b) + 1))[-1]

    return compute_distance, (
        sample_integers(4, select_size(60, 200)),
        sample_integers(4, select_size(80, 240)),
    )


@register_workload(LOOPS)
def build_garch_likelihood_gradient(select_size: SizeSelector) -> Workload:
    def compute_loss_and_gradient(returns, theta):
        with tf.GradientTape() as tape:
            tape.watch(theta)
            variance, loss = 1.0, 0.0
            for value in returns:
                omega, alpha, beta = tf.unstack(tf.sigmoid(theta))
                loss += tf.math.log(variance) + value**2 / variance
                variance = omega + alpha * value**2 + beta * variance
        return loss, tape.gradient(loss, theta)

    return compute_loss_and_gradient, (
        sample_normal_array(select_size(2000, 20000)),
        np.float32([-2, -2, 1]),
    )


@register_workload(LOOPS)
def build_biquad_filter_bank(select_size: SizeSelector) -> Workload:
    b, a = (
        tf.constant(sample_normal_array(3, 8, scale=0.3)),
        tf.constant(sample_normal_array(2, 8, scale=0.2)),
    )

    def filter_audio(audio):
        def filter_sample(state, sample):
            _, delay_1, delay_2 = state
            out = b[0] * sample + delay_1
            return out, b[1] * sample - a[0] * out + delay_2, b[2] * sample - a[1] * out

        return tf.scan(filter_sample, audio, (tf.zeros([8]),) * 3)[0]

    return filter_audio, (sample_normal_array(select_size(8000, 80000)),)
