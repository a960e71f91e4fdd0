import jax
import numpy as np
import tensorflow as tf

import graphlax
from graphlax.testing import ALL, NUMBERS, REALS, Case, assert_same, integers, normal, op, table

X = normal(3, 4, 5)
INDICES = np.int32([[2, 1], [0, 3], [2, 1]])
OUT_OF_RANGE_INDICES = np.int64([[2, 1], [-1, 0], [1, 4]])
DIRECT = ["direct"]


def gather_slices_on_varied_axes(x, i):
    return [
        tf.gather(x, i, axis=-1, batch_dims=1),
        tf.gather(x, i, axis=1, batch_dims=-1),
        tf.gather(x, i, axis=2, batch_dims=2),
        tf.gather(x[:1], i[:1, 0], axis=2, batch_dims=1),
        tf.gather(x, i[:0]),
        tf.gather(x[:0], i + 9, axis=1),
    ]


def gather_nd_with_varied_shapes(x, i):
    index_tensors = [i[0], i[:1], i[:, :1], i[:, :0], i[:0], i[None]]
    return [tf.raw_ops.GatherNd(params=x, indices=indices) for indices in index_tensors]


def scatter_single_row(x, i, row):
    names = ["update", "add", "sub", "min", "max"]
    return [getattr(tf, f"tensor_scatter_nd_{name}")(x, i, row) for name in names]


def make_scatter_case(name, **options):
    return op(name, **{"tensor": X, "indices": INDICES, "updates": normal(3, 5), **options})


CASES = {
    "gather": op("GatherV2", params=X, indices=INDICES, axis=1, dtypes=ALL),
    "gather-v1": op("Gather", params=X, indices=np.int64([2, 0]), validate_indices=False),
    "gather-scalar-index": op("GatherV2", params=X, indices=np.int16(4), axis=-1),
    "gather-batch-dims": op("GatherV2", params=X, indices=INDICES, axis=2, batch_dims=1),
    "gather-varied-axes": Case(gather_slices_on_varied_axes, X, integers(0, 4, 3, 4), modes=DIRECT),
    "gather-negative": op(
        "GatherV2",
        params=X,
        indices=OUT_OF_RANGE_INDICES,
        axis=2,
        raises=r"\[1,0\] = -1 is not in \[0, 5\)",
    ),
    "gather-from-empty": op("Gather", params=X[:0], indices=np.int32(0), raises="not in"),
    "gather-nd": op("GatherNd", params=X, indices=INDICES, dtypes=ALL),
    "gather-nd-varied-index-shapes": Case(gather_nd_with_varied_shapes, X, INDICES, modes=DIRECT),
    "gather-nd-out-of-range": op(
        "GatherNd",
        params=X,
        indices=OUT_OF_RANGE_INDICES,
        raises=r"\[1\] = \[-1, 0\] does not index",
    ),
    "gather-nd-ignores-out-of-range": op(
        "GatherNd",
        params=X,
        indices=OUT_OF_RANGE_INDICES,
        bad_indices_policy="IGNORE",
        modes=DIRECT,
    ),
    "scatter-nd-adds-duplicates": op(
        "ScatterNd", updates=normal(3, 5), indices=INDICES, shape=X.shape, dtypes=ALL
    ),
    "scatter-nd-empty": op(
        "ScatterNd", updates=normal(0), indices=INDICES[:0], shape=[2, 0], modes=DIRECT
    ),
    "scatter-nd-non-aliasing": op(
        "ScatterNdNonAliasingAdd", input=X, indices=INDICES, updates=normal(3, 5), modes=DIRECT
    ),
    "update": make_scatter_case(
        "TensorScatterUpdate", indices=INDICES[:2], updates=normal(2, 5), dtypes=ALL
    ),
    "update-last-wins-and-all-get-a-gradient": make_scatter_case(
        "TensorScatterUpdate", modes=["direct", "grad"]
    ),
    "max-skips-nan-updates": make_scatter_case(
        "TensorScatterMax", updates=np.full((3, 5), np.nan, np.float32), modes=DIRECT
    ),
    "add": make_scatter_case("TensorScatterAdd", dtypes=ALL),
    "sub": make_scatter_case("TensorScatterSub", dtypes=NUMBERS),
    "min": make_scatter_case("TensorScatterMin", dtypes=REALS),
    "max": make_scatter_case("TensorScatterMax", dtypes=REALS),
    "single-updates": Case(scatter_single_row, X, INDICES[:1], normal(1, 5)),
    "scatter-out-of-range": make_scatter_case(
        "TensorScatterAdd", indices=OUT_OF_RANGE_INDICES, raises="does not index"
    ),
    "scatter-ignores-out-of-range": make_scatter_case(
        "TensorScatterUpdate",
        indices=OUT_OF_RANGE_INDICES,
        bad_indices_policy="IGNORE",
        modes=DIRECT,
    ),
    "scatter-wrong-shape": make_scatter_case(
        "TensorScatterAdd", updates=normal(3, 4), raises="updates"
    ),
}
test_matches_tensorflow = table(CASES)


def test_gpu_scatter_keeps_last_duplicate_update():
    args = normal(4), integers(0, 4, 50, 1), normal(50)
    update = graphlax.convert(tf.function(tf.tensor_scatter_nd_update))
    assert_same(update.with_options(backend="gpu")(*args), tf.tensor_scatter_nd_update(*args))


def test_int64_indices_support_grad_and_vmap_with_x64_disabled():
    def compute_loss(x, i):
        i = tf.cast(i, tf.int64)
        y = tf.tensor_scatter_nd_add(x, i, tf.gather_nd(x, i) ** 2)
        rows = tf.RaggedTensor.from_row_starts(x[0], tf.sort(i[:, 0])).to_tensor(shape=[3, 2, 5])
        parts = tf.gather(y, i), tf.gather(y, i[0, 0]), y[i[0, 0]], rows
        return tf.add_n([tf.reduce_sum(part**2) for part in parts])

    x, indices = tf.constant(X), INDICES % 3
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = compute_loss(x, indices)
    compute_gradient = jax.grad(graphlax.convert(tf.function(compute_loss)))
    assert_same(jax.vmap(compute_gradient, (None, 0))(X, indices[None])[0], tape.gradient(loss, x))
