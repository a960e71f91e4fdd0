import contextlib
import os
import re
import sys
import tempfile
from unittest import mock

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import ALL, Case, make_strings, normal, op, table
from graphlax.testing.padding import force_poisoned_padding, trace_with_unknown_dimensions

raw = tf.raw_ops
f32, i32 = np.float32, np.int32
CUBE = np.arange(60, dtype=i32).reshape(5, 3, 4)
EDGE_VALUES = np.array([0.1, 1 / 3, 1e-7, 60000, np.nan, -np.inf, -0.0])
ARRAYS = [CUBE, CUBE[0], CUBE[0, 0], CUBE[0, 0, 1], CUBE[:2, :0], CUBE[0].astype(np.complex64)]


@contextlib.contextmanager
def capture_stream(descriptor, name):
    """Capture the file `descriptor`, for TensorFlow, and the stream `sys.<name>`, for graphlax."""
    original, text = os.dup(descriptor), []
    with tempfile.TemporaryFile("a+") as file, mock.patch.object(sys, name, file):
        os.dup2(file.fileno(), descriptor)
        try:
            yield text
        finally:
            os.dup2(original, descriptor)
            os.close(original)
        file.seek(0)
        text += file


class PrintCase(Case):
    """TensorFlow and graphlax must write the same text to the same streams."""

    def check(self):
        self._compare_streams(tf.function(self.function))
        with force_poisoned_padding() as failures:
            self._compare_streams(trace_with_unknown_dimensions(self.function, self.args))
        assert not failures

    def _compare_streams(self, function):
        written = []
        for run in function, graphlax.convert(function):
            with capture_stream(1, "stdout") as out, capture_stream(2, "stderr") as err:
                run(*map(tf.constant, self.args))
            written.append((out, err))
        assert any(written[0])
        assert written[1] == written[0]


def print_values(*values, **options):
    """Call `tf.print` and discard its operation, which a `tf.function` may not return."""
    tf.print(*values, **options)


def print_values_in_loop(n, x):
    for i in tf.range(n):
        tf.print("step", i, {"x": x}, output_stream=sys.stdout)
        if i % 2 == 0:
            tf.print("even", end="!\n", output_stream=sys.stdout)
        x *= 2
    tf.print(x, "done", sep="; ")


def print_first_two_iterations(x):
    for i in tf.range(4):
        x = raw.Print(input=x, data=[i], message="early ", first_n=2) + 1
        x = raw.Print(input=x, data=[i], message="early ", first_n=2)
    return x


def print_values_as_strings(x, i):
    options = [{}, {"precision": 2}, {"scientific": True}, {"shortest": True}, {"fill": "+"}]
    for keywords in [*options, {"width": 12, "fill": "0"}, {"width": 12, "fill": "-"}]:
        tf.print(raw.AsString(input=x, **keywords), summarize=-1)
    for value in i, i[0], i > 0, tf.cast(x[:2], tf.complex64), tf.cast(x, tf.bfloat16), "ab":
        tf.print(raw.AsString(input=value, width=7))


def print_joined_strings(x):
    strings = tf.strings.as_string(x)
    tf.print(tf.strings.join(["<", strings, strings], separator="-"))
    for axes in None, [0], [-1, 0], [0, 2], []:
        tf.print(tf.strings.reduce_join(strings, axes, keepdims=axes == [0], separator=","))


def print_host_and_compiled_values(x, text):
    tf.print("first", x + 1)
    tf.print(text, x)
    tf.print("third", x * 3)
    return raw.Print(input=x, data=[text], message="fourth ")


PRINTS = {
    "string-argument": PrintCase(print_host_and_compiled_values, i32(2), make_strings("é")),
    "in-order-through-loops-and-branches": PrintCase(print_values_in_loop, i32(3), f32([1.5, 2])),
    "summaries": PrintCase(
        lambda *xs: [print_values(*xs, summarize=n) for n in (0, 1, 2, -1)], *ARRAYS
    ),
    "every-dtype": PrintCase(
        lambda *xs: print_values(*xs, summarize=-1),
        *(EDGE_VALUES.astype(t) if t.kind not in "iu" else i32([65, 0]).astype(t) for t in ALL),
    ),
    "strings-are-escaped": PrintCase(
        lambda x: print_values(tf.constant(['a"\n', "é\\\1"]), x), f32(1)
    ),
    "print-v1": PrintCase(
        lambda *xs: [raw.Print(input=xs[0], data=xs, message="at ", summarize=13)], *ARRAYS
    ),
    "print-v1-first-n": PrintCase(print_first_two_iterations, f32(1)),
    "as-string": PrintCase(print_values_as_strings, EDGE_VALUES.astype(f32), i32([3, -4])),
    "joins": PrintCase(print_joined_strings, CUBE[:2, :2, :3]),
}
test_prints_as_tensorflow_does = table(PRINTS)

