import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import ALL, FLOATS, Case, normal, op, table

X = normal(2, 3, 4)
DIRECT = ["direct"]


def compute_broadcast_gradient_args():
    pairs = [([2, 1, 3], [4, 1]), ([1, 3], [1, 3]), ([], [2, 1]), ([1, 1], [1]), ([3], [1, 3])]
    return [tf.raw_ops.BroadcastGradientArgs(s0=tf.constant(a, tf.int32), s1=b) for a, b in pairs]


def apply_identity_ops(x):
    for name in ("Snapshot", "DeepCopy", "GuaranteeConst", "DebugGradientIdentity"):
        x = getattr(tf.raw_ops, name)(**{"x" if name == "DeepCopy" else "input": x})
    return x


def apply_eager_const(x):
    return tf.compat.v1.get_default_graph().create_op("_EagerConst", [x], name="y").outputs[0]


CASES = {
    "shape": op("Shape", input=X, out_type=tf.int64),
    "shape-n": op("ShapeN", input=[X, X[0, :0], np.float32(1)]),
    "size": op("Size", input=X),
    "rank": op("Rank", input=X),
    "ensure-shape": op("EnsureShape", input=X, shape=[2, None, 4]),
    "ensure-shape-mismatch": op(
        "EnsureShape", input=X, shape=[2, 4, 4], raises="must be compatible"
    ),
    "broadcast-args": op("BroadcastArgs", s0=[2, 1, 0], s1=[3, 1]),
    "broadcast-args-mismatch": op(
        "BroadcastArgs", s0=np.int32([2]), s1=np.int32([3]), raises="Incompatible shapes"
    ),
    "broadcast-gradient-args": Case(compute_broadcast_gradient_args, modes=DIRECT),
    "concat-offset": op("ConcatOffset", concat_dim=-1, shape=[[2, 3], [2, 0], [2, 4]]),
    "identities": Case(apply_identity_ops, X, modes=DIRECT),
    "eager-const": Case(apply_eager_const, X, modes=DIRECT),
    "stop-gradient": Case(lambda x: x * tf.stop_gradient(x), X),
    "prevent-gradient": op("PreventGradient", input=X, message="no"),
    "check-numerics": op("CheckNumerics", tensor=X, message="x", dtypes=FLOATS),
    "check-numerics-reports-inf-and-nan": op(
        "CheckNumerics",
        tensor=np.float32([np.nan, np.inf]),
        message="{x}",
        raises="{x} : Tensor had Inf and NaN values",
    ),
    "check-numerics-v2-reports-sign": op(
        "CheckNumericsV2", tensor=np.float32([1, -np.inf]), message="x", raises="had -Inf values"
    ),
    "fill": op("Fill", dims=[2, 3], value=np.float32(2), dtypes=ALL),
    "fill-sized-at-run-time": op("Fill", dims=np.int64([2, 0]), value=1, modes=DIRECT),
    "fill-negative-size": op("Fill", dims=np.int32([-1]), value=1, raises="negative"),
    "zeros-like": op("ZerosLike", x=X, dtypes=ALL),
    "ones-like": op("OnesLike", x=X, dtypes=ALL),
    "broadcast-to": op("BroadcastTo", input=normal(3, 1), shape=[2, 3, 4], dtypes=ALL),
    "broadcast-to-mismatch": op("BroadcastTo", input=X, shape=[3, 3, 4], raises="broadcast"),
    "tile": op("Tile", input=X, multiples=[2, 1, 3], dtypes=ALL),
    "tile-unit-and-empty-axes": Case(
        lambda x: [tf.tile(x[:1], [3, 1, 1]), tf.tile(x, [0, 2, 1]), tf.tile(x[:0], [2, 2, 2])],
        X,
        modes=DIRECT,
    ),
    "tile-wrong-rank": op("Tile", input=X, multiples=[2], raises="multiples"),
    "one-hot": op(
        "OneHot",
        on_value=np.float32(2),
        off_value=np.float32(-1),
        indices=np.int32([[0, -1], [2, 3]]),
        depth=3,
        axis=1,
        dtypes=ALL,
    ),
    "one-hot-depth-exceeds-index-dtype": Case(
        lambda i: (tf.one_hot(i, 300), tf.one_hot(i[0], 0)), np.uint8([1, 255]), modes=DIRECT
    ),
}
test_matches_tensorflow = table(CASES)


def test_check_numerics_checks_the_gradient():
    def compute_root(x):
        return tf.sqrt(tf.debugging.check_numerics(x, "radicand"))

    x = tf.constant(0.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        root = compute_root(x)
    message = "detected in gradient.*radicand"
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tape.gradient(root, x)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.grad(graphlax.convert(tf.function(compute_root)))(x.numpy()).block_until_ready()
