import numpy as np
import tensorflow as tf

from graphlax.testing import FLOATS, NUMBERS, REALS, Case, integers, normal, op, table

BREAKPOINTS = np.float32([-100, -7, -1, -0.25, 0, 0.25, 1, 6, 7, 100])
SPECIAL_VALUES = np.float32([-np.inf, np.inf, np.nan, -0.0])
ACTIVATIONS = "Elu", "LeakyRelu", "Relu", "Relu6", "Selu", "Softplus", "Softsign"
IMAGE = 4 * normal(2, 3, 4, 5)


def apply_activations(x):
    return [getattr(tf.raw_ops, name)(features=x) for name in ACTIVATIONS]


CASES = {
    **{name: op(name, features=BREAKPOINTS, dtypes=REALS) for name in ACTIVATIONS},
    **{
        name: op(name, gradients=4 * normal(10), **{input_name: BREAKPOINTS}, dtypes=FLOATS)
        for name, input_name in {
            "EluGrad": "outputs",
            "LeakyReluGrad": "features",
            "Relu6Grad": "features",
            "ReluGrad": "features",
            "SeluGrad": "outputs",
            "SoftplusGrad": "features",
            "SoftsignGrad": "features",
        }.items()
    },
    "infinities-and-nan": Case(apply_activations, SPECIAL_VALUES, modes=["direct"]),
    "relu-gradient-at-nan": op("Relu6", features=SPECIAL_VALUES, modes=["grad"]),
    "relu-propagates-a-nan-gradient": Case(
        lambda x: tf.nn.log_softmax(tf.nn.relu(x)),
        np.float32([-1, 0, 2, np.nan]),
        modes=["grad"],
    ),
    "elu-gradient-does-not-cancel": op("Elu", features=np.float32([-20, -21]), modes=["grad"]),
    "softsign-gradient-does-not-cancel": op(
        "Softsign", features=np.float32([1e6, np.inf]), modes=["grad"]
    ),
    "relu-of-a-negative-is-positive-zero": op(
        "Relu",
        features=BREAKPOINTS,
        compare=lambda a, b: np.testing.assert_equal(a.tobytes(), b.tobytes()),
        modes=["direct"],
    ),
    "empty": Case(apply_activations, normal(0, 3), modes=["direct"]),
    "leaky-relu-alpha-above-one": op(
        "LeakyRelu", features=BREAKPOINTS, alpha=2.5, modes=["direct"]
    ),
    "gradient-shape-mismatch": op(
        "ReluGrad", gradients=normal(1), features=BREAKPOINTS, raises=True
    ),
    "bias-add": op("BiasAdd", value=IMAGE, bias=4 * normal(5), dtypes=NUMBERS),
    "bias-add-nchw": op("BiasAdd", value=IMAGE, bias=normal(3), data_format="NCHW"),
    "bias-add-v1": op("BiasAddV1", value=IMAGE, bias=normal(5), modes=["direct"]),
    "bias-add-rejects-broadcast": op(
        "BiasAdd", value=IMAGE, bias=normal(1), raises="bias must have shape"
    ),
    "bias-add-rejects-rank-1": op(
        "BiasAdd", value=BREAKPOINTS, bias=BREAKPOINTS, raises="rank >= 2"
    ),
    "bias-add-grad": op("BiasAddGrad", out_backprop=IMAGE, dtypes=NUMBERS),
    "bias-add-grad-nchw": op("BiasAddGrad", out_backprop=IMAGE, data_format="NCHW"),
    "bias-add-grad-empty": op("BiasAddGrad", out_backprop=integers(0, 1, 0, 3), modes=["direct"]),
}
test_matches_tensorflow = table(CASES)
