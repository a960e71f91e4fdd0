"""The non-max suppression ops."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim, min_dim

from graphlax import InvalidArgumentError, XlaOpKernelContext, is_known_equal
from graphlax_image.arguments import read_input_with_shape
from graphlax_image.lazy_suppression import select_boxes_lazily
from graphlax_image.registry import family
from graphlax_image.sizes import are_static, can_broadcast_size
from graphlax_image.suppression import (
    MIN_POOLED_BOX_COUNT,
    Overlaps,
    Selection,
    make_iou_overlap_function,
    make_precomputed_overlap_function,
    select_boxes,
    select_boxes_across_classes,
)

# Builds the overlap function from an array with one row per box.
OverlapMetric = Callable[[jax.Array], Overlaps]
# The input is padded to a multiple of this with boxes that are never selected.
BOX_COUNT_MULTIPLE = 32


@family.kernel("NonMaxSuppression", "NonMaxSuppressionV2", "NonMaxSuppressionV3")
def lower_non_max_suppression(ctx: XlaOpKernelContext) -> jax.Array:
    return _select_boxes_by_iou(ctx).indices


@family.kernel("NonMaxSuppressionV4")
def lower_non_max_suppression_v4(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    indices, _, count = _select_boxes_by_iou(ctx)
    return indices, count


@family.kernel("NonMaxSuppressionV5")
def lower_non_max_suppression_v5(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array, jax.Array]:
    sigma = _read_scalar_in_score_dtype(ctx, "soft_nms_sigma")
    ctx.check(sigma >= 0, "soft_nms_sigma must be >= 0, got {}", sigma)
    indices, scores, count = _select_boxes_by_iou(
        ctx, None if ctx.try_constant(sigma) == 0 else sigma
    )
    return indices, scores.astype(ctx.input_dtype("scores")), count


@family.kernel("NonMaxSuppressionWithOverlaps")
def lower_non_max_suppression_with_overlaps(ctx: XlaOpKernelContext) -> jax.Array:
    (box_count,) = read_input_with_shape(ctx, "scores", None).shape
    overlap_matrix = read_input_with_shape(ctx, "overlaps", box_count, box_count)
    return _select_boxes_by_overlap(
        ctx,
        make_precomputed_overlap_function,
        overlap_matrix,
        _read_scalar_in_score_dtype(ctx, "overlap_threshold"),
    ).indices


@family.kernel("CombinedNonMaxSuppression")
def lower_combined_non_max_suppression(ctx: XlaOpKernelContext) -> list[jax.Array]:
    """Select boxes within each class, then keep each image's highest scores over all classes."""
    boxes = read_input_with_shape(ctx, "boxes", None, None, None, 4)
    scores = read_input_with_shape(ctx, "scores", *boxes.shape[:2], None)
    batch_size, box_count, class_count = scores.shape
    if not can_broadcast_size(boxes.shape[2], class_count):
        raise InvalidArgumentError(
            f"boxes.shape[2] must be 1 or scores.shape[2]={class_count}, got shape "
            f"{list(boxes.shape)}"
        )
    max_per_class = _read_positive_int(ctx, "max_output_size_per_class")
    max_total = _read_positive_int(ctx, "max_total_size")
    if ctx.attr("pad_per_class"):
        max_total = min_dim(max_total, max_per_class * class_count)
    should_clip = ctx.attr("clip_boxes")
    thresholds = {
        "max_overlap": _read_iou_threshold(ctx),
        "min_score": _read_scalar_in_score_dtype(ctx, "score_threshold"),
    }
    if is_known_equal(scores.size, 0):
        zeros = jnp.zeros((batch_size, max_total), np.float32)
        return [
            jnp.zeros((batch_size, max_total, 4), np.float32),
            zeros,
            zeros,
            jnp.zeros(batch_size, np.int32),
        ]

    def select_image_boxes(image: tuple[jax.Array, jax.Array]) -> list[jax.Array]:
        boxes, scores = image
        selection = select_boxes_across_classes(
            scores.T, boxes.swapaxes(0, 1), max_total, max_per_class, **thresholds
        )
        labels, box_indices = jnp.divmod(selection.indices, max_dim(box_count, 1))
        corners = boxes[box_indices, labels % boxes.shape[1]]
        corners = jnp.clip(corners, 0, 1) if should_clip else corners
        is_valid = lax.iota(np.int32, max_total) < selection.length
        return [
            jnp.where(is_valid[:, None], corners, 0),
            selection.scores,
            labels.astype(np.float32),
            selection.length,
        ]

    # A batched loop copies its whole carry in each iteration, which is too slow on the CPU.
    if ctx.backend == "cpu":
        return lax.map(select_image_boxes, (boxes, scores))
    return jax.vmap(select_image_boxes)((boxes, scores))


