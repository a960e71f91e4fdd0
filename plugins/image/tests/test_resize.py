import functools

import numpy as np
import tensorflow as tf

from graphlax.testing import FLOATS, Case, assert_same, const, normal, op, table, uniform

DIRECT, PIXEL_DTYPES = ["direct"], (np.uint8, np.int64, np.float16, np.float64)
IMAGES = uniform(0, 100, 2, 6, 7, 3)
SIZES = [(3, 14), (13, 5), (1, 7)]
GRIDS = {"legacy": {}, "corners": {"align_corners": True}, "centers": {"half_pixel_centers": True}}
FILTERS = [
    "lanczos1",
    "lanczos3",
    "lanczos5",
    "gaussian",
    "box",
    "triangle",
    "keyscubic",
    "mitchellcubic",
]
SCALE_AND_TRANSLATION = {"scale": np.float32([0.6, 1.7]), "translation": np.float32([0.5, -2])}
raw = tf.raw_ops


def make_resize_with_gradient_case(method, grid):
    """Return a case that runs the op `method` and its gradient op at each of `SIZES`."""

    def resize_images_with_gradients(x):
        resized = [getattr(raw, method)(images=x, size=size, **grid) for size in SIZES]
        source = {"size": x.shape[1:3]} if "Nearest" in method else {"original_image": x}
        return resized, [getattr(raw, f"{method}Grad")(grads=y, **source, **grid) for y in resized]

    return Case(resize_images_with_gradients, IMAGES, modes=DIRECT)


def make_filter_case(name):
    def scale_and_translate_images(x):
        options = {"scale": [0.4, 2.0], "translation": [0.0, 1.5], "kernel_type": name}
        return [
            raw.ScaleAndTranslate(images=x, size=[4, 12], antialias=antialias, **options)
            for antialias in (False, True)
        ]

    return Case(scale_and_translate_images, IMAGES, modes=DIRECT)


def assert_arrays_identical(actual, expected):
    assert_same(actual, expected)
    np.testing.assert_array_equal(actual, expected)


make_resize_case = functools.partial(op, images=IMAGES, size=[4, 9])
make_gradient_case = functools.partial(op, grads=normal(2, 4, 9, 3))

CASES = {
    "nearest": make_resize_case("ResizeNearestNeighbor", dtypes=PIXEL_DTYPES),
    "nearest-integer-scale": make_resize_case("ResizeNearestNeighbor", size=[12, 21]),
    "bilinear": make_resize_case("ResizeBilinear", dtypes=PIXEL_DTYPES),
    "bicubic": make_resize_case("ResizeBicubic", dtypes=PIXEL_DTYPES),
    "area": make_resize_case("ResizeArea", dtypes=PIXEL_DTYPES),
    "bicubic-zero-weights-propagate-nan": make_resize_case(
        "ResizeBicubic", images=np.where(IMAGES > 97, np.nan, IMAGES), size=[6, 7], modes=DIRECT
    ),
    "area-corners": make_resize_case("ResizeArea", align_corners=True, modes=DIRECT),
    "nearest-grad": make_gradient_case(
        "ResizeNearestNeighborGrad", size=[6, 7], dtypes=[np.int32, np.float64]
    ),
    "nearest-grad-empty": make_gradient_case(
        "ResizeNearestNeighborGrad",
        grads=normal(1, 0, 2, 1),
        size=[2, 2],
        align_corners=True,
        modes=DIRECT,
    ),
    "bilinear-grad": op(
        "ResizeBilinearGrad",
        original_image=np.float64(IMAGES),
        grads=normal(2, 4, 9, 3),
        dtypes=FLOATS,
        tolerance=2e-5,
    ),
    "bicubic-grad": make_gradient_case("ResizeBicubicGrad", original_image=IMAGES),
    **{
        f"{method}-{name}": make_resize_with_gradient_case(f"Resize{method}", grid)
        for method in ("NearestNeighbor", "Bilinear", "Bicubic")
        for name, grid in GRIDS.items()
    },
    "bilinear-is-exact-in-constant-regions": make_resize_case(
        "ResizeBilinear",
        images=np.full((1, 5, 7, 1), 255, np.uint8),
        size=[17, 23],
        modes=DIRECT,
        compare=assert_arrays_identical,
    ),
    "area-keeps-nan-local": make_resize_case(
        "ResizeArea", images=np.where(IMAGES > 97, np.nan, IMAGES), modes=DIRECT
    ),
    "size-from-an-argument": make_resize_case(
        "ResizeBilinear", size=np.int32([3, 2]), modes=DIRECT
    ),
    "empty-batch": make_resize_case("ResizeBicubic", images=IMAGES[:0], modes=DIRECT),
    "zero-size": make_resize_case(
        "ResizeBilinear", size=np.int32([0, 2]), raises="must be positive"
    ),
    "empty-image": make_resize_case(
        "ResizeArea", images=IMAGES[:, :0], raises="non-zero height and width"
    ),
    "rejects-rank-3": make_resize_case("ResizeBilinear", images=IMAGES[0], raises="rank 4"),
    "align-corners-conflicts-with-half-pixel-centers": make_resize_case(
        "ResizeBilinear", **GRIDS["corners"], **GRIDS["centers"], raises="must be False"
    ),
    "scale-from-an-argument": make_resize_case("ScaleAndTranslate", **SCALE_AND_TRANSLATION),
    "scale-uint8": make_resize_case(
        "ScaleAndTranslate",
        images=np.uint8(IMAGES),
        **SCALE_AND_TRANSLATION,
        antialias=False,
        modes=DIRECT,
    ),
    **{f"filter-{name}": make_filter_case(name) for name in FILTERS},
    "scale-grad-from-an-argument": make_gradient_case(
        "ScaleAndTranslateGrad", original_image=IMAGES, **SCALE_AND_TRANSLATION
    ),
    "scale-grad-constant": make_gradient_case(
        "ScaleAndTranslateGrad",
        original_image=IMAGES,
        **{k: const(v) for k, v in SCALE_AND_TRANSLATION.items()},
        modes=DIRECT,
    ),
    "scale-negative": make_resize_case(
        "ScaleAndTranslate",
        scale=np.float32([1, -1]),
        translation=[0, 0],
        raises="scale must be positive",
    ),
    "unknown-filter": make_resize_case(
        "ScaleAndTranslate", **SCALE_AND_TRANSLATION, kernel_type="sinc", raises="sinc"
    ),
}
test_matches_tensorflow = table(CASES)
