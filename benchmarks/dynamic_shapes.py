"""Times data-dependent shapes against TensorFlow, and the first call at each loop nesting depth.

python -m benchmarks.dynamic_shapes
"""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

import graphlax

rng = np.random.default_rng(0)


def sample_normal_array(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


WEIGHTS = [tf.Variable(sample_normal_array(256, 256) / 16) for _ in range(4)]


def apply_layers(x: tf.Tensor) -> tf.Tensor:
    for weights in WEIGHTS:
        x = tf.nn.relu(x @ weights + 0.1)
    return x


def apply_layers_then_mask(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.boolean_mask(apply_layers(x), x[:, 0] > 0), 0)


def apply_mask_then_layers(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.softmax(apply_layers(tf.boolean_mask(x, x[:, 0] > 0)))


def compute_mean_per_id(ids: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    unique_ids, segment_ids, counts = tf.unique_with_counts(ids)
    totals = tf.math.unsorted_segment_sum(x, segment_ids, tf.size(unique_ids))
    return unique_ids, totals / tf.cast(counts, x.dtype)[:, None]


def apply_range_tile_fill(x: tf.Tensor, n: tf.Tensor) -> tf.Tensor:
    rows = tf.tile(x[None], [n, 1]) * tf.cast(tf.range(n), x.dtype)[:, None]
    return tf.reduce_sum(rows + tf.fill([n, 1], 2.0), 0)


def grow_carry(x: tf.Tensor, n: tf.Tensor) -> tf.Tensor:
    def append_row(i: tf.Tensor, y: tf.Tensor) -> Any:
        return i + 1, tf.concat([y, tf.tanh(tf.reduce_mean(y, 0, True)) + x], 0)

    shapes = [tf.TensorShape([]), tf.TensorShape([None, 8])]
    return tf.while_loop(lambda i, _: i < n, append_row, [0, x], shapes)[1]


def append_rows_until_limit(limit: tf.Tensor) -> tf.Tensor:
    values, value = tf.TensorArray(tf.float32, 0, dynamic_size=True), tf.constant(0.0)
    while value < limit:
        value += 1.0
        values = values.write(values.size(), value)
    return values.stack()


# Each generator returns random arguments, which lead to different sizes on each call.
ARGUMENT_GENERATORS = {
    apply_layers_then_mask: lambda: [sample_normal_array(2000, 256)],
    apply_mask_then_layers: lambda: [sample_normal_array(2000, 256)],
    compute_mean_per_id: lambda: [rng.integers(5000, size=5000), sample_normal_array(5000, 16)],
    apply_range_tile_fill: lambda: [sample_normal_array(8), rng.integers(1, 5000, dtype=np.int32)],
    grow_carry: lambda: [sample_normal_array(1, 8), rng.integers(250, 300, dtype=np.int32)],
    append_rows_until_limit: lambda: [np.float32(rng.integers(100_000, 101_000))],
}


def measure_milliseconds(function: Callable[..., Any], args: Sequence[Any]) -> float:
    start = time.perf_counter()
    jax.tree.map(np.asarray, function(*args))
    return (time.perf_counter() - start) * 1e3


def trace_function(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    result = tf.function(function)
    result.get_concrete_function(*args)
    return result


def run_nested_scans(depth: int, x: tf.Tensor) -> tf.Tensor:
    return (
        tf.scan(lambda h, row: h / 2 + run_nested_scans(depth - 1, row), x) if depth else tf.sin(x)
    )


def main() -> None:
    for function, generate_arguments in ARGUMENT_GENERATORS.items():
        first_args, *other_args = (generate_arguments() for _ in range(10))
        reference = trace_function(function, first_args)
        for name, engine in ("graphlax", graphlax.convert(reference)), ("tensorflow", reference):
            first_ms = measure_milliseconds(engine, first_args)
            new_size_ms = statistics.median(
                measure_milliseconds(engine, args) for args in other_args
            )
            same_size_ms = statistics.median(
                measure_milliseconds(engine, first_args) for _ in other_args
            )
            print(
                f"{function.__name__} {name}: first {first_ms:.0f} "
                f"new {new_size_ms:.1f} same {same_size_ms:.1f} ms"
            )
    for depth in range(1, 7):
        args = [sample_normal_array(*[3] * depth)]
        converted = graphlax.convert(
            trace_function(functools.partial(run_nested_scans, depth), args)
        )
        print(f"scans nested {depth} deep: first {measure_milliseconds(converted, args):.0f} ms")


if __name__ == "__main__":
    main()
