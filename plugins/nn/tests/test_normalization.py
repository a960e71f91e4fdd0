import numpy as np
import tensorflow as tf

from graphlax.testing import FLOATS, Case, normal, op, table, uniform

X, G = 2 + normal(2, 3, 4, 3), normal(2, 3, 4, 3, seed=1)
SCALE, OFFSET, MEAN = (normal(3, seed=seed) for seed in range(3))
VARIANCE = uniform(0.5, 2, 3)
DIRECT = {"modes": ["direct"]}


def make_batch_norm_case(version="V3", x=X, **options):
    defaults = {"scale": SCALE, "offset": OFFSET, "mean": MEAN, "variance": VARIANCE}
    return op(f"FusedBatchNorm{version}", x=x, **defaults | options)


def make_batch_norm_grad_case(version="V3", x=X, **options):
    saved = {"reserve_space_1": MEAN, "reserve_space_2": VARIANCE}
    saved |= {"reserve_space_3": normal()} if version == "V3" else {}
    g = normal(*x.shape, seed=1).astype(x.dtype)
    modes = {"modes": ["direct", "vmap", "export"]}
    return op(
        f"FusedBatchNormGrad{version}", y_backprop=g, x=x, scale=SCALE, **saved | modes | options
    )


def apply_lrn_with_gradient(x, g, **attrs):
    y = tf.raw_ops.LRN(input=x, **attrs)
    return y, tf.raw_ops.LRNGrad(input_grads=g, input_image=x, output_image=y, **attrs)


def run_batch_norm_without_reserve(x, is_training):
    """Drop the reserve space, which TensorFlow leaves uninitialized in inference or if empty."""
    return tf.raw_ops.FusedBatchNormV3(
        x=x,
        scale=SCALE,
        offset=OFFSET,
        mean=MEAN,
        variance=VARIANCE,
        epsilon=0.01,
        is_training=is_training,
    )[:3]


CASES = {
    "training": make_batch_norm_case(epsilon=0.01),
    "training-moving-average": make_batch_norm_case(exponential_avg_factor=0.25, **DIRECT),
    "training-without-statistics": make_batch_norm_case(
        "", mean=normal(0), variance=normal(0), **DIRECT
    ),
    "training-one-pixel": make_batch_norm_case(x=X[:1, :1, :1], **DIRECT),
    "training-empty": Case(lambda x: run_batch_norm_without_reserve(x, True), X[:0], **DIRECT),
    "inference-empty": Case(lambda x: run_batch_norm_without_reserve(x, False), X[:0], **DIRECT),
    "inference": Case(lambda x: run_batch_norm_without_reserve(x, False), X),
    "float16": make_batch_norm_case("V2", X.astype(np.float16), **DIRECT),
    "nchw": make_batch_norm_case(data_format="NCHW", **DIRECT),
    "ndhwc": make_batch_norm_case(x=X[None], data_format="NDHWC", **DIRECT),
    "scale-shape-mismatch": make_batch_norm_case(scale=normal(1), raises="scale"),
    "inference-without-statistics": make_batch_norm_case(
        mean=normal(0), is_training=False, raises="mean"
    ),
    "gradient-training": make_batch_norm_grad_case(epsilon=0.01),
    "gradient-empty": make_batch_norm_grad_case(
        x=X[:0], reserve_space_2=VARIANCE * np.nan, **DIRECT
    ),
    "gradient-inference": make_batch_norm_grad_case("", is_training=False),
    "gradient-float16-nchw": make_batch_norm_grad_case(
        "V2", X.astype(np.float16), data_format="NCHW", **DIRECT
    ),
    "lrn": op("LRN", input=normal(2, 2, 3, 7), depth_radius=2, beta=0.75, dtypes=FLOATS),
    "lrn-nan-propagates-to-every-channel": op(
        "LRN", input=np.float32([[[[np.nan, 1, 2, 3], [1, 2, 3, 4]]]]), depth_radius=1, **DIRECT
    ),
    "lrn-gradient": Case(
        lambda x, g: apply_lrn_with_gradient(x, g, depth_radius=1, bias=2.0, alpha=0.3, beta=1.0),
        X,
        G,
        modes=["direct", "vmap", "export"],
    ),
    "lrn-radius-exceeds-depth": Case(apply_lrn_with_gradient, X, G, **DIRECT),
}
test_matches_tensorflow = table(CASES)
