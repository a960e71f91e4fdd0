"""Random numeric programs are as accurate as TensorFlow. `GRAPHLAX_SEEDS=0:500` runs more."""

import os

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax

from .random_expressions import generate_program

pytestmark = pytest.mark.usefixtures("llvm_optimizations")

SEEDS = range(*map(int, os.environ.get("GRAPHLAX_SEEDS", "0:11").split(":")))
# Relative to the sum of the terms' magnitudes.
TOLERANCE = 2e-5
WEIGHTS_INDEX, OFFSET_INDEX = 3, 4


def assert_error_within_tolerance(actual, expected, error_scale, label):
    """Compare relative to `error_scale`. Where that overflows, a sum depends on its order."""
    actual, error_scale = np.asarray(actual), np.broadcast_to(error_scale, expected.shape)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    with np.errstate(invalid="ignore", over="ignore"):
        is_close = np.abs(actual - expected) <= TOLERANCE * error_scale
    is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    is_order_dependent = np.isinf(error_scale) & (np.isfinite(expected) | ~np.isfinite(actual))
    is_accurate = is_equal | (is_close & np.isfinite(error_scale)) | is_order_dependent
    assert is_accurate.all(), f"{label}: {actual[~is_accurate][:3]} != {expected[~is_accurate][:3]}"


def compute_gradients(program, args, **options):
    """Return output and gradients, computed eagerly to bypass TensorFlow's graph optimizer."""
    tensors = list(map(tf.constant, args))
    sources = tensors[WEIGHTS_INDEX], tensors[OFFSET_INDEX]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        output = program(*tensors, **options)
    return output.numpy(), [x.numpy() for x in tape.gradient(output, sources, None, "zero")]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_expression_matches_tensorflow_in_every_mode(seed):
    program, inputs = generate_program(seed)
    f = graphlax.convert(tf.function(lambda *args: program(*args), autograph=False))

    def compute_loss(*args):
        return (output := f(*args)).sum(), output

    jitted, batched = jax.jit(f), jax.jit(jax.vmap(f, (0, None, None, None, None)))
    differentiated = jax.jit(jax.grad(compute_loss, (WEIGHTS_INDEX, OFFSET_INDEX), has_aux=True))
    for kind, args in inputs.items():
        expected, expected_gradients = compute_gradients(program, args)
        gradients, differentiated_output = differentiated(*args)
        outputs = {
            "direct": f(*args),
            "jit": jitted(*args),
            "vmap": batched(np.stack([args[1], args[0]]), *args[1:])[1],
            "grad": differentiated_output,
        }
        if kind == "equal":  # XLA sees a closed-over array of equal elements as a broadcast.
            outputs["closure"] = jax.jit(lambda a, args=args: f(a, *args[1:]))(args[0])
        error_scale = program.compute_error_scale(*map(tf.constant, args))
        for mode, actual in outputs.items():
            assert_error_within_tolerance(
                actual, expected, error_scale, f"{program}, {kind} inputs, {mode}"
            )
        if np.isfinite(expected).all():
            for actual, expected in zip(gradients, expected_gradients, strict=True):
                scale = 50 * max(np.abs(expected).max(), len(args[0]), np.abs(error_scale).max())
                assert_error_within_tolerance(
                    actual, expected, scale, f"{program}, {kind} inputs, gradient"
                )
