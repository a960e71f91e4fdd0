import numpy as np

from graphlax.testing import op, table, uniform

DIRECT = ["direct"]
# Some are inverted, and some lie partly outside.
BOXES = np.concatenate([uniform(-0.3, 0.6, 2, 13, 2), uniform(0.3, 1.3, 2, 13, 2)[::-1]], -1)


def make_draw_case(name, depth, **arguments):
    return op(name, **{"images": uniform(0, 1, 2, 21, 30, depth), "boxes": BOXES} | arguments)


CASES = {
    "default-colors": make_draw_case("DrawBoundingBoxes", 4),
    "grayscale": make_draw_case("DrawBoundingBoxes", 1, modes=DIRECT),
    "no-boxes": make_draw_case("DrawBoundingBoxes", 3, boxes=BOXES[:, :0], modes=DIRECT),
    "custom-colors-repeat": make_draw_case(
        "DrawBoundingBoxesV2", 3, colors=uniform(0, 1, 3, 4), modes=DIRECT
    ),
    "too-few-color-channels": make_draw_case(
        "DrawBoundingBoxesV2", 3, colors=uniform(0, 1, 3, 2), raises="channels"
    ),
    "two-channels": make_draw_case("DrawBoundingBoxes", 2, raises="depth"),
}
test_matches_tensorflow = table(CASES)
