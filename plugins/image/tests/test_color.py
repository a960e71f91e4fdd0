import numpy as np
import tensorflow as tf

from graphlax.testing import FLOATS, Case, normal, op, table, uniform

DIRECT = ["direct"]
IMAGES = uniform(0.1, 1, 2, 4, 5, 3)
TIES = np.float32(
    [
        [
            [0.5, 0.5, 0.5],
            [0.7, 0.7, 0.2],
            [0.2, 0.7, 0.7],
            [0.7, 0.2, 0.7],
            [0.7, 0.2, 0.2],
            [0, 0, 0],
        ]
    ]
)
OUT_OF_RANGE = np.concatenate([TIES, 3 * normal(1, 20, 3)], 1)


def adjust_contrast_v1(x):
    """Run the deprecated AdjustContrast in a graph, and its replacement in eager mode."""
    if tf.executing_eagerly():
        return tf.clip_by_value(tf.image.adjust_contrast(tf.cast(x, tf.float32), 2.0), 10, 90)
    tf.import_graph_def(tf.compat.v1.GraphDef(versions={"producer": 1}))
    return tf.raw_ops.AdjustContrast(images=x, contrast_factor=2, min_value=10, max_value=90)


CASES = {
    "to-hsv": op("RGBToHSV", images=IMAGES, dtypes=FLOATS),
    "to-hsv-ties": op("RGBToHSV", images=TIES, modes=["direct", "grad"]),
    "to-hsv-out-of-range": op("RGBToHSV", images=OUT_OF_RANGE, modes=["direct", "grad"]),
    "to-hsv-four-channels": op("RGBToHSV", images=normal(2, 4), raises="3 channels"),
    "to-rgb": op("HSVToRGB", images=IMAGES, dtypes=FLOATS),
    "to-rgb-out-of-range": op("HSVToRGB", images=OUT_OF_RANGE, modes=DIRECT),
    "hue": op("AdjustHue", images=IMAGES, delta=np.float32(0.3)),
    "hue-wraps": op("AdjustHue", images=OUT_OF_RANGE, delta=-1.7, modes=DIRECT),
    "hue-rejects-rank-2": op("AdjustHue", images=normal(2, 3), delta=0.1, raises="rank >= 3"),
    "saturation": op("AdjustSaturation", images=IMAGES, scale=np.float32(1.6)),
    "saturation-out-of-range": op("AdjustSaturation", images=OUT_OF_RANGE, scale=0.7, modes=DIRECT),
    "contrast": op("AdjustContrastv2", images=IMAGES, contrast_factor=np.float32(1.5)),
    "contrast-one-image": op(
        "AdjustContrastv2", images=normal(3, 4, 1), contrast_factor=0.2, modes=DIRECT
    ),
    "contrast-clipped": Case(adjust_contrast_v1, np.uint8(100 * IMAGES), modes=DIRECT),
}
CASES["contrast-clipped"].op = "AdjustContrast"
test_matches_tensorflow = table(CASES)
