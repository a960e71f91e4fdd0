"""RaggedRange: one arithmetic sequence in each row."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_array import index_math
from graphlax_array.ragged import compute_ragged_indices, compute_row_splits
from graphlax_array.registry import family


def _compute_row_lengths(starts: jax.Array, limits: jax.Array, deltas: jax.Array) -> jax.Array:
    """Return the length of each row as uint64, or 2**63 for a NaN or a float overflow."""
    if jnp.issubdtype(starts.dtype, jnp.floating):
        quotients = lax.ceil(lax.abs((limits - starts) / deltas))
        lengths = jnp.where(quotients < 2.0**63, quotients, 2.0**63).astype(np.uint64)
    else:
        # A difference may overflow int64, but is exact modulo 2**64.
        high, low = (f(starts, limits).astype(np.uint64) for f in (lax.max, lax.min))
        steps = lax.abs(deltas.astype(np.int64)).astype(np.uint64)
        lengths = jnp.where(high == low, 0, lax.div(high - low - 1, steps) + 1)
    is_empty = ((deltas > 0) & (limits < starts)) | ((deltas < 0) & (limits > starts))
    return jnp.where(is_empty | (deltas == 0), 0, lengths)


def _accumulate_deltas(starts: jax.Array, deltas: jax.Array, is_first: jax.Array) -> jax.Array:
    """Add `deltas` one by one and restart where `is_first`, which rounds as TensorFlow does."""

    def add_delta(
        previous: jax.Array, inputs: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, jax.Array]:
        start, delta, is_row_start = inputs
        value = lax.select(is_row_start, start, previous + delta)
        return value, value

    return lax.scan(add_delta, jnp.zeros((), starts.dtype), (starts, deltas, is_first))[1]


@family.kernel("RaggedRange")
def lower_ragged_range(ctx: XlaOpKernelContext) -> list[jax.Array]:
    shapes = [x.shape for x in ctx.inputs()]
    if any(len(shape) > 1 for shape in shapes) or any(
        a != b for a, b in itertools.pairwise(filter(None, shapes))
    ):
        raise InvalidArgumentError(
            "starts, limits and deltas must be scalars or vectors of equal length, "
            f"got shapes {[list(shape) for shape in shapes]}"
        )
    starts, limits, deltas = map(jnp.ravel, jnp.broadcast_arrays(*ctx.inputs()))
    ctx.check(deltas != 0, "deltas contains 0, but every element must be non-zero")
    lengths, dtype = _compute_row_lengths(starts, limits, deltas), ctx.attr("Tsplits")
    max_count = np.uint64(np.iinfo(dtype).max)
    is_representable = (lengths <= max_count).all() & (lengths.sum() <= max_count)
    ctx.check(
        is_representable,
        f"sum((limits - starts) / deltas) overflows Tsplits={dtype}: it must be <= {max_count}",
    )
    splits = compute_row_splits(jnp.where(is_representable, lengths, 0).astype(dtype))
    rows, columns = compute_ragged_indices(splits, ctx.constant(splits[-1]).item())
    starts, deltas = index_math.take_rows(starts, rows), index_math.take_rows(deltas, rows)
    if jnp.issubdtype(starts.dtype, jnp.floating):
        return [splits, _accumulate_deltas(starts, deltas, columns == 0)]
    return [splits, starts + columns.astype(starts.dtype) * deltas]
