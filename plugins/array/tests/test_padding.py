import numpy as np
import tensorflow as tf

from graphlax.testing import ALL, NUMBERS, REALS, Case, normal, op, table

X = normal(3, 4)
IMAGES = normal(2, 4, 6, 4)
DIRECT = ["direct"]


def make_patches_case(ksizes, strides, rates, padding, **options):
    ksizes, strides, rates = ([1, *values, 1] for values in (ksizes, strides, rates))
    attributes = {"ksizes": ksizes, "strides": strides, "rates": rates, "padding": padding}
    return op("ExtractImagePatches", images=IMAGES, **attributes, **options)


def pad_diagonal_to_column(x, offsets):
    diagonal = offsets[1:] + tf.linalg.diag_part(x[1:])
    padding = tf.shape(x)[0] - tf.minimum(tf.shape(x)[0] - 1, tf.shape(x)[1])
    return diagonal, tf.pad(offsets[1:], [[0, padding]]) + x[:, 0]


CASES = {
    "pad": op("Pad", input=X, paddings=[[1, 0], [2, 3]], dtypes=ALL),
    "pad-with-a-value": op(
        "PadV2", input=X[:0], paddings=[[1, 1], [0, 1]], constant_values=X[0, 0]
    ),
    "pad-at-run-time": op("Pad", input=X, paddings=np.int64([[1, 2], [0, 0]]), modes=DIRECT),
    "pad-negative": op("Pad", input=X, paddings=np.int32([[-1, 2], [0, 0]]), raises="negative"),
    "reflect": op("MirrorPad", input=X, paddings=[[2, 0], [1, 3]], mode="REFLECT", dtypes=ALL),
    "symmetric": op("MirrorPad", input=X, paddings=[[3, 3], [0, 0]], mode="SYMMETRIC"),
    "reflect-padding-too-large": op(
        "MirrorPad", input=X, paddings=[[3, 0], [0, 0]], mode="REFLECT", raises="less than"
    ),
    "mirror-gradient": op(
        "MirrorPadGrad",
        input=normal(6, 7),
        paddings=[[2, 1], [1, 2]],
        mode="REFLECT",
        dtypes=NUMBERS,
    ),
    "space-to-batch": op(
        "SpaceToBatchND", input=IMAGES, block_shape=[2, 3], paddings=[[1, 1], [0, 3]], dtypes=REALS
    ),
    "space-to-batch-v1": op(
        "SpaceToBatch", input=IMAGES, block_size=2, paddings=[[0, 2], [1, 1]], modes=DIRECT
    ),
    "space-to-batch-uneven": op(
        "SpaceToBatchND", input=IMAGES, block_shape=[3], paddings=[[0, 0]], raises="divisible"
    ),
    "batch-to-space": op(
        "BatchToSpaceND", input=normal(12, 2, 3, 2), block_shape=[3, 2], crops=[[1, 2], [0, 1]]
    ),
    "batch-to-space-v1": op(
        "BatchToSpace", input=normal(4, 2, 2, 1), block_size=2, crops=[[0, 1], [1, 0]], modes=DIRECT
    ),
    "space-to-depth": op("SpaceToDepth", input=IMAGES, block_size=2, dtypes=ALL),
    "depth-to-space": op("DepthToSpace", input=normal(2, 2, 3, 8), block_size=2, dtypes=ALL),
    "depth-to-space-uneven": op("DepthToSpace", input=IMAGES, block_size=3, raises="divisible"),
    "patches": make_patches_case([2, 3], [1, 2], [2, 1], "SAME", dtypes=NUMBERS),
    "patches-without-overlap": make_patches_case([2, 4], [2, 4], [1, 1], "VALID", modes=DIRECT),
    "patch-exceeds-image": make_patches_case([5, 1], [1, 1], [1, 1], "VALID", modes=DIRECT),
    "patch-exceeds-image-by-over-a-stride": make_patches_case(
        [7, 1], [2, 1], [1, 1], "VALID", modes=DIRECT
    ),
    "volume-patches": op(
        "ExtractVolumePatches",
        input=normal(1, 3, 4, 5, 2),
        ksizes=[1, 2, 2, 3, 1],
        strides=[1, 1, 2, 2, 1],
        padding="SAME",
    ),
    "padded-size-equals-another-by-a-guard": Case(pad_diagonal_to_column, normal(3, 5), normal(3)),
}
test_matches_tensorflow = table(CASES)
