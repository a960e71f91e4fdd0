"""A vocabulary file gives TensorFlow's table or an error, and is read only from the model."""

import os
import pickle

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import graphlax
from graphlax.testing import Case, GraphCalls, make_strings, table, tf1_graph

raw, tf1 = tf.raw_ops, tf.compat.v1
LINE_NUMBER, WHOLE_LINE = -1, -2
COLUMNS = {"key_index": 0, "value_index": 1}
NUMBER_FIELDS = [
    *(b" 7 ", b"+7", b"-0", b"007", b"", b" ", b"1_0", b"0x1F", b"-0x1p3", b"1.5", b".5", b"5."),
    *(b"1e3", b"1e", b"1e99", b"1e999", b"1e-99", b"inf", b"-Infinity", b"nan", b"1,5", b"7\0"),
    *(b"2147483648", b"-2147483648", b"9223372036854775808", b"- 7", b"7\x0b", b"1f", b"0" * 40),
]
FILES = {
    "lines": (b"a\nb\n", {}),
    "no-final-newline": (b"a\nb", {}),
    "crlf": (b"a\r\nb\r\n", {}),
    "carriage-returns-inside-a-line": (b"a\rb\r\r\nc\n\r", {}),
    "byte-order-mark": (b"\xef\xbb\xbfa\nb\n", {}),
    "whitespace-and-binary": (b" a \n\t\n\xff\0\x0b\x0c\x85\n", {}),
    "empty-file": (b"", {}),
    "empty-line": (b"a\n\nb\n", {}),
    "empty-final-line": (b"a\r\n\r\n", {}),
    "empty-line-after-vocab-size": (b"a\n\nb\n", {"vocab_size": 1}),
    "vocab-size-too-large": (b"a\nb\n", {"vocab_size": 3}),
    "vocab-size-zero": (b"a\n", {"vocab_size": 0}),
    "duplicate-line": (b"a\nb\na\n", {}),
    "duplicate-entry": (b"a\t1\nb\t2\na\t1\n", COLUMNS),
    "offset": (b"a\nb\n", {"offset": 5}),
    "offset-of-int64-field": (b"a\t1\n", {**COLUMNS, "offset": 5}),
    "offset-of-int32-field": (b"a\t1\n", {**COLUMNS, "offset": 5, "value_dtype": tf.int32}),
    "delimiter": (b'x,1,"a,b"\n,2\n', {**COLUMNS, "delimiter": ","}),
    "long-delimiter": (b"a, 1\n", {**COLUMNS, "delimiter": ", "}),
    "missing-column": (b"a\t1\nb\n", COLUMNS),
    "whole-line-and-column": (b"a\t1\n", {"value_index": 1}),
    "inverse": (
        b"a\na\n",
        {"key_index": -1, "value_index": -2, "key_dtype": tf.int64, "value_dtype": tf.string},
    ),
    "integer-keys": (b"-5\n1099511627776\n", {"key_dtype": tf.int64}),
    "line-number-as-int32": (b"a\n", {"value_dtype": tf.int32}),
    "whole-line-as-float": (b"1\n", {"value_index": WHOLE_LINE, "value_dtype": tf.float32}),
    "bool-field": (b"a\t1\n", {**COLUMNS, "value_dtype": tf.bool}),
}


def build_export_graph(path, key_dtype=tf.string, value_dtype=tf.int64, suffix="V2", **attributes):
    """Return the initializer of a table for the file `path`, and the table's entries."""
    handle = getattr(raw, f"HashTable{suffix}")(key_dtype=key_dtype, value_dtype=value_dtype)
    attributes = {"key_index": WHOLE_LINE, "value_index": LINE_NUMBER} | attributes
    initializer = getattr(raw, f"InitializeTableFromTextFile{suffix}")(
        table_handle=handle, filename=str(path), **attributes
    )
    export = getattr(raw, f"LookupTableExport{suffix}")
    return initializer, export(table_handle=handle, Tkeys=key_dtype, Tvalues=value_dtype)


def load_entries(directory, graph, entries):
    (directory / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return graphlax.load(directory / "graph.pb", outputs=[x.name for x in entries])()


def format_entries(arrays):
    return [x.dtype for x in arrays], sorted(
        map(repr, zip(*(x.tolist() for x in arrays), strict=True))
    )


def assert_file_matches_tensorflow(directory, contents, **attributes):
    (path := directory / "vocabulary.txt").write_bytes(contents)
    with tf1_graph() as graph, tf1.Session() as session:
        initializer, entries = build_export_graph(path, **attributes)
        try:
            session.run(initializer)
        except tf.errors.OpError:
            with pytest.raises(graphlax.InvalidArgumentError, match=r"vocabulary\.txt"):
                load_entries(directory, graph, entries)
        else:
            actual = load_entries(directory, graph, entries)
            assert format_entries(actual) == format_entries(session.run(entries)), contents


@pytest.mark.parametrize("name", FILES)
def test_file_matches_tensorflow(tmp_path, name):
    contents, attributes = FILES[name]
    assert_file_matches_tensorflow(tmp_path, contents, **attributes)


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64, tf.float32, tf.float64], ids=str)
@pytest.mark.parametrize("field", NUMBER_FIELDS)
def test_number_matches_tensorflow(tmp_path, field, dtype):
    assert_file_matches_tensorflow(tmp_path, b"a\t" + field, value_dtype=dtype, **COLUMNS)


