import numpy as np
import tensorflow as tf

from graphlax.testing import ALL, Case, normal, op, table

INDICES = np.int64([[0, 1], [0, 3], [2, 0], [3, 2]])
SHUFFLED_INDICES = INDICES[[2, 1, 3, 0]]
VALUES = normal(4)
SHAPE = np.int64([5, 4])
SPLITS = np.int64([0, 2, 2, 5, 6])
DEFAULT_VALUE = np.float32(9)
DIRECT = ["direct"]


def make_to_dense_case(indices, **options):
    defaults = {"sparse_values": VALUES, "default_value": DEFAULT_VALUE, "output_shape": [5, 4]}
    return op("SparseToDense", **{**defaults, "sparse_indices": indices, **options})


def compute_slice_and_gradient(values, indices):
    part = tf.sparse.slice(tf.SparseTensor(indices, values, SHAPE), [0, 1], [4, 9])
    return part.indices, part.values, part.dense_shape, tf.gradients(part.values**2, values)


def make_nested_ragged_tensor(values, splits):
    inner = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    return tf.RaggedTensor.from_row_splits(inner, [0, 3, 3, 4], validate=False)


def gather_ragged_rows(values, splits, indices):
    ragged = tf.gather(make_nested_ragged_tensor(values, splits), indices)
    return ragged.flat_values, ragged.nested_row_splits


def convert_ragged_to_sparse(values, splits):
    sparse = make_nested_ragged_tensor(values, splits).to_sparse()
    return sparse.indices, sparse.values, sparse.dense_shape


def densify_row_ids(values, rows):
    return tf.RaggedTensor.from_value_rowids(values, rows, 5, validate=False).to_tensor()


def densify_mixed_partitions(values):
    ragged = tf.RaggedTensor.from_row_splits(values, SPLITS)
    ragged = tf.RaggedTensor.from_value_rowids(ragged, [0, 0, 2, 2], 4)
    return ragged.to_tensor(), tf.RaggedTensor.from_row_splits(ragged, [0, 1, 4]).to_tensor()


def compute_hashed_cross(columns, bucket_count):
    crossed = tf.sparse.cross_hashed(columns, bucket_count)
    return crossed.indices, crossed.values, crossed.dense_shape


def compute_edit_distances(hypothesis, truth):
    """Return the normalised and raw edit distances, treating zeros as absent entries."""
    a, b = (tf.SparseTensor(tf.where(x), x[x != 0], x.shape) for x in (hypothesis, truth))
    return tf.edit_distance(a, b), tf.edit_distance(a, b, normalize=False)


