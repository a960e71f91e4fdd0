"""Tables in model files, under JAX transformations, in pickles, and shared with TensorFlow."""

import copy
import pickle

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax import extend
from graphlax.testing import assert_same, make_strings, tf1_graph

tf1, experimental = tf.compat.v1, tf.lookup.experimental
i64 = np.int64
IDS, WORDS = i64([907, 13, 2**40 + 5]), make_strings(["rain", "snow", "fog"])
QUERIES = {"ids": i64([13, 5, 2**40 + 5]), "words": make_strings(["fog", "hail", "rain"])}
SPECS = [tf.TensorSpec([None], tf.int64, "ids"), tf.TensorSpec([None], tf.string, "words")]


def make_static_table(keys, values, default, **options):
    initializer = tf.lookup.KeyValueTensorInitializer(keys, values)
    return tf.lookup.StaticHashTable(initializer, default, **options)


class Tables(tf.Module):
    """One table of each kind. Each call modifies the mutable ones."""

    def __init__(self, directory):
        (path := directory / "vocabulary.txt").write_text("fog\nrain\n")
        initializer = tf.lookup.TextFileInitializer(str(path), tf.string, -2, tf.int64, -1)
        self.vocabulary = tf.lookup.StaticHashTable(initializer, -1)
        self.rows = make_static_table(IDS, i64([2, 1, 0]), 3)
        self.labels = make_static_table(
            IDS, WORDS, "?", experimental_is_anonymous=tf.executing_eagerly()
        )
        self.counts = experimental.MutableHashTable(tf.string, tf.float32, [0.0, 0.0], "counts")
        self.dense = experimental.DenseHashTable(tf.int64, tf.int64, 0, -1, -2, 8, "dense")
        self.fill_ops = [self.counts.insert(WORDS, tf.ones([3, 2])), self.dense.insert(IDS, IDS)]

    def update_tables(self, ids, words):
        counts, totals = self.counts.lookup(words), self.dense.lookup(ids)
        writes = [self.counts.insert(words, counts + 1), self.dense.insert(ids, totals + 1)]
        with tf.control_dependencies(writes):
            return {
                "indices": self.vocabulary.lookup(words),
                "rows": self.rows.lookup(ids),
                "labels": self.labels.lookup(ids),
                "counts": counts,
                "totals": totals,
                "size": self.dense.size(),
            }


def compute_expected_calls(directory):
    module = Tables(directory)
    queries = jax.tree.map(tf.constant, QUERIES)
    return [jax.tree.map(lambda x: x.numpy(), module.update_tables(**queries)) for _ in range(2)]


def load_tf2_model(directory, save_count=1, **options):
    root = Tables(directory)
    root.update = tf.function(root.update_tables, input_signature=SPECS)
    for index in range(save_count):
        tf.saved_model.save(root, path := directory / f"model_{index}", root.update)
        root = tf.saved_model.load(path)
    return graphlax.load(path, **options)


def save_tf1_model(directory):
    with tf1_graph(), tf1.Session() as session:
        module = Tables(directory)
        inputs = {x.name: tf1.placeholder(x.dtype, x.shape, x.name) for x in SPECS}
        outputs = module.update_tables(**inputs)
        session.run(module.fill_ops)
        tf1.train.Saver().save(session, str(directory / "checkpoint_1"))
        tf1.saved_model.simple_save(
            session, str(directory / "tf1"), inputs, outputs, tf1.tables_initializer()
        )
    return [outputs[key].name for key in sorted(outputs)]


def load_tf1_model(directory):
    save_tf1_model(directory)
    return graphlax.load(directory / "tf1")


def load_meta_graph(directory):
    outputs = save_tf1_model(directory)
    return graphlax.load(directory / "checkpoint_1.meta", inputs=list(QUERIES), outputs=outputs)


def convert_tf1_model(directory):
    save_tf1_model(directory)
    root = tf.saved_model.load(directory / "tf1")
    return graphlax.convert(lambda **x: root.signatures["serving_default"](**x)).trace(**QUERIES)


SOURCES = {
    "convert": lambda directory: graphlax.convert(Tables(directory).update_tables).trace(**QUERIES),
    "convert-tf1": convert_tf1_model,
    "tf2-signature": load_tf2_model,
    "tf2-function": lambda directory: load_tf2_model(directory, function="update"),
    "tf2-saved-again": lambda directory: load_tf2_model(directory, save_count=2),
    "tf1-signature": load_tf1_model,
    "meta-graph": load_meta_graph,
}


