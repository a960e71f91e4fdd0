import shlex
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tensorflow as tf

from graphlax import ControlFlowTree, first_party_families
from graphlax.cli import console, svg
from graphlax.testing import tf1_graph

tf1 = tf.compat.v1


def test_suggested_command_runs_a_frozen_graph(cli, monkeypatch):
    monkeypatch.setattr(first_party_families, "list_missing_optimization_plugins", list)
    report = cli("inspect models/frozen.pb --json")
    assert report["inputs"] == [{"name": "raw:0", "dtype": "float32", "shape": [None, 3]}]
    assert list(report["families"]) == ["array", "control_flow", "math"]
    assert not report["missing_ops"]
    assert "control_flow" in report["install"] and "loop_optimizer" in report["install"]
    (loop,) = report["control_flow"]
    assert (loop["name"], [inner["kind"] for inner in loop["inside"]]) == ("sum", ["branch"])
    np.save("input.npy", np.ones((1, 3)))
    assert "y:0  float32[1, 3]" in cli(shlex.join(shlex.split(report["command"])[1:]))


def test_saved_model_report_has_signatures_variables_and_loops(cli):
    text = cli("inspect models/rnn")
    for line in (
        "Signature look_up_rows",
        "steps  float32[?, 4, 2]",
        "weights  float32[2, 2]",
        "loop ",
    ):
        assert line in text
    assert "random" in cli("inspect models/rnn -s add_noise --json")["families"]


def test_saved_functions_are_listed(cli):
    report = cli("inspect models/rnn --json")
    assert report["functions"]["__call__"] == ["(steps: float32[?, 4, 2])"]


def test_inferred_outputs_exclude_training_and_saver_ops(cli):
    with tf1_graph() as graph:
        scores = tf1.placeholder(tf.float32, name="x") * tf1.get_variable("w", [6])
        tf1.train.GradientDescentOptimizer(0.1).minimize(tf.identity(scores, "scores"))
        tf1.train.Saver()
    Path("train.pb").write_bytes(graph.as_graph_def().SerializeToString())
    report = cli("inspect train.pb --json")
    assert [x["name"] for x in report["likely_inputs"] + report["likely_outputs"]] == [
        "x:0",
        "scores:0",
    ]


def test_missing_ops_are_listed(cli):
    Path("graph.pbtxt").write_text(
        'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }'
        'node { name: "y" op: "Mystery" input: "x" }'
    )
    assert cli("inspect graph.pbtxt --json")["missing_ops"] == {"Mystery": "y"}


@pytest.mark.parametrize("missing", [["cpu"], ["cpu", "loop_optimizer"]])
def test_install_command_has_the_missing_optimization_plugins(cli, monkeypatch, missing):
    monkeypatch.setattr(first_party_families, "list_missing_optimization_plugins", lambda: missing)
    command = cli("inspect models/model.ckpt --json")["install"]
    assert command == first_party_families.make_install_command(missing)
    assert command in cli("inspect models/model.ckpt")
    assert cli("plugins --json")["not_installed"][-len(missing) :] == missing


def test_signatures_are_printed_if_the_selected_one_fails(cli):
    assert "Signature add_noise" in cli("inspect models/rnn -s other", 3)


def test_node_name_is_escaped_in_tables_and_quoted_in_flags(cli):
    name = "x\nRun $(it)"
    with tf1_graph() as graph:
        tf1.placeholder(tf.float32, name="x")
    graph_def = graph.as_graph_def()
    graph_def.node[0].name = name
    Path("odd.pb").write_bytes(graph_def.SerializeToString())
    arguments = f"odd.pb -o {shlex.quote(name)}"
    assert "feed   x\\nRun $(it):0" in cli(f"inspect {arguments}")
    assert f"--input '{name}:0=FILE.npy'" in cli(f"run {arguments}", 2)


def parse_text_elements(document):
    return [element.text for element in ElementTree.fromstring(document).findall(".//{*}text")]


def test_svg_contains_the_loop_and_both_branches(cli):
    cli("inspect models/frozen.pb --picture out.svg")
    titles = {text.partition(":")[0] for text in parse_text_elements(Path("out.svg").read_text())}
    assert titles >= {"loop sum", "condition", "body", "branch sum/if", "then", "else"}


def test_control_characters_and_markup_are_escaped():
    name = '</text><script>&"\x1b[2J'
    tree = ControlFlowTree("block", "model", [ControlFlowTree("loop", name)], Counter([name]))
    assert 'loop </text><script>&"\\x1b[2J' in parse_text_elements(svg.render_tree(tree))
    assert console.escape_unprintable("é\x1b\u202e\n") == "é\\x1b\\u202e\n"
