"""The pooling ops, with their first and second gradients."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import XlaOpKernelContext, is_known_equal, specialize_size
from graphlax_nn import max_pooling
from graphlax_nn import window_reductions as reductions
from graphlax_nn.arrays import Shape, are_static, widen_float_dtype
from graphlax_nn.layout import Layout
from graphlax_nn.registry import family
from graphlax_nn.validation import check_argument, require_shape
from graphlax_nn.windows import Window


def read_window_parameter(ctx: XlaOpKernelContext, name: str) -> Shape:
    """Return the parameter `name`, an input of the V2 ops and an attribute of the others."""
    return ctx.constant_ints(name) if ctx.has_input(name) else ctx.attr(name)


def build_pooling_window(ctx: XlaOpKernelContext, layout: Layout, shape: Shape) -> Window:
    sizes, strides = (
        layout.get_spatial_values(read_window_parameter(ctx, name), name)
        for name in ("ksize", "strides")
    )
    check_argument(min(sizes) > 0, f"ksize must be positive, got {list(sizes)}")
    window = Window.from_shape(shape, sizes, strides, layout.read_padding(ctx))
    check_argument(
        ctx.attr("padding") != "EXPLICIT"
        or all(max(axis.pad_before, axis.pad_after) < axis.size for axis in window.axes),
        f"explicit_paddings must be less than ksize={list(sizes)}, got {list(window.padding)}",
    )
    return window


def count_window_pixels(window: Window, dtype: np.dtype) -> jax.Array | np.ndarray:
    """Return the number of input pixels in each window, excluding padding."""
    if all(is_known_equal(widths, (0, 0)) for widths in window.padding):
        return np.array(window.tap_count, dtype)
    xp: Any = np if are_static(window.input_lengths) else jnp
    counts = np.ones((), np.int32)
    for axis in window.axes:
        starts = xp.arange(axis.output_length) * axis.stride - xp.asarray(axis.pad_before)
        ends = xp.minimum(starts + axis.size, xp.asarray(axis.length))
        counts = counts[..., None] * (ends - xp.maximum(starts, 0))
    return counts.astype(dtype)[..., None]


@family.kernel("AvgPool", "AvgPool3D")
def lower_avg_pool(ctx: XlaOpKernelContext) -> jax.Array:
    layout = Layout.from_node(ctx)
    x = layout.read_input(ctx, "value" if ctx.op == "AvgPool" else "input")
    window = build_pooling_window(ctx, layout, x.shape)
    sums = reductions.compute_sum_pool(window, widen_float_dtype(x), ctx.backend)
    return layout.restore_data_format(sums / count_window_pixels(window, sums.dtype)).astype(
        x.dtype
    )


@family.kernel("AvgPoolGrad", "AvgPool3DGrad")
def lower_avg_pool_grad(ctx: XlaOpKernelContext) -> jax.Array:
    layout = Layout.from_node(ctx)
    shape = layout.reorder_axis_values(ctx.constant_ints("orig_input_shape"), "orig_input_shape")
    window = build_pooling_window(ctx, layout, shape)
    g = layout.read_input(ctx, "grad")
    scaled_gradient = widen_float_dtype(
        require_shape(g, (shape[0], *window.output_lengths, shape[-1]), "grad")
    )
    scaled_gradient /= count_window_pixels(window, scaled_gradient.dtype)
    return layout.restore_data_format(
        reductions.compute_sum_pool_gradient(window, scaled_gradient, ctx.backend)
    ).astype(g.dtype)


@family.kernel("MaxPool", "MaxPoolV2", "MaxPool3D")
def lower_max_pool(ctx: XlaOpKernelContext) -> jax.Array:
    layout = Layout.from_node(ctx)
    x = layout.read_input(ctx, "input")
    if layout.reorder_axis_values(read_window_parameter(ctx, "ksize"), "ksize")[-1] > 1:
        return layout.restore_data_format(compute_depthwise_max_pool(ctx, layout, x))
    pool = (
        max_pooling.compute_max_pool_3d
        if ctx.op == "MaxPool3D"
        else max_pooling.compute_max_pool_2d
    )
    return layout.restore_data_format(
        pool(build_pooling_window(ctx, layout, x.shape), x, ctx.backend)
    )


def compute_depthwise_max_pool(ctx: XlaOpKernelContext, layout: Layout, x: jax.Array) -> jax.Array:
    *other_sizes, size = layout.reorder_axis_values(read_window_parameter(ctx, "ksize"), "ksize")
    stride = layout.reorder_axis_values(read_window_parameter(ctx, "strides"), "strides")[-1]
    size = specialize_size(size)
    check_argument(
        max(other_sizes) == 1,
        "ksize must exceed 1 in the depth dimension or in the spatial dimensions, not both, got "
        f"{list(read_window_parameter(ctx, 'ksize'))}",
    )
    check_argument(
        x.shape[-1] % size == 0 and stride == size,
        "in the depth dimension, ksize must equal strides and divide the input depth "
        f"{x.shape[-1]}, got ksize={size} and strides={stride}",
    )
    check_argument(
        ctx.attr("padding") != "EXPLICIT",
        "depthwise max pooling requires padding='SAME' or 'VALID', got padding='EXPLICIT'",
    )
    return lax.reduce_max(x.reshape(*x.shape[:-1], x.shape[-1] // size, size), [x.ndim])


def read_forward_window_and_arrays(
    ctx: XlaOpKernelContext, layout: Layout
) -> tuple[Window, jax.Array, jax.Array]:
    """Return the window, the input and the output of the pooling that a gradient op refers to."""
    x = layout.read_input(ctx, "orig_input")
    window = build_pooling_window(ctx, layout, x.shape)
    y = require_shape(
        layout.read_input(ctx, "orig_output"), window.get_output_shape(x), "orig_output"
    )
    return window, lax.stop_gradient(x), lax.stop_gradient(y)


@family.kernel("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad")
def lower_max_pool_grad(ctx: XlaOpKernelContext) -> jax.Array:
    layout = Layout.from_node(ctx)
    window, x, y = read_forward_window_and_arrays(ctx, layout)
    g = require_shape(layout.read_input(ctx, "grad"), y.shape, "grad")
    if ctx.op == "MaxPool3DGrad":
        return layout.restore_data_format(
            max_pooling.apply_max_pool_3d_derivative(window, True, x, y, g)
        )
    return layout.restore_data_format(
        max_pooling.compute_max_pool_2d_gradient(window, x, g, ctx.backend)
    )


@family.kernel("MaxPoolGradGrad", "MaxPoolGradGradV2", "MaxPool3DGradGrad")
def lower_max_pool_grad_grad(ctx: XlaOpKernelContext) -> jax.Array:
    layout = Layout.from_node(ctx)
    window, x, y = read_forward_window_and_arrays(ctx, layout)
    g = require_shape(layout.read_input(ctx, "grad"), x.shape, "grad")
    if ctx.op == "MaxPool3DGradGrad":
        check_argument(y.size != 0, f"orig_output must not be empty, got shape {list(y.shape)}")
        return layout.restore_data_format(
            max_pooling.apply_max_pool_3d_derivative(window, False, x, y, g)
        )
    return layout.restore_data_format(max_pooling.gather_first_matches(window, x, y, g))


def compute_batch_offsets(x: jax.Array, argmax: jax.Array) -> jax.Array:
    """Return the flat index in `x` of the start of the image of each element of `argmax`."""
    return lax.broadcasted_iota(argmax.dtype, argmax.shape, 0) * math.prod(x.shape[1:])


@family.kernel("MaxPoolWithArgmax")
def lower_max_pool_with_argmax(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    layout = Layout.from_node(ctx)
    x = layout.read_input(ctx, "input")
    check_argument(x.size != 0, f"input must not be empty, got shape {list(x.shape)}")
    y, pixel_indices = max_pooling.compute_argmax_pool(
        build_pooling_window(ctx, layout, x.shape), x
    )
    pixel_indices = pixel_indices.astype(ctx.attr("Targmax"))
    argmax = pixel_indices * x.shape[-1] + lax.broadcasted_iota(
        pixel_indices.dtype, pixel_indices.shape, 3
    )
    if ctx.attr("include_batch_in_index"):
        argmax += compute_batch_offsets(x, argmax)
    return y, argmax


def read_flat_argmax(ctx: XlaOpKernelContext) -> jax.Array:
    """Return the input `argmax` as indices into the flattened batch."""
    layout = Layout.from_node(ctx)
    x = layout.read_input(ctx, "input")
    shape = build_pooling_window(ctx, layout, x.shape).get_output_shape(x)
    argmax = require_shape(ctx.input("argmax"), shape, "argmax")
    if not ctx.attr("include_batch_in_index"):
        argmax += compute_batch_offsets(x, argmax)
    return argmax


@family.kernel("MaxPoolGradWithArgmax")
def lower_max_pool_grad_with_argmax(ctx: XlaOpKernelContext) -> jax.Array:
    x, argmax = ctx.input("input"), read_flat_argmax(ctx)
    g = require_shape(ctx.input("grad"), argmax.shape, "grad")
    sums = jnp.zeros(x.size, g.dtype).at[argmax].add(g, mode="drop", wrap_negative_indices=False)
    return sums.reshape(x.shape)


@family.kernel("MaxPoolGradGradWithArgmax")
def lower_max_pool_grad_grad_with_argmax(ctx: XlaOpKernelContext) -> jax.Array:
    g = require_shape(ctx.input("grad"), ctx.input_shape("input"), "grad")
    return g.ravel()[read_flat_argmax(ctx)]
