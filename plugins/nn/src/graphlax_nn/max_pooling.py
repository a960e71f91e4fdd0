"""Max pooling and its derivatives, with TensorFlow's rules for ties, NaN and -inf.

In two dimensions, the first maximum of a window receives the whole gradient, and a NaN counts as
the maximum only if it is the window's first element. In three dimensions, every element within
`TIE_TOLERANCE` of the maximum receives the whole gradient.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import is_known_at_least, is_known_equal, linear_map
from graphlax_nn.arrays import apply_transpose, has_float_dtype, is_known_empty, sum_arrays
from graphlax_nn.window_reductions import MAX_JOINT_TAPS, MAX_UNROLLED_TAPS, plan_reduction_stages
from graphlax_nn.windows import Axis, Window

NO_POSITION = -1
TIE_TOLERANCE = 1e-5
# TensorFlow's MaxPool3D is vectorized over this many channels.
VECTOR_WIDTH = 8


def get_finite_minimum(x: jax.Array) -> np.ndarray:
    """Return the lowest finite value of `x.dtype`."""
    return np.array((jnp.finfo if has_float_dtype(x) else jnp.iinfo)(x.dtype).min, x.dtype)


def get_max_identity(x: jax.Array) -> np.ndarray:
    """Return the identity of `max` in `x.dtype`."""
    return np.array(-np.inf, x.dtype) if has_float_dtype(x) else get_finite_minimum(x)


def select_greater_value(maximum: jax.Array, x: jax.Array) -> jax.Array:
    """Return `x` where it exceeds `maximum`. Unlike `max`, this ignores a NaN in `x`."""
    return lax.select(lax.gt(x, maximum), x, maximum)


def reduce_windows_in_stages(
    window: Window, x: jax.Array, initial: np.ndarray, backend: str
) -> jax.Array:
    """Return the maximum of `initial` and each window of `x`, ignoring NaN."""
    for stage, should_unroll in plan_reduction_stages(window, backend):
        if should_unroll:
            x = reduce_unrolled_window(stage, initial.item(), x)
        else:
            without_nan = select_greater_value(lax.full_like(x, initial), x)
            x = stage.reduce_windows(without_nan, get_max_identity(x), lax.max)
    return x


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def reduce_unrolled_window(window: Window, initial: float, x: jax.Array) -> jax.Array:
    """Reduce one stage tap by tap. The reverse-mode derivative is `scatter_gradient_to_argmax`."""
    start = lax.full(window.get_output_shape(x), initial, x.dtype)
    return functools.reduce(
        select_greater_value, window.extract_taps(x, get_max_identity(x)), start
    )


@reduce_unrolled_window.defjvp
def _compute_unrolled_window_jvp(
    window: Window, initial: float, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    y = reduce_unrolled_window(window, initial, *primals)
    _, argmax = compute_argmax_pool(window, *primals)
    return y, apply_transpose(
        lambda g: scatter_gradient_to_argmax(window, g, argmax), y.shape, *tangents
    )


def compute_max_pool_2d(window: Window, x: jax.Array, backend: str) -> jax.Array:
    """Return each window's maximum, ignoring NaN, and at least the lowest finite value."""
    initial = get_finite_minimum(x)
    if not has_float_dtype(x) or plan_reduction_stages(window, backend) == [(window, True)]:
        return reduce_windows_in_stages(window, x, initial, backend)
    # A stage reads only part of the window, so it cannot detect whether a NaN is the first element.
    y = reduce_windows_in_stages(
        window, select_greater_value(lax.full_like(x, initial), x), initial, backend
    )
    first = window.slice_first_elements(x)
    return redirect_gradient(y, jnp.isnan(first) | (y == initial), first)


@jax.custom_jvp
def redirect_gradient(y: jax.Array, mask: jax.Array, target: jax.Array) -> jax.Array:
    """Return `y`, with the derivative of `target` where `mask` is true."""
    return y


@redirect_gradient.defjvp
def _compute_redirected_gradient_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return redirect_gradient(*primals), lax.select(primals[1], tangents[2], tangents[0])


def compute_max_pool_2d_gradient(
    window: Window, x: jax.Array, g: jax.Array, backend: str
) -> jax.Array:
    """Return the gradient of `compute_max_pool_2d` for `x`, given the output gradient `g`."""
    if is_known_empty(g.shape):
        return lax.full(x.shape, 0, g.dtype)
    if window.tap_count <= MAX_JOINT_TAPS or not has_float_dtype(x):
        return scatter_gradient_to_argmax(window, g, compute_argmax_pool(window, x)[1])
    return jax.vjp(lambda x: compute_max_pool_2d(window, x, backend), x)[1](g)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 2))
def compute_max_pool_3d(window: Window, x: jax.Array, backend: str) -> jax.Array:
    """Return each window's maximum. Padding has the lowest finite value.

    TensorFlow's vector code ignores NaN. In its scalar code, a NaN replaces the running maximum
    and is replaced by the next element.
    """
    depth = x.shape[-1]
    if is_known_at_least(depth, VECTOR_WIDTH) or window.tap_count > MAX_UNROLLED_TAPS:
        return _compute_vectorized_max_pool_3d(window, x, backend)
    taps = window.extract_taps(x, get_finite_minimum(x))
    y = functools.reduce(lambda maximum, tap: select_greater_value(tap, maximum), taps)
    if is_known_at_least(VECTOR_WIDTH - 1, depth):
        return y
    is_scalar_code = jnp.asarray(depth) < VECTOR_WIDTH
    return lax.select(is_scalar_code, y, _compute_vectorized_max_pool_3d(window, x, backend))


