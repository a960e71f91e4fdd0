"""One program must serve every input shape, and every size that depends on values."""

import numpy as np
import pytest
import tensorflow as tf

from graphlax.testing import normal, uniform
from graphlax.testing.guard_checks import assert_matches_under_jit, assert_single_lowering

raw = tf.raw_ops
GRIDS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
# The batch size, the input height and width, and the output height and width.
RESIZE_SIZES = [
    (2, 31, 30, 29, 28),
    (2, 22, 26, 30, 22),
    (2, 30, 23, 22, 23),
    (2, 24, 25, 24, 25),
    (2, 30, 29, 4, 7),
    (2, 1, 3, 21, 22),
]


def make_boxes(*shape):
    corners = uniform(-0.1, 0.8, *shape, 2)
    return np.concatenate([corners, corners + uniform(0.1, 0.4, *shape, 2)], -1)


def resize_on_every_grid(name):
    def compute_outputs_and_gradients(x, size):
        outputs = [getattr(raw, name)(images=x, size=size, **grid) for grid in GRIDS]
        return outputs, [tf.gradients(y, x, y) for y in outputs]

    return compute_outputs_and_gradients


def warp_images(x, size):
    options = {"transforms": [[0.9, 0.2, -3, -0.2, 1.1, 2, 0, 0]], "interpolation": "BILINEAR"}
    return [
        raw.ImageProjectiveTransformV2(images=x, output_shape=size, fill_mode=mode, **options)
        for mode in ("CONSTANT", "REFLECT", "WRAP")
    ]


RESIZE_FUNCTIONS = {
    "nearest": resize_on_every_grid("ResizeNearestNeighbor"),
    "nearest-integer-scale": lambda x, _: [
        raw.ResizeNearestNeighbor(images=x, size=tf.shape(x)[1:3] * [2, 3], **grid)
        for grid in GRIDS
    ],
    "bilinear": resize_on_every_grid("ResizeBilinear"),
    "bicubic": resize_on_every_grid("ResizeBicubic"),
    "area": lambda x, size: [raw.ResizeArea(images=x, size=size, **grid) for grid in GRIDS[:2]],
    "antialiased": lambda x, size: tf.image.resize(x, size, "lanczos3", antialias=True),
    "crop": lambda x, size: tf.image.crop_and_resize(x, make_boxes(4), [0, 1, 1, 0], size),
    "glimpse": lambda x, size: tf.image.extract_glimpse(x, size, normal(2, 2), noise="zero"),
    "warp": warp_images,
}


@pytest.mark.parametrize("name", RESIZE_FUNCTIONS)
def test_every_input_and_output_size_has_one_lowering(name):
    def resize_like_target(x, target):
        return RESIZE_FUNCTIONS[name](x, tf.shape(target))

    calls = [(normal(*size[:3], 3), normal(*size[3:])) for size in RESIZE_SIZES]
    assert_single_lowering(resize_like_target, calls, tolerance=1e-4)


def test_bilinear_resize_to_equal_size_keeps_infinity():
    images = [np.where(normal(1, size, 7, 1) > 1, np.inf, np.float32(1)) for size in (8, 6)]
    assert_single_lowering(lambda x: tf.image.resize(x, [6, 7]), [[x] for x in images])


def suppress_boxes(boxes, scores):
    return tf.image.non_max_suppression(boxes, scores, 300, 0.3)


def test_suppression_has_one_lowering_for_every_box_count():
    calls = [(make_boxes(count), uniform(0, 1, count)) for count in (1000, 700, 30, 1)]
    assert_single_lowering(suppress_boxes, calls)


def suppress_boxes_by_class(boxes, scores):
    scores = tf.stack([scores, scores**2], -1)
    return tf.image.combined_non_max_suppression(boxes[None, :, None], scores[None], 2, 3)


def filter_by_score(function):
    return lambda boxes, scores: function(
        *(tf.boolean_mask(x, scores > 0) for x in (boxes, scores))
    )


def gather_selected_boxes(boxes, scores):
    return tf.gather(boxes, tf.image.non_max_suppression(boxes, scores, 3, 0.5, 0.0))


def crop_selected_boxes(boxes, scores):
    boxes = gather_selected_boxes(boxes, scores)
    batch_indices = tf.zeros(tf.shape(boxes)[:1], tf.int32)
    return tf.image.resize(
        tf.image.crop_and_resize(normal(1, 6, 7, 2), boxes, batch_indices, [3, 2]), [2, 5]
    )


DETECTION_FUNCTIONS = {
    "gather": gather_selected_boxes,
    "gather-after-mask": filter_by_score(gather_selected_boxes),
    "soft-after-mask": filter_by_score(
        lambda *inputs: tf.image.non_max_suppression_with_scores(*inputs, 4, soft_nms_sigma=0.5)
    ),
    "overlaps-after-mask": filter_by_score(
        lambda _, scores: tf.image.non_max_suppression_overlaps(scores * scores[:, None], scores, 4)
    ),
    "combined-after-mask": filter_by_score(suppress_boxes_by_class),
    "crop": crop_selected_boxes,
}


@pytest.mark.parametrize("name", DETECTION_FUNCTIONS)
def test_every_box_count_matches_tensorflow_under_jit(name):
    def compute_weighted_sums(boxes, scores):
        outputs = tf.nest.flatten(DETECTION_FUNCTIONS[name](boxes, scores))
        vectors = [tf.cast(tf.reshape(y, [-1]), tf.float32) for y in outputs]
        return [tf.reduce_sum(y * tf.cumsum(tf.ones_like(y))) for y in vectors]

    scores = np.float32([0.3, 0.1, 0.5, 0.2, 0.4])
    calls = [(make_boxes(5), scores - np.float32(0.55 - 0.1 * count)) for count in range(6)]
    assert_matches_under_jit(compute_weighted_sums, calls, tolerance=1e-4)
