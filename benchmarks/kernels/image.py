"""Resizing, cropping, warping, colour and non-max suppression."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.kernels import Builder
from benchmarks.workloads.tables import Workload

IMAGE_SIZES = {"small": 32, "large": 384}


def sample_uniform_array(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).random(shape, np.float32)


def sample_boxes(*shape: int) -> np.ndarray:
    corners = sample_uniform_array(*shape, 2)
    return np.concatenate(
        [corners, corners + 0.05 + 0.1 * sample_uniform_array(*shape, 2, seed=1)], -1
    )


def make_image_workload_builder(function: Callable[..., Any], channel_count: int = 3) -> Builder:
    def build_workload(size: str) -> Workload:
        side = IMAGE_SIZES[size] if channel_count == 3 else IMAGE_SIZES[size] // 8
        return tf.function(function), (sample_uniform_array(4, side, side, channel_count),)

    return build_workload


def make_resize(method: str, factor: float, antialias: bool = False) -> Builder:
    return lambda x: tf.image.resize(x, [int(x.shape[1] * factor)] * 2, method, antialias=antialias)


def make_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    def compute_gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x, y)

    return compute_gradient


def crop_images(x: tf.Tensor) -> Any:
    box_count = x.shape[1] // 2
    return tf.image.crop_and_resize(
        x, sample_boxes(box_count), np.arange(box_count, dtype=np.int32) % 4, [24, 24]
    )


def rotate_images(x: tf.Tensor) -> Any:
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=x,
        transforms=[[0.8, -0.6, 9, 0.6, 0.8, -9, 0, 0]],
        output_shape=x.shape[1:3],
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="REFLECT",
    )


def make_non_max_suppression_builder(max_output_size: int, sigma: float = 0.0) -> Builder:
    def select_boxes(boxes, scores):
        return tf.image.non_max_suppression_with_scores(
            boxes, scores, max_output_size, 0.5, 0.05, sigma
        )

    def build_workload(size: str) -> Workload:
        box_count = {"small": 100, "large": 10000}[size]
        return tf.function(select_boxes), (
            sample_boxes(box_count),
            sample_uniform_array(box_count, seed=2),
        )

    return build_workload


def build_combined_suppression(size: str) -> Workload:
    box_count, class_count = {"small": (100, 3), "large": (2000, 80)}[size]
    select_boxes = tf.function(
        lambda b, s: tf.image.combined_non_max_suppression(b, s, 100, 100, 0.5, 0.3)
    )
    return select_boxes, (
        sample_boxes(2, box_count, 1),
        sample_uniform_array(2, box_count, class_count, seed=2) ** 8,
    )


CASES = {
    "nearest_up": make_image_workload_builder(make_resize("nearest", 2)),
    "nearest_down": make_image_workload_builder(make_resize("nearest", 0.6)),
    "bilinear_up": make_image_workload_builder(make_resize("bilinear", 1.7)),
    "bilinear_down": make_image_workload_builder(make_resize("bilinear", 0.6)),
    "bilinear_features": make_image_workload_builder(make_resize("bilinear", 2), channel_count=128),
    "bilinear_gradient": make_image_workload_builder(
        make_gradient(make_resize("bilinear", 2)), channel_count=128
    ),
    "bicubic_up": make_image_workload_builder(make_resize("bicubic", 1.7)),
    "area_down": make_image_workload_builder(make_resize("area", 0.3)),
    "lanczos_antialiased": make_image_workload_builder(
        make_resize("lanczos3", 0.4, antialias=True)
    ),
    "crop_and_resize": make_image_workload_builder(crop_images),
    "crop_and_resize_gradient": make_image_workload_builder(
        make_gradient(crop_images), channel_count=128
    ),
    "rotate": make_image_workload_builder(rotate_images),
    "adjust_hue": make_image_workload_builder(lambda x: tf.image.adjust_hue(x, 0.2)),
    "rgb_to_hsv": make_image_workload_builder(lambda x: tf.image.rgb_to_hsv(x)),
    "suppression_top_100": make_non_max_suppression_builder(100),
    "suppression_all": make_non_max_suppression_builder(10000),
    "soft_suppression": make_non_max_suppression_builder(100, sigma=0.5),
    "combined_suppression": build_combined_suppression,
}
