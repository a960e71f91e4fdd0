"""`lax` primitives in NumPy, so that arithmetic on constants needs no compilation.

A primitive that has no rule here, or whose rule returns None, is left to XLA.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphlax.ir import numpy_windows
from graphlax.ir.values import Shape, collapse_broadcast, count_elements, get_dtype_extremes

# The maximum number of elements that one op computes at compile time.
MAX_FOLDED_ELEMENTS = 2**16

Rule = Callable[..., Any]


def _evaluate_division(x: np.ndarray, y: np.ndarray) -> Any:
    if x.dtype.kind not in "iu":
        return x / y
    return np.where((x % y != 0) & ((x < 0) != (y < 0)), x // y + 1, x // y) if y.all() else None


def _evaluate_dtype_conversion(x: np.ndarray, new_dtype: np.dtype[Any], **_: Any) -> Any:
    if new_dtype.kind in "iu" and x.dtype.kind not in "iub":
        limits = np.iinfo(new_dtype)
        if not ((x > limits.min - 1) & (x < limits.max)).all():  # NumPy does not saturate.
            return None
    return x.astype(new_dtype) if x.dtype.kind != "c" or new_dtype.kind == "c" else None


def _evaluate_select(selector: np.ndarray, *cases: np.ndarray) -> Any:
    return functools.reduce(
        lambda rest, i: np.where(selector == i, cases[i], rest), range(1, len(cases)), cases[0]
    )


def _evaluate_broadcast(x: np.ndarray, shape: Shape, broadcast_dimensions: Shape, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _evaluate_reshape(x: np.ndarray, new_sizes: Shape, dimensions: Shape | None, **_: Any) -> Any:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _evaluate_slice(
    x: Any, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> Any:
    return x[(*map(slice, start_indices, limit_indices, strides or [1] * x.ndim), ...)]


def _make_clamped_slices(shape: Shape, starts: Sequence[Any], sizes: Shape) -> tuple[slice, ...]:
    clamped = (min(max(int(i), 0), n - k) for i, n, k in zip(starts, shape, sizes, strict=True))
    return tuple(slice(i, i + k) for i, k in zip(clamped, sizes, strict=True))


def _evaluate_dynamic_update_slice(x: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> Any:
    result = x.copy()
    result[_make_clamped_slices(x.shape, starts, update.shape)] = update
    return result


def _evaluate_iota(dtype: Any, shape: Shape, dimension: int, **_: Any) -> Any:
    return _evaluate_broadcast(np.arange(shape[dimension]).astype(dtype), shape, (dimension,))


def _evaluate_dot_general(x: np.ndarray, y: np.ndarray, dimension_numbers: Any, **_: Any) -> Any:
    (x_inner, y_inner), (x_batch, y_batch) = dimension_numbers
    if x.dtype.itemsize < 4:
        return None
    if not x_batch:
        return np.tensordot(x, y, (x_inner, y_inner))
    x = np.moveaxis(x, (*x_batch, *x_inner), range(len(x_batch) + len(x_inner)))
    y = np.moveaxis(y, (*y_batch, *y_inner), range(len(y_batch) + len(y_inner)))
    batch, free_axis_start = x.shape[: len(x_batch)], len(x_batch) + len(x_inner)
    leading_shape = (*batch, math.prod(x.shape[len(batch) : free_axis_start]))
    x_matrices, y_matrices = (
        a.reshape(*leading_shape, math.prod(a.shape[free_axis_start:])) for a in (x, y)
    )
    return (x_matrices.swapaxes(-1, -2) @ y_matrices).reshape(
        batch + x.shape[free_axis_start:] + y.shape[free_axis_start:]
    )


def _is_low_precision_float(x: np.ndarray) -> bool:
    """Return whether `x` has a float dtype below 32 bits, which XLA accumulates in float32."""
    return x.dtype.kind not in "iub" and x.dtype.itemsize < 4


def _make_reduction_rule(function: np.ufunc, extreme_index: int = 0) -> Rule:
    """Return the rule that reduces with `function`.

    If `function` has no identity, an empty reduction returns the dtype's lowest value for an
    `extreme_index` of 0, and its highest for 1.
    """

    def evaluate_reduction(x: np.ndarray, axes: Shape, **_: Any) -> Any:
        if _is_low_precision_float(x) or (function.identity is None and x.dtype.kind == "c"):
            return None
        if x.size or function.identity is not None:
            return function.reduce(x, tuple(axes))
        return function.reduce(x, tuple(axes), initial=get_dtype_extremes(x.dtype)[extreme_index])

    return evaluate_reduction


def _make_cumulative_reduction_rule(function: np.ufunc) -> Rule:
    def evaluate_cumulative_reduction(x: np.ndarray, axis: int, reverse: bool) -> Any:
        flip = functools.partial(np.flip, axis=axis if reverse else ())
        return None if _is_low_precision_float(x) else flip(function.accumulate(flip(x), axis))

    return evaluate_cumulative_reduction


def _make_real_operand_rule(function: Rule) -> Rule:
    """Return a rule that applies `function` to real operands, and ignores all parameters."""
    return lambda *xs, **_: None if xs[0].dtype.kind == "c" else function(*xs)


_ELEMENTWISE_FUNCTIONS: dict[str, Rule] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _evaluate_division,
    "rem": lambda x, y: np.fmod(x, y) if y.all() else None,
    "neg": np.negative,
    "abs": np.abs,
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "floor": np.floor,
    "ceil": np.ceil,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "pow": np.power,
    "is_finite": np.isfinite,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}

ELEMENTWISE: dict[str, Rule] = {
    **{
        name: _make_real_operand_rule(function) for name, function in _ELEMENTWISE_FUNCTIONS.items()
    },
    "convert_element_type": _evaluate_dtype_conversion,
    "select_n": _evaluate_select,
    "integer_pow": lambda x, y: x**y if y >= 0 else None,
    "round": lambda x, rounding_method: np.rint(x) if rounding_method == 1 else None,
    "stop_gradient": lambda x: x,
}

# These only move the elements of their operands, so they also work on object arrays.
DATA_MOVEMENT: dict[str, Rule] = {
    "broadcast_in_dim": _evaluate_broadcast,
    "reshape": _evaluate_reshape,
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _evaluate_slice,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
}

RULES: dict[str, Rule] = {
    **ELEMENTWISE,
    **DATA_MOVEMENT,
    "dynamic_slice": lambda x, *starts, slice_sizes: x[
        _make_clamped_slices(x.shape, starts, slice_sizes)
    ],
    "dynamic_update_slice": _evaluate_dynamic_update_slice,
    "pad": numpy_windows.evaluate_pad,
    "iota": _evaluate_iota,
    "gather": numpy_windows.evaluate_gather,
    "scatter": numpy_windows.make_scatter_rule(np.ndarray.__setitem__),
    "scatter-add": numpy_windows.make_scatter_rule(np.add.at),
    "dot_general": _evaluate_dot_general,
    "reduce_sum": _make_reduction_rule(np.add),
    "reduce_prod": _make_reduction_rule(np.multiply),
    "reduce_max": _make_reduction_rule(np.maximum, extreme_index=0),
    "reduce_min": _make_reduction_rule(np.minimum, extreme_index=1),
    "reduce_and": _make_reduction_rule(np.bitwise_and),
    "reduce_or": _make_reduction_rule(np.bitwise_or),
    "cumsum": _make_cumulative_reduction_rule(np.add),
    "cumprod": _make_cumulative_reduction_rule(np.multiply),
    "cummax": _make_cumulative_reduction_rule(np.maximum),
    "cummin": _make_cumulative_reduction_rule(np.minimum),
    "argmax": lambda x, axes, **_: np.argmax(x, axes[0]),
    "argmin": lambda x, axes, **_: np.argmin(x, axes[0]),
}


def _evaluate_primitive(
    name: str, operands: Sequence[np.ndarray], params: Mapping[str, Any], dtype: Any
) -> np.ndarray | None:
    with np.errstate(all="ignore"):
        result = RULES[name](*operands, **params)
    return None if result is None else np.asarray(result).astype(dtype, copy=False)


def fold_primitive(
    name: str, operands: Sequence[np.ndarray], params: Mapping[str, Any], shape: Shape, dtype: Any
) -> np.ndarray | None:
    """Return the result of the primitive `name`, or None if it is unsupported or too large."""
    distinct = [collapse_broadcast(operand) for operand in operands]
    if name in DATA_MOVEMENT and len(operands) == 1 and distinct[0].size == 1:
        return np.broadcast_to(distinct[0].reshape(()), shape)
    if name in ELEMENTWISE:
        if count_elements(np.broadcast_shapes(*(x.shape for x in distinct))) > MAX_FOLDED_ELEMENTS:
            return None
        result = _evaluate_primitive(name, distinct, params, dtype)
        return result if result is None or result.shape == shape else np.broadcast_to(result, shape)
    is_view = name in ("broadcast_in_dim", "slice") or (
        name == "reshape" and operands[0].flags.c_contiguous
    )
    is_small = max([count_elements(shape), *(x.size for x in operands)]) <= MAX_FOLDED_ELEMENTS
    return _evaluate_primitive(name, operands, params, dtype) if is_view or is_small else None
