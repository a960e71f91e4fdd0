import random
import shutil

import cramjam
import google_crc32c
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax import limits
from graphlax.importers import import_file
from graphlax.importers.graph_def.schemas import create_message
from graphlax.importers.saved_model.table import MAGIC, mask_crc, read_table

PROTO_PATH, INDEX_PATH = "saved_model.pb", "variables/variables.index"
SHARD_PATH = "variables/variables.data-00000-of-00001"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
FLOAT_ATTR = "attr { key: 'T' value { type: DT_FLOAT } }"


@pytest.fixture
def model_directory(affine_directory, tmp_path):
    return shutil.copytree(affine_directory, tmp_path / "model")


def make_bit_flipper(position):
    return lambda data: data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


CORRUPTION_CASES = {
    "truncated-proto": (
        PROTO_PATH,
        lambda data: data[:-100],
        "cannot parse saved_model.pb: .* truncated",
    ),
    "empty-proto": (PROTO_PATH, lambda data: b"", "saved_model.pb must be non-empty"),
    "lfs-proto": (PROTO_PATH, lambda data: LFS_POINTER, "saved_model.pb is a Git LFS pointer"),
    "truncated-index": (INDEX_PATH, lambda data: data[:-1], "variables.index.*truncated"),
    "flipped-index": (INDEX_PATH, make_bit_flipper(20), "variables.index.*checksum"),
    "lfs-index": (INDEX_PATH, lambda data: LFS_POINTER, "variables.index is a Git LFS pointer"),
    "missing-index": (INDEX_PATH, None, "variables.index is missing"),
    "truncated-shard": (SHARD_PATH, lambda data: data[:10], "00001 is truncated"),
    "flipped-weight": (SHARD_PATH, make_bit_flipper(3), "00001 is corrupt.*checksum"),
    "flipped-object-graph": (SHARD_PATH, make_bit_flipper(-2), "00001 is corrupt.*checksum"),
    "lfs-shard": (SHARD_PATH, lambda data: LFS_POINTER, "00001 is a Git LFS pointer"),
    "missing-shard": (SHARD_PATH, None, "00001 is missing"),
}


@pytest.mark.parametrize("case", CORRUPTION_CASES)
def test_error_names_the_corrupt_file(model_directory, case):
    name, corrupt, message = CORRUPTION_CASES[case]
    if corrupt:
        (model_directory / name).write_bytes(corrupt((model_directory / name).read_bytes()))
    else:
        (model_directory / name).unlink()
    with pytest.raises(graphlax.ModelFormatError, match=message):
        import_file(model_directory)


def format_node(name, op, inputs=(), attributes=FLOAT_ATTR):
    return f"node {{ name: '{name}' op: '{op}' input: {list(inputs)} {attributes} }}"


def format_constant(name, size, values="float_val: 1"):
    tensor = f"dtype: DT_FLOAT tensor_shape {{ dim {{ size: {size} }} }} {values}"
    value = f"attr {{ key: 'value' value {{ tensor {{ {tensor} }} }} }}"
    return format_node(name, "Const", (), FLOAT_ATTR.replace("'T'", "'dtype'") + value)


def format_call_graph(*pairs):
    """Return a text GraphDef that calls f0, with one function for each (caller, callee) pair."""
    functions = (
        f"function {{ signature {{ name: '{caller}' }} control_ret {{ key: 'n' value: 'n' }}"
        f"node_def {{ name: 'n' op: '{callee}' }} }}"
        for caller, callee in pairs
    )
    return f"{format_node('y', 'f0', (), '')} library {{ {' '.join(functions)} }}"


MALFORMED_GRAPHS = {
    "cycle": (format_node("y", "Neg", ["z"]) + format_node("z", "Neg", ["y"]), "cycle"),
    "dangling-input": (
        format_node("y", "Neg", ["missing"]),
        "'missing' of node 'y' must name a node",
    ),
    "dangling-control": (
        format_node("y", "NoOp", ["^missing"]),
        "'missing' of node 'y' must name a node",
    ),
    "no-such-output": (
        format_node("y", "Neg", ["c:1"]) + format_constant("c", 1),
        "must be less than 1, got 1",
    ),
    "too-few-inputs": (format_node("y", "Neg"), "requires 1 inputs, got 0"),
    "no-dtype": (format_node("y", "Neg", ["y"], ""), "'T' is missing"),
    "duplicate-name": (format_constant("y", 1) * 2, "got the duplicate 'y'"),
    "short-content": (
        format_constant("y", 2, "tensor_content: 'abcd'"),
        "must have 8 bytes, got 4",
    ),
    "negative-size": (format_constant("y", -2), "shape must be fully defined"),
    "recursion": (format_call_graph(("f0", "f1"), ("f1", "f0")), "'f0' must not be recursive"),
    "invalid-text-format": ("node { name: }", "1:14"),
}