@pytest.mark.parametrize("source", SOURCES)
def test_tables_are_initialized_updated_and_copied(tmp_path, source):
    first, second = compute_expected_calls(tmp_path)
    function = SOURCES[source](tmp_path)
    assert not function.variables
    assert_same(function(**QUERIES), first)
    for each in pickle.loads(pickle.dumps(function)), copy.deepcopy(function), function:
        assert_same(each(**QUERIES), second)


def test_tf1_tables_inside_tf2_functions_are_initialized(tmp_path):
    (path := tmp_path / "vocabulary.txt").write_text("fog\nrain\n")
    with tf1_graph(), tf1.Session() as session:
        words = tf1.placeholder(tf.string, [None])
        initializer = tf.lookup.TextFileInitializer(str(path), tf.string, -2, tf.int64, -1)
        outputs = {"indices": tf1.lookup.StaticHashTable(initializer, -1).lookup(words)}
        tf1.saved_model.simple_save(
            session, str(tmp_path / "tf1"), {"words": words}, outputs, tf1.tables_initializer()
        )
    root = tf.saved_model.load(tmp_path / "tf1")
    signature = root.signatures["serving_default"]
    root.look_up = tf.function(lambda words: signature(words=words), input_signature=SPECS[1:])
    tf.saved_model.save(root, tmp_path / "tf2", root.look_up)
    for options in {}, {"function": "look_up"}:
        function = graphlax.load(tmp_path / "tf2", **options)
        for each in function, pickle.loads(pickle.dumps(function)):
            assert each(QUERIES["words"])["indices"].tolist() == [0, -1, 1]


def test_tf2_table_inside_a_tf1_graph_matches_tensorflow(tmp_path):
    root = tf.Module()
    root.table = make_static_table(WORDS, IDS, -1)
    root.look_up = tf.function(lambda x: root.table.lookup(x), input_signature=SPECS[1:])
    root.get_size = tf.function(lambda: root.table.size(), input_signature=[])
    tf.saved_model.save(root, tmp_path / "tf2")
    with tf1_graph(), tf1.Session() as session:
        words, loaded = tf1.placeholder(tf.string, [None]), tf.saved_model.load(tmp_path / "tf2")
        outputs = {"ids": loaded.look_up(words), "size": loaded.get_size()}
        tf1.saved_model.simple_save(
            session, str(tmp_path / "tf1"), {"words": words}, outputs, tf1.tables_initializer()
        )
    with tf1_graph(), tf1.Session() as session:
        tf1.saved_model.load(session, ["serve"], str(tmp_path / "tf1"))
        expected = session.run(
            {k: x.name for k, x in outputs.items()}, {words.name: QUERIES["words"]}
        )
    function = graphlax.load(tmp_path / "tf1")
    for each in function, pickle.loads(pickle.dumps(function)):
        assert_same(each(QUERIES["words"]), expected)


def test_mutable_tables_are_copied_from_and_to_tensorflow(tmp_path):
    module, queries = Tables(tmp_path), jax.tree.map(tf.constant, QUERIES)
    first, second = compute_expected_calls(tmp_path)
    function = graphlax.convert(module.update_tables)
    assert_same(function(**QUERIES), first)
    function.copy_to_tensorflow()
    assert_same(jax.tree.map(lambda x: x.numpy(), module.update_tables(**queries)), second)
    module.dense.remove(tf.constant(IDS[:2]))
    function.copy_from_tensorflow()
    assert_same(
        function(**QUERIES), jax.tree.map(lambda x: x.numpy(), module.update_tables(**queries))
    )


def make_counter():
    counts = experimental.MutableHashTable(tf.int64, tf.int64, 0)

    def count_ids(ids):
        counts.insert(ids, counts.lookup(ids) + 1)
        result = counts.lookup(ids)
        tf.debugging.assert_non_negative(result * ids)
        return result

    return graphlax.convert(count_ids)


def test_failed_call_leaves_the_table_unchanged():
    count_ids = make_counter()
    with pytest.raises(graphlax.InvalidArgumentError):
        count_ids(i64([1, -1]))
    assert count_ids(i64([1, 2])).tolist() == [1, 1]


def test_apply_returns_the_updated_table():
    count_ids, ids = make_counter(), i64([1])
    _, state = count_ids.apply({}, ids)
    assert count_ids.apply(state, ids)[0] == 2
    assert count_ids(ids) == 1
    with pytest.raises(graphlax.InvalidArgumentError, match="must be a table"):
        count_ids.apply(dict.fromkeys(state, ids), ids)


def test_mutable_table_rejects_traced_keys():
    with jax.enable_x64(True), pytest.raises(graphlax.TransformationError, match="on the host"):
        jax.jit(make_counter())(IDS)


