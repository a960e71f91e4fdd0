"""Seeded numeric programs, with inputs on which unsafe floating-point rewrites fail.

A program is an elementwise expression of `a`, `b` and `mask`, followed by one of `REDUCTIONS`.
IEEE 754 defines every op of the expression exactly, so only the reduction needs a tolerance.
"""

import random

import attrs
import numpy as np
import tensorflow as tf

SHAPES = [(6, 3), (40, 24), (96, 64), (256, 64)]  # The last two use XLA's library kernels.
INT32_MAX = np.iinfo(np.int32).max


def make_round_trip_cast(dtype):
    return lambda x: tf.cast(tf.cast(x, dtype), tf.float32)


def wrap_integers(x, dtype):
    """Return the low digits of a product that overflows `dtype`."""
    small = tf.cast(tf.where(tf.abs(x) < 100, tf.abs(x), 7.0), dtype)
    product = (small + dtype.max // 2) * (small + 3)
    return tf.cast(tf.cast(product, tf.int64) % 1000, tf.float32)


UNARY_OPS = {
    "negate": tf.negative,
    "abs": tf.abs,
    "square": tf.square,
    "floor": tf.floor,
    "relu": tf.nn.relu,
    "is-nonnegative": lambda x: tf.cast(x >= 0, tf.float32),
    "bfloat16": make_round_trip_cast(tf.bfloat16),
    "bfloat16-sum": lambda x: tf.cast(tf.cast(x, tf.bfloat16) + 1, tf.float32),
    "float16": make_round_trip_cast(tf.float16),
    "uint8": lambda x: wrap_integers(x, tf.uint8),
    "int32": lambda x: wrap_integers(x, tf.int32),
    "minus-row-max": lambda x: x - tf.reduce_max(x, -1, keepdims=True),
}
BINARY_OPS = {
    "add": tf.add,
    "subtract": tf.subtract,
    "multiply": tf.multiply,
    "maximum": tf.maximum,
    "minimum": tf.minimum,
    "difference-of-squares": lambda x, y: x * x - y * y,
    "select": lambda x, y: tf.where(x > y, x, y * y),
}
# These take the expression and the inputs.
INPUT_OPS = {
    "apply-mask": lambda x, a, b, mask: x * tf.cast(mask, tf.float32),
    "add-mask-constant": lambda x, a, b, mask: x + (1 - tf.cast(mask, tf.float32)) * -1e9,
    "divide": lambda x, a, b, mask: x / b,
    "divide-by-column": lambda x, a, b, mask: x / a[..., :1],
    "scale-by-column": lambda x, a, b, mask: x * b[..., :1],
}


def evaluate_expression(expression, a, b, mask):
    name, *children = expression
    values = [evaluate_expression(child, a, b, mask) for child in children]
    if name in INPUT_OPS:
        return INPUT_OPS[name](*values, a, b, mask)
    return (UNARY_OPS | BINARY_OPS)[name](*values) if values else {"a": a, "b": b}[name]


def sum_rows_in_loop(compute_row, row_count, shape):
    def add_row(index, total):
        return index + 1, tf.ensure_shape(total + compute_row(index), shape)

    return tf.while_loop(lambda index, _: index < row_count, add_row, [0, tf.zeros(shape)])[1]


def map_rows(function, get_rows, row_count):
    return tf.map_fn(lambda index: function(get_rows(index)), tf.range(row_count), tf.float32)


# Each takes `get_rows(index)`, which evaluates the expression on a row or a slice, the row
# count and a square matrix.
ALL_ROWS = slice(None)
REDUCTIONS = {
    "none": lambda get_rows, row_count, w: get_rows(ALL_ROWS),
    "max": lambda get_rows, row_count, w: tf.reduce_max(get_rows(ALL_ROWS), 1),
    "min": lambda get_rows, row_count, w: tf.reduce_min(get_rows(ALL_ROWS), 0),
    "softmax": lambda get_rows, row_count, w: tf.nn.softmax(get_rows(ALL_ROWS)),
    "mapped-softmax": lambda get_rows, row_count, w: map_rows(tf.nn.softmax, get_rows, row_count),
    "mapped-max": lambda get_rows, row_count, w: map_rows(tf.reduce_max, get_rows, row_count),
}
LINEAR_REDUCTIONS = {
    "sum": lambda get_rows, row_count, w: tf.reduce_sum(get_rows(ALL_ROWS), 1),
    "matmul-and-sum": lambda get_rows, row_count, w: tf.reduce_sum(get_rows(ALL_ROWS) @ w, 1),
    "loop-sum": lambda get_rows, row_count, w: sum_rows_in_loop(get_rows, row_count, w.shape[:1]),
    "loop-sum-of-matmuls": lambda get_rows, row_count, w: sum_rows_in_loop(
        lambda index: (get_rows(index)[None] @ w)[0], row_count, w.shape[:1]
    ),
    "mapped-matmuls": lambda get_rows, row_count, w: map_rows(
        lambda x: (x[None] @ w @ w)[0], get_rows, row_count
    ),
}


@attrs.frozen
class Program:
    expression: tuple
    reduction: str

    def __call__(self, a, b, mask, weights, offset, transform=lambda x: x):
        """`offset` is zero, and is added to the expression so that it can be differentiated."""

        def evaluate_rows(index):
            return transform(
                evaluate_expression(self.expression, a[index], b[index], mask[index]) + offset
            )

        reduce = (REDUCTIONS | LINEAR_REDUCTIONS)[self.reduction]
        return reduce(evaluate_rows, a.shape[0], transform(weights))

    def compute_error_scale(self, *args):
        """Return the scale of the rounding error: the sum of the terms' magnitudes."""
        if self.reduction in LINEAR_REDUCTIONS:
            return self(*args, transform=tf.abs).numpy()
        return np.float32("softmax" in self.reduction)


def generate_expression(rng, depth):
    if depth == 0:
        return (rng.choice("ab"),)
    table = rng.choice([UNARY_OPS, BINARY_OPS, BINARY_OPS, INPUT_OPS])
    depths = [depth - 1, rng.randrange(depth)] if table is BINARY_OPS else [depth - 1]
    return rng.choice(list(table)), *(
        generate_expression(rng, child_depth) for child_depth in depths
    )


def generate_inputs(rng, kind, shape):
    a, b = rng.standard_normal((2, *shape), np.float32)
    weights = rng.standard_normal(shape[1:] * 2, np.float32)
    match kind:
        case "nan" | "infinity":
            for array in a, b:
                values = [np.nan] if kind == "nan" else [np.inf, -np.inf]
                array.flat[rng.integers(array.size, size=2)] = rng.choice(values, 2)
        case "offset":
            a = a * 1000 + 1e6
            b = a + np.float32(0.25)
        case "mask-constant":
            a[rng.random(shape) < 0.3] = -1e9
            a[0] = -1e9
        case "equal":
            b, weights = a.copy(), np.full_like(weights, rng.choice([0, 0.5]))
        case "integer-limit":
            a = rng.choice(np.float32([INT32_MAX, -INT32_MAX, 99, 64, 2**24]), shape)
    return a, b, rng.random(shape) < 0.7, weights, np.zeros(shape[1], np.float32)


INPUT_KINDS = "nan", "infinity", "offset", "mask-constant", "equal", "integer-limit"


def generate_program(seed):
    """Return a program, and its arguments for each of `INPUT_KINDS`."""
    rng, reductions = random.Random(seed), [*REDUCTIONS, *LINEAR_REDUCTIONS]
    program = Program(
        generate_expression(rng, rng.randint(1, 4)), reductions[seed % len(reductions)]
    )
    shape, array_rng = rng.choice(SHAPES), np.random.default_rng(seed)
    return program, {kind: generate_inputs(array_rng, kind, shape) for kind in INPUT_KINDS}
