"""Save a model that uses the op, load it, and estimate an image's velocity by gradient descent."""

import tempfile

import jax
import numpy as np
import tensorflow as tf

import graphlax
from graphlax.testing import raw_op

SIZE, STEP_COUNT = 24, 3
GRID = np.stack(np.meshgrid(np.arange(SIZE), np.arange(SIZE)), -1)[None].astype(np.float32)


class Drift(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([1, SIZE, SIZE, 1]), tf.TensorSpec([2])])
    def __call__(self, image, velocity):
        for _ in tf.range(STEP_COUNT):
            shifted = raw_op("Addons>Resampler")(data=image, warp=GRID - velocity)
            image = tf.ensure_shape(shifted, image.shape)
        return image


with tempfile.TemporaryDirectory() as directory:
    tf.saved_model.save(Drift(), directory)
    drift = graphlax.load(directory, function="__call__")

blob = np.exp(-np.square(GRID - SIZE / 2).sum(-1, keepdims=True) / 30)
target = drift(blob, [0.8, -0.5])
compute_gradient = jax.jit(jax.grad(lambda velocity: ((drift(blob, velocity) - target) ** 2).sum()))
velocity = np.float32([0.1, 0.1])
for _ in range(60):
    velocity -= 0.02 * compute_gradient(velocity)
print("True velocity: [0.8, -0.5]. Estimated: [{:.2f}, {:.2f}]".format(*velocity))