CASES = {
    "to-dense": make_to_dense_case(INDICES, dtypes=ALL),
    "to-dense-vector": make_to_dense_case(
        np.int32([1, 3]), output_shape=[5], sparse_values=DEFAULT_VALUE * 2, modes=DIRECT
    ),
    "to-dense-unvalidated": make_to_dense_case(
        INDICES[[2, 1, 2, 0]], validate_indices=False, modes=DIRECT
    ),
    "to-dense-out-of-order": make_to_dense_case(SHUFFLED_INDICES, raises="out of order"),
    "to-dense-repeated": make_to_dense_case(INDICES[[0, 0, 1, 2]], raises="repeated"),
    "to-dense-out-of-range": make_to_dense_case(INDICES + 1, raises="does not index"),
    "reorder": op(
        "SparseReorder", input_values=VALUES, input_indices=SHUFFLED_INDICES, input_shape=SHAPE
    ),
    "reshape": op(
        "SparseReshape", input_indices=INDICES, input_shape=SHAPE, new_shape=np.int64([2, -1, 5])
    ),
    "reshape-mismatch": op(
        "SparseReshape", input_indices=INDICES, input_shape=SHAPE, new_shape=[3, -1], raises="shape"
    ),
    "concat": op(
        "SparseConcat",
        indices=[INDICES, INDICES[:2]],
        values=[VALUES, VALUES[2:]],
        shapes=[SHAPE, np.int64([5, 6])],
        concat_dim=-1,
    ),
    "slice": Case(compute_slice_and_gradient, VALUES, INDICES, modes=DIRECT),
    "split": op(
        "SparseSplit",
        split_dim=0,
        indices=INDICES,
        values=VALUES,
        shape=SHAPE,
        num_split=2,
        modes=DIRECT,
    ),
    "fill-empty-rows": op(
        "SparseFillEmptyRows",
        indices=SHUFFLED_INDICES,
        values=VALUES,
        dense_shape=SHAPE,
        default_value=DEFAULT_VALUE,
        modes=DIRECT,
    ),
    "fill-empty-rows-gradient": op(
        "SparseFillEmptyRowsGrad", reverse_index_map=np.int64([3, 0]), grad_values=VALUES
    ),
    "edit-distance": Case(
        compute_edit_distances,
        np.int32(
            [[1, 2, 3, 4, 1], [0, 0, 0, 0, 0], [2, 0, 1, 0, 0], [0, 0, 0, 0, 0], [3, 1, 0, 0, 0]]
        ),
        np.int32([[2, 3, 1], [1, 1, 0], [3, 2, 1], [0, 0, 0]]),
        modes=DIRECT,
    ),
    "ragged-range": op(
        "RaggedRange",
        starts=np.int32([0, 5, 8, 3]),
        limits=np.int32([5, 5, 1, 9]),
        deltas=np.int32([2, 1, -3, -1]),
        dtypes=["float32"],
        modes=DIRECT,
    ),
    "ragged-range-zero-step": op(
        "RaggedRange", starts=0, limits=np.int32([2]), deltas=np.int32(0), raises="delta"
    ),
    "ragged-gather": Case(
        gather_ragged_rows, normal(6, 2), SPLITS, np.int32([[2, 0], [1, 0]]), modes=DIRECT
    ),
    "ragged-gather-out-of-range": op(
        "RaggedGather",
        params_nested_splits=[SPLITS],
        params_dense_values=normal(6),
        indices=np.int32([4]),
        OUTPUT_RAGGED_RANK=1,
        raises="not in",
    ),
    "ragged-to-sparse": Case(convert_ragged_to_sparse, normal(6, 2), SPLITS),
    "ragged-to-dense": Case(
        lambda *args: make_nested_ragged_tensor(*args).to_tensor(), normal(6), SPLITS, modes=DIRECT
    ),
    "ragged-to-dense-of-a-given-shape": Case(
        lambda *args: make_nested_ragged_tensor(*args).to_tensor([8.0, 9.0], shape=[4, 2, 3, 2]),
        normal(6, 2),
        SPLITS,
    ),
    "ragged-to-dense-from-row-ids": Case(
        densify_row_ids, normal(6), np.int64([0, 0, 2, 2, 2, 3]), modes=DIRECT
    ),
    "ragged-to-dense-from-row-ids-and-splits": Case(
        densify_mixed_partitions, normal(6), modes=DIRECT
    ),
    "ragged-fill-empty-rows": op(
        "RaggedFillEmptyRows",
        value_rowids=INDICES[:, 0],
        values=VALUES,
        nrows=np.int64(5),
        default_value=DEFAULT_VALUE,
        modes=DIRECT,
    ),
    "ragged-fill-empty-rows-gradient": op(
        "RaggedFillEmptyRowsGrad", reverse_index_map=[3, 0], grad_values=VALUES, modes=DIRECT
    ),
    "hashed-cross-of-dense-columns": Case(
        lambda a, b: compute_hashed_cross([a, b], 7), INDICES - 1, INDICES[:, :1]
    ),
    "hashed-cross-with-empty-rows": Case(
        lambda a, b: compute_hashed_cross([a, tf.sparse.from_dense(b)], 0),
        INDICES,
        SHUFFLED_INDICES * [1, -9] % 3,
        modes=DIRECT,
    ),
    "repeat": Case(tf.repeat, normal(3), np.int32([2, 0, 3]), modes=DIRECT),
}
test_matches_tensorflow = table(CASES)
