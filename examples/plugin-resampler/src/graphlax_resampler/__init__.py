"""`Addons>Resampler`, the bilinear sampler of TensorFlow Addons. TensorFlow itself lacks it."""

import itertools

import jax
import jax.numpy as jnp

import graphlax

family = graphlax.OpFamily("resampler")
family.define_op("Addons>Resampler", inputs=["data: T", "warp: T"], outputs=["output: T"])


@family.kernel("Addons>Resampler")
def lower_resampler(ctx: graphlax.XlaOpKernelContext) -> jax.Array:
    """Sample each image of `data` at its (x, y) points in `warp`. Out-of-range pixels are zero."""
    data, warp = ctx.input("data"), ctx.input("warp")
    if data.ndim != 4 or warp.ndim < 2 or (warp.shape[0], warp.shape[-1]) != (data.shape[0], 2):
        raise graphlax.InvalidArgumentError(
            "data must be [batch, height, width, channels] and warp [batch, ..., 2], "
            f"got shapes {list(data.shape)} and {list(warp.shape)}"
        )
    return jax.vmap(sample_image)(data, warp)


def sample_image(image: jax.Array, points: jax.Array) -> jax.Array:
    def gather_pixels(y: jax.Array, x: jax.Array) -> jax.Array:
        return image.at[y, x].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    corners = itertools.product(find_neighbours(points[..., 1]), find_neighbours(points[..., 0]))
    return sum(gather_pixels(y, x) * (u * v)[..., None] for (y, u), (x, v) in corners)


def find_neighbours(position: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
    """Return the indices and weights of the two pixels around each `position` on one axis."""
    below = jnp.floor(position)
    index, fraction = below.astype(jnp.int32), position - below
    return [(index, 1 - fraction), (index + 1, fraction)]
