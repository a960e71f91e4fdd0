import os
import subprocess
import sys
from pathlib import Path

import flatbuffers
import jax
import numpy as np
import pytest
import tensorflow as tf

from graphlax.testing import assert_same, normal


def read_artifact(path):
    return jax.export.deserialize(bytearray(Path(path).read_bytes()))


def test_exported_loop_has_a_symbolic_batch_size_and_a_gradient(cli, recurrent_model):
    report = cli("export models/rnn --save rnn.jax --gradient --json")
    assert report["inputs"]["steps"]["shape"] == ["batch", 4, 2]
    artifact = read_artifact("rnn.jax")
    for steps in normal(1, 4, 2), normal(5, 4, 2):
        assert_same(artifact.call(steps)["state"], recurrent_model(steps))
    with tf.GradientTape() as tape:
        tape.watch(watched := tf.constant(steps))
        state = recurrent_model(watched)["state"]
    gradient = jax.grad(lambda x: artifact.call(x)["state"].sum())(steps)
    assert_same(gradient, tape.gradient(state, watched))


def test_printed_usage_runs_without_graphlax_or_tensorflow(cli):
    report = cli("export models/rnn -s look_up_rows --save model.jax --json")
    assert report["notes"] == [
        "PrintV2 requires a host callback, so the exported program does not print"
    ]
    script = [
        "import sys, numpy; sys.modules.update(graphlax=None, tensorflow=None)",
        "x1 = numpy.int64([1])",
        report["usage"],
        "print(model.call(x1, variables=variables)['calls'], outputs['rows'])",
    ]
    output = subprocess.check_output([sys.executable, "-c", "\n".join(script)], text=True)
    assert output == "2 [[1.   0.25]]\n"


def test_failed_check_returns_nan_and_preserves_the_variables(cli):
    cli("export models/rnn -s look_up_rows --save model.jax")
    with jax.enable_x64(True):
        outputs = read_artifact("model.jax").call(
            np.int64([2**32]), variables={"calls": np.int32(5)}
        )
    assert not outputs["_ok"] and np.isnan(outputs["rows"]).all()
    assert outputs["_variables"] == {"calls": 5}
    assert not cli("export models/rnn -s look_up_rows --no-checks --json")["can_fail"]


def test_random_ops_use_the_rng_argument(cli):
    assert cli("export models/rnn -s add_noise --save model.jax --json")["takes_rng"]
    call, x = read_artifact("model.jax").call, np.zeros(3, np.float32)
    first, repeated, other = (call(x, rng=jax.random.PRNGKey(n))["y"].tolist() for n in (0, 0, 1))
    assert first == repeated != other


@pytest.mark.parametrize("options", ["", "--no-checks"])
def test_batch_size_is_static_if_the_graph_requires_it(cli, options):
    report = cli(f"export models/frozen.pb {options} --json")
    assert report["inputs"]["raw:0"]["shape"] == [1, 3]
    assert "The batch size is static" in report["notes"][0]
    assert_same(
        read_artifact("frozen.jax").call(np.ones((1, 3), "f"))["y:0"][0, 0], np.float32(2.682942)
    )


def test_target_platform_need_not_be_available(cli):
    cli("export models/model.ckpt --platform tpu --shape x=n,2")
    assert read_artifact("model.ckpt.jax").platforms == ("tpu",)


def test_artifact_over_the_size_limit_is_rejected(cli, monkeypatch):
    monkeypatch.setattr(flatbuffers.Builder, "MAX_BUFFER_SIZE", 100)
    assert "limit of 2 GiB" in cli("export models/model.ckpt", 3)


def test_failed_export_preserves_the_existing_file(cli):
    Path("model.jax").write_text("original")
    assert "depend on values" in cli("export models/rnn -s find_positives --save model.jax", 3)
    assert "compatible with float32[?, 4, 2]" in cli(
        "export models/rnn --shape 1,2 --save model.jax", 2
    )
    assert Path("model.jax").read_text() == "original"
    assert sorted(os.listdir()) == ["model.jax", "models"]
