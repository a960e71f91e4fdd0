"""Keras preprocessing layers match TensorFlow, from `convert` and from a SavedModel."""

import itertools
import os

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphlax
from graphlax.testing import assert_same, make_strings

IS_EXHAUSTIVE = os.environ.get("GRAPHLAX_EXHAUSTIVE") == "1"
# In a shortened run, one in this many cases runs.
SAMPLING_PERIOD = 37

SENTENCES = make_strings(["The bus was LATE!", "early, early again", "", "été the  bus\tstop"])
WORDS = make_strings([["fog", "rain", "fog"], ["hail", "", "snow"], ["rain", "?", "é"]])
IDS = np.int64([[12, 0, 12], [-7, 2**40, 36], [5, -1, 1138]])
VOCABULARIES = {
    "TextVectorization": ["the", "bus", "early", "the bus", "e"],
    "StringLookup": ["rain", "snow", "fog"],
    "IntegerLookup": [12, 2**40, -7],
}


def make_ragged(rows):
    return tf.RaggedTensor.from_tensor(rows, lengths=[3, 0, 2][: len(rows)])


def make_sparse(rows):
    return make_ragged(rows).to_sparse()


def list_encoding_options(*modes):
    """Return the keywords of each output mode, dense and sparse."""
    options = ({"output_mode": x, "sparse": y} for x in modes for y in (False, True))
    return [{"output_mode": "int"}, *options]


def iterate_configurations():
    """Yield a layer's name, its keywords, its inputs, and the function that wraps each input."""
    for options in [
        *list_encoding_options("multi_hot", "count", "tf_idf"),
        {"ragged": True},
        {"output_sequence_length": 3},
        {"ngrams": 2},
        {"split": "character", "standardize": "lower"},
        {"split": None, "standardize": None},
        {"output_mode": "count", "ngrams": (1, 2), "max_tokens": 9, "pad_to_max_tokens": True},
    ]:
        yield "TextVectorization", options, [SENTENCES], tf.constant
    for name, rows in ("StringLookup", WORDS), ("IntegerLookup", IDS):
        for options in list_encoding_options("one_hot", "multi_hot", "count", "tf_idf"):
            is_one_hot = options["output_mode"] == "one_hot"
            yield name, options, [rows[:, :1] if is_one_hot else rows], tf.constant
        for wrap in tf.constant, make_ragged, make_sparse:
            yield (
                name,
                {"num_oov_indices": 3, "mask_token": rows.item(1, 1) if name[0] == "S" else 0},
                [rows],
                wrap,
            )
            yield name, {"invert": True}, [IDS % 6], wrap
            yield name, {"output_mode": "multi_hot", "num_oov_indices": 2}, [rows], wrap
        yield (
            name,
            {"num_oov_indices": 0},
            [np.resize(rows[0, 0], (3, 2)).astype(rows.dtype)],
            tf.constant,
        )
    for rows in WORDS, IDS:
        for options in list_encoding_options("one_hot", "multi_hot", "count"):
            is_one_hot = options["output_mode"] == "one_hot"
            yield (
                "Hashing",
                options | {"num_bins": 5},
                [rows[:, :1] if is_one_hot else rows],
                tf.constant,
            )
        for wrap in tf.constant, make_ragged, make_sparse:
            yield (
                "Hashing",
                {"num_bins": 7, "salt": [1, 2], "mask_value": rows.item(0)},
                [rows],
                wrap,
            )
        for options in list_encoding_options("one_hot"):
            yield "HashedCrossing", options | {"num_bins": 5}, [rows[:, 0], IDS[:, 1]], tf.constant


def create_layer(keras_module, name, options):
    if name in VOCABULARIES:
        options = options | {"vocabulary": VOCABULARIES[name]}
    if options.get("output_mode") == "tf_idf":
        options["idf_weights"] = np.linspace(0.5, 2, len(VOCABULARIES[name]))
    return getattr(keras_module.layers, name)(**options)


def convert_to_numpy(nest):
    """Return the arrays of `nest`, in which a sparse or ragged tensor may be of either library."""
    leaves = tf.nest.flatten(nest, expand_composites=True)
    return [x.numpy() if tf.is_tensor(x) else x for x in jax.tree.leaves(leaves)]


def can_keras_3_trace(name, options, _, wrap):
    is_sparse_tf_idf = options.get("output_mode") == "tf_idf" and options["sparse"]
    return not is_sparse_tf_idf and (name, wrap) != ("IntegerLookup", make_sparse)


CASES = [
    pytest.param(module, source, *case, id=f"{module.__name__}-{source}-{case[0]}-{index}")
    for (index, case), module, source in itertools.product(
        enumerate(iterate_configurations()), [keras, tf_keras], ["convert", "saved_model"]
    )
    if module is tf_keras or can_keras_3_trace(*case)
]


@pytest.mark.parametrize(
    ("keras_module", "source", "name", "options", "inputs", "wrap"),
    CASES if IS_EXHAUSTIVE else CASES[::SAMPLING_PERIOD],
)
def test_layer_matches_tensorflow(tmp_path, keras_module, source, name, options, inputs, wrap):
    calls = [[wrap(x[rows]) for x in inputs] for rows in (slice(None), slice(1, None))]
    layer = create_layer(keras_module, name, options)
    specs = [tf.type_spec_from_value(x)._unbatch()._batch(None) for x in calls[0]]
    root = tf.Module()
    root.table = getattr(layer, "_lookup_layer", layer).__dict__.get("lookup_table")
    root.weights = getattr(getattr(layer, "_lookup_layer", layer), "idf_weights", None)
    # Keras 3 needs a static batch size for a sparse output.
    is_static = keras_module is keras and options.get("sparse")
    root.preprocess = tf.function(
        lambda *xs: layer(xs if len(xs) > 1 else xs[0]),
        input_signature=None if is_static else specs,
    )
    expected = [convert_to_numpy(root.preprocess(*args)) for args in calls]
    if source == "convert":
        function = graphlax.convert(root.preprocess)
    else:
        tf.saved_model.save(root, tmp_path)
        function = graphlax.load(tmp_path, function="preprocess")
    assert_same([convert_to_numpy(function(*args)) for args in calls], expected)


@pytest.mark.parametrize("keras_module", [keras, tf_keras][: 1 + IS_EXHAUSTIVE])
def test_exported_model_with_adapted_layers_matches_tensorflow(tmp_path, keras_module):
    layers = keras_module.layers
    vectorizer, id_lookup = layers.TextVectorization(output_mode="tf_idf"), layers.IntegerLookup()
    vectorizer.adapt(tf.constant(SENTENCES))
    id_lookup.adapt(tf.constant(IDS[1:]))
    inputs = [
        keras_module.Input([], dtype="string", name="text"),
        keras_module.Input([], dtype="int64", name="ids"),
    ]
    features = [vectorizer(inputs[0]), layers.Embedding(7, 2)(id_lookup(inputs[1]))]
    model = keras_module.Model(inputs, layers.Dense(2)(layers.Concatenate()(features)))
    model.export(str(tmp_path))
    text, ids = SENTENCES[:3], IDS[:, 2]
    expected = model([tf.constant(text), tf.constant(ids)])
    assert_same(graphlax.load(tmp_path)(text=text, ids=ids), expected)
    assert_same(graphlax.convert(model)([text, ids]), expected)
