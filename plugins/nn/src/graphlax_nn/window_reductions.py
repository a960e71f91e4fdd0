"""Sums over a sliding window, their gradients, and the stages of any windowed reduction.

XLA's windowed reductions are not vectorised on the CPU, so there the taps are unrolled.
"""

import jax
import numpy as np
from jax import lax
from jax.core import max_dim

from graphlax_nn.arrays import sum_arrays
from graphlax_nn.windows import Window, pad_spatial_axes

MAX_JOINT_TAPS = 16
MAX_UNROLLED_TAPS = 64


def plan_reduction_stages(window: Window, backend: str) -> list[tuple[Window, bool]]:
    """Return the windows to apply in sequence, each with a flag that is true to unroll it."""
    if backend != "cpu":
        return [(window, False)]
    stage_windows = (
        [window] if window.tap_count <= MAX_JOINT_TAPS else window.split_window_by_axis()
    )
    return [(stage, stage.tap_count <= MAX_UNROLLED_TAPS) for stage in stage_windows]


def compute_sum_pool(window: Window, x: jax.Array, backend: str) -> jax.Array:
    for stage, should_unroll in plan_reduction_stages(window, backend):
        x = (
            sum_arrays(stage.extract_taps(x))
            if should_unroll
            else stage.reduce_windows(x, np.zeros((), x.dtype), lax.add)
        )
    return x


def compute_sum_pool_gradient(window: Window, g: jax.Array, backend: str) -> jax.Array:
    for stage, should_unroll in reversed(plan_reduction_stages(window, backend)):
        g = (
            sum_arrays(stage.gather_covering_windows(g))
            if should_unroll or stage.is_tiling
            else sum_covering_windows(stage, g)
        )
    return g


def sum_covering_windows(window: Window, g: jax.Array) -> jax.Array:
    """Sum `g` over the windows that cover each input pixel.

    Uncovered pixels are appended afterwards, since XLA miscompiles a window that contains only
    padding.
    """
    transposed_axes = window.build_transpose().axes
    uncovered_counts = [
        max_dim(axis.pad_after - axis.dilated_size + 1, 0) for axis in transposed_axes
    ]
    covered_window = Window(
        axis._replace(pad_after=axis.pad_after - n)
        for axis, n in zip(transposed_axes, uncovered_counts, strict=True)
    )
    sums = covered_window.reduce_windows(window.dilate_output(g), np.zeros((), g.dtype), lax.add)
    return pad_spatial_axes(sums, 0, [(0, n, 0) for n in uncovered_counts])