def test_random_files_match_tensorflow(tmp_path):
    random = np.random.default_rng(0)
    tokens = make_strings([*"ab17\n\n\t\t\r -.e", "\r\n", "\t3\n", "\t4\n"])
    for _ in range(2000 if os.environ.get("GRAPHLAX_EXHAUSTIVE") == "1" else 30):
        assert_file_matches_tensorflow(
            tmp_path,
            b"".join(random.choice(tokens, random.integers(1, 9))),
            key_index=int(random.choice([WHOLE_LINE, 0])),
            value_index=int(random.choice([LINE_NUMBER, 1])),
            value_dtype=[tf.int64, tf.int64, tf.float32, tf.string][random.integers(4)],
            vocab_size=int(random.choice([-1, -1, 1, 2])),
        )


def test_ref_table_matches_tensorflow(tmp_path):
    assert_file_matches_tensorflow(tmp_path, b"a\nb\n", suffix="")


def initialize_from_argument(filename):
    handle = raw.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64)
    raw.InitializeTableFromTextFileV2(
        table_handle=handle, filename=filename, key_index=WHOLE_LINE, value_index=LINE_NUMBER
    )


def initialize_ref_table_from_argument(filename):
    handle = raw.HashTable(key_dtype=tf.string, value_dtype=tf.int64)
    initializer = raw.InitializeTableFromTextFile(
        table_handle=handle, filename=filename, key_index=WHOLE_LINE, value_index=LINE_NUMBER
    )
    with tf.control_dependencies([initializer]):
        return raw.LookupTableSize(table_handle=handle)


test_missing_file_raises_as_in_tensorflow = table(
    {
        "resource": Case(initialize_from_argument, make_strings("missing.txt"), raises="an asset"),
        "ref": GraphCalls(initialize_ref_table_from_argument, [(make_strings("missing.txt"),)] * 2),
    }
)


def test_file_that_an_argument_names_is_not_read(tmp_path):
    (path := tmp_path / "vocabulary.txt").write_text("a\n")
    with pytest.raises(graphlax.InvalidArgumentError, match="must be an asset of the model"):
        graphlax.convert(initialize_from_argument)(make_strings(str(path)))


def test_graph_def_reads_no_file_outside_its_directory(tmp_path):
    (path := tmp_path / "vocabulary.txt").write_text("a\n")
    (directory := tmp_path / "model").mkdir()
    for filename in path, "../vocabulary.txt":
        with tf1_graph() as graph, pytest.raises(graphlax.ModelFormatError, match="must be inside"):
            load_entries(directory, graph, build_export_graph(filename)[1])


@pytest.fixture
def model_directory(tmp_path):
    """A SavedModel with the asset vocabulary.txt, of which `tmp_path` has the original."""
    (path := tmp_path / "vocabulary.txt").write_text("rain\nsnow\n")
    root = tf.Module()
    root.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(path), tf.string, WHOLE_LINE, tf.int64, LINE_NUMBER), -1
    )
    root.look_up = tf.function(
        root.table.lookup, input_signature=[tf.TensorSpec([None], tf.string)]
    )
    root.negate = tf.function(tf.negative, input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(root, tmp_path / "model", root.look_up)
    return tmp_path / "model"


def test_asset_is_read_only_at_load(model_directory):
    functions = graphlax.load(model_directory), graphlax.load(model_directory, function="look_up")
    (model_directory / "assets" / "vocabulary.txt").unlink()
    for function in *functions, *pickle.loads(pickle.dumps(functions)):
        assert tf.nest.flatten(function(["snow", "fog"]))[0].tolist() == [1, -1]


def test_unused_asset_is_not_read(model_directory):
    (model_directory / "assets" / "vocabulary.txt").unlink()
    assert graphlax.load(model_directory, function="negate")(2.0) == -2
    with pytest.raises(graphlax.ModelFormatError, match=r"vocabulary\.txt is missing"):
        graphlax.load(model_directory)


@pytest.mark.parametrize("escape", ["parent", "absolute", "symlink"])
def test_asset_outside_the_model_is_rejected(model_directory, escape):
    original, asset = model_directory.parent / "vocabulary.txt", "assets/vocabulary.txt"
    if escape == "symlink":
        (model_directory / asset).unlink()
        (model_directory / asset).symlink_to(original)
    else:
        message = saved_model_pb2.SavedModel.FromString(
            (model_directory / "saved_model.pb").read_bytes()
        )
        filename = "../../vocabulary.txt" if escape == "parent" else str(original)
        message.meta_graphs[0].asset_file_def[0].filename = filename
        (model_directory / "saved_model.pb").write_bytes(message.SerializeToString())
    with pytest.raises(graphlax.ModelFormatError, match="must be inside the model's directory"):
        graphlax.load(model_directory)


def test_asset_above_the_size_limit_is_rejected(model_directory, monkeypatch):
    monkeypatch.setattr("graphlax.limits.MAX_ASSET_BYTES", 4)
    with pytest.raises(graphlax.LimitError, match="MAX_ASSET_BYTES=4"):
        graphlax.load(model_directory)


def test_asset_contents_are_available_to_kernels_after_pickling(tmp_path):
    family = graphlax.OpFamily("asset_reader")
    family.host_kernel("ReadFile", override=True)(
        lambda ctx: graphlax.read_asset(ctx.input("filename").item())
    )
    (tmp_path / "labels.txt").write_text("cat")
    root = tf.Module()
    root.asset = tf.saved_model.Asset(tmp_path / "labels.txt")
    root.read = tf.function(lambda: tf.io.read_file(root.asset), input_signature=[])
    tf.saved_model.save(root, tmp_path / "model", root.read)
    restored = pickle.loads(pickle.dumps(graphlax.load(tmp_path / "model")))
    (tmp_path / "model" / "assets" / "labels.txt").unlink()
    assert restored.with_options(families=[family])()["output_0"].item() == b"cat"
