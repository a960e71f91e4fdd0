"""Greedy generation with the published distilgpt2, from `convert` and from a SavedModel."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import graphlax
from benchmarks import engines, race, timing

MODEL = "distilbert/distilgpt2"
PROMPT = "A compiler is a program that"

SCRIPT_WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = None
import graphlax, numpy as np
directory = sys.argv[1]
outputs = graphlax.load(directory)(tokens=np.load(f"{directory}/in.npy"))
np.save(f"{directory}/out.npy", outputs["tokens"])
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, default=32)


def main(options: argparse.Namespace) -> bool:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.TFAutoModelForCausalLM.from_pretrained(MODEL)
    prompt = np.int32([tokenizer.encode(PROMPT)])

    def generate_tokens(tokens: tf.Tensor) -> tf.Tensor:
        eos_token_id = tokenizer.eos_token_id
        return model.generate(tokens, max_new_tokens=options.tokens, pad_token_id=eos_token_id)

    expected = tf.function(generate_tokens)(prompt).numpy()
    converted = np.asarray(graphlax.convert(generate_tokens)(prompt))
    print(repr(tokenizer.decode(converted[0])))
    is_same = [
        np.array_equal(x, expected)
        for x in (converted, run_saved_model(model, generate_tokens, prompt))
    ]
    print(f"Tokens match TensorFlow's: {is_same[0]} from convert, {is_same[1]} from a SavedModel")

    all_engines = engines.BASELINES | {"graphlax": engines.prepare_graphlax}
    times, first_calls = race.measure_engines(generate_tokens, [prompt], all_engines)
    timing.print_header("distilgpt2", "tokens per second", "first call, s")
    for name in all_engines:
        if isinstance(times[name], float):
            timing.print_row(
                name, f"{options.tokens / times[name]:.0f}", f"{first_calls[name][0]:.1f}"
            )
        else:
            timing.print_row(name, times[name], "")
    return not all(is_same)


def run_saved_model(
    model: Any, generate_tokens: Callable[..., Any], prompt: np.ndarray
) -> np.ndarray:
    module = tf.Module()
    module.weights = list(model.weights)
    spec = tf.TensorSpec(prompt.shape, tf.int32, "tokens")
    serve = tf.function(lambda tokens: {"tokens": generate_tokens(tokens)}, input_signature=[spec])
    with tempfile.TemporaryDirectory() as directory:
        tf.saved_model.save(module, directory, serve)
        np.save(Path(directory, "in.npy"), prompt)
        subprocess.run([sys.executable, "-c", SCRIPT_WITHOUT_TENSORFLOW, directory], check=True)
        return np.load(Path(directory, "out.npy"))
