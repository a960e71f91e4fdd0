import functools

import numpy as np

from graphlax.testing import normal, op, table, uniform

DIRECT = ["direct"]


def make_boxes(*shape):
    corners = uniform(-0.1, 0.8, *shape, 2)
    return np.concatenate([corners, corners + uniform(0.1, 0.4, *shape, 2)], -1)


def make_detections(count):
    return {"boxes": make_boxes(count), "scores": uniform(0, 1, count)}


def make_nms_case(version, **arguments):
    defaults = {**make_detections(40), "max_output_size": 30, "iou_threshold": 0.3, "modes": DIRECT}
    if version >= 3:
        defaults["score_threshold"] = 0.2
    if version == 5:
        defaults["soft_nms_sigma"] = 0.0
    if arguments.get("pad_to_max_output_size"):
        del defaults["modes"]
    return op(f"NonMaxSuppressionV{version}".removesuffix("V1"), **defaults | arguments)


make_combined_nms_case = functools.partial(
    op,
    "CombinedNonMaxSuppression",
    boxes=make_boxes(2, 20, 1),
    scores=uniform(0, 1, 2, 20, 3),
    max_output_size_per_class=4,
    max_total_size=15,
    iou_threshold=0.3,
    score_threshold=0.6,
)

CASES = {
    "v1": make_nms_case(1),
    "v2-limit-from-an-argument": make_nms_case(
        2, max_output_size=np.int32(5), iou_threshold=np.float32(0.1)
    ),
    "v3": make_nms_case(3),
    "v4": make_nms_case(4),
    "v4-padded": make_nms_case(4, pad_to_max_output_size=True, max_output_size=50),
    "v5-hard": make_nms_case(5),
    "v5-soft-padded": make_nms_case(5, soft_nms_sigma=np.float32(0.1), pad_to_max_output_size=True),
    "v5-hard-by-an-argument": make_nms_case(5, soft_nms_sigma=np.float32(0)),
    "float16": make_nms_case(
        5, boxes=np.float16(make_boxes(40)), scores=np.float16(uniform(0, 1, 40))
    ),
    "float16-rounds-thresholds-and-overlaps": make_nms_case(
        3,
        boxes=np.float16([[0, 0, 1, 10], [0, 0, 1, 3], [5, 5, 6, 6]]),
        scores=np.float16([2, 1, 0.3]),
        iou_threshold=0.29995,
        score_threshold=0.3,
    ),
    "soft-negative-scores": make_nms_case(
        5, scores=normal(40), score_threshold=-9, soft_nms_sigma=0.5
    ),
    "nan-corners": make_nms_case(
        5, boxes=np.where(np.eye(40, 4), np.nan, make_boxes(40)), score_threshold=-1
    ),
    "many-boxes-multiple-pools": make_nms_case(
        3, **make_detections(3000), max_output_size=3000, iou_threshold=0.5
    ),
    "many-boxes-stop-at-limit": make_nms_case(
        4, **make_detections(3000), pad_to_max_output_size=True, max_output_size=80
    ),
    "many-boxes-ties-by-index": make_nms_case(
        2, boxes=make_boxes(900), scores=uniform(0, 3, 900).round(), max_output_size=900
    ),
    "many-boxes-soft": make_nms_case(
        5, **make_detections(1500), soft_nms_sigma=0.3, max_output_size=200
    ),
    "flipped-corners": make_nms_case(3, boxes=make_boxes(40)[:, [2, 1, 0, 3]]),
    "equal-to-a-threshold": make_nms_case(
        3,
        boxes=np.float32([[0, 0, 1, 2], [0, 0, 1, 1], [5, 5, 6, 6]]),
        scores=np.float32([3, 2, 1]),
        iou_threshold=0.5,
        score_threshold=1,
    ),
    "zero-area-never-overlaps": make_nms_case(
        2, boxes=np.zeros((3, 4), np.float32), scores=normal(3)
    ),
    "nan-and-minus-infinity-are-dropped": make_nms_case(
        2, boxes=make_boxes(3), scores=np.float32([np.nan, -np.inf, -3])
    ),
    "no-boxes": make_nms_case(3, **make_detections(0)),
    "limit-of-zero": make_nms_case(3, max_output_size=0),
    "negative-limit": make_nms_case(3, max_output_size=np.int32(-1), raises="non-negative"),
    "threshold-above-one": make_nms_case(3, iou_threshold=np.float32(1.5), raises="must be in"),
    "negative-sigma": make_nms_case(5, soft_nms_sigma=np.float32(-1), raises=">= 0"),
    "too-few-scores": make_nms_case(3, scores=normal(3), raises="scores must have shape"),
    "overlaps-need-not-be-symmetric": op(
        "NonMaxSuppressionWithOverlaps",
        overlaps=uniform(0, 1, 20, 20),
        scores=normal(20),
        max_output_size=20,
        overlap_threshold=0.8,
        score_threshold=-1,
        modes=DIRECT,
    ),
    "combined": make_combined_nms_case(),
    "combined-boxes-by-class": make_combined_nms_case(
        boxes=make_boxes(2, 20, 3), clip_boxes=False, pad_per_class=True, modes=DIRECT
    ),
    "combined-keeps-highest-scores": make_combined_nms_case(max_total_size=3, modes=DIRECT),
    "combined-no-boxes": make_combined_nms_case(
        boxes=make_boxes(2, 0, 1), scores=normal(2, 0, 3), modes=DIRECT
    ),
    "combined-class-count-mismatch": make_combined_nms_case(
        boxes=make_boxes(2, 20, 2), raises="must be 1 or scores"
    ),
    "combined-zero-max-total-size": make_combined_nms_case(
        max_total_size=np.int32(0), raises="max_total_size"
    ),
}
test_matches_tensorflow = table(CASES)
