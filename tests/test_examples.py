"""The scripts in examples/, run as a user would run them."""

import pathlib
import subprocess
import sys

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def run_example(script):
    command = [sys.executable, EXAMPLES / script]
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, timeout=300
    ).stdout


def test_demo_spells_numbers_without_tensorflow():
    output = run_example("demo.py")
    assert "314,159  three hundred fourteen thousand one hundred fifty nine" in output
    assert "the number is too large" in output
    assert "TensorFlow was never imported" in output


def test_fine_tuning_changes_the_weights_and_keeps_the_counter():
    assert run_example("fine_tune.py").splitlines() == [
        "before: one hundred one thousand five",
        "after:  one hundred and one thousand and five",
        "The model has counted 115,200 examples.",
    ]


def test_two_processes_match_a_single_process():
    assert float(run_example("two_processes.py").split()[-1]) < 1e-3
