"""Generates seeded random programs of nested loops, branches, TensorArrays and variable writes.

A program is a tree of statements, each of which maps a state `h` to the next state. The same tree
builds a TF1 graph or a `tf.function`, and its `repr` is the code that reconstructs it.
"""

import random

import attrs
import tensorflow as tf

# Every loop counter is less than this, so it is a valid index into the table.
TABLE_SIZE = 5


@attrs.frozen
class Scope:
    weights: tf.Tensor
    table: tf.Tensor
    n: tf.Tensor
    total: tf.Variable
    # `n`, followed by the counters of the enclosing loops.
    counters: tuple[tf.Tensor, ...]

    def push_counter(self, counter):
        return attrs.evolve(self, counters=(*self.counters, counter))

    def resolve_bound(self, name):
        return {"argument": self.n, "counter": self.counters[-1]}.get(name, name)

    def build_predicate(self, name, h):
        match name:
            case "parity":
                return tf.equal(self.counters[-1] % 2, 0)
            case "invariant":
                return self.n > 2
            case "state":
                return h[0, 0] > h[0, 1]
        return tf.constant(name)


def run_block(block, scope, h):
    for statement in block:
        result = statement.run_statement(scope, h)
        result.set_shape(h.shape)
        h = result
    return h


@attrs.frozen
class Arithmetic:
    kind: str

    def run_statement(self, scope, h):
        match self.kind:
            case "matmul":
                return tf.tanh(h @ scope.weights)
            case "row":
                return tf.sin(h + scope.table[scope.counters[-1]])
            case "projected-row":  # TF1 fails on the sparse gradient of a loop that never runs.
                row = tf.gather(tf.stop_gradient(scope.table), scope.counters[-1])
                return h * 0.5 + row @ scope.weights
            case "outer-row":
                return h * tf.cos(scope.table[scope.counters[-2:][0]])
            case "invariant":
                return h * 0.7 + tf.reduce_mean(scope.weights @ scope.weights, 0)
            case "counter":
                return tf.cos(h) * (1 - 0.2 * tf.cast(scope.counters[-1], h.dtype))


@attrs.frozen
class Write:
    """Updates the variable. A control dependency on the state orders the writes in a TF1 graph."""

    def run_statement(self, scope, h):
        with tf.control_dependencies([h]):
            total = scope.total.assign_add(tf.reduce_mean(tf.stop_gradient(h), 0))
            return h + 0.1 * tf.sin(tf.stop_gradient(total))


@attrs.frozen
class Loop:
    kind: str
    bound: int | str
    block: list

    def run_statement(self, scope, h):
        n = scope.resolve_bound(self.bound)
        start, step, should_continue = {
            "up": (0, 1, lambda i, _: i < n),
            "by-two": (0, 2, lambda i, _: i <= n),
            "down": (n - 1, -1, lambda i, _: i >= 0),
            "data-dependent": (0, 1, lambda i, h: (i < n) & (tf.sin(9 * h[0, 0]) < 0.8)),
        }[self.kind]

        def run_body(i, h):
            return i + step, run_block(self.block, scope.push_counter(i), h)

        i, h = tf.while_loop(should_continue, run_body, [start, h])
        return h + 0.1 * tf.cast(i, h.dtype)


@attrs.frozen
class Branch:
    condition: bool | str
    then_block: list
    else_block: list

    def run_statement(self, scope, h):
        return tf.cond(
            scope.build_predicate(self.condition, h),
            lambda: run_block(self.then_block, scope, h),
            lambda: run_block(self.else_block, scope, h),
        )


@attrs.frozen
class Scan:
    """Reads one TensorArray and writes another, at an index derived from the loop counter."""

    bound: int | str
    reverse: bool
    block: list

    def run_statement(self, scope, h):
        size = scope.resolve_bound(self.bound) + 1
        rows = tf.TensorArray(h.dtype, TABLE_SIZE).unstack(scope.table)

        def run_body(i, h, states):
            index = size - 1 - i if self.reverse else i
            h = tf.ensure_shape(tf.tanh(h + rows.read(index)), h.shape)
            h = run_block(self.block, scope.push_counter(i), h)
            return i + 1, h, states.write(index, h)

        initial_values = [0, h, tf.TensorArray(h.dtype, size)]
        _, h, states = tf.while_loop(lambda i, *_: i < size, run_body, initial_values)
        if tf.is_tensor(size):  # The shape of a stack would depend on values.
            return h * 0.5 + states.read(size // 2)
        return h * 0.5 + tf.reduce_mean(states.stack() * scope.table[:size], 0)


@attrs.frozen
class Collect:
    """Appends to a dynamic-size TensorArray in the iterations where `condition` is true."""

    bound: int | str
    condition: bool | str
    block: list

    def run_statement(self, scope, h):
        def run_body(i, h, collected):
            h = run_block(self.block, scope.push_counter(i), h)
            should_append = scope.push_counter(i).build_predicate(self.condition, h)
            return (
                i + 1,
                h,
                tf.cond(
                    should_append, lambda: collected.write(collected.size(), h), lambda: collected
                ),
            )

        collected = tf.TensorArray(h.dtype, 0, dynamic_size=True).write(0, h)
        n = scope.resolve_bound(self.bound)
        _, h, collected = tf.while_loop(lambda i, *_: i < n, run_body, [0, h, collected])
        return h * 0.5 + tf.sin(collected.read(collected.size() // 2))


def generate_program(seed):
    rng = random.Random(seed)
    kinds = "matmul", "row", "projected-row", "outer-row", "invariant", "counter"

    def generate_block(depth):
        return [generate_statement(depth) for _ in range(rng.choice([1, 1, 2]))]

    def generate_statement(depth):
        if depth == 0 or rng.random() < 0.3:
            return Write() if rng.random() < 0.2 else Arithmetic(rng.choice(kinds))
        return generate_control_flow(depth)

    def generate_control_flow(depth):
        bound = rng.choice([0, 1, 3, 3, "argument", "argument", "counter"])
        condition = rng.choice(["parity", "invariant", "state", "state", True, False])
        match rng.choice(
            ["up", "by-two", "down", "data-dependent", *["branch", "scan"] * 2, "collect"]
        ):
            case "branch":
                return Branch(condition, generate_block(depth - 1), generate_block(depth - 1)[1:])
            case "scan":
                return Scan(bound, rng.random() < 0.3, generate_block(depth - 1))
            case "collect":
                return Collect(bound, condition, generate_block(depth - 1))
            case kind:
                return Loop(kind, bound, generate_block(depth - 1))

    return [Arithmetic("row"), Arithmetic("matmul"), generate_control_flow(rng.choice([2, 2, 3]))]