@pytest.mark.parametrize("case", MALFORMED_GRAPHS)
def test_malformed_graph_is_rejected(graph_writer, case):
    text, message = MALFORMED_GRAPHS[case]
    with pytest.raises(graphlax.ModelFormatError, match=f"graph.pbtxt.*{message}"):
        import_file(graph_writer(text), outputs=["y"])


def format_nested_calls(depth):
    return format_call_graph(
        *((f"f{i}", f"f{i + 1}") for i in range(depth - 1)), (f"f{depth - 1}", "NoOp")
    )


OVER_LIMIT_GRAPHS = {
    "terabyte-constant": format_constant("y", 1 << 38),
    "padded-constant": format_constant("y", 1 << 29, "float_val: [1, 2]"),
    "long-list": format_node(
        "y", "Unpack", ["y"], FLOAT_ATTR + "attr { key: 'num' value { i: 9999999999 } }"
    ),
    "deep-nesting": format_nested_calls(limits.MAX_FUNCTION_DEPTH + 1),
}


@pytest.mark.parametrize("case", OVER_LIMIT_GRAPHS)
def test_graph_over_a_limit_raises_limit_error(graph_writer, case):
    with pytest.raises(graphlax.LimitError):
        import_file(graph_writer(OVER_LIMIT_GRAPHS[case]), outputs=["y"])


def test_constant_padding_is_counted_once_across_subgraphs(graph_writer, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PADDING_BYTES", 40)
    (y,) = graphlax.load(
        graph_writer(format_constant("y", 10, "float_val: [1, 2]")), outputs=["y"]
    )()
    assert y.sum() == 19


def test_gradient_function_may_call_its_forward_function(graph_writer):
    text = format_call_graph(("f0", "NoOp"), ("g", "f0")).removesuffix("}")
    path = graph_writer(text + "gradient { function_name: 'f0' gradient_func: 'g' } }")
    assert graphlax.load(path, outputs=["y"])() == [None]


def test_functions_nested_to_the_maximum_depth_are_imported(graph_writer):
    source = import_file(
        graph_writer(format_nested_calls(limits.MAX_FUNCTION_DEPTH)), outputs=["y"]
    )
    assert source.bind_arguments((), {})[0].graph.targets == ("y",)


def test_long_chain_in_reverse_order_is_sorted(graph_writer):
    graph, length = create_message("GraphDef"), 20_000
    for index in range(length):
        graph.node.add(name=f"n{index}", op="Neg", input=[f"n{index + 1}"]).attr["T"].type = 1
    graph.node.add(name=f"n{length}", op="Placeholder").attr["dtype"].type = 1
    model, _ = import_file(graph_writer(graph), outputs=["n0"]).bind_arguments((1.0,), {})
    assert [node.name for node in model.graph.nodes] == [f"n{i}" for i in range(length, -1, -1)]


def test_checkpoint_state_cannot_reference_a_path_outside_its_directory(tmp_path, tf1_graph):
    tf.compat.v1.get_variable("v", initializer=1.0)
    with tf.compat.v1.Session() as session:
        session.run("v/Assign")
        prefix = tf.compat.v1.train.Saver().save(session, str(tmp_path / "outside"))
    (tmp_path / "inside").mkdir()
    (tmp_path / "inside" / "checkpoint").write_text(f"model_checkpoint_path: '{prefix}'")
    with pytest.raises(graphlax.ModelFormatError, match=r"must contain saved_model.pb"):
        import_file(tmp_path / "inside", outputs=["v"])


def encode_varint(number):
    return (
        bytes([number])
        if number < 128
        else bytes([number & 127 | 128]) + encode_varint(number >> 7)
    )


def encode_table(entries, corrupt=bytes):
    """Return an index of Snappy blocks, with checksums computed after `corrupt` is applied."""
    data = bytearray()

    def append_block(items):
        rows = (b"\0" + encode_varint(len(k)) + encode_varint(len(v)) + k + v for k, v in items)
        stored = bytes(cramjam.snappy.compress_raw(corrupt(b"".join(rows) + b"\0\0\0\0\1\0\0\0")))
        handle = encode_varint(len(data)) + encode_varint(len(stored))
        data.extend(
            stored + b"\1" + mask_crc(google_crc32c.value(stored + b"\1")).to_bytes(4, "little")
        )
        return handle

    index = append_block([(b"\xff", append_block(entries.items()))])
    return bytes(data) + (b"\0\0" + index).ljust(40, b"\0") + MAGIC


def test_snappy_compressed_index_is_read(model_directory):
    (model_directory / INDEX_PATH).write_bytes(
        encode_table(read_table((model_directory / INDEX_PATH).read_bytes()))
    )
    np.testing.assert_array_equal(graphlax.load(model_directory).variables["b"], [10, 20])


def test_big_endian_checkpoint_is_read(tmp_path, tf1_graph):
    expected = np.complex64([1 + 2j, 3 + 4j])
    tf.compat.v1.get_variable("v", initializer=expected)
    tf.compat.v1.train.Saver().export_meta_graph(str(tmp_path / "model.meta"))
    data = expected.astype(">c8").tobytes()
    header, entry = create_message("BundleHeaderProto"), create_message("BundleEntryProto")
    header.num_shards, header.endianness = 1, header.BIG
    entry.dtype, entry.size = tf.complex64.as_datatype_enum, len(data)
    entry.crc32c, entry.shape.dim.add().size = mask_crc(google_crc32c.value(data)), len(expected)
    index = encode_table({b"": header.SerializeToString(), b"v": entry.SerializeToString()})
    (tmp_path / "model.index").write_bytes(index)
    (tmp_path / "model.data-00000-of-00001").write_bytes(data)
    np.testing.assert_array_equal(graphlax.load(tmp_path, outputs="v").variables["v"], expected)


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randrange(3)):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
    return bytes(data)


