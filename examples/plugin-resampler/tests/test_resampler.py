from pathlib import Path

import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import FLOATS, Case, normal, op, raw_op, table, uniform, untested_ops
from graphlax_resampler import family

OP = "Addons>Resampler"
IMAGES = normal(2, 4, 5, 3)


def resample_images_with_dense_weights(data, warp):
    """Resample with standard TensorFlow ops, by weighting every pixel with a triangular kernel."""
    _, height, width, _ = data.shape

    def compute_weights(position, size):
        return tf.nn.relu(1 - tf.abs(position[..., None] - tf.cast(tf.range(size), data.dtype)))

    rows, columns = compute_weights(warp[..., 1], height), compute_weights(warp[..., 0], width)
    return tf.einsum("b...h,b...w,bhwc->b...c", rows, columns, data)


def make_resampling_loop(resample):
    def resample_images_in_loop(images, points):
        for _ in tf.range(3):
            images = tf.ensure_shape(resample(data=images, warp=points), images.shape)
        return images

    return resample_images_in_loop


def make_case(warp, **options):
    return op(
        OP,
        data=IMAGES,
        warp=warp,
        reference=resample_images_with_dense_weights,
        families=[family],
        **options,
    )


test_resampler = table(
    {
        "inside": make_case(uniform(0, 3, 2, 6, 2), dtypes=FLOATS),
        "zero-outside": make_case(uniform(-3, 7, 2, 5, 4, 2)),
        "in-a-loop": Case(
            make_resampling_loop(raw_op(OP, [family])),
            IMAGES,
            uniform(0, 3, 2, 4, 5, 2),
            reference=make_resampling_loop(resample_images_with_dense_weights),
            families=[family],
        ),
    }
)


def test_mismatched_data_and_warp_shapes_raise():
    function = graphlax.convert(
        lambda data, warp: raw_op(OP, [family])(data=data, warp=warp), families=[family]
    )
    with pytest.raises(graphlax.InvalidArgumentError, match=r"warp \[batch"):
        function(IMAGES, normal(3, 2))


def test_every_op_is_compared_with_tensorflow():
    assert untested_ops(family, Path(__file__).parent) == []
