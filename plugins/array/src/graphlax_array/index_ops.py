"""Ops that compute indices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_array import index_math
from graphlax_array.registry import family

# Up to this size, comparing with every element is faster than a binary search loop.
_MAX_UNROLLED_SEARCH_ELEMENTS = 32


@family.kernel("InvertPermutation")
def lower_invert_permutation(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("x", rank=1)
    ctx.check_indices(x, x.shape[0], "x")
    inverse = index_math.invert_permutation(x)
    is_unique = index_math.take_rows(inverse, x) == lax.iota(x.dtype, x.shape[0])
    ctx.check(
        is_unique,
        "x contains a duplicated value, but must be a permutation of [0, {})",
        jnp.asarray(x.shape[0]),
    )
    return inverse


@family.kernel("UnravelIndex")
def lower_unravel_index(ctx: XlaOpKernelContext) -> jax.Array:
    indices = ctx.input("indices")
    sizes = ctx.input("dims", rank=1)
    if indices.ndim > 1 or indices.size == 0:
        raise InvalidArgumentError(
            f"indices must be a scalar or a non-empty vector, got shape {list(indices.shape)}"
        )
    ctx.check(sizes > 0, "dims must be positive, got {}", sizes)
    ctx.check(
        index_math.is_product_representable(sizes),
        f"prod(dims) overflows {sizes.dtype}: it must be <= {np.iinfo(sizes.dtype).max}, got "
        "dims={}",
        sizes,
    )
    is_in_range = (indices >= 0) & (indices < sizes.prod(dtype=sizes.dtype))
    ctx.check(
        is_in_range,
        "an element of indices is out of bounds: each must be in [0, prod(dims)) for dims={}",
        sizes,
    )
    return index_math.unravel_indices(indices, sizes).T


def _find_insertion_indices(
    sorted_inputs: jax.Array, values: jax.Array, is_upper_bound: bool
) -> jax.Array:
    """Return the insertion index of each of `values` in the vector `sorted_inputs`.

    This bisects at the indices that C++'s `std::lower_bound` and `std::upper_bound` visit, so it
    agrees with TensorFlow also if `sorted_inputs` is unsorted or contains NaN.
    """
    size = sorted_inputs.shape[0]

    def is_element_before_value(element: jax.Array, value: jax.Array) -> jax.Array:
        return ~(value < element) if is_upper_bound else element < value

    def bisect_range_unrolled(low: int, high: int) -> jax.Array:
        if low == high:
            return jnp.full(values.shape, low, np.int32)
        middle = (low + high) // 2
        is_above = is_element_before_value(sorted_inputs[middle], values)
        return lax.select(
            is_above, bisect_range_unrolled(middle + 1, high), bisect_range_unrolled(low, middle)
        )

    def bisect_bounds(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = low + ((high - low) >> 1)
        is_above = (low < high) & is_element_before_value(
            index_math.take_rows(sorted_inputs, middle), values
        )
        return lax.select(is_above, middle + 1, low), lax.select(is_above, high, middle)

    is_static = isinstance(size, int)
    if is_static and size <= _MAX_UNROLLED_SEARCH_ELEMENTS:
        return bisect_range_unrolled(0, size)
    bounds = jnp.zeros(values.shape, np.int32), jnp.full(values.shape, size, np.int32)
    step_count = size.bit_length() if is_static else 32 - lax.clz(jnp.asarray(size, np.int32))
    return lax.fori_loop(0, step_count, bisect_bounds, bounds)[0]


@family.kernel("LowerBound", "UpperBound")
def lower_search_sorted(ctx: XlaOpKernelContext) -> jax.Array:
    sorted_inputs = ctx.input("sorted_inputs", rank=2)
    values = ctx.input("values", rank=2)
    if sorted_inputs.shape[0] != values.shape[0]:
        raise InvalidArgumentError(
            f"values.shape[0] must equal sorted_inputs.shape[0]={sorted_inputs.shape[0]}, got "
            f"shape {list(values.shape)}"
        )
    find_indices = functools.partial(_find_insertion_indices, is_upper_bound=ctx.op == "UpperBound")
    return jax.vmap(find_indices)(sorted_inputs, values).astype(ctx.attr("out_type"))
