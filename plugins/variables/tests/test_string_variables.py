import copy
import pickle

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import Case, assert_same, make_strings, table, tf1_graph

raw, tf1 = tf.raw_ops, tf.compat.v1
WORDS = make_strings([["a", "", "c\0"], ["d", "é", "f" * 200]])


def make_string_case(function, *args, **options):
    variable = tf.Variable(WORDS, shape=tf.TensorShape(None))

    def run_and_read(*args):
        result = function(variable, *args)
        return [] if isinstance(result, tf.Operation) else result, variable.read_value()

    return Case(run_and_read, *args, modes=["direct"], **options)


def gather_rows(variable, indices, **attributes):
    return raw.ResourceGather(
        resource=variable.handle, indices=indices, dtype=tf.string, **attributes
    )


def scatter_rows(variable, indices, updates):
    return raw.ResourceScatterUpdate(resource=variable.handle, indices=indices, updates=updates)


test_string_variable_matches_tensorflow = table(
    {
        "assign": make_string_case(lambda v, x: v.assign(x), make_strings(["new"])),
        "shape": make_string_case(lambda v: raw.VariableShape(input=v.handle)),
        "is-initialized": make_string_case(lambda v: raw.VarIsInitializedOp(resource=v.handle)),
        "gather": make_string_case(gather_rows, np.int32([[1], [0], [1]])),
        "gather-scalar-index": make_string_case(gather_rows, np.int64(1)),
        "gather-batched": make_string_case(
            lambda v, i: gather_rows(v, i, batch_dims=1), np.int32([[2, 0], [1, 1]])
        ),
        "gather-negative-index": make_string_case(gather_rows, np.int32([-1]), raises="got -1"),
        "gather-nd": make_string_case(lambda v, i: v.gather_nd(i), np.int32([[1, 2], [0, 0]])),
        "gather-nd-one-element": make_string_case(lambda v, i: v.gather_nd(i), np.int32([1, 2])),
        "gather-nd-out-of-range": make_string_case(
            lambda v, i: v.gather_nd(i), np.int32([[2, 2]]), raises="got 2"
        ),
        "scatter": make_string_case(scatter_rows, np.int32([1]), make_strings([["x", "y", "z"]])),
        "scatter-scalar": make_string_case(scatter_rows, np.int32([0]), make_strings("x")),
        "scatter-wrong-shape": make_string_case(
            scatter_rows, np.int32([1, 0]), make_strings(["x"]), raises="updates must"
        ),
    }
)


class Labels(tf.Module):
    def __init__(self):
        self.words, self.scale = tf.Variable(WORDS, name="words"), tf.Variable(2.0, name="scale")

    @tf.function(input_signature=[tf.TensorSpec([2, 3], tf.string)])
    def swap_words(self, words):
        previous = self.words.read_value()
        self.words.assign(words)
        return previous

    @tf.function(input_signature=[tf.TensorSpec([])])
    def increase_scale(self, x):
        return self.scale.assign_add(x), raw.VariableShape(input=self.words.handle)


def test_string_variable_is_restored_assigned_and_copied(tmp_path):
    tf.saved_model.save(Labels(), tmp_path)
    swap_words, words = graphlax.load(tmp_path, function="swap_words"), WORDS[::-1].copy()
    assert_same(swap_words(words), WORDS)
    words[0, 0] = b"modified after the call"
    for function in pickle.loads(pickle.dumps(swap_words)), copy.deepcopy(swap_words), swap_words:
        assert_same(function(WORDS), WORDS[::-1])
    swap_words.variables = {"words": [["x"] * 3] * 2}
    assert swap_words(WORDS).tolist() == [[b"x"] * 3] * 2


def test_string_variable_is_not_an_argument_of_jit():
    module = Labels()
    function = graphlax.convert(module.increase_scale)
    assert list(function.variables) == ["scale"]
    outputs, variables = jax.jit(function.apply)(function.variables, np.float32(3))
    assert_same(outputs, (np.float32(5), np.int32([2, 3])))
    assert variables == {"scale": 5}


def test_string_variable_is_copied_from_and_to_tensorflow():
    module = Labels()
    swap_words = graphlax.convert(module.swap_words)
    module.words.assign(WORDS[::-1])
    swap_words.copy_from_tensorflow()
    assert_same(swap_words(WORDS), WORDS[::-1])
    swap_words.copy_to_tensorflow()
    assert_same(module.words.numpy(), WORDS)


def test_ref_string_variable_is_restored_and_assigned(tmp_path):
    with tf1_graph(), tf1.Session() as session:
        variable = tf1.Variable(WORDS, use_resource=False)
        row = tf1.placeholder(tf.string, [1, 3])
        output = tf1.scatter_update(variable, [0], row)
        session.run(variable.initializer)
        prefix = tf1.train.Saver().save(session, str(tmp_path / "model"))
        expected = session.run(output, {row: [["x", "y", "z"]]})
    function = graphlax.load(prefix, inputs=[row.name], outputs=[output.name])
    assert_same(function([["x", "y", "z"]]), [expected])


def test_corrupt_string_in_checkpoint_is_rejected(tmp_path):
    tf.saved_model.save(Labels(), tmp_path)
    (shard,) = tmp_path.glob("variables/*.data-*")
    shard.write_bytes(shard.read_bytes().replace(b"fff", b"ffg", 1))
    with pytest.raises(graphlax.ModelFormatError, match="checksum"):
        graphlax.load(tmp_path, function="swap_words")
