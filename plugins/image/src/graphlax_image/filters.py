"""ScaleAndTranslate: resampling through a filter, which antialiasing widens."""

import math
from collections.abc import Callable
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import min_dim

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_image.arguments import (
    read_image_input,
    read_input_with_shape,
    read_output_size,
    read_resize_input,
)
from graphlax_image.registry import family
from graphlax_image.sizes import are_static, enumerate_indices
from graphlax_image.taps import Taps, compute_resampling_gradient, resample_images

MIN_TOTAL_WEIGHT = 1000 * np.finfo(np.float32).tiny
# A larger filter radius, in pixels, could overflow the int32 tap count.
MAX_RADIUS = 2**29


@attrs.frozen
class Filter:
    """A resampling kernel: `weight` maps a distance below `radius` pixels to a weight."""

    radius: float
    weight: Callable[[jax.Array], jax.Array]


def _make_lanczos_filter(radius: int) -> Filter:
    return Filter(radius, lambda x: jnp.sinc(x) * jnp.sinc(x / radius))


def _make_cubic_filter(inner: tuple[float, ...], outer: tuple[float, ...]) -> Filter:
    """Return a piecewise cubic filter: `inner` below distance 1, and `outer` from there to 2.

    The coefficients are listed highest power first.
    """
    near, far = np.array([inner, outer], np.float32)
    return Filter(2, lambda x: jnp.where(x < 1, jnp.polyval(near, x), jnp.polyval(far, x)))


FILTERS = {
    "lanczos1": _make_lanczos_filter(1),
    "lanczos3": _make_lanczos_filter(3),
    "lanczos5": _make_lanczos_filter(5),
    "gaussian": Filter(1.5, lambda x: lax.exp(-2 * x * x)),
    "box": Filter(1, lambda x: (1 + lax.sign(0.5 - x)) / 2),
    "triangle": Filter(1, lambda x: 1 - x),
    "keyscubic": _make_cubic_filter((1.5, -2.5, 0, 1), (-0.5, 2.5, -4, 2)),
    "mitchellcubic": _make_cubic_filter((7 / 6, -2, 0, 8 / 9), (-7 / 18, 2, -10 / 3, 16 / 9)),
}


@family.kernel("ScaleAndTranslate")
def lower_scale_and_translate(ctx: XlaOpKernelContext) -> jax.Array:
    x = read_resize_input(ctx).astype(np.float32)
    return resample_images(x, *_build_taps(ctx, x.shape[1:3], read_output_size(ctx, "size")))


@family.kernel("ScaleAndTranslateGrad")
def lower_scale_and_translate_grad(ctx: XlaOpKernelContext) -> jax.Array:
    grads = read_image_input(ctx, "grads")
    size = read_image_input(ctx, "original_image").shape[1:3]
    taps = _build_taps(ctx, size, grads.shape[1:3])
    static_taps = [
        (ctx.try_constant(axis.indices), ctx.try_constant(axis.weights)) for axis in taps
    ]
    if all(indices is not None and weights is not None for indices, weights in static_taps):
        taps = [Taps(indices, weights, weights != 0) for indices, weights in static_taps]
    return compute_resampling_gradient(grads, taps, size)


def _build_taps(
    ctx: XlaOpKernelContext, input_size: tuple[int, ...], output_size: tuple[int, ...]
) -> list[Taps]:
    """Return the row taps and the column taps."""
    scale = read_input_with_shape(ctx, "scale", 2)
    translation = read_input_with_shape(ctx, "translation", 2)
    name, antialias = ctx.attr("kernel_type"), ctx.attr("antialias")
    if (kernel := FILTERS.get(name.lower())) is None:
        raise InvalidArgumentError(f"kernel_type must be one of {list(FILTERS)}, got {name!r}")
    ctx.check(scale > 0, "scale must be positive, got {}", scale)
    step = 1 / lax.stop_gradient(scale)
    origin = -step * lax.stop_gradient(translation)
    kernel_scale = jnp.maximum(step, 1) if antialias else np.ones(2, np.float32)
    static_kernel_scale = ctx.try_constant(kernel_scale) if antialias else kernel_scale
    radii = kernel.radius * (kernel_scale if static_kernel_scale is None else static_kernel_scale)
    is_static = are_static(*input_size, *output_size)
    return [
        _build_axis_taps(
            kernel,
            (enumerate_indices(output_size[i]) + 0.5) * step[i] + origin[i],
            kernel_scale[i],
            tap_count=_count_taps(ctx, radii[i], input_size[i], is_static),
            size=input_size[i],
        )
        for i in range(2)
    ]


def _count_taps(ctx: XlaOpKernelContext, radius: Any, input_size: int, is_static: bool) -> int:
    """Return a number of taps that covers `radius` pixels on each side of a sample."""
    if not isinstance(radius, jax.Array):
        return min_dim(2 * math.ceil(np.fmin(radius, MAX_RADIUS)) + 1, input_size)
    if is_static:
        return input_size  # A filter whose width is known only at run time may cover the image.
    # `tf.image.resize` computes the scale from the sizes, so the filter is usually much narrower.
    count = 2 * lax.ceil(jnp.fmin(radius, MAX_RADIUS)).astype(np.int32) + 1
    return ctx.constant(jnp.clip(count, 1, jnp.asarray(input_size, np.int32))).item()


def _build_axis_taps(
    kernel: Filter, samples: jax.Array, kernel_scale: jax.Array, tap_count: int, size: int
) -> Taps:
    """Return `tap_count` normalized taps around each sample. Out-of-range samples weigh 0."""
    samples = samples[:, None]
    is_inside = (samples >= 0) & (samples <= size)
    start_indices = jnp.where(
        is_inside, lax.ceil(samples - kernel.radius * kernel_scale - 0.5), 0
    ).astype(np.int32)
    indices = jnp.clip(start_indices, 0, size - tap_count) + enumerate_indices(tap_count, np.int32)
    distances = lax.abs((indices.astype(np.float32) + 0.5 - samples) * (1 / kernel_scale))
    weights = jnp.where(distances < kernel.radius, kernel.weight(distances), 0)
    total_weight = weights.sum(1, keepdims=True)
    is_normalizable = is_inside & (lax.abs(total_weight) >= MIN_TOTAL_WEIGHT)
    # TensorFlow multiplies a span of fixed length, whatever its weights.
    offsets = indices - jnp.clip(start_indices, 0, size - 1)
    is_used = (offsets >= 0) & (offsets <= 2 * lax.ceil(kernel.radius * kernel_scale))
    return Taps(indices, jnp.where(is_normalizable, weights / total_weight, 0), is_used)
