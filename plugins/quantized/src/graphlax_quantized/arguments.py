"""Reads and validates quantized inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from graphlax import InvalidArgumentError, UnsupportedOpError, XlaOpKernelContext
from graphlax_quantized.ranges import QuantizedTensor, Range

# The storage dtypes of the quantized dtypes.
QUINT8, QINT8, QINT32 = np.dtype(np.uint8), np.dtype(np.int8), np.dtype(np.int32)


def require_dtype(name: str, dtype: Any, supported: Sequence[np.dtype[Any]]) -> None:
    """Raise unless `dtype` is among `supported`, for which TensorFlow has a CPU kernel."""
    if dtype not in supported:
        raise UnsupportedOpError(
            f"{name} must be stored as {' or '.join(map(str, supported))}, got {dtype}"
        )


def require_output_dtype(ctx: XlaOpKernelContext, dtype: np.dtype[Any]) -> None:
    require_dtype("output 0", ctx.output_dtype(), [dtype])


def read_range(ctx: XlaOpKernelContext, min_name: str, max_name: str) -> Range:
    return Range(ctx.input(min_name, rank=0), ctx.input(max_name, rank=0))


def read_first_element(value: Array, name: str) -> Array:
    """Return the first element of a bound for which TensorFlow accepts any non-empty shape."""
    if value.size == 0:
        raise InvalidArgumentError(f"{name} must not be empty, got shape {list(value.shape)}")
    return value.ravel()[0]


def read_quantized_input(
    ctx: XlaOpKernelContext,
    name: str,
    bound_template: str = "{bound}_{name}",
    *,
    dtypes: Sequence[np.dtype[Any]] = (QUINT8,),
    rank: int | None = None,
    requires_positive_width: bool = False,
) -> QuantizedTensor:
    """Return the input `name` with its range, whose input names follow `bound_template`."""
    levels = ctx.input(name, rank=rank)
    require_dtype(name, levels.dtype, dtypes)
    min_name, max_name = (bound_template.format(bound=x, name=name) for x in ("min", "max"))
    low, high = value_range = read_range(ctx, min_name, max_name)
    if requires_positive_width:
        ctx.check(high > low, f"{max_name} must exceed {min_name}, got {{}} and {{}}", high, low)
    return QuantizedTensor(levels, value_range)
