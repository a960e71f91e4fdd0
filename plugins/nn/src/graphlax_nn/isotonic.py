"""Isotonic regression: the nearest non-increasing sequence, by pooling adjacent violators."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import XlaOpKernelContext
from graphlax_nn.arrays import is_known_empty, widen_float_dtype
from graphlax_nn.registry import family


class Pool(NamedTuple):
    """A run of elements that are replaced by their mean, or a stack of such runs."""

    total: jax.Array
    size: jax.Array

    @property
    def mean(self) -> jax.Array:
        return self.total / self.size.astype(self.total.dtype)


# The stack, its top pool, the index of that pool, and the number of elements consumed.
State = tuple[Pool, Pool, jax.Array, jax.Array]


def assign_pool_indices(row: jax.Array) -> jax.Array:
    """Return the pool index of each element of `row`.

    Each iteration merges the top two pools of the stack, or else pushes a new pool.
    """

    def update_stack(state: State, _: jax.Array) -> tuple[State, None]:
        stack, top, top_index, consumed_count = state
        stack = Pool(
            stack.total.at[top_index].set(top.total), stack.size.at[top_index].set(top.size)
        )
        previous = Pool(stack.total[top_index - 1], stack.size[top_index - 1])
        should_merge = (top_index > 0) & (top.mean > previous.mean)
        should_push = ~should_merge & (consumed_count < row.shape[0])
        merged = Pool(previous.total + top.total, previous.size + top.size)
        pushed = Pool(row[consumed_count], jnp.int32(1))
        case_index = should_push + 2 * should_merge.astype(np.int32)
        top = jax.tree.map(functools.partial(lax.select_n, case_index), top, pushed, merged)
        return (
            stack,
            top,
            top_index + should_push - should_merge,
            consumed_count + should_push,
        ), None

    stack = Pool(jnp.zeros_like(row), jnp.zeros(row.shape[0], np.int32))
    initial_state = stack, Pool(row[0], jnp.int32(1)), jnp.int32(0), jnp.int32(1)
    # The parameter `length` of `scan` must be static, but the length of its inputs need not be.
    steps = lax.iota(np.int32, jax.core.max_dim(2 * row.shape[0] - 1, 0))
    final_state, _ = lax.scan(update_stack, initial_state, steps)
    # Stale pools above the top of the stack end beyond `row`, so the scatter drops them.
    sizes = final_state[0].size
    return lax.cumsum(jnp.zeros_like(sizes).at[lax.cumsum(sizes)].set(1, mode="drop"))


def fit_isotonic_regression(row: jax.Array) -> tuple[jax.Array, jax.Array]:
    pool_indices = assign_pool_indices(lax.stop_gradient(row))
    totals, sizes = (
        jax.ops.segment_sum(x, pool_indices, row.shape[0]) for x in (row, jnp.ones_like(row))
    )
    return totals[pool_indices] / sizes[pool_indices], pool_indices


@family.kernel("IsotonicRegression")
def lower_isotonic_regression(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    x = ctx.input("input").astype(ctx.attr("output_dtype"))
    if is_known_empty(x.shape) or x.ndim == 0:
        return x, jnp.zeros(x.shape, np.int32)
    rows = widen_float_dtype(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    means, pool_indices = jax.vmap(fit_isotonic_regression)(rows)
    return means.reshape(x.shape).astype(x.dtype), pool_indices.reshape(x.shape)
