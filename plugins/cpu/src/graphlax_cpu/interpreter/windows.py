"""NumPy rules for pooling and convolution. A rule returns None for unsupported operands."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphlax.extend import FOLDING_RULES, Shape


def _make_window_view(
    x: np.ndarray,
    padding_value: Any,
    sizes: Shape,
    strides: Shape,
    padding: Sequence[Shape],
    base_dilation: Shape,
    window_dilation: Shape,
) -> np.ndarray:
    """Return a view of `x` whose axes are the window positions, then the offsets in a window."""
    config = [(*ends, dilation - 1) for ends, dilation in zip(padding, base_dilation, strict=True)]
    spans = tuple(
        (size - 1) * dilation + 1 for size, dilation in zip(sizes, window_dilation, strict=True)
    )
    view = sliding_window_view(FOLDING_RULES["pad"](x, padding_value, config), spans)
    return view[tuple(slice(None, None, step) for step in (*strides, *window_dilation))]


def make_reduce_window_rule(combine: np.ufunc, identity: float) -> Callable[..., Any]:
    def evaluate_reduce_window(
        x: np.ndarray, window_dimensions: Shape, window_strides: Shape, **layout: Any
    ) -> np.ndarray | None:
        if x.dtype not in (np.float32, np.float64) or math.prod(window_dimensions) > 256:
            return None
        view: Any = _make_window_view(x, identity, window_dimensions, window_strides, **layout)
        result = np.full(view.shape[: x.ndim], identity, x.dtype)
        for offset in itertools.product(*map(range, window_dimensions)):
            combine(result, view[(..., *offset)], out=result)
        return result

    return evaluate_reduce_window


def evaluate_convolution(x: np.ndarray, kernel: np.ndarray, **params: Any) -> np.ndarray | None:
    x_axes, kernel_axes, result_axes = params["dimension_numbers"]
    group_count = params["feature_group_count"]
    if x.dtype not in (np.float32, np.float64) or params["batch_group_count"] != 1 or not x.size:
        return None
    # Transpose to (batch, spatial..., channels) and (spatial..., input channels, output channels).
    x = x.transpose(x_axes[0], *x_axes[2:], x_axes[1])
    kernel = kernel.transpose(*kernel_axes[2:], kernel_axes[1], kernel_axes[0])
    view = _make_window_view(
        x,
        0,
        (1, *kernel.shape[:-2], x.shape[-1]),
        (1, *params["window_strides"], 1),
        ((0, 0), *params["padding"], (0, 0)),
        (1, *params["lhs_dilation"], 1),
        (1, *params["rhs_dilation"], 1),
    )
    positions = view.shape[: x.ndim - 1]
    position_count, output_channel_count = math.prod(positions), kernel.shape[-1]
    patches = np.moveaxis(view.reshape(position_count, -1, group_count, kernel.shape[-2]), 2, 0)
    filters = np.moveaxis(
        kernel.reshape(-1, group_count, output_channel_count // group_count), 1, 0
    )
    products = np.moveaxis(patches.reshape(group_count, position_count, -1) @ filters, 0, 1)
    axes = (result_axes[0], *result_axes[2:], result_axes[1])
    return np.moveaxis(products.reshape(*positions, output_channel_count), range(x.ndim), axes)