def _select_boxes_by_iou(
    ctx: XlaOpKernelContext, soft_nms_sigma: jax.Array | None = None
) -> Selection:
    boxes = read_input_with_shape(ctx, "boxes", None, 4)
    read_input_with_shape(ctx, "scores", boxes.shape[0])
    if are_static(box_count := boxes.shape[0]):
        # Padding limits the number of traces when a graph break determines the box count.
        padding_count = -box_count % BOX_COUNT_MULTIPLE
    else:  # The count may be large, so make the pooled selection valid for any count.
        padding_count = max_dim(box_count, MIN_POOLED_BOX_COUNT) - box_count
    boxes = lax.pad(boxes, boxes.dtype.type(0), [(0, padding_count, 0), (0, 0, 0)])
    return _select_boxes_by_overlap(
        ctx, make_iou_overlap_function, boxes, _read_iou_threshold(ctx), soft_nms_sigma
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_box_selection(
    metric: OverlapMetric,
    capacity: int,
    rows: jax.Array,
    scores: jax.Array,
    limit: jax.Array,
    **options: Any,
) -> Selection:
    """Run `select_boxes`, or `select_boxes_lazily` for inputs on which the two differ.

    The one that is not used runs with a limit of 0.
    """
    needs_lazy_order = ~lax.is_finite(rows).all()
    if options["soft_nms_sigma"] is not None:
        can_increase = ((scores < 0) & (scores > options["min_score"])).any()
        needs_lazy_order |= (options["soft_nms_sigma"] > 0) & (
            can_increase | (scores.dtype != np.float32)
        )
    overlaps = metric(rows)
    selection = select_boxes(
        scores, overlaps, jnp.where(needs_lazy_order, 0, limit), capacity, **options
    )
    return select_boxes_lazily(
        selection, scores, overlaps, jnp.where(needs_lazy_order, limit, 0), **options
    )


def _select_boxes_by_overlap(
    ctx: XlaOpKernelContext,
    metric: OverlapMetric,
    rows: jax.Array,
    max_overlap: jax.Array,
    soft_nms_sigma: jax.Array | None = None,
) -> Selection:
    """Return the selection, padded if `pad_to_max_output_size`, else sliced to its length."""
    scores = ctx.input("scores")
    limit = ctx.input("max_output_size", rank=0)
    is_padded = ctx.has_attr("pad_to_max_output_size") and ctx.attr("pad_to_max_output_size")
    ctx.check(limit >= 0, "max_output_size must be non-negative, got {}", limit)
    has_threshold = ctx.has_input("score_threshold")
    selection = _run_box_selection(
        metric,
        max_dim(ctx.constant_ints("max_output_size")[0], 0) if is_padded else rows.shape[0],
        rows,
        lax.pad(scores, scores.dtype.type(-np.inf), [(0, rows.shape[0] - scores.shape[0], 0)]),
        limit,
        max_overlap=max_overlap,
        min_score=_read_scalar_in_score_dtype(ctx, "score_threshold")
        if has_threshold
        else np.finfo(scores.dtype).min,
        soft_nms_sigma=soft_nms_sigma,
    )
    if is_padded:
        return selection
    # The clip changes no value. It bounds the length, in case that is padded.
    max_length = jnp.clip(limit, 0, jnp.asarray(scores.shape[0], np.int32))
    length = jnp.clip(selection.length, 0, max_length)
    end, (indices, selected_scores, count) = ctx.cut(length, selection)
    return Selection(indices[: end.item()], selected_scores[: end.item()], count)


def _read_iou_threshold(ctx: XlaOpKernelContext) -> jax.Array:
    if ctx.has_input("iou_threshold"):
        threshold = _read_scalar_in_score_dtype(ctx, "iou_threshold")
    else:
        threshold = jnp.float32(ctx.attr("iou_threshold"))
    ctx.check(
        (threshold >= 0) & (threshold <= 1), "iou_threshold must be in [0, 1], got {}", threshold
    )
    return threshold


def _read_scalar_in_score_dtype(ctx: XlaOpKernelContext, name: str) -> jax.Array:
    """Return the scalar input `name`, rounded to the dtype of `scores`."""
    return ctx.input(name, rank=0).astype(ctx.input_dtype("scores"))


def _read_positive_int(ctx: XlaOpKernelContext, name: str) -> int:
    (value,) = ctx.constant_ints(name, rank=0)
    if value <= 0:
        raise InvalidArgumentError(f"{name} must be positive, got {value}")
    return value
