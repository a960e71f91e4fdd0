"""Solvers and simulations."""

import numpy as np
import tensorflow as tf

from benchmarks.workloads.tables import (
    LOOPS,
    SizeSelector,
    Workload,
    register_workload,
    sample_normal_array,
)


@register_workload(LOOPS)
def build_runge_kutta_trajectory(select_size: SizeSelector) -> Workload:
    step_count = select_size(5000, 50000)

    def compute_derivative(state):
        x, y, z = tf.unstack(state)
        return tf.stack([10 * (y - x), x * (14 - z) - y, x * y - 8 / 3 * z])

    def integrate_trajectory(state):
        trajectory = tf.TensorArray(tf.float32, step_count)
        for i in tf.range(step_count):
            k1 = compute_derivative(state)
            k2 = compute_derivative(state + 0.005 * k1)
            k3 = compute_derivative(state + 0.005 * k2)
            k4 = compute_derivative(state + 0.01 * k3)
            state += 0.01 / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            trajectory = trajectory.write(i, state)
        return trajectory.stack()

    return integrate_trajectory, (sample_normal_array(3, 8, scale=0.1) + 5,)


@register_workload(LOOPS)
def build_iterate_until_converged(select_size: SizeSelector) -> Workload:
    size = select_size(64, 256)

    def run_sinkhorn(kernel):
        u, v, change = tf.ones([size]), tf.ones([size]), tf.constant(1.0)
        while change > 1e-5:
            previous = u
            u = 1 / tf.linalg.matvec(tf.exp(-3 * kernel**2), v)
            v = 1 / tf.linalg.matvec(tf.exp(-3 * kernel**2), u, transpose_a=True)
            change = tf.reduce_max(tf.abs(u / previous - 1))
        return u[:, None] * tf.exp(-3 * kernel**2) * v

    points = np.linspace(0, 8, size, dtype=np.float32)
    return run_sinkhorn, (points[:, None] - points * 0.9,)


@register_workload(LOOPS)
def build_heat_equation(select_size: SizeSelector) -> Workload:
    def diffuse_heat(rod):
        for _ in tf.range(2000):
            inner = rod[1:-1] + 0.2 * (rod[2:] - 2 * rod[1:-1] + rod[:-2])
            rod = tf.concat([rod[:1], inner, rod[-1:]], 0)
        return rod

    return diffuse_heat, (sample_normal_array(select_size(256, 8192)),)


@register_workload(LOOPS)
def build_planets_by_leapfrog(select_size: SizeSelector) -> Workload:
    def integrate_orbits(positions, velocities):
        for _ in tf.range(500):
            displacements = positions[None] - positions[:, None]
            accelerations = (
                displacements * (tf.reduce_sum(displacements**2, -1, keepdims=True) + 0.5) ** -1.5
            )
            velocities += 0.001 * tf.reduce_sum(accelerations, 1)
            positions += 0.001 * velocities
        return positions, velocities

    body_count = select_size(8, 64)
    return integrate_orbits, (
        sample_normal_array(body_count, 3),
        sample_normal_array(body_count, 3),
    )


@register_workload(LOOPS)
def build_conjugate_gradients(select_size: SizeSelector) -> Workload:
    def solve_system(matrix, target):
        x, residual, direction = tf.zeros_like(target), target, target
        squared_norm = tf.tensordot(target, target, 1)
        while squared_norm > 1e-8:
            product = tf.linalg.matvec(matrix, direction)
            step_size = squared_norm / tf.tensordot(direction, product, 1)
            x, residual = x + step_size * direction, residual - step_size * product
            previous, squared_norm = squared_norm, tf.tensordot(residual, residual, 1)
            direction = residual + squared_norm / previous * direction
        return x

    size = select_size(100, 500)
    factor = sample_normal_array(size, size, scale=size**-0.5)
    return solve_system, (
        factor @ factor.T + np.float32(0.01) * np.eye(size, dtype=np.float32),
        sample_normal_array(size),
    )


@register_workload(LOOPS)
def build_newton_for_each_orbit(select_size: SizeSelector) -> Workload:
    def solve_kepler(mean):
        anomaly, change = mean, 1.0
        while tf.abs(change) > 1e-5:
            change = (anomaly - 0.7 * tf.sin(anomaly) - mean) / (1 - 0.7 * tf.cos(anomaly))
            anomaly -= change
        return anomaly

    return (lambda means: tf.map_fn(solve_kepler, means)), (
        sample_normal_array(select_size(1000, 10000)),
    )


@register_workload(LOOPS)
def build_online_logistic_regression(select_size: SizeSelector) -> Workload:
    def fit_weights(features, labels):
        w = tf.zeros([32])
        for i in tf.range(len(features)):
            x = tf.math.l2_normalize(features[i])
            w -= 0.1 * (tf.sigmoid(tf.reduce_sum(w * x)) - labels[i]) * x
        return w

    example_count = select_size(3000, 30000)
    return fit_weights, (
        sample_normal_array(example_count, 32),
        np.float32(sample_normal_array(example_count) > 0),
    )


@register_workload(LOOPS)
def build_asian_option_by_monte_carlo(select_size: SizeSelector) -> Workload:
    path_count = select_size(64, 2048)

    def price_option(seed):
        price, total = tf.fill([path_count], 100.0), tf.zeros([path_count])
        for day in tf.range(250):
            price *= tf.exp(0.0001 + 0.01 * tf.random.stateless_normal([path_count], [seed, day]))
            total += price
        return tf.reduce_mean(tf.nn.relu(total / 250 - 100))

    return price_option, (np.int32(7),)
