import functools

import numpy as np

from graphlax.testing import op, table, uniform

DIRECT = ["direct"]
IMAGES = uniform(0, 100, 2, 5, 6, 2)
TRANSFORMS = np.float32(
    [[0.9, 0.3, -1.2, -0.4, 1.1, 0.7, 0.01, 0.02], [4.1, 0, -14.3, 0.5, -3.7, 12, 0, 0]]
)
HALF_PIXEL_SHIFT = np.float32([[1, 0, -1.5, 0, 1, 0.5, 0, 0]])

make_v2_case = functools.partial(
    op, "ImageProjectiveTransformV2", images=IMAGES, transforms=TRANSFORMS, output_shape=[7, 8]
)
make_v3_case = functools.partial(
    op,
    "ImageProjectiveTransformV3",
    **make_v2_case.keywords,
    fill_value=np.float32(9),
    interpolation="BILINEAR",
)

CASES = {
    "bilinear": make_v3_case(),
    "version-2-fills-with-zero": make_v2_case(interpolation="NEAREST"),
    **{
        f"{mode}-{interpolation}".lower(): make_v3_case(
            fill_mode=mode, interpolation=interpolation, modes=DIRECT
        )
        for mode in ("REFLECT", "WRAP", "NEAREST")
        for interpolation in ("NEAREST", "BILINEAR")
    },
    "uint8-rounds-down": make_v3_case(images=np.uint8(IMAGES), modes=DIRECT),
    "float16": make_v3_case(images=np.float16(IMAGES), modes=DIRECT),
    "ties-round-away-from-zero": make_v3_case(
        transforms=HALF_PIXEL_SHIFT, interpolation="NEAREST", modes=DIRECT
    ),
    "zero-denominator-is-filled": make_v3_case(
        transforms=np.float32([[1, 0, 0, 0, 1, 0, -0.5, 0]]), fill_mode="NEAREST", modes=DIRECT
    ),
    "one-row-wraps": make_v3_case(images=IMAGES[:, :1], fill_mode="WRAP", modes=DIRECT),
    "empty-image-is-filled": make_v3_case(images=IMAGES[:, :0], modes=DIRECT),
    "transform-count-mismatch": make_v3_case(
        transforms=TRANSFORMS[[0, 1, 0]], raises="must be 1 or images"
    ),
}
test_matches_tensorflow = table(CASES)
