"""A Python string is an input of a converted function, unless the function reads its value."""

import pickle
import re

import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import assert_same

family = graphlax.OpFamily("example_string_ops")
X = np.float32([1, 2, 3])
SUM = "sum"


@family.host_kernel("StringLength", override=True)
def compute_lengths(ctx):
    return np.vectorize(len, [np.int32])(ctx.input("input"))


def convert_and_count_traces(function, wrap=lambda function: function):
    """Return the converted `function`, and a list that receives an item for each trace."""
    traces = []

    def record_trace(*args, **kwargs):
        traces.append(None)
        return function(*args, **kwargs)

    return graphlax.convert(wrap(record_trace), families=[family]), traces


def measure_lengths(text):
    return tf.strings.length(text)


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
@pytest.mark.parametrize(
    "make_argument",
    [lambda n: "é" * n, lambda n: b"\0" * n, lambda n: [["a" * n, b"b"]] * n],
    ids=["str", "bytes", "nested-list"],
)
def test_new_strings_are_not_traced(make_argument, wrap):
    converted, traces = convert_and_count_traces(measure_lengths, wrap)
    for count in range(2, 9):
        if count == 5:
            traces.clear()
        argument = make_argument(count)
        assert_same(converted(argument), measure_lengths(argument))
    assert traces == []


def test_option_stays_static_beside_a_text_that_is_an_input():
    def reduce_lengths(text, x, mode):
        reducer = {"sum": tf.reduce_sum, "max": tf.reduce_max}[mode]
        return reducer(x * tf.cast(tf.strings.length(text), tf.float32))

    converted, traces = convert_and_count_traces(reduce_lengths)
    for count in range(1, 9):
        if count == 5:
            traces.clear()
        arguments = "a" * count, X, ["sum", "max"][count % 2]
        assert_same(converted(*arguments), reduce_lengths(*arguments))
    assert traces == []


def compare_value(text):
    return measure_lengths(text) + (10 if text == "sum" else 0)


def compare_value_of_str_only(text):
    return measure_lengths(text) + (10 if isinstance(text, str) and text == "sum" else 0)


def strip_str_only(text):
    return measure_lengths(text.strip() if isinstance(text, str) else text)


def compare_formatted_value(text):
    return measure_lengths(text) + int(f"{text}".startswith("sum"))


def match_pattern(text):
    return measure_lengths(text) + int(bool(re.match("su", text)))


def compare_identity(text):
    return tf.constant(int(text is SUM))


def select_constant_by_type(text):
    return measure_lengths(text) * (2 if type(text) is str else 3)


@tf.function
def call_nested_function(text):
    return tf.function(strip_str_only)(text)


@pytest.mark.parametrize(
    "function",
    [
        compare_value,
        compare_value_of_str_only,
        strip_str_only,
        compare_formatted_value,
        match_pattern,
        compare_identity,
        select_constant_by_type,
        call_nested_function,
    ],
)
def test_function_that_reads_the_value_matches_tensorflow(function):
    converted = graphlax.convert(function, families=[family])
    for text in "a", "bb", SUM, " c ", "a":
        assert_same(converted(text), function(text))


def test_string_is_an_input_if_the_function_requires_a_tensor():
    def count_bytes(texts, suffix):
        return tf.strings.length(texts) + texts.shape.rank + len(f"{suffix}")

    converted = graphlax.convert(count_bytes, families=[family])
    for texts, suffix in (["a", "bb"], "x"), (["ccc", ""], "yy"):
        assert_same(converted(texts, suffix), count_bytes(tf.constant(texts), suffix))


def test_string_is_verified_again_for_each_option():
    def count_bytes(text, mode):
        return len(f"{text}") if mode == "format" else tf.strings.length(text) + text.shape.rank

    converted = graphlax.convert(count_bytes, families=[family])
    for text, mode in ("a", "tensor"), ("bb", "format"), ("ccc", "tensor"), ("dddd", "format"):
        assert converted(text, mode) == len(text)


def test_invalid_option_raises_and_does_not_affect_later_calls():
    def scale_lengths(text, mode):
        if isinstance(mode, str) and mode != "sum":
            raise KeyError(mode)
        return measure_lengths(text)

    converted, traces = convert_and_count_traces(scale_lengths)
    for text in "a", "bb", "ccc":
        assert converted(text, "sum") == len(text)
        with pytest.raises(KeyError):
            converted(text, "other")
    traces.clear()
    assert (converted("dddd", "sum"), traces) == (4, [])


def test_pickled_function_accepts_new_strings():
    converted = graphlax.convert(lambda text: (text, tf.constant(1)))
    for text in "a", "b":
        converted(text)
    assert pickle.loads(pickle.dumps(converted))("new")[0].item() == b"new"
