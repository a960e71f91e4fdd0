"""The fused ops that TensorFlow's graph optimizers create, as found in optimized models."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import UnsupportedOpError, XlaOpKernelContext
from graphlax_nn.activations import ACTIVATIONS, add_bias, apply_leaky_relu
from graphlax_nn.arrays import broadcast_vector_along_axis
from graphlax_nn.batch_norm import lower_fused_batch_norm_v3
from graphlax_nn.convolution import IGNORED_ATTRS, convolve_input
from graphlax_nn.layout import Layout
from graphlax_nn.registry import family
from graphlax_nn.validation import check_argument, require_shape

UNARY_OPS: dict[str, Callable[[jax.Array], jax.Array]] = {
    **ACTIVATIONS,
    "GeluApproximate": lambda x: jax.nn.gelu(x, approximate=True),
    "GeluExact": lambda x: jax.nn.gelu(x, approximate=False),
    "Identity": lambda x: x,
    "Sigmoid": lax.logistic,
    "Tanh": lax.tanh,
}
ARGUMENT_COUNTS = {"Add": 1, "BiasAdd": 1, "FusedBatchNorm": 4}


def apply_fused_ops(ctx: XlaOpKernelContext, layout: Layout, y: jax.Array) -> jax.Array:
    """Apply the node's `fused_ops` to a channels-last `y`, and restore the layout."""
    names, epsilon, alpha = map(ctx.attr, ("fused_ops", "epsilon", "leakyrelu_alpha"))
    expected_count = sum(ARGUMENT_COUNTS.get(name, 0) for name in names)
    args = ctx.inputs("args")
    check_argument(
        len(args) == expected_count,
        f"len(args) must be {expected_count} for fused_ops={list(names)}, got {len(args)}",
    )
    for name in names:
        if name == "BiasAdd":
            y = add_bias(y, args.pop(0))
        elif name == "Add":
            y += layout.move_channels_last(args.pop(0))
        elif name == "FusedBatchNorm":
            scale, offset, mean, variance, *args = args
            y = (y - mean) * (scale * lax.rsqrt(variance + epsilon)) + offset
        elif name == "LeakyRelu":
            y = apply_leaky_relu(y, alpha)
        elif name in UNARY_OPS:
            y = UNARY_OPS[name](y)
        else:
            supported_names = sorted({*ARGUMENT_COUNTS, "LeakyRelu", *UNARY_OPS})
            raise UnsupportedOpError(
                f"each element of fused_ops must be one of {supported_names}, got {name!r}"
            )
    return layout.restore_data_format(y)


@family.kernel("_FusedConv2D", "_FusedDepthwiseConv2dNative", ignore=[*IGNORED_ATTRS, "num_args"])
def lower_fused_convolution(ctx: XlaOpKernelContext) -> jax.Array:
    layout = Layout.from_node(ctx)
    return apply_fused_ops(
        ctx, layout, convolve_input(ctx, layout, layout.read_input(ctx, "input"))
    )


@family.kernel("_FusedMatMul")
def lower_fused_matmul(ctx: XlaOpKernelContext) -> jax.Array:
    a, b = (ctx.input(name, rank=2) for name in "ab")
    contracted = (0 if ctx.attr("transpose_a") else 1,), (1 if ctx.attr("transpose_b") else 0,)
    return apply_fused_ops(
        ctx, Layout.from_node(ctx, 2), lax.dot_general(a, b, (contracted, ((), ())))
    )


@family.kernel("_FusedBatchNormEx")
def lower_fused_batch_norm_ex(ctx: XlaOpKernelContext) -> list[jax.Array]:
    y, *statistics = lower_fused_batch_norm_v3(ctx)
    mode = ctx.attr("activation_mode")
    check_argument(
        mode in ("Identity", "Relu"), f"activation_mode must be Identity or Relu, got {mode!r}"
    )
    return [UNARY_OPS[mode](sum(ctx.inputs("side_input"), y)), *statistics]


def interpolate_axis_to_size(x: jax.Array, axis: int, size: int, align_corners: bool) -> jax.Array:
    # In float64, the quotient rounds correctly even if XLA multiplies by a reciprocal.
    input_size, output_size = (jnp.asarray(n, np.float64) for n in (x.shape[axis], size))
    trim = (align_corners & (output_size > 1)).astype(np.float64)
    scale = ((input_size - trim) / (output_size - trim)).astype(np.float32)
    source_positions = lax.iota(np.float32, size) * scale
    lower_indices = source_positions.astype(np.int32)
    low, high = (jnp.take(x, lower_indices + offset, axis, mode="clip") for offset in (0, 1))
    fraction = (source_positions - lax.floor(source_positions)).astype(x.dtype)
    return low + (high - low) * broadcast_vector_along_axis(fraction, low.shape, axis)


@family.kernel("FusedPadConv2D", "FusedResizeAndPadConv2D")
def lower_fused_pad_conv_2d(ctx: XlaOpKernelContext) -> jax.Array:
    layout = Layout.from_node(ctx)
    x = layout.read_input(ctx, "input")
    if ctx.has_input("size"):
        require_shape(ctx.input("size"), (2,), "size")
        for axis, size in enumerate(ctx.constant_ints("size"), start=1):
            check_argument(size > 0, f"size[{axis - 1}] must be positive, got {size}")
            x = interpolate_axis_to_size(x, axis, size, ctx.attr("resize_align_corners"))
    require_shape(ctx.input("paddings"), (4, 2), "paddings")
    paddings = ctx.constant_input("paddings")
    mode = ctx.attr("mode").lower()
    check_argument(
        paddings.min() >= 0 and (paddings.max(1) + (mode == "reflect") <= x.shape).all(),
        f"paddings must be non-negative and within input shape {list(x.shape)} for "
        f"mode={mode.upper()!r}, got {paddings.tolist()}",
    )
    return convolve_input(ctx, layout, jnp.pad(x, paddings, mode))
