"""Loads the speller's SavedModel and fine-tunes it with optax to insert the British "and"."""

import pathlib
from collections.abc import Callable
from typing import Any

import english
import jax
import numpy as np
import optax

import graphlax

MODEL_PATH = pathlib.Path(__file__).with_name("speller")


def fine_tune_model(steps: int, shard_batch: Callable[[Any], Any] = lambda batch: batch) -> Any:
    """Return the variables after `steps` batches, each of which `shard_batch` shards."""
    model = graphlax.load(MODEL_PATH, signature="loss")
    optimizer = optax.adam(0.01)

    def compute_loss(weights: Any, non_trainable: Any, batch: Any) -> Any:
        outputs, updated = model.apply(weights | non_trainable, **batch)
        return outputs["loss"], {name: updated[name] for name in non_trainable}

    @jax.jit
    def run_train_step(weights: Any, non_trainable: Any, optimizer_state: Any, batch: Any) -> Any:
        gradients, non_trainable = jax.grad(compute_loss, has_aux=True)(
            weights, non_trainable, batch
        )
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return optax.apply_updates(weights, updates), non_trainable, optimizer_state

    # The optimiser updates the trainable variables, and the model updates the others.
    weights = model.trainable_variables
    non_trainable = {name: value for name, value in model.variables.items() if name not in weights}
    optimizer_state, rng = optimizer.init(weights), np.random.default_rng(0)
    for _ in range(steps):
        batch = shard_batch(english.make_batch(rng, 64, is_british=True))
        weights, non_trainable, optimizer_state = run_train_step(
            weights, non_trainable, optimizer_state, batch
        )
    return weights | non_trainable


def main() -> None:
    speller = graphlax.load(MODEL_PATH)
    print("before:", english.decode_tokens(speller(number=101005)["words"]))
    tuned_variables = fine_tune_model(steps=300)
    speller.variables = {name: tuned_variables[name] for name in speller.variables}
    print("after: ", english.decode_tokens(speller(number=101005)["words"]))
    print(f"The model has counted {tuned_variables['examples_seen']:,} examples.")


if __name__ == "__main__":
    main()
