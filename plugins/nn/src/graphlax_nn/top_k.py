"""The top-k ops, which also implement `tf.sort` and `tf.argsort`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim, min_dim

from graphlax import XlaOpKernelContext, is_known_at_least
from graphlax_nn.arrays import has_float_dtype, widen_float_dtype
from graphlax_nn.registry import family
from graphlax_nn.validation import check_argument, require_shape

# On the CPU, a sort is faster than a heap of `k` elements if `row_length <= k *
# MAX_SORT_LENGTH_RATIO`.
MAX_SORT_LENGTH_RATIO = 8


def convert_bits_to_sort_keys(bits: jax.Array) -> jax.Array:
    """Map the `bits` of a float32 to an int32 with the same sort order. This is its own inverse."""
    return bits ^ ((bits >> 31) & np.int32(0x7FFFFFFF))


def compute_int32_sort_keys(x: jax.Array) -> jax.Array:
    if has_float_dtype(x):
        return convert_bits_to_sort_keys(lax.bitcast_convert_type(widen_float_dtype(x), np.int32))
    if x.dtype == np.uint32:
        return lax.bitcast_convert_type(x ^ np.uint32(1 << 31), np.int32)
    return x.astype(np.int32)


def compute_top_k_indices(x: jax.Array, k: int, backend: str) -> jax.Array:
    """Return the indices of the `k` largest elements of each row. Ties go to the lower index."""
    if has_float_dtype(x):
        x = lax.stop_gradient(lax.select(x == 0, lax.full_like(x, 0), x))  # -0 ties with 0.
    if backend != "cpu" or x.dtype.itemsize > 4:
        return lax.top_k(x, k)[1]
    # XLA's CPU backend has two fast paths: top-k of a float32 matrix, and sorting a single array.
    if not is_known_at_least(k * MAX_SORT_LENGTH_RATIO, x.shape[-1]):
        if not has_float_dtype(x):
            x = lax.bitcast_convert_type(
                convert_bits_to_sort_keys(compute_int32_sort_keys(x)), np.float32
            )
        return lax.top_k(lax.collapse(widen_float_dtype(x), 0, -1), k)[1].reshape(*x.shape[:-1], k)
    indices = lax.broadcasted_iota(np.int64, x.shape, x.ndim - 1)
    packed = (~compute_int32_sort_keys(x)).astype(np.int64) << 32 | indices
    return lax.slice_in_dim(lax.sort(packed), 0, k, axis=-1).astype(np.int32)


def compute_top_k(
    x: jax.Array, k: int, backend: str, is_descending: bool = True
) -> tuple[jax.Array, jax.Array]:
    check_argument(k >= 0, f"k must be non-negative, got {k}")
    check_argument(x.ndim >= 1, "input must have rank >= 1, got shape []")
    check_argument(x.shape[-1] >= k, f"input.shape[-1] must be >= k={k}, got shape {list(x.shape)}")
    reverse_order = lax.neg if has_float_dtype(x) else lax.bitwise_not
    indices = compute_top_k_indices(x if is_descending else reverse_order(x), k, backend)
    return jnp.take_along_axis(x, indices, -1, mode="promise_in_bounds"), indices


@family.kernel("TopK", ignore=["sorted"])
def lower_top_k(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    return compute_top_k(ctx.input("input"), ctx.attr("k"), ctx.backend)


@family.kernel("TopKV2", ignore=["sorted"])
def lower_top_k_v2(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    (k,) = ctx.constant_ints("k", rank=0)
    values, indices = compute_top_k(ctx.input("input"), k, ctx.backend)
    dtype, length = ctx.attr("index_type"), ctx.input_shape("input")[-1]
    if dtype == np.int16:
        check_argument(
            length < 2**15, f"index_type=int16 requires input.shape[-1] < 32768, got {length}"
        )
    return values, indices.astype(dtype)


@family.kernel(
    "ApproxTopK",
    static_shape_reason="with aggregate_to_topk=False, the output size is a logarithmic function "
    "of the row length",
)
def lower_approx_top_k(ctx: XlaOpKernelContext) -> list[jax.Array]:
    """Lower ApproxTopK as an exact top-k.

    Without `aggregate_to_topk`, `recall_target` sets the output size.
    """
    x = ctx.input("input")
    axis = ctx.attr("reduction_dimension")
    check_argument(
        -x.ndim <= axis < x.ndim,
        f"reduction_dimension must be in [{-x.ndim}, {x.ndim}), got {axis}",
    )
    rows = jnp.moveaxis(x, axis, -1)
    k = ctx.attr("k")
    recall = ctx.attr("recall_target")
    check_argument(0 < recall <= 1, f"recall_target must be in (0, 1], got {recall}")
    override = ctx.attr("reduction_input_size_override")
    if not ctx.attr("aggregate_to_topk"):
        candidates, _ = jax.eval_shape(
            lambda rows: lax.approx_max_k(rows, k, -1, recall, override, aggregate_to_topk=False),
            jax.ShapeDtypeStruct(rows.shape, np.float32),
        )
        k = candidates.shape[-1]
    return [
        jnp.moveaxis(y, -1, axis) for y in compute_top_k(rows, k, ctx.backend, ctx.attr("is_max_k"))
    ]


@family.kernel("InTopK", "InTopKV2")
def lower_in_top_k(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower InTopK. An out-of-range target or a non-finite prediction in a row yields False."""
    predictions = ctx.input("predictions", rank=2)
    targets = require_shape(ctx.input("targets"), predictions.shape[:1], "targets")[:, None]
    k = ctx.input("k", rank=0) if ctx.has_input("k") else ctx.attr("k")
    is_target = lax.broadcasted_iota(targets.dtype, predictions.shape, 1) == targets
    score = jnp.where(is_target, predictions, 0).sum(1, keepdims=True)
    greater_count = jnp.sum(predictions > score, 1, np.int32)
    return is_target.any(1) & lax.is_finite(predictions).all(1) & (greater_count < k)


@jax.custom_jvp
def attach_tie_gradient(x: jax.Array, values: jax.Array) -> jax.Array:
    """Return `values`, one per row of `x`, splitting each gradient evenly among equal elements."""
    return values


@attach_tie_gradient.defjvp
def _compute_tie_gradient_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, values = primals
    match_mask = (x == values[..., None]).astype(x.dtype)
    return values, (match_mask * tangents[0]).sum(-1) / match_mask.sum(-1)


@family.kernel("NthElement")
def lower_nth_element(ctx: XlaOpKernelContext) -> jax.Array:
    x = ctx.input("input")
    n = ctx.input("n", rank=0)
    check_argument(
        x.ndim >= 1 and x.shape[-1] > 0,
        f"input must have at least one column, got shape {list(x.shape)}",
    )
    length, static_n = x.shape[-1], ctx.try_constant(n)
    ctx.check_indices(n, length, "n")
    k = length if static_n is None else min_dim(max_dim(static_n.item() + 1, 1), length)
    values, _ = compute_top_k(x, k, ctx.backend, is_descending=ctx.attr("reverse"))
    nth = lax.dynamic_index_in_dim(values, n, x.ndim - 1, False, allow_negative_indices=False)
    return attach_tie_gradient(x, nth) if has_float_dtype(x) else nth
