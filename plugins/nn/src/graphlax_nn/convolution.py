"""The convolution ops: dense, grouped and depthwise, in two and three dimensions."""

import math

import jax
from jax import lax

from graphlax import XlaOpKernelContext, relaxed_numerics, specialize_size
from graphlax_nn import conv_derivatives
from graphlax_nn.arrays import Shape, is_known_empty, widen_float_dtype
from graphlax_nn.conv_3d import DecomposedConvolution3D
from graphlax_nn.conv_cpu import CpuConvolution
from graphlax_nn.conv_xla import Convolution, Role
from graphlax_nn.layout import Layout
from graphlax_nn.registry import family
from graphlax_nn.validation import check_argument, require_shape
from graphlax_nn.windows import Window

IGNORED_ATTRS = ["use_cudnn_on_gpu"]


def build_convolution(
    ctx: XlaOpKernelContext, layout: Layout, shape: Shape, filter_shape: Shape
) -> Convolution:
    """Validate the node, and return its convolution for an input of channels-last `shape`."""
    check_argument(
        len(filter_shape) == layout.rank,
        f"filter must have rank {layout.rank}, got shape {list(filter_shape)}",
    )
    check_argument(
        all(size >= 0 for size in filter_shape),
        f"filter_sizes must be non-negative, got {list(filter_shape)}",
    )
    *sizes, filter_depth, output_depth = filter_shape
    input_depth = shape[-1]
    is_depthwise, is_gradient = "Depthwise" in ctx.op, "Backprop" in ctx.op
    if is_depthwise:
        check_argument(
            input_depth == filter_depth,
            f"filter.shape[-2] must equal the input depth {input_depth}, got shape "
            f"{list(filter_shape)}",
        )
        filter_depth, output_depth = 1, input_depth * output_depth
    check_argument(
        filter_depth != 0,
        f"filter.shape[-2] (depth) must be positive, got shape {list(filter_shape)}",
    )
    group_count, remainder = divmod(input_depth, filter_depth)
    if input_depth == 0 and (is_depthwise or ctx.op == "Conv2D"):
        group_count = 1
    check_argument(
        group_count > 0 and remainder == 0,
        f"input depth must be a positive multiple of filter.shape[-2]={filter_depth}, got "
        f"{input_depth}",
    )
    check_argument(
        output_depth % group_count == 0,
        f"filter.shape[-1] (output depth) must be divisible by the group count {group_count} "
        f"(input depth / filter.shape[-2]), got shape {list(filter_shape)}",
    )
    strides = layout.get_spatial_values(ctx.attr("strides"), "strides")
    rates = ctx.attr("dilations") if ctx.has_attr("dilations") else ()
    dilations = layout.get_spatial_values(rates, "dilations") if rates else ()
    window = Window.from_shape(shape, tuple(sizes), strides, layout.read_padding(ctx), dilations)
    conv = select_convolution_class(ctx.backend, window)(
        window, shape[0], input_depth, output_depth, specialize_size(group_count)
    )
    is_empty_filter_allowed = (
        is_depthwise or is_gradient or (ctx.op == "Conv2D" and is_known_empty(conv.output_shape))
    )
    check_argument(
        is_empty_filter_allowed or 0 not in filter_shape,
        f"filter must not have zero elements, got shape {list(filter_shape)}",
    )
    return conv


def select_convolution_class(backend: str, window: Window) -> type[Convolution]:
    if backend != "cpu":
        return Convolution
    return (
        DecomposedConvolution3D
        if len(window.axes) == 3 and not window.is_tiling
        else CpuConvolution
    )


def evaluate_convolution(
    ctx: XlaOpKernelContext, conv: Convolution, operands: dict[Role, jax.Array]
) -> jax.Array:
    """Return the array of the role missing from `operands`, handling empty and 16-bit arrays."""
    dtype = next(iter(operands.values())).dtype
    if any(is_known_empty(conv.get_shape(role)) for role in Role):
        return lax.full(conv.get_shape(Role.find_missing_role(operands)), 0, dtype)
    # A depthwise filter has its last two axes merged.
    operands = {role: array.reshape(conv.get_shape(role)) for role, array in operands.items()}
    if ctx.backend != "cpu":
        return conv.compute_missing_operand(operands)
    operands = {role: widen_float_dtype(array) for role, array in operands.items()}
    # JAX differentiates a matmul efficiently, and the loop passes can rewrite it.
    if conv.is_single_matmul:
        return conv.compute_missing_operand(operands).astype(dtype)
    with relaxed_numerics():  # No operand reaches a sum directly, so none needs rounding.
        result = conv_derivatives.compute_missing_operand(conv, operands)
    return result.astype(dtype)