def test_integer_table_works_under_jit_vmap_and_grad(tmp_path):
    root = tf.Module()
    root.rows, root.weights = (
        make_static_table(IDS, i64([2, 1, 0]), 3),
        tf.Variable(tf.ones(4), name="weights"),
    )
    root.score = tf.function(
        lambda ids: tf.reduce_sum(tf.gather(root.weights, root.rows.lookup(ids))),
        input_signature=SPECS[:1],
    )
    tf.saved_model.save(root, tmp_path)
    for function in graphlax.convert(root.score), graphlax.load(tmp_path, function="score"):
        gradient = jax.grad(lambda variables, ids, f=function: f.apply(variables, ids)[0])
        with jax.enable_x64(True):
            batch = np.stack([QUERIES["ids"], IDS])
            actual = jax.jit(jax.vmap(gradient, (None, 0)))(function.variables, batch)
            assert jax.jit(function)(IDS) == 3
            assert list(jax.jit(function.apply)(function.variables, IDS)[1]) == ["weights"]
        assert actual["weights"].tolist() == [[1, 1, 0, 1], [1, 1, 1, 0]]


def test_integer_table_can_be_part_of_preprocessing():
    rows, labels = (
        make_static_table(IDS, i64([2, 1, 0]), 3),
        make_static_table(i64([1]), WORDS[:1], "?"),
    )
    weights, lengths = tf.Variable(2.0), make_static_table(WORDS[:1], [4.0], 0.0)
    function = graphlax.convert(lambda x: weights * lengths.lookup(labels.lookup(rows.lookup(x))))
    preprocess, apply_model = graphlax.split_preprocessing(function.trace(IDS))
    assert jax.jit(apply_model)(function.variables, preprocess(IDS))[0].tolist() == [0, 8, 0]


def test_keys_from_a_host_op_are_found_by_a_compiled_program():
    ids, rows = make_static_table(WORDS, IDS, 0), make_static_table(IDS, i64([2, 1, 0]), 3)
    function = graphlax.convert(lambda words: rows.lookup(ids.lookup(words)))
    assert function(QUERIES["words"]).tolist() == [0, 3, 2]
    lowered = function.lower(QUERIES["words"])
    assert (list(map(len, lowered.host_stages)), len(lowered.subgraphs)) == ([1], 1)


@pytest.mark.usefixtures("no_background_compilation")
def test_large_table_is_an_argument_of_one_program(compilations):
    keys = np.random.default_rng(0).integers(2**62, size=100_000)
    rows = make_static_table(keys, np.arange(len(keys)), -1)
    function = graphlax.convert(tf.function(rows.lookup))
    function(keys[:4])
    compilations.clear()
    for start in range(0, 40, 4):
        assert function(keys[start : start + 4]).tolist() == list(range(start, start + 4))
    assert compilations == []
    assert "int64[100000]" in str(function.lower(keys[:4])).replace("i64", "int64")


def test_table_of_an_importer_plugin_persists_between_calls(tmp_path):
    int64, string = np.dtype(i64), graphlax.Opaque.STRING
    operands = tuple(map(graphlax.Tensor, ["table", "ids", "labels"]))
    nodes = (
        graphlax.Node("ids", "_Arg", attrs={"T": int64}),
        graphlax.Node("variable", "_Arg", attrs={"T": graphlax.Opaque.RESOURCE}),
        graphlax.Node(
            "labels", "ReadVariableOp", (graphlax.Tensor("variable"),), {"dtype": string}
        ),
        graphlax.Node(
            "table", "MutableHashTableV2", (), {"key_dtype": int64, "value_dtype": string}
        ),
        graphlax.Node("insert", "LookupTableInsertV2", operands, {"Tin": int64, "Tout": string}),
        graphlax.Node("size", "LookupTableSizeV2", operands[:1], control_inputs=("insert",)),
    )

    class TableImporter(extend.Importer):
        name = "table"

        def can_load(self, path):
            return path.suffix == ".table"

        def load(self, path):
            return extend.ImportedModel(
                graphlax.Graph("count", ("ids", "variable"), nodes, (graphlax.Tensor("size"),)),
                [extend.TensorSpec("ids", int64, [3])],
                [extend.TensorSpec("size", int64, [])],
                {"variable": WORDS},
            )

    (path := tmp_path / "model.table").touch()
    function = graphlax.load(path, importers=[TableImporter()])
    assert function(IDS)["size"] == 3
    assert pickle.loads(pickle.dumps(function))(IDS + 1)["size"] == 6
