"""Bucketize, histograms and the Bincount ops."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphlax import InvalidArgumentError, XlaOpKernelContext, is_known_equal
from graphlax_math.arrays import select_elements
from graphlax_math.inputs import read_size, require_sparse_tensor
from graphlax_math.registry import family
from graphlax_math.scatter import count_segment_rows, sum_segment_rows

# Up to this many boundaries, comparing with all of them is faster than a binary search.
MAX_LINEAR_SEARCH_BOUNDARIES = 16


@family.kernel("Bucketize")
def lower_bucketize(ctx: XlaOpKernelContext) -> Array:
    x, boundaries = ctx.input("input"), ctx.attr("boundaries")
    if any(low > high for low, high in itertools.pairwise(boundaries)):
        raise InvalidArgumentError(
            f"boundaries must be sorted in ascending order, got {list(boundaries)}"
        )
    x = x if x.dtype == np.float64 else x.astype(np.float32)
    method = "compare_all" if len(boundaries) <= MAX_LINEAR_SEARCH_BOUNDARIES else "scan_unrolled"
    return jnp.searchsorted(np.array(boundaries, x.dtype), x, side="right", method=method)


@family.kernel("HistogramFixedWidth")
def lower_histogram_fixed_width(ctx: XlaOpKernelContext) -> Array:
    """Lower HistogramFixedWidth. A value outside `value_range` counts in the first or last bin."""
    values = ctx.input("values")
    value_range = ctx.input("value_range")
    bin_count = read_size(ctx, "nbins")
    if value_range.shape != (2,):
        raise InvalidArgumentError(
            f"value_range must have shape [2], got shape {list(value_range.shape)}"
        )
    if bin_count == 0:
        raise InvalidArgumentError("nbins must be positive, got 0")
    low, high = (value_range[index].astype(np.float64) for index in range(2))
    ctx.check(
        low < high,
        "value_range[0] must be less than value_range[1], got value_range={}",
        value_range,
    )
    ctx.check(values == values, f"values of shape {list(values.shape)} must not contain NaN")
    divisor = jnp.asarray(bin_count, np.float64)
    bin_width = high / divisor - low / divisor
    ctx.check(lax.is_finite(bin_width), "value_range must be finite, got {}", value_range)
    position = (values.astype(np.float64) - low) / bin_width
    bins = jnp.clip(position, 0, bin_count - 1).astype(np.int32)
    return count_segment_rows(bins, bin_count).astype(ctx.attr("dtype"))


def read_weights(ctx: XlaOpKernelContext, values: Array) -> Array:
    """Return the input `weights`, either empty or in the shape of `values`.

    Only DenseBincount compares shapes. Bincount compares sizes. The others ignore extra weights.
    """
    weights = ctx.input("weights")
    if is_known_equal(weights.size, 0) or weights.shape == values.shape:
        return weights
    is_valid = weights.size == values.size if ctx.op == "Bincount" else weights.size >= values.size
    if ctx.op == "DenseBincount" or not is_valid:
        raise InvalidArgumentError(
            f"weights must be empty or of shape {list(values.shape)}, got {list(weights.shape)}"
        )
    return weights.ravel()[: values.size].reshape(values.shape)


def compute_bin_counts(
    ctx: XlaOpKernelContext, values: Array, row_indices: Array | None, row_count: int
) -> Array:
    """Return a `[row_count, size]` table of counts, or a vector if `row_indices` is None.

    Values of `size` or more are ignored. Empty `weights` are equivalent to ones.
    """
    size = read_size(ctx, "size")
    weights = read_weights(ctx, values)
    name = {"Bincount": "arr", "DenseBincount": "input"}.get(ctx.op, "values")
    ctx.check(values >= 0, f"{name} contains a negative element, but a bin index must be >= 0")
    bins = (
        values
        if row_indices is None
        else select_elements(values < size, row_indices * size + values, -1)
    )
    if ctx.has_attr("binary_output") and ctx.attr("binary_output"):
        counts = lax.min(count_segment_rows(bins, row_count * size), np.int32(1))
    elif is_known_equal(weights.size, 0):
        counts = count_segment_rows(bins, row_count * size)
    else:
        counts = sum_segment_rows(weights, bins, row_count * size)
    return counts.astype(weights.dtype).reshape(
        (size,) if row_indices is None else (row_count, size)
    )


@family.kernel("Bincount")
def lower_bincount(ctx: XlaOpKernelContext) -> Array:
    return compute_bin_counts(ctx, ctx.input("arr"), None, 1)


@family.kernel("DenseBincount")
def lower_dense_bincount(ctx: XlaOpKernelContext) -> Array:
    values = ctx.input("input")
    if values.ndim > 2:
        raise InvalidArgumentError(
            f"input must have rank at most 2, got shape {list(values.shape)}"
        )
    if values.ndim < 2:
        return compute_bin_counts(ctx, values, None, 1)
    row_indices = lax.broadcasted_iota(values.dtype, values.shape, 0)
    return compute_bin_counts(ctx, values, row_indices, values.shape[0])


@family.kernel("SparseBincount")
def lower_sparse_bincount(ctx: XlaOpKernelContext) -> Array:
    indices, values, shape, *_ = ctx.inputs()
    require_sparse_tensor("indices, values and dense_shape", indices, values, shape)
    ctx.check_indices(indices, shape)
    if shape.size == 1:
        return compute_bin_counts(ctx, values, None, 1)
    return compute_bin_counts(ctx, values, indices[:, 0], ctx.constant(shape[0]).item())


@family.kernel("RaggedBincount")
def lower_ragged_bincount(ctx: XlaOpKernelContext) -> Array:
    splits, values = ctx.input("splits").ravel(), ctx.input("values")
    if splits.size == 0:
        raise InvalidArgumentError(
            f"splits must not be empty, got shape {list(ctx.input_shape('splits'))}"
        )
    ctx.check(splits[0] == 0, "splits must start with 0, got splits[0]={}", splits[0])
    ctx.check(
        splits[-1] == values.size,
        f"splits[-1] must equal the size of values, {values.size}, got {{}}",
        splits[-1],
    )
    # TensorFlow accepts splits that decrease, and never returns to an earlier row.
    row_indices = lax.cumsum(count_segment_rows(lax.cummax(splits)[1:], values.size)).reshape(
        values.shape
    )
    return compute_bin_counts(ctx, values, row_indices, splits.size - 1)
