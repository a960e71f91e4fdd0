"""Greyscale dilation: a depthwise convolution with `max` for the sum and `+` for the product."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import XlaOpKernelContext
from graphlax_nn import max_pooling
from graphlax_nn.arrays import compute_channel_sums, has_float_dtype
from graphlax_nn.layout import Layout
from graphlax_nn.max_pooling import NO_POSITION
from graphlax_nn.registry import family
from graphlax_nn.validation import check_argument, require_shape
from graphlax_nn.windows import Window


def compute_dilation(ctx: XlaOpKernelContext) -> tuple[Window, jax.Array, jax.Array]:
    """Return the window, the result, and the input pixel index of each maximum.

    The index is `NO_POSITION` if no sum exceeds the lowest finite value. The gradient then goes to
    the window's first element and to `filter[0, 0]`.
    """
    layout = Layout.from_node(ctx)
    x = layout.read_input(ctx, "input")
    w = ctx.input("filter", rank=3)
    depth = x.shape[-1]
    check_argument(
        depth == w.shape[-1],
        f"filter.shape[-1] must equal the input depth {depth}, got shape {list(w.shape)}",
    )
    strides, rates = (
        layout.get_spatial_values(ctx.attr(name), name) for name in ("strides", "rates")
    )
    window = Window.from_shape(x.shape, w.shape[:2], strides, ctx.attr("padding"), rates)
    rows = w.reshape(window.tap_count, depth)
    maximum = lax.full(window.get_output_shape(x), max_pooling.get_finite_minimum(x))
    argmax = lax.full(maximum.shape, NO_POSITION, np.int32)
    if w.size == 0:
        return window, maximum, argmax
    taps = zip(
        max_pooling.compute_tap_pixel_indices(window), window.extract_taps(x), rows, strict=True
    )
    for position, tap, row in taps:
        value = tap + row
        is_greater = (value > maximum) & (position != NO_POSITION)
        maximum, argmax = (
            lax.select(is_greater, value, maximum),
            jnp.where(is_greater, position, argmax),
        )
    if has_float_dtype(x):
        first = window.slice_first_elements(x) + rows[0]
        maximum = max_pooling.redirect_gradient(maximum, argmax == NO_POSITION, first)
    return window, maximum, argmax


@family.kernel("Dilation2D")
def lower_dilation_2d(ctx: XlaOpKernelContext) -> jax.Array:
    return compute_dilation(ctx)[1]


@family.kernel("Dilation2DBackpropInput")
def lower_dilation_2d_backprop_input(ctx: XlaOpKernelContext) -> jax.Array:
    window, y, argmax = compute_dilation(ctx)
    g = require_shape(ctx.input("out_backprop"), y.shape, "out_backprop")
    first = window.slice_first_elements(max_pooling.enumerate_pixel_indices(window))
    # The first element may lie between dilated taps, so this is a general scatter.
    pixel_indices = jnp.where(argmax == NO_POSITION, first, argmax)
    batch_indices, channel_indices = (
        lax.broadcasted_iota(np.int32, g.shape, axis) for axis in (0, 3)
    )
    zeros = jnp.zeros(window.get_input_shape(g), g.dtype)
    return (
        lax.collapse(zeros, 1, 3)
        .at[batch_indices, pixel_indices, channel_indices]
        .add(g)
        .reshape(zeros.shape)
    )


@family.kernel("Dilation2DBackpropFilter")
def lower_dilation_2d_backprop_filter(ctx: XlaOpKernelContext) -> jax.Array:
    window, y, argmax = compute_dilation(ctx)
    g = require_shape(ctx.input("out_backprop"), y.shape, "out_backprop")
    if ctx.input("filter").size == 0:
        return ctx.input("filter")
    has_maximum = argmax != NO_POSITION
    masks = [has_maximum & (argmax == p) for p in max_pooling.compute_tap_pixel_indices(window)]
    masks[0] |= ~has_maximum
    rows = [compute_channel_sums(jnp.where(mask, g, 0)) for mask in masks]
    return jnp.stack(rows).reshape(ctx.input_shape("filter"))