def _compute_vectorized_max_pool_3d(window: Window, x: jax.Array, backend: str) -> jax.Array:
    padded = window.pad_input(x, get_finite_minimum(x))
    sizes = zip(padded.shape[1:-1], window.sizes, window.strides, strict=True)
    return reduce_windows_in_stages(
        Window(Axis(*s) for s in sizes), padded, get_max_identity(x), backend
    )


@compute_max_pool_3d.defjvp
def _compute_max_pool_3d_jvp(
    window: Window, backend: str, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    (x,), (dx,) = primals, tangents
    y = compute_max_pool_3d(window, x, backend)
    return y, _apply_derivative_as_linear_map(window, False, x, y, dx)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def apply_max_pool_3d_derivative(
    window: Window, is_reverse: bool, x: jax.Array, y: jax.Array, vector: jax.Array
) -> jax.Array:
    """Apply MaxPool3DGrad to `vector` if `is_reverse`, otherwise MaxPool3DGradGrad."""
    return (scatter_gradient_to_ties if is_reverse else gather_first_matches)(window, x, y, vector)


@apply_max_pool_3d_derivative.defjvp
def _compute_3d_derivative_jvp(
    window: Window, is_reverse: bool, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    x, y, _ = primals
    result = apply_max_pool_3d_derivative(window, is_reverse, *primals)
    return result, _apply_derivative_as_linear_map(window, is_reverse, x, y, tangents[2])


def _apply_derivative_as_linear_map(
    window: Window, is_reverse: bool, x: jax.Array, y: jax.Array, tangent: jax.Array
) -> jax.Array:
    """Apply `apply_max_pool_3d_derivative` as a linear map whose transpose flips `is_reverse`.

    TensorFlow treats the two ops as transposes of each other, although at a tie they are not.
    """

    def apply_derivative_in_direction(
        direction: bool, residuals: Sequence[Any], vectors: Sequence[Any]
    ) -> list[jax.Array]:
        return [apply_max_pool_3d_derivative(window, direction, *residuals, *vectors)]

    forward, backward = (
        functools.partial(apply_derivative_in_direction, flag)
        for flag in (is_reverse, not is_reverse)
    )
    output = jax.ShapeDtypeStruct((x if is_reverse else y).shape, tangent.dtype)
    return linear_map(forward, backward, [x, y], [tangent], (output,))[0]


def scatter_gradient_to_ties(window: Window, x: jax.Array, y: jax.Array, g: jax.Array) -> jax.Array:
    """Add each element of `g` to all positions of its window where `x` is close to `y`."""
    zeros = lax.full(x.shape, 0, g.dtype)
    if is_known_empty(y.shape):
        return zeros
    # An axis of output length 1 can have any stride, and non-overlapping windows need the fewest
    # terms.
    window = Window(
        axis._replace(stride=max(axis.size, axis.stride))
        if is_known_equal(axis.output_length, 1)
        else axis
        for axis in window.axes
    )
    pairs = zip(window.gather_covering_windows(y), window.gather_covering_windows(g), strict=True)
    return sum_arrays(
        lax.select(lax.abs(x - maximum) < TIE_TOLERANCE, term, zeros) for maximum, term in pairs
    )


def gather_first_matches(window: Window, x: jax.Array, y: jax.Array, g: jax.Array) -> jax.Array:
    """Return `g` at the first position of each window where `x == y`, or 0 if there is none."""
    result = lax.full(y.shape, 0, g.dtype)
    taps = zip(
        compute_tap_pixel_indices(window),
        window.extract_taps(x),
        window.extract_taps(g),
        strict=True,
    )
    for position, x_tap, g_tap in reversed(list(taps)):
        result = lax.select((x_tap == y) & (position != NO_POSITION), g_tap, result)
    return result


def enumerate_pixel_indices(window: Window) -> jax.Array:
    """Return the row-major index of each input pixel, with shape `[1, *lengths, 1]`."""
    return lax.iota(np.int32, math.prod(window.input_lengths)).reshape(1, *window.input_lengths, 1)


def compute_tap_pixel_indices(window: Window) -> list[jax.Array]:
    """Return the pixel indices that each tap reads, and `NO_POSITION` for padding."""
    return window.extract_taps(enumerate_pixel_indices(window), NO_POSITION)


def compute_argmax_pool(window: Window, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return each window's maximum, and the pixel index of its first occurrence."""
    shape = window.get_output_shape(x)
    positions = (
        jnp.broadcast_to(position, shape) for position in compute_tap_pixel_indices(window)
    )
    (maximum, argmax), *others = zip(
        window.extract_taps(x, get_max_identity(x)), positions, strict=True
    )
    for value, position in others:
        is_greater = lax.gt(value, maximum) | (argmax == NO_POSITION)
        maximum, argmax = (
            lax.select(is_greater, value, maximum),
            lax.select(is_greater, position, argmax),
        )
    return maximum, argmax


def scatter_gradient_to_argmax(window: Window, g: jax.Array, argmax: jax.Array) -> jax.Array:
    """Add each element of `g` to the pixel whose index is in `argmax`."""
    shape = window.get_input_shape(g)
    positions = jnp.broadcast_to(enumerate_pixel_indices(window), shape)
    zeros = lax.full(shape, 0, g.dtype)
    # The extra taps match no position, and a size divisible by the stride avoids interior padding.
    rounded_window = window.round_size_to_stride_multiple()
    pairs = zip(
        rounded_window.gather_covering_windows(argmax, NO_POSITION),
        rounded_window.gather_covering_windows(g),
        strict=True,
    )
    return sum_arrays(lax.select(lax.eq(index, positions), term, zeros) for index, term in pairs)
