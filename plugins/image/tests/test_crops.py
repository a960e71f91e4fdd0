import functools

import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import Case, integers, normal, op, table, uniform

DIRECT = ["direct"]
IMAGES = uniform(0, 100, 2, 8, 11, 3)
# Inside, flipped, partly outside, and a point.
BOXES = np.float32([[0.1, 0.2, 0.8, 0.7], [0.9, 1, 0.3, 0], [-0.3, 0.4, 0.6, 1.3], [0.3] * 4])
REGIONS = {"boxes": BOXES, "box_ind": np.int32([0, 1, 1, 0])}
GRADS = normal(4, 3, 5, 3)

make_crop_case = functools.partial(op, "CropAndResize", image=IMAGES, **REGIONS, crop_size=[3, 5])
make_grad_image_case = functools.partial(
    op, "CropAndResizeGradImage", grads=GRADS, **REGIONS, image_size=list(IMAGES.shape)
)


def make_glimpse_case(name):
    def extract_glimpses(x, normalized_offsets, pixel_offsets):
        return [
            getattr(tf.raw_ops, name)(
                input=x,
                size=[4, 5],
                offsets=normalized_offsets if normalized else pixel_offsets,
                centered=centered,
                normalized=normalized,
                uniform_noise=False,
                noise="zero",
            )
            for centered in (False, True)
            for normalized in (False, True)
        ]

    return Case(
        extract_glimpses,
        IMAGES,
        np.float32([[0.3, -0.4], [0.9, 0.1]]),
        np.float32([[1, -3], [5, 2.5]]),
    )


CASES = {
    "bilinear": make_crop_case(extrapolation_value=-7.0),
    "nearest": make_crop_case(method="nearest"),
    "uint8": make_crop_case(image=np.uint8(IMAGES), method="nearest", modes=["direct", "grad"]),
    "float16": make_crop_case(image=np.float16(IMAGES), modes=DIRECT),
    "single-pixel-samples-center": make_crop_case(crop_size=[1, 1], modes=DIRECT),
    "edge-coordinate-rounding": make_crop_case(
        boxes=np.pad(uniform(0, 0.9, 300, 2), [(0, 0), (0, 2)], constant_values=1),
        box_ind=integers(0, 2, 300),
        crop_size=[7, 14],
        modes=DIRECT,
    ),
    "no-boxes": make_crop_case(boxes=normal(0, 4), box_ind=np.int32([]), modes=DIRECT),
    "box-index-out-of-range": make_crop_case(box_ind=np.int32([0, 1, 2, 0]), raises="outside"),
    "infinite-box": make_crop_case(boxes=BOXES + np.inf, raises="must be finite"),
    "too-few-indices": make_crop_case(box_ind=np.int32([0]), raises="box_ind"),
    "grad-image": make_grad_image_case(T=tf.float32),
    "grad-image-nearest": make_grad_image_case(T=tf.float16, method="nearest", modes=DIRECT),
    "grad-boxes": op("CropAndResizeGradBoxes", grads=GRADS, image=IMAGES, **REGIONS),
    "grad-boxes-one-row": op(
        "CropAndResizeGradBoxes", grads=GRADS[:, :1], image=IMAGES, **REGIONS, modes=DIRECT
    ),
    "glimpse": make_glimpse_case("ExtractGlimpse"),
    **{
        f"glimpse-{name}": op(
            "ExtractGlimpse", input=x, size=[2, 2], offsets=normal(2, 2), modes=DIRECT
        )
        for name, x in {"no-rows": IMAGES[:, :0], "no-channels": IMAGES[..., :0]}.items()
    },
    "glimpse-v2": make_glimpse_case("ExtractGlimpseV2"),
}
test_matches_tensorflow = table(CASES)


@pytest.mark.parametrize("noise", ["uniform", "gaussian"])
def test_glimpse_noise_distribution_matches_tensorflow(noise):
    @tf.function
    def extract_out_of_bounds_glimpse(x):
        return tf.raw_ops.ExtractGlimpseV2(
            input=x, size=[60, 60], offsets=[[50.0, 50]] * 2, uniform_noise=False, noise=noise
        )

    quantiles = [0, 0.1, 0.3, 0.5, 0.7, 0.9, 1]
    actual, expected = (
        np.quantile(f(IMAGES), quantiles)
        for f in (graphlax.convert(extract_out_of_bounds_glimpse), extract_out_of_bounds_glimpse)
    )
    np.testing.assert_allclose(actual, expected, atol=3)
