"""Pooling of quantized images. The result has the range of the input."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_quantized.arguments import QINT8, QUINT8, read_quantized_input
from graphlax_quantized.registry import family
from graphlax_quantized.windows import Window, read_window_attribute

CHANNEL_AXIS = 3


def _read_windows(ctx: XlaOpKernelContext) -> list[Window]:
    shape = ctx.input_shape("input")
    sizes, strides = read_window_attribute(ctx, "ksize"), read_window_attribute(ctx, "strides")
    padding, depth = ctx.attr("padding"), sizes[CHANNEL_AXIS]
    if depth == 1:
        return [Window.from_padding(i, shape[i], sizes[i], strides[i], padding) for i in (1, 2)]
    is_supported = ctx.op == "QuantizedMaxPool" and sizes[1:3] == (1, 1)
    if not is_supported or strides[CHANNEL_AXIS] != depth or shape[CHANNEL_AXIS] % depth != 0:
        raise InvalidArgumentError(
            "pooling over channels requires QuantizedMaxPool, ksize=[1, 1, 1, n], strides[3]=n and "
            f"a multiple of n channels, got ksize={list(sizes)}, strides={list(strides)} and "
            f"input shape {list(shape)}"
        )
    return [Window.from_padding(CHANNEL_AXIS, shape[CHANNEL_AXIS], depth, depth, padding)]


def _reduce_windows(
    x: Array, windows: Sequence[Window], reducer: Callable[..., Array], identity: int
) -> Array:
    for window in windows:
        x = functools.reduce(reducer, window.extract_taps(x, identity))
    return x


@family.kernel("QuantizedMaxPool")
def lower_quantized_max_pool(ctx: XlaOpKernelContext) -> list[Array]:
    levels, value_range = read_quantized_input(ctx, "input", dtypes=[QUINT8, QINT8], rank=4)
    lowest_level = np.iinfo(levels.dtype).min
    return [_reduce_windows(levels, _read_windows(ctx), lax.max, lowest_level), *value_range]


@family.kernel("QuantizedAvgPool")
def lower_quantized_avg_pool(ctx: XlaOpKernelContext) -> list[Array]:
    """The mean excludes the padding, and rounds toward zero."""
    levels, value_range = read_quantized_input(ctx, "input", dtypes=[QUINT8, QINT8], rank=4)
    windows = _read_windows(ctx)
    ones = jnp.ones((1, *levels.shape[1:3], 1), np.int32)
    sums, counts = (
        _reduce_windows(x, windows, lax.add, 0) for x in (levels.astype(np.int32), ones)
    )
    return [lax.div(sums, counts).astype(levels.dtype), *value_range]
