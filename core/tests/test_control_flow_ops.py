"""A plugin's loop and conditional ops get the same pruning and captures as While and If."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax import Graph, Node
from graphlax.control_flow import is_conditional, is_loop
from graphlax.testing import raw_op

X, OUT_OF_RANGE_INDEX = np.float32([1, 2]), np.int32(5)
VECTOR, INDEX = tf.TensorSpec([2], tf.float32), tf.TensorSpec([], tf.int32)

family = graphlax.OpFamily("third_party")
family.define_op("PluginLoop", inputs=["initial: list(T)"], outputs=["final: list(T)"])
family.define_op(
    "PluginSwitch", inputs=["index: int32", "operands: list(Tin)"], outputs=["results: list(Tout)"]
)


@family.kernel("PluginLoop")
def lower_plugin_loop(ctx):
    return graphlax.Loop(ctx.attr("cond"), ctx.attr("body"), ctx.inputs("initial"))


@family.kernel("PluginSwitch")
def lower_plugin_switch(ctx):
    return graphlax.Branch(ctx.input("index"), ctx.attr("branches"), ctx.inputs("operands"))


def trace_function(function, *specs):
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    traced.add_to_graph()
    return traced


def add_plugin_loop(update, x, index):
    """Add a loop that runs `x, index = update(x, index)` three times, and return both."""
    specs = INDEX, VECTOR, INDEX
    cond = trace_function(lambda i, *_: i < 3, *specs)
    body = trace_function(lambda i, *values: (i + 1, *update(*values)), *specs)
    return raw_op("PluginLoop", [family])(initial=[0, x, index], cond=cond, body=body)[1:]


def gather_element_in_loop(x, index):
    return add_plugin_loop(lambda x, i: (x * 2, tf.gather([1, 0], i)), x, index)


def gather_element_in_branch(x, index):
    branch = trace_function(lambda x, i: (x * 8, tf.gather([1, 0], i)), VECTOR, INDEX)
    return raw_op("PluginSwitch", [family])(
        index=0, operands=[x, index], Tout=[x.dtype, index.dtype], branches=[branch]
    )


@pytest.mark.parametrize("function", [gather_element_in_loop, gather_element_in_branch])
def test_failing_output_raises_only_if_it_is_used(function):
    pruned = graphlax.convert(lambda x, index: function(x, index)[0], families=[family])
    np.testing.assert_array_equal(pruned(X, OUT_OF_RANGE_INDEX), 8 * X)
    with pytest.raises(graphlax.InvalidArgumentError, match=r"5 is not in \[0, 2\)"):
        graphlax.convert(function, families=[family])(X, OUT_OF_RANGE_INDEX)


@pytest.mark.parametrize(
    ("function", "op", "expected_type"),
    [
        (gather_element_in_loop, "PluginLoop", "Loop"),
        (gather_element_in_branch, "PluginSwitch", "Branch"),
    ],
)
def test_kernel_must_return_the_control_flow_op_of_its_signature(function, op, expected_type):
    faulty = graphlax.OpFamily("faulty")
    faulty.kernel(op, override=True)(lambda ctx: ctx.inputs())
    with pytest.raises(graphlax.PluginError, match=rf"{op} .* graphlax\.{expected_type}.*got list"):
        graphlax.convert(function, families=[family, faulty])(X, np.int32(0))


def test_gradient_rule_in_loop_body_captures_outer_tensor():
    def apply_rule_in_loop(x, scale):
        @tf.custom_gradient
        def scale_gradient(x):
            return tf.identity(x), lambda cotangent: cotangent * scale

        return tf.reduce_sum(add_plugin_loop(lambda x, i: (scale_gradient(x), i), x, 0)[0])

    function = graphlax.convert(apply_rule_in_loop, families=[family])
    np.testing.assert_array_equal(jax.grad(function)(X, np.float32(2)), [8, 8])


@pytest.mark.parametrize(
    ("op", "function_attrs", "expected"),
    [
        ("XlaWhile", ["cond", "body"], (True, False)),
        ("XlaIf", ["then_branch", "else_branch"], (False, True)),
        ("While", ["cond", "body", "epilogue"], (False, False)),
        ("For", ["cond", "body"], (False, False)),
        ("RemoteCall", ["f"], (False, False)),
        ("Undefined", ["cond", "body"], (False, False)),
    ],
)
def test_signature_identifies_loops_and_conditionals(op, function_attrs, expected):
    node = Node("node", op, attrs=dict.fromkeys(function_attrs, Graph("empty", (), (), ())))
    assert (is_loop(node), is_conditional(node)) == expected
