"""Cumulative sums and products along an axis."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import XlaOpKernelContext, is_known_at_least
from graphlax_math.arrays import is_float, make_scalar, widen_low_precision_float
from graphlax_math.elementwise import Elementwise
from graphlax_math.inputs import read_axis
from graphlax_math.registry import family

# Per op: the scan, its binary operator, and the operator's identity.
SCANS: dict[str, tuple[Callable[..., Array], Elementwise, float]] = {
    "Cumprod": (lax.cumprod, lax.mul, 1),
    "Cumsum": (lax.cumsum, lax.add, 0),
    "CumulativeLogsumexp": (lax.cumlogsumexp, jnp.logaddexp, -np.inf),
}

# On a longer axis, the order of rounding becomes visible in the result.
MAX_TREE_SCAN_LENGTH = 64


def shift_elements(x: Array, axis: int, reverse: bool, fill_value: float) -> Array:
    """Shift `x` by one index along `axis` in the scan direction, inserting `fill_value`."""
    padding = [(0, 0, 0)] * x.ndim
    padding[axis] = (-1, 1, 0) if reverse else (1, -1, 0)
    return lax.pad(x, make_scalar(fill_value, x), padding)


def scan_axis_sequentially(
    x: Array, axis: int, reverse: bool, combine: Elementwise, identity: float
) -> Array:
    """Scan `x` along `axis` one row at a time, which rounds as TensorFlow does.

    On a CPU this is at least as fast as XLA's tree scan.
    """

    def accumulate_row(total: Array, row: Array) -> tuple[Array, Array]:
        total = combine(total, row)
        return total, total

    rows = jnp.moveaxis(x, axis, 0)
    _, totals = lax.scan(
        accumulate_row, lax.full(rows.shape[1:], identity, x.dtype), rows, reverse=reverse
    )
    return jnp.moveaxis(totals, 0, axis)


@family.kernel(*SCANS)
def lower_cumulative_op(ctx: XlaOpKernelContext) -> Array:
    x, reverse = ctx.input("x"), ctx.attr("reverse")
    axis = read_axis(ctx, "axis", x.ndim)
    scan, combine, identity = SCANS[ctx.op]
    if ctx.attr("exclusive"):
        x = shift_elements(x, axis, reverse, identity)
    is_short = is_known_at_least(MAX_TREE_SCAN_LENGTH, x.shape[axis])
    if ctx.backend == "cpu" and is_float(x) and not is_short:
        return scan_axis_sequentially(x, axis, reverse, combine, identity)
    return scan(widen_low_precision_float(x), axis, reverse).astype(x.dtype)
