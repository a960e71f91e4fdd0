"""The command line on models with strings, host ops and unsupported ops."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner

import graphlax
from graphlax import registry
from graphlax.cli import main
from graphlax.testing import tf1_graph

tf1 = tf.compat.v1


def run_command(line, expected_status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return json.loads(result.stdout) if "--json" in line else result.output


def write_graph(graph, name="graph.pb"):
    Path(name).write_bytes(graph.as_graph_def().SerializeToString())


@pytest.fixture(autouse=True)
def text_model(tmp_path, monkeypatch):
    """Write `text.pb` to a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    with tf1_graph() as graph:
        text = tf1.placeholder(tf.string, [None], "text")
        tf.strings.upper(text, name="upper")
        tf.multiply(tf.strings.length(text, name="length"), 2, "score")
    write_graph(graph, "text.pb")


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("text=text:a=é.npz", ["A=é.NPZ"]),
        ("text:a=b", ["A=B"]),
        ("text:0=text:", [""]),
        ("text:" + "a" * 5000, ["A" * 5000]),
        ('text=["a", "b"]', ["A", "B"]),
        ("file:2.dat", [{"b64": "/wA="}]),
        ("files:2.dat,[12].dat", [{"b64": "/wA="}, "ONE\n", {"b64": "/wA="}]),
        ("texts.npy", ["A", "BC"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_each_string_argument_form_reaches_the_model(argument, expected):
    Path("1.dat").write_bytes(b"one\n")
    Path("2.dat").write_bytes(b"\xff\0")
    np.save("texts.npy", np.array(["a", "bc"]))
    output = run_command(f"run text.pb -i {shlex.quote(argument)} -o upper --json")["outputs"]
    assert output["upper"] == {"dtype": "string", "shape": [len(expected)], "values": expected}


def test_printed_strings_are_escaped():
    Path("input").write_bytes('é"\\\n\x1b\x85\u202e'.encode() + b"\x85")
    assert run_command("run text.pb -i file:input -o upper").splitlines() == [
        "upper  string[1]",
        r'  ["é\"\\\n\x1b\u0085\u202e\x85"]',
    ]


def test_strings_are_saved_without_pickling_or_loss():
    run_command("""run text.pb -i '["a", "bé"]' --save out.npz""")
    assert np.load("out.npz")["upper:0"].tolist() == [b"A", "Bé".encode()]
    Path("input").write_bytes(b"a\0")
    assert "trailing NUL" in run_command("run text.pb -i file:input -o upper --save nul.npy", 2)
    run_command("run text.pb -i file:input -o upper --save out.bin")
    assert (Path("out.bin").read_bytes(), Path("nul.npy").exists()) == (b"A\0", False)


def test_check_compares_strings_and_finds_the_node_that_differs(monkeypatch):
    report = run_command("check text.pb --json")
    assert report["matches"] and report["inputs"]["text:0"]["made_up"]
    faulty = graphlax.OpFamily("faulty")
    faulty.host_kernel("StringUpper", override=True)(lambda ctx: ctx.input("input"))
    families = [*registry._get_installed_families(), faulty]
    monkeypatch.setattr(registry, "_get_installed_families", lambda: families)
    monkeypatch.setattr(
        registry, "_get_installed_registry", lambda: registry.Registry.from_plugins(families)
    )
    assert "differs is 'upper' (StringUpper)" in run_command("check text.pb -i text:a", 1)


def test_check_reports_that_generated_text_cannot_be_parsed():
    with tf1_graph() as graph:
        tf.strings.to_number(tf1.placeholder(tf.string, [], "digits"))
    write_graph(graph)
    assert "pass --input digits:0=file:FILE" in run_command("check graph.pb", 2)
    assert "matches TensorFlow" in run_command("check graph.pb -i text:1.5")


def test_inspect_lists_host_ops_and_suggests_a_command_that_runs():
    report = run_command("inspect text.pb --json")
    assert (report["host_ops"], report["missing_ops"]) == (["StringLength", "StringUpper"], {})
    assert report["families"]["strings"]["installed"]
    Path("input").write_text("abc")
    assert '["ABC"]' in run_command(report["command"].removeprefix("graphlax "))
    assert "StringUpper" in run_command("plugins strings").partition("Host kernels")[2]


def test_export_suggests_flags_that_export_the_numeric_part():
    message = run_command("export text.pb", 3)
    assert "the host ops StringLength, StringUpper" in message
    np.save("example1.npy", np.int32([1, 2]))
    assert "Wrote" in run_command(f"export text.pb {message.rpartition('pass ')[2]}")
    with pytest.raises(graphlax.UnsupportedOpError, match=r"string outputs \['output_0'\]"):
        graphlax.export(graphlax.convert(lambda: tf.constant("a")))


def call_python(x):
    return tf.numpy_function(np.sin, [x], tf.float32)


def read_dataset(x):
    return tf1.data.make_one_shot_iterator(tf.data.Dataset.from_tensors([1.0])).get_next()


def read_queue(x):
    return tf.queue.FIFOQueue(2, tf.float32).dequeue()


@pytest.mark.parametrize(
    ("function", "reason"),
    [(call_python, "calls Python code"), (read_dataset, "tf.data"), (read_queue, "queue-based")],
)
def test_excluded_op_has_a_reason_and_feeds_that_work(function, reason):
    with tf1_graph(), tf1.Session() as session:
        x = tf1.placeholder(tf.float32, [1], "x")
        y = tf.identity(function(x) + x * tf1.get_variable("w", initializer=3.0), "y")
        session.run(tf1.global_variables_initializer())
        tf1.saved_model.simple_save(session, "model", {"x": x}, {"y": y})
    assert reason in run_command("run model -i [1]", 3)
    assert reason in run_command("inspect model")
    np.save("input1.npy", [1.0])
    np.save("input2.npy", [2.0])
    command = run_command("inspect model --json")["command"].removeprefix("graphlax ")
    assert "[7.]" in run_command(command)


def test_feed_is_outside_the_loop_that_has_an_unsupported_op():
    with tf1_graph() as graph:
        x = tf1.placeholder(tf.float32, [], "x")
        tf.negative(tf1.while_loop(lambda x: x < 1, lambda x: tf.reshape(call_python(x), []), [x]))
    write_graph(graph)
    assert [x["name"] for x in run_command("inspect graph.pb --json")["inputs"]] == ["while/Exit:0"]


def test_no_feed_is_suggested_for_a_converted_function():
    writer = tf.summary.create_file_writer("logs")

    def log_value(x):
        with writer.as_default():
            tf.summary.write("x", x, step=0)
        return x

    for function, reason in (call_python, "Python code"), (log_value, "summary writers"):
        with pytest.raises(graphlax.UnsupportedOpError, match=reason) as error:
            graphlax.convert(function)(np.float32(1))
        assert "inputs=" not in str(error.value)


def test_inspect_selects_a_signature_if_none_is_the_default():
    module = tf.Module()
    module.negate = tf.function(lambda x: -x, input_signature=[tf.TensorSpec([], name="x")])
    tf.saved_model.save(module, "model", {"b": module.negate, "a": module.negate})
    assert "--signature a" in run_command("inspect model --json")["command"]
