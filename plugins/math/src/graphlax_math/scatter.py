"""Scatter reductions by segment id, used by the segment, sparse and Bincount kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import is_known_equal
from graphlax_math.arrays import is_float, select_elements
from graphlax_math.elementwise import attach_tangent_rules


def append_unit_axes(values: Array, rows: Array) -> Array:
    """Append size-1 axes to `values`, one value per row, so that it broadcasts against `rows`."""
    return lax.expand_dims(values, range(values.ndim, rows.ndim))


def scatter_rows(
    scatter: Callable[..., Array], initial_value: Any, data: Array, ids: Array, segment_count: int
) -> Array:
    """Combine the rows of `data` by `ids` into `segment_count` rows of `initial_value`.

    A row whose id is out of range is dropped.
    """
    row_shape = data.shape[ids.ndim :]
    initial = lax.full((segment_count, *row_shape), initial_value, data.dtype)
    if is_known_equal(segment_count, 0):
        return initial
    dimensions = lax.ScatterDimensionNumbers(tuple(range(ids.ndim, data.ndim)), (0,), (0,))
    return scatter(initial, ids[..., None], data, dimensions, mode="drop")


def sum_segment_rows(data: Array, ids: Array, segment_count: int) -> Array:
    return scatter_rows(lax.scatter_add, 0, data, ids, segment_count)


def count_segment_rows(ids: Array, segment_count: int) -> Array:
    return sum_segment_rows(jnp.ones_like(ids, np.int32), ids, segment_count)


def multiply_segment_rows(data: Array, ids: Array, segment_count: int) -> Array:
    def compute_product(data: Array, ids: Array) -> Array:
        return scatter_rows(lax.scatter_mul, 1, data, ids, segment_count)

    def compute_tangent(tangent: Array, _: Array, data: Array, ids: Array) -> Array:
        """Scale `tangent` by the product of the other factors. JAX requires unique ids."""
        is_zero = data == 0
        nonzero = select_elements(is_zero, 1, data)
        other_factors = (
            multiply_segment_rows(nonzero, ids, segment_count).take(ids, 0, mode="clip") / nonzero
        )
        zero_counts = sum_segment_rows(is_zero.astype(np.int32), ids, segment_count).take(
            ids, 0, mode="clip"
        )
        return sum_segment_rows(
            tangent * select_elements(zero_counts > is_zero, 0, other_factors), ids, segment_count
        )

    return attach_tangent_rules(compute_product, compute_tangent, None)(data, ids)


def reduce_segment_extrema(
    scatter: Callable[..., Array], initial_value: Any, data: Array, ids: Array, segment_count: int
) -> Array:
    """Apply `scatter_rows` for a maximum or minimum. Tied rows split the gradient equally.

    JAX's derivative would count `initial_value` among the ties.
    """

    def compute_tangent(tangent: Array, result: Array, data: Array, ids: Array) -> Array:
        is_extreme = data == result.take(ids, 0, mode="clip")
        tie_counts = sum_segment_rows(is_extreme.astype(np.int32), ids, segment_count)
        total = sum_segment_rows(select_elements(is_extreme, tangent, 0), ids, segment_count)
        return total / jnp.maximum(tie_counts, 1).astype(total.dtype)

    reduce = functools.partial(scatter_rows, scatter, initial_value, segment_count=segment_count)
    if is_known_equal(segment_count, 0):
        return reduce(data, ids)
    return attach_tangent_rules(reduce, compute_tangent, None)(data, ids)


def get_finite_limits(x: Array) -> Any:
    return jnp.finfo(x.dtype) if is_float(x) else jnp.iinfo(x.dtype)
