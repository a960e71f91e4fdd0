"""Host kernels run between compiled subgraphs, also inside branches and loops."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import assert_same, make_strings

family = graphlax.OpFamily("example_host_ops")
TEXTS = tf.TensorSpec([None], tf.string)


@family.host_kernel("StringLength", override=True)
def compute_lengths(ctx):
    return np.vectorize(len, [np.int32])(ctx.input("input"))


@family.host_kernel("StringToNumber", attributes=["out_type"], override=True)
def parse_numbers(ctx):
    return np.vectorize(float, [ctx.output_dtype()])(ctx.input("string_tensor"))


@family.host_kernel("StringUpper", override=True)
def convert_to_uppercase(ctx):
    texts = ctx.input("input")
    return graphlax.make_string_array(map(bytes.upper, texts.flat), texts.shape)


def convert_with_host_ops(function, *specs):
    traced = tf.function(function, input_signature=specs or None)
    return traced, graphlax.convert(traced, families=[family])


def score_texts(texts):
    lengths = tf.cast(tf.strings.length(texts), tf.float32)
    return tf.nn.softmax(lengths) * tf.strings.to_number(texts), tf.strings.upper(texts)


@pytest.mark.parametrize(
    "texts",
    [[b"1", b"2.5e1"], ["1", "2.5e1"], np.array(["1", "2.5e1"]), tf.constant(["1", "2.5e1"])],
)
def test_every_form_of_string_argument_matches_tensorflow(texts):
    traced, converted = convert_with_host_ops(score_texts, TEXTS)
    scores, uppercase = converted(texts)
    assert_same(scores, traced(["1", "2.5e1"])[0])
    assert uppercase.dtype == object and uppercase.tolist() == [b"1", b"2.5E1"]


def test_host_nodes_are_grouped_before_one_subgraph():
    lowered = convert_with_host_ops(score_texts, TEXTS)[1].lower(["1", "2"])
    assert (len(lowered.host_stages), len(lowered.subgraphs)) == (1, 1)


@pytest.mark.usefixtures("no_background_compilation")
def test_new_strings_compile_nothing(compilations):
    _, converted = convert_with_host_ops(score_texts, TEXTS)
    for count in (8, 7):
        converted(["1"] * count)
    compilations.clear()
    for count in range(2, 8):
        converted([str(count)] * count)
    assert compilations == []


def test_host_ops_run_inside_branches_and_loops():
    def accumulate(text, count):
        total = 0.0
        for i in tf.range(count):
            if i % 2 == 0:
                total += tf.strings.to_number(text)
            else:
                text = tf.strings.upper(text)
        return total, text

    traced, converted = convert_with_host_ops(accumulate)
    for count in np.int32([0, 1, 5]):
        text = make_strings("1e1")
        total, result = traced(tf.constant(text), tf.constant(count))
        assert_same(converted(text, count), (total, make_strings(result.numpy())))


def test_error_names_the_node():
    _, converted = convert_with_host_ops(score_texts, TEXTS)
    with pytest.raises(graphlax.InvalidArgumentError, match=r"node 'StringToNumber'"):
        converted(["one"])


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_concrete_string_works_under_transformations(transform):
    _, converted = convert_with_host_ops(lambda x, s: x * tf.reduce_sum(tf.strings.to_number(s)))
    gradient = transform(jax.grad(lambda x: converted(x, make_strings(["1", "2"]))))
    assert gradient(np.float32(5)) == 3


@pytest.mark.parametrize("texts", [[1, 2], [["a"], ["b", "c"]], [None], ["\ud800"]])
def test_invalid_string_argument_is_rejected(texts):
    with pytest.raises(graphlax.InvalidArgumentError, match="texts"):
        convert_with_host_ops(score_texts, TEXTS)[1](texts)
