"""Loops whose shapes depend on values stay one program, with padded arrays."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.runtime import padding_policy
from graphlax.testing import Calls, assert_same, normal, table

f32, i32 = np.float32, np.int32
ROWS, WEIGHTS = normal(6, 4), normal(4, 4, seed=1) / 2
ANY_SHAPE, VECTOR = tf.TensorShape(None), tf.TensorShape([None])


def has_padded_loop(lowered):
    return any(remark.pass_name == "padding" for remark in lowered.remarks)


def has_host_loop(lowered):
    return any(subgraph.host_node for subgraph in lowered.subgraphs)


class PaddedCalls(Calls):
    """Also asserts that the last call has a padded loop and no host loop."""

    def _compare_calls(self, converted, reference):
        super()._compare_calls(converted, reference)
        report = converted.lower(*self.calls[-1])
        assert has_padded_loop(report) and not has_host_loop(report), report.graph_breaks


def make_prefix_case(function, counts=range(7)):
    """Return a case that runs `function(x[:count])` in a loop. Rows beyond `count` are NaN."""

    def compute_last_result(x, counts):
        with tf.init_scope():
            start = function(tf.constant(ROWS))
        return tf.while_loop(
            lambda i, _: i < tf.size(counts),
            lambda i, _: (i + 1, function(x[: counts[i]])),
            [0, start],
            [tf.TensorShape([]), tf.nest.map_structure(lambda _: ANY_SHAPE, start)],
        )[1]

    def make_arguments(count):
        return np.where(np.arange(6)[:, None] < count, ROWS, np.nan), i32([count] * 2)

    return PaddedCalls(compute_last_result, [*map(make_arguments, counts), make_arguments(5)], 1e-5)


def get_length(x):
    return tf.shape(x)[0]


def apply_causal_attention(x):
    steps = tf.range(get_length(x))
    scores = tf.matmul(x @ WEIGHTS, x, transpose_b=True)
    return tf.nn.softmax(tf.where(steps[:, None] >= steps, scores, -1e9)) @ x


def compute_ids(x):
    return tf.cast(x[:, 0] > 0, tf.int32) + tf.cast(x[:, 1] > 0, tf.int32)


PREFIX_FUNCTIONS = {
    "reductions": lambda x: [
        *(f(x, 0) for f in (tf.reduce_sum, tf.reduce_prod, tf.reduce_max, tf.reduce_min)),
        *(f(x > 0, 0) for f in (tf.reduce_all, tf.reduce_any)),
        *(tf.reduce_mean(y) for y in (x, compute_ids(x))),
    ],
    "argmax-fails-on-empty-input": lambda x: [tf.argmax(x), tf.argmin(x), tf.argmax(x, 1)],
    "cumulative-reductions": lambda x: [
        tf.cumsum(x),
        tf.math.cumprod(x, exclusive=True, reverse=True),
    ],
    "attention": apply_causal_attention,
    "convolution": lambda x: tf.nn.conv1d(x[None], normal(3, 4, 2), 1, "SAME"),
    "pooling": lambda x: tf.nn.max_pool1d(x[None], 3, 1, "SAME"),
    "slices": lambda x: [x[1:], x[::2], x[::-1], x[-2:], x[:, 1]],
    "last-row-fails-on-empty-input": lambda x: x[-1],
    "concat-and-stack": lambda x: [
        tf.concat([x, ROWS[:2], -x], 0),
        tf.concat([x, x], 1),
        tf.stack([x, x]),
    ],
    "pads": lambda x: [tf.pad(x, [[1, 2], [0, 1]]), tf.pad(x, [[6 - get_length(x), 0], [0, 0]])],
    "reshapes": lambda x: [tf.reshape(y, [-1]) for y in (x, tf.transpose(x), tf.stack([x, -x]))],
    "tensordot": lambda x: tf.tensordot(tf.stack([x, -x]), WEIGHTS, 1),
    "tiles": lambda x: [tf.tile(x, [2, 1]), tf.tile(ROWS[:1], [get_length(x), 1])],
    "gather-fails-beyond-unpadded-size": lambda x: tf.gather(x, [0, 2]),
    "gather-by-padded-indices": lambda x: tf.gather(ROWS, compute_ids(x)),
    "segment-sum": lambda x: tf.math.unsorted_segment_sum(x, compute_ids(x), 3),
    "scatter-fails-beyond-unpadded-size": lambda x: tf.tensor_scatter_nd_add(x, [[1]], ROWS[:1]),
    "sort": lambda x: tf.sort(x, 0),
    "top-k": lambda x: tf.math.top_k(x, 2).values,
    "mask-of-padded-rows": lambda x: tf.boolean_mask(x, x[:, 0] > 0),
    "squeeze-depends-on-the-size": lambda x: tf.size(tf.shape(tf.squeeze(x))),
    "where-in-a-matrix": lambda x: tf.where(x > -1),
    "scan": lambda x: tf.scan(lambda total, row: total / 2 + row, x, ROWS[0]),
    "unique": lambda x: [
        *tf.unique(compute_ids(x)),
        *tf.unique(tf.concat([tf.sqrt(x[:, 0]), 0 * x[:, 1]], 0)),
    ],
    "branches-of-two-sizes": lambda x: tf.cond(get_length(x) > 3, lambda: x, lambda: ROWS[:2]),
}


def run_greedy_decoder(memory, steps):
    keys, values, tokens = tf.zeros([0, 4]), tf.zeros([0, 4]), tf.constant([[0]])
    for _ in tf.range(steps):
        tf.autograph.experimental.set_loop_options(
            shape_invariants=[(keys, ANY_SHAPE), (values, ANY_SHAPE), (tokens, ANY_SHAPE)]
        )
        x = tf.gather(memory, tokens[:, -1])
        keys, values = tf.concat([keys, x @ WEIGHTS], 0), tf.concat([values, -x], 0)
        state = tf.nn.softmax(tf.matmul(x, keys, transpose_b=True)) @ values
        token = tf.argmax(tf.matmul(state, memory, transpose_b=True), 1, tf.int32)
        tokens = tf.concat([tokens, token[None]], 1)
    return tokens, keys


def stack_list_in_each_iteration(x, steps):
    history = tf.TensorArray(x.dtype, 0, dynamic_size=True).write(0, x)
    for i in tf.range(steps):
        history = history.write(i + 1, tf.tanh(apply_causal_attention(history.stack())[-1] + x))
    return history.read(steps)


def collect_positive_values(x):
    kept = x[:0]
    for value in x:
        tf.autograph.experimental.set_loop_options(shape_invariants=[(kept, ANY_SHAPE)])
        if value > 0:
            kept = tf.concat([kept, [value]], 0)
    return tf.nn.softmax(kept)


def decay_and_filter_values(x):
    kept = x[:0]
    for value in x:
        tf.autograph.experimental.set_loop_options(shape_invariants=[(kept, VECTOR)])
        kept = tf.concat([kept * 0.9, [value]], 0)
        kept = tf.boolean_mask(kept, kept > 0.2)
    return kept


def suppress_neighbors(x):
    kept = x[:0]
    while tf.size(x) > 0:
        tf.autograph.experimental.set_loop_options(shape_invariants=[(x, VECTOR), (kept, VECTOR)])
        kept, x = tf.concat([kept, x[:1]], 0), tf.boolean_mask(x[1:], abs(x[1:] - x[0]) > 0.3)
    return kept


def grow_two_axes(x, steps):
    for _ in tf.range(steps):
        tf.autograph.experimental.set_loop_options(shape_invariants=[(x, ANY_SHAPE)])
        x = tf.concat([x, x[:1] + 1], 0)
        x = tf.concat([x, x[:, :1] * 2], 1) * tf.sin(tf.range(tf.shape(x)[1] + 1, dtype=x.dtype))
    return x


def average_prefixes(rows, counts):
    return tf.map_fn(lambda pair: tf.reduce_mean(pair[0][: pair[1]]), (rows, counts), tf.float32)


def run_loop_over_prefixes(x):
    total = 0.0
    for i in tf.range(get_length(x)):
        prefix = x[:i]
        for j in tf.range(get_length(prefix)):
            total = total / 2 + prefix[j]
    return total


def make_variable_accumulator():
    total = tf.Variable(0.0)

    def accumulate_last_elements(x, counts):
        for count in counts:
            total.assign_add(x[:count][-1])
        return total.read_value()

    return accumulate_last_elements


CASES = {
    **{name: make_prefix_case(function) for name, function in PREFIX_FUNCTIONS.items()},
    "caches-exceed-capacity": PaddedCalls(
        run_greedy_decoder, [(ROWS, i32(n)) for n in (5, 0, 140, 1)], 1e-5
    ),
    "list-stacked-in-each-iteration": PaddedCalls(
        stack_list_in_each_iteration, [(ROWS[0], i32(n)) for n in (3, 0, 130)], 1e-5
    ),
    "grows-in-a-branch": PaddedCalls(
        collect_positive_values, [[-np.ones(9, f32)], [normal(9)]], 1e-6
    ),
    "grows-and-is-filtered": PaddedCalls(decay_and_filter_values, [[normal(60)]], 1e-6),
    "shrinks-to-empty": PaddedCalls(suppress_neighbors, [[normal(30)]]),
    "two-axes-grow": PaddedCalls(grow_two_axes, [(ROWS, i32(3))], 1e-5),
    "equal-depends-on-the-size": Calls(
        lambda x, counts: tf.map_fn(lambda n: tf.reduce_any(x[:n] == x[:3]), counts, tf.bool),
        [(ROWS[0], i32(counts)) for counts in ([2, 4], [3, 1])],
    ),
    "map-over-lengths": PaddedCalls(average_prefixes, [(ROWS, i32([0, 1, 4, 9, -1, 2]))], 1e-6),
    "inner-loop-over-a-padded-array": PaddedCalls(run_loop_over_prefixes, [[normal(40)]], 1e-5),
    "a-failure-updates-no-variable": PaddedCalls(
        make_variable_accumulator(), [(ROWS[0], i32(counts)) for counts in ([1, 2], [0, 1], [4, 3])]
    ),
}
test_matches_tensorflow = table(CASES)


def test_kernel_can_specialize_on_padded_sizes():
    family = graphlax.OpFamily("special")

    @family.kernel("L2Loss", override=True)
    def lower_size_dependent_loss(ctx):
        x = ctx.input("t")
        return x.sum() * {x.shape[0] == x.shape[1]: 2, x.shape[0] == 1: 3, False: 1}.get(True, 1)

    def compute_losses(x, shapes):
        return tf.map_fn(lambda n: tf.nn.l2_loss(x[: n[0], : n[1]]), shapes, tf.float32)

    converted = graphlax.convert(compute_losses, families=[family])
    arguments = np.ones((5, 4), f32), i32([[2, 3], [3, 3], [1, 4], [1, 1], [0, 2]])
    assert converted(*arguments).tolist() == [6, 18, 12, 3, 0]
    # Sizes 0 and 1 get branches. Only the call with two equal sizes ran on the host.
    assert not has_host_loop(converted.lower(arguments[0], i32([[2, 3], [1, 4]] * 2 + [[0, 2]])))


def test_error_reports_unpadded_size():
    def gather_third_element(x, counts):
        return tf.map_fn(lambda count: tf.gather(x[:count], 2), counts, tf.float32)

    with pytest.raises(graphlax.InvalidArgumentError, match=r"2 is not in \[0, 2\)"):
        graphlax.convert(gather_third_element)(normal(5), i32([4, 2]))


def test_padding_fallback_does_not_repeat_effects(capfd):
    def sum_ranks(x, counts):
        total = 0
        for count in counts:
            tf.print(count)
            total += tf.rank(tf.squeeze(x[:count]))
        return total

    assert graphlax.convert(sum_ranks)(normal(5), i32([3, 1, 2])) == 2
    assert capfd.readouterr().err.split() == ["3", "1", "2"]


def test_graph_break_reports_padding_failure():
    def compute_spectral_norms(x, counts):
        return tf.map_fn(
            lambda n: tf.linalg.svd(x[:n, :n], compute_uv=False)[0], counts, tf.float32
        )

    report = graphlax.convert(compute_spectral_norms).lower(WEIGHTS, i32([2, 3]))
    assert has_host_loop(report) and "not padded, because" in " ".join(report.graph_breaks)


def test_padding_over_cost_limit_falls_back_to_host(monkeypatch):
    monkeypatch.setattr(padding_policy, "MAX_PADDED_ITERATION_MICROSECONDS", 0)
    report = graphlax.convert(average_prefixes).lower(ROWS, i32([1] * 6))
    assert "microseconds, over 0" in " ".join(report.graph_breaks)


def test_row_and_column_are_not_padded_to_square():
    def transpose_carry_in_loop(x, steps):
        shapes = [tf.TensorShape([]), ANY_SHAPE]
        return tf.while_loop(
            lambda i, _: i < steps, lambda i, _: (i + 1, tf.transpose(x)), [0, x], shapes
        )[1]

    assert graphlax.convert(transpose_carry_in_loop)(np.ones((1, 10**5), f32), i32(2)).shape == (
        10**5,
        1,
    )


def test_loop_invariant_size_is_not_padded():
    def sum_prefixes(x, count):
        return tf.foldl(lambda total, row: total + tf.reduce_sum(row[:count]), x, 0.0)

    assert not has_padded_loop(graphlax.convert(sum_prefixes).lower(ROWS, i32(2)))


def test_padding_does_not_affect_gradient():
    converted, counts = graphlax.convert(average_prefixes), i32([1, 2])
    rows = f32([[1, np.nan], [2, 3]])
    assert_same(converted(rows, counts), f32([1, 2.5]))
    assert_same(jax.grad(lambda x: converted(x, counts).sum())(rows), f32([[1, 0], [0.5, 0.5]]))
    assert has_padded_loop(converted.lower(rows, counts))