def iterate_fields(message):
    """Yield `(owner, field)` for each field of `message` that is set, at any depth."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            is_map = field.message_type.GetOptions().map_entry
            items = value.values() if is_map else value if field.is_repeated else [value]
            for item in items:
                yield from iterate_fields(item) if hasattr(item, "ListFields") else ()


def mutate_message(message, rng):
    """Corrupt `message` so that it still parses, and therefore reaches graphlax's validation."""
    fields = list(iterate_fields(message))
    names = [
        getattr(m, f.name) for m, f in fields if f.name in ("name", "op") and not f.message_type
    ]
    for owner, field in rng.sample(fields, 3):
        value = getattr(owner, field.name)
        sample = value[0] if field.is_repeated and not field.message_type and value else value
        if isinstance(sample, bool) or not isinstance(sample, int | str) or rng.random() < 0.3:
            owner.ClearField(field.name)
            continue
        new_value = rng.choice(
            names if isinstance(sample, str) else [0, 1, 2, 7, 20, 99, 2**31 - 1]
        )
        if field.is_repeated:
            value[rng.randrange(len(value))] = new_value
        else:
            setattr(owner, field.name, new_value)


def count_rejections(*readers):
    """Return how many of `readers` raise a graphlax error. Any other error fails the test."""
    count = 0
    for read in readers:
        try:
            read()
        except graphlax.Error:
            count += 1
    return count


def describe_model(path):
    return graphlax.describe(path).file


def fuzz_proto(path, round_count, *readers):
    original, rejection_count = path.read_bytes(), 0
    for seed in range(round_count):
        message = create_message("MetaGraphDef" if path.suffix == ".meta" else "SavedModel")
        message.ParseFromString(original)
        mutate_message(message, random.Random(seed))
        path.write_bytes(message.SerializeToString())
        rejection_count += count_rejections(*readers, lambda: describe_model(path))
    return rejection_count


def test_fuzzed_saved_model_raises_only_graphlax_errors(model_directory):
    readers = (
        lambda: import_file(model_directory),
        lambda: import_file(model_directory, function="__call__"),
    )
    assert fuzz_proto(model_directory / PROTO_PATH, 150, *readers) > 20


@pytest.fixture
def tf1_prefix(tmp_path, tf1_graph):
    tf1 = tf.compat.v1
    w = tf1.get_variable("w", [4, 2], partitioner=tf1.fixed_size_partitioner(2))
    count = tf1.get_local_variable("count", initializer=0.0)
    x = tf1.placeholder(tf.float32, name="x")
    tf.add(tf1.cond(x > 0, lambda: x * w, lambda: x), count.assign_add(1), "y")
    with tf1.Session() as session:
        session.run(tf1.global_variables_initializer())
        return tf1.train.Saver().save(session, str(tmp_path / "model"))


def test_fuzzed_meta_graph_raises_only_graphlax_errors(tmp_path, tf1_prefix):
    assert (
        fuzz_proto(tmp_path / "model.meta", 150, lambda: import_file(tf1_prefix, outputs="y")) > 20
    )


def fuzz_index(path, round_count, read):
    entries, rejection_count = read_table(path.read_bytes()), 0
    for seed in range(round_count):
        rng = random.Random(seed)
        path.write_bytes(encode_table(entries, lambda block, rng=rng: mutate_bytes(block, rng)))
        rejection_count += count_rejections(read)
    return rejection_count


def test_fuzzed_index_raises_only_graphlax_errors(tmp_path, tf1_prefix):
    assert (
        fuzz_index(tmp_path / "model.index", 200, lambda: import_file(tf1_prefix, outputs="y")) > 50
    )
