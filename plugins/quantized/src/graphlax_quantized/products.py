"""Matrix multiplication and convolution of eight-bit tensors, with int32 results."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim

from graphlax import InvalidArgumentError, XlaOpKernelContext, specialize_size
from graphlax_quantized.arguments import QINT32, read_quantized_input, require_output_dtype
from graphlax_quantized.ranges import compute_product_range
from graphlax_quantized.registry import family
from graphlax_quantized.windows import Window, read_window_attribute

CENTER_LEVEL = 128
# A float32 sum of this many products of int8 values is exact in any order: 1024 * 128**2 = 2**24.
MAX_EXACT_TERM_COUNT = 1024


def multiply_int8_matrices(a: Array, b: Array) -> Array:
    """Return the int32 product of `a`, along its last axis, and the matrix `b`.

    It adds exact float32 products, since XLA's integer product is fast only with YNNPACK.
    """
    total = jnp.zeros((*a.shape[:-1], b.shape[1]), np.int32)
    for start in range(0, specialize_size(b.shape[0]), MAX_EXACT_TERM_COUNT):
        terms = slice(start, start + MAX_EXACT_TERM_COUNT)
        total += (a[..., terms].astype(np.float32) @ b[terms].astype(np.float32)).astype(np.int32)
    return total


def multiply_levels(a: Array, b: Array, a_zero_point: Array, b_zero_point: Array) -> Array:
    """Return `(a - a_zero_point) @ (b - b_zero_point)` modulo 2**32, for uint8 `a` and `b`.

    The zero points are unbounded, so they are applied to the row and column sums instead.
    """
    a, b = ((x.astype(np.int32) - CENTER_LEVEL).astype(np.int8) for x in (a, b))
    a_offset, b_offset = CENTER_LEVEL - a_zero_point, CENTER_LEVEL - b_zero_point
    row_terms = a.astype(np.int32).sum(-1, np.int32, keepdims=True) * b_offset
    column_terms = (b.astype(np.int32) + b_offset).sum(0, np.int32) * a_offset
    return multiply_int8_matrices(a, b) + row_terms + column_terms


@family.kernel("QuantizedMatMul", ignore=["Tactivation"])
def lower_quantized_matmul(ctx: XlaOpKernelContext) -> list[Array]:
    require_output_dtype(ctx, QINT32)
    a, b = (read_quantized_input(ctx, x, rank=2, requires_positive_width=True) for x in "ab")
    left = a.levels.T if ctx.attr("transpose_a") else a.levels
    right = b.levels.T if ctx.attr("transpose_b") else b.levels
    if left.shape[1] != right.shape[0]:
        raise InvalidArgumentError(
            "a and b must have equal inner dimensions, got shapes "
            f"{list(left.shape)} and {list(right.shape)} after transposition"
        )
    return [multiply_levels(left, right, a.zero_point, b.zero_point), *compute_product_range(a, b)]


def _make_centered_window(axis: int, length: int, size: int, stride: int, padding: str) -> Window:
    """Return a window of QuantizedConv2D, which skips half of the unused input at the start.

    Conv2D skips all of it at the end. They differ only for a stride above 2.
    """
    window = Window.from_padding(axis, length, specialize_size(size), stride, padding)
    if stride <= 2:
        return window
    skipped_count = max_dim(-window.total_padding - (padding == "VALID"), 0) // 2
    return window._replace(pad_before=window.pad_before - skipped_count)


def _extract_patches(x: Array, windows: Sequence[Window], fill_value: Any) -> Array:
    """Return the NHWC array `x` with each window's elements along the last axis, in HWC order."""
    for window in reversed(windows):
        x = jnp.concatenate(window.extract_taps(x, fill_value), -1)
    return x


@family.kernel("QuantizedConv2D")
def lower_quantized_conv2d(ctx: XlaOpKernelContext) -> list[Array]:
    require_output_dtype(ctx, QINT32)
    x, w = (read_quantized_input(ctx, name, rank=4) for name in ("input", "filter"))
    strides, padding = read_window_attribute(ctx, "strides"), ctx.attr("padding")
    if strides[1] != strides[2] or strides[3] != 1:
        raise InvalidArgumentError(f"strides must have the form [1, s, s, 1], got {list(strides)}")
    if tuple(ctx.attr("dilations")) != (1, 1, 1, 1):
        raise InvalidArgumentError(f"dilations must all be 1, got {list(ctx.attr('dilations'))}")
    shape, filter_shape = x.levels.shape, w.levels.shape
    if shape[3] != filter_shape[2] or 0 in filter_shape:
        raise InvalidArgumentError(
            "filter must be non-empty, and filter.shape[2] must equal input.shape[3], got shapes "
            f"{list(filter_shape)} and {list(shape)}"
        )
    windows = [
        _make_centered_window(axis, shape[axis], filter_shape[axis - 1], strides[1], padding)
        for axis in (1, 2)
    ]
    if any(size == 0 for size in (shape[0], *(window.output_length for window in windows))):
        raise InvalidArgumentError(
            f"the output must be non-empty, got input shape {list(shape)}, filter shape "
            f"{list(filter_shape)} and padding={padding!r}"
        )
    zero_point = x.zero_point
    # TensorFlow pads with the low byte of a zero point above 255.
    patches = _extract_patches(x.levels, windows, jnp.maximum(zero_point, 0).astype(np.uint8))
    sums = multiply_levels(patches, lax.collapse(w.levels, 0, 3), zero_point, w.zero_point)

    def compute_padding_terms() -> Array:
        is_padding = _extract_patches(jnp.zeros((1, *shape[1:3], 1), np.int32), windows, 1)
        tap_sums = (w.levels.astype(np.int32) - w.zero_point).sum(2, np.int32)
        return is_padding @ (lax.collapse(tap_sums, 0, 2) * -zero_point)

    if padding == "SAME" and filter_shape[:2] != (1, 1):
        # If the zero point is negative, the padding has level 0, which is not the value 0.
        make_zeros = functools.partial(jnp.zeros, (1, *sums.shape[1:]), np.int32)
        sums -= lax.cond(zero_point < 0, compute_padding_terms, make_zeros)
    return [sums, *compute_product_range(x, w)]
