"""Messages, branches and optionals whose strings are computed at run time."""

import itertools
import re

import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import FLOATS, Calls, Case, make_strings, op, table

raw = tf.raw_ops

TEXTS = make_strings([["é", b"\xff\0", ""], ['a"\n', "b", "cd"]])
NUMBERS = np.array([0.1, -2.5, 1e-7, 60000, np.nan, -np.nan, -np.inf, -0.0])


def format_numbers(*values):
    options = [{}, {"precision": 2}, {"scientific": True}, {"shortest": True}, {"fill": "+"}]
    options += [{"width": 12, "fill": fill} for fill in "0- "]
    return [raw.AsString(input=x, **keywords) for x, keywords in itertools.product(values, options)]


def join_texts(texts):
    axes = None, [0], [-1], [1, 0], []
    return [
        tf.strings.join([b"\xfe", texts, texts], separator=b"\xfd"),
        *(tf.strings.reduce_join(texts, x, keepdims=x == [0], separator=",") for x in axes),
        *(tf.strings.format("{}: {}", (texts, NUMBERS), summarize=n) for n in (-1, 1)),
        tf.strings.format("{}", tf.strings.reduce_join(texts)),
        raw.AsString(input=texts, width=3),
    ]


def branch_on_string(text):
    constants = (tf.function(lambda x=x: tf.constant(x)).get_concrete_function() for x in (1, 2))
    then_branch, else_branch = constants
    return raw.If(
        cond=text, input=[], Tout=[tf.int32], then_branch=then_branch, else_branch=else_branch
    )


def read_optional(texts, branch):
    optional = tf.switch_case(
        branch,
        [
            lambda: raw.OptionalFromValue(components=[tf.strings.join([texts, "!"]), branch]),
            lambda: raw.OptionalFromValue(components=[tf.constant([["a"]]), branch]),
            lambda: raw.OptionalFromValue(components=[texts]),
            raw.OptionalNone,
        ],
    )
    types = {"output_types": [tf.string, tf.int32], "output_shapes": [None, []]}
    return raw.OptionalHasValue(optional=optional), raw.OptionalGetValue(optional=optional, **types)


CASES = {
    "as-string": Case(
        format_numbers, *(NUMBERS.astype(x) for x in (*FLOATS, np.complex64)), modes=["direct"]
    ),
    "integer-as-string": op(
        "AsString", input=np.int64([-1 << 63, 7]), width=4, fill="0", modes=["direct"]
    ),
    "bool-as-string": op("AsString", input=np.array([True, False]), modes=["direct"]),
    "joins": Calls(join_texts, [[TEXTS], [TEXTS[:, :0]]]),
    "joined-shapes-differ": op("StringJoin", inputs=[TEXTS, TEXTS[0]], raises="same shape"),
    "string-predicate": Calls(branch_on_string, [[make_strings(x)] for x in ("a", "", [""], [])]),
    "optional": Calls(read_optional, [(TEXTS, np.int32(branch)) for branch in range(4)]),
}
test_matches_tensorflow = table(CASES)


def test_failed_assertion_displays_a_string_argument():
    @tf.function
    def require_positive(x, texts):
        tf.Assert(x > 0, ["got", texts, x], summarize=4)
        return x

    arguments = np.float32(-1), TEXTS[:, ::2]
    with pytest.raises(tf.errors.InvalidArgumentError) as expected:
        require_positive(*map(tf.constant, arguments))
    with pytest.raises(graphlax.InvalidArgumentError) as actual:
        graphlax.convert(require_positive)(*arguments)
    assert actual.value.message == re.findall("assertion failed: .*", expected.value.message)[-1]
