import jax.numpy as jnp
import pytest

import graphlax
from graphlax import registry


@pytest.mark.parametrize(
    "arguments",
    [
        "rnn --shape steps=5,4,2",
        "rnn --function __call__",
        "rnn -s look_up_rows -i [1,0]",
        "frozen.pb",
        "model.ckpt -o loss -i x=[[1,2]]",
    ],
)
def test_each_file_format_matches_tensorflow(cli, arguments):
    report = cli(f"check models/{arguments} --json")
    assert report["matches"] and report["first_difference"] is None
    assert all(times["call"] > 0 for times in report["seconds"].values())


@pytest.mark.parametrize(
    ("model", "op", "node"), [("rnn", "Tanh", "while/Tanh"), ("frozen.pb", "Sin", "sum/if/Sin")]
)
def test_first_mismatch_is_found_inside_a_loop(cli, monkeypatch, model, op, node):
    faulty = graphlax.OpFamily("faulty")
    faulty.kernel(op, override=True)(lambda ctx: jnp.cos(ctx.input("x")))
    families = [*registry._get_installed_families(), faulty]
    monkeypatch.setattr(registry, "_get_installed_families", lambda: families)
    monkeypatch.setattr(
        registry, "_get_installed_registry", lambda: registry.Registry.from_plugins(families)
    )
    assert f"The first node that differs is '{node}' ({op})" in cli(f"check models/{model}", 1)


def test_unseeded_random_op_is_reported_as_the_probable_cause(cli):
    assert "(RandomUniform) draws random numbers" in cli("check models/rnn -s add_noise", 1)