ASSERTIONS = {
    "summaries": (lambda p, *xs: tf.Assert(p, ['a "b"', *xs], summarize=5), False, *ARRAYS),
    "summarize-zero": (lambda p, *xs: tf.Assert(p, xs, summarize=0), False, *ARRAYS),
    "summarize-all": (lambda p, x: tf.Assert(p, [x], summarize=-1), False, CUBE),
    "assert-equal": (lambda x, y: tf.debugging.assert_equal(x, y, "odd"), normal(5), normal(1)),
    "assert-near": (tf.debugging.assert_near, normal(2, 2), normal(2)),
    "formatted": (lambda x: tf.Assert(x > 1, [tf.strings.format("{x}: {}", x)]), f32(0.1)),
}


@pytest.mark.parametrize("name", ASSERTIONS)
def test_a_failed_assertion_has_tensorflows_message(name):
    function, *args = ASSERTIONS[name]
    traced = tf.function(lambda *args: (function(*args), ())[1])
    with pytest.raises(tf.errors.InvalidArgumentError) as expected:
        traced(*map(tf.constant, args))
    with pytest.raises(graphlax.InvalidArgumentError) as actual:
        graphlax.convert(traced)(*map(np.asarray, args))
    assert actual.value.message == re.findall("assertion failed: .*", expected.value.message)[-1]


def square_positive_input(x):
    tf.debugging.assert_positive(x)
    return x * x


def make_string_case(function, *args, raises):
    """Return a case that prints `function` of `args`, converted to strings of unknown shape."""

    def convert_to_strings(xs):
        return (tf.as_string(raw.PlaceholderWithDefault(input=x, shape=None)) for x in xs)

    return Case(lambda *xs: print_values(function(*convert_to_strings(xs))), *args, raises=raises)


CASES = {
    "assertion-passes": Case(square_positive_input, f32([1, 2])),
    "assertion-needs-a-scalar": op("Assert", condition=np.ones(2, bool), data=[1], raises="scalar"),
    "print-needs-a-scalar": make_string_case(
        lambda s: [raw.PrintV2(input=s)][:0], i32([1, 2]), raises="scalar"
    ),
    "unknown-stream": op(
        "PrintV2", input="a", output_stream="speaker", raises="output_stream must be"
    ),
    "precision-of-integers": Case(
        lambda x: print_values(tf.as_string(x, precision=2)),
        i32(1),
        raises="require a floating-point input",
    ),
    "unknown-fill": Case(
        lambda x: print_values(tf.as_string(x, fill="x")), i32(1), raises="fill must be"
    ),
    "joined-shapes-differ": make_string_case(
        lambda *parts: tf.strings.join(parts), i32([1]), i32([1, 2]), raises="same shape"
    ),
    "reduced-axis-out-of-range": make_string_case(
        lambda s: tf.strings.reduce_join(s, 1), i32([1]), raises="reduction_indices"
    ),
}
test_matches_tensorflow = table(CASES)


def test_a_model_cannot_print_to_a_file(tmp_path):
    path = tmp_path / "log"
    function = graphlax.convert(lambda x: print_values(x, output_stream=f"file://{path}"))
    with pytest.raises(graphlax.UnsupportedOpError, match="may not write to files"):
        function(f32(1))
    assert not path.exists()


def test_assertions_are_skipped_without_checks():
    assert graphlax.convert(square_positive_input, checks=False)(f32(-2)) == 4


def test_summaries_of_every_length_match_under_jit(capsys):
    @tf.function
    def print_prefix(x, mask):
        selected = tf.boolean_mask(x, mask)
        tf.print(selected, summarize=2, output_stream=sys.stdout)
        tf.Assert(tf.reduce_sum(selected) < 100, [selected], summarize=3)
        return tf.reduce_sum(selected)

    jitted, x = jax.jit(graphlax.convert(print_prefix)), np.arange(5, dtype=i32)
    for count in range(6):
        assert jitted(x, x < count) == x[:count].sum()
    jax.effects_barrier()
    expected = ["[]", "[0]", "[0 1]", "[0 1 2]", "[0 1 2 3]", "[0 1 ... 3 4]"]
    assert capsys.readouterr().out.splitlines() == expected