def convolve_input(ctx: XlaOpKernelContext, layout: Layout, x: jax.Array) -> jax.Array:
    """Apply the node's `filter` to `x`. Both `x` and the result are channels-last."""
    w = ctx.input("filter")
    conv = build_convolution(ctx, layout, x.shape, w.shape)
    return evaluate_convolution(ctx, conv, {Role.INPUT: x, Role.FILTER: w})


@family.kernel("Conv2D", "Conv3D", "DepthwiseConv2dNative", ignore=IGNORED_ATTRS)
def lower_convolution(ctx: XlaOpKernelContext) -> jax.Array:
    layout = Layout.from_node(ctx)
    return layout.restore_data_format(convolve_input(ctx, layout, layout.read_input(ctx, "input")))


@family.kernel("Conv")
def lower_conv_with_batch_dims(ctx: XlaOpKernelContext) -> jax.Array:
    rank = ctx.input("filter").ndim
    batch_dims = ctx.attr("batch_dims")
    group_count = ctx.attr("groups")
    check_argument(
        rank in (4, 5), f"filter must have rank 4 or 5, got shape {list(ctx.input_shape('filter'))}"
    )
    x = ctx.input("input", rank=batch_dims + rank - 1)
    layout, batch_shape = Layout.from_node(ctx, rank), x.shape[:batch_dims]
    x = layout.move_channels_last(x.reshape(math.prod(batch_shape), *x.shape[batch_dims:]))
    check_argument(
        x.shape[-1] == group_count * ctx.input_shape("filter")[-2],
        f"input depth must equal groups={group_count} times "
        f"filter.shape[-2]={ctx.input_shape('filter')[-2]}, got {x.shape[-1]}",
    )
    y = layout.restore_data_format(convolve_input(ctx, layout, x))
    return y.reshape(*batch_shape, *y.shape[1:])


def read_operand_shape(ctx: XlaOpKernelContext, name: str) -> Shape:
    """Return the shape of the input `name`, or else the value of the input `<name>_sizes`."""
    if ctx.has_input(name):
        return ctx.input_shape(name)
    return ctx.constant_ints(f"{name}_sizes", rank=1)


@family.kernel(
    "Conv2DBackpropInput",
    "Conv2DBackpropInputV2",
    "Conv3DBackpropInput",
    "Conv3DBackpropInputV2",
    "DepthwiseConv2dNativeBackpropInput",
    ignore=IGNORED_ATTRS,
)
def lower_conv_backprop_input(ctx: XlaOpKernelContext) -> jax.Array:
    layout, shape = Layout.from_node(ctx), read_operand_shape(ctx, "input")
    g = layout.read_input(ctx, "out_backprop")
    w = ctx.input("filter", rank=layout.rank)
    if ctx.op == "Conv2DBackpropInput" and len(shape) == 2:
        shape = (g.shape[0], *shape, w.shape[-2])
    else:
        shape = layout.reorder_axis_values(shape, "input_sizes")
    conv = build_convolution(ctx, layout, shape, w.shape)
    g = require_shape(g, conv.output_shape, "out_backprop")
    return layout.restore_data_format(
        evaluate_convolution(ctx, conv, {Role.FILTER: w, Role.OUTPUT: g})
    )


@family.kernel(
    "Conv2DBackpropFilter",
    "Conv2DBackpropFilterV2",
    "Conv3DBackpropFilter",
    "Conv3DBackpropFilterV2",
    "DepthwiseConv2dNativeBackpropFilter",
    ignore=IGNORED_ATTRS,
)
def lower_conv_backprop_filter(ctx: XlaOpKernelContext) -> jax.Array:
    layout, shape = Layout.from_node(ctx), read_operand_shape(ctx, "filter")
    x, g = layout.read_input(ctx, "input"), layout.read_input(ctx, "out_backprop")
    conv = build_convolution(ctx, layout, x.shape, shape)
    g = require_shape(g, conv.output_shape, "out_backprop")
    return evaluate_convolution(ctx, conv, {Role.INPUT: x, Role.OUTPUT: g}).reshape(shape)
