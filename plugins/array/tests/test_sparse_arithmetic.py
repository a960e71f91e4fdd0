import numpy as np
import tensorflow as tf

from graphlax.testing import Calls, Case, normal, op, table

A = {"indices": np.int64([[0, 1], [0, 3], [2, 0], [3, 2]]), "values": np.float32([1, -2, 3, -4])}
B = {"indices": np.int64([[0, 3], [1, 1], [3, 2]]), "values": np.float32([2.25, -5, 6])}
EMPTY = {"indices": A["indices"][:0], "values": A["values"][:0]}
UNORDERED = {**A, "indices": np.int64([[1, 1], [0, 3], [0, 3], [3, 2]])}
SHAPE = np.int64([5, 4])
DIRECT = ["direct"]
SETS = np.int32([[3, 1, 3], [0, 2, 5], [4, 4, 4]]), np.int32([[1, 3], [7, 7], [4, -1]])


def make_sparse_inputs(prefix, components, shape=SHAPE):
    return {f"{prefix}_{name}": value for name, value in {**components, "shape": shape}.items()}


def make_binary_case(name, a=A, b=B, **options):
    return op(
        name,
        **{**make_sparse_inputs("a", a), **make_sparse_inputs("b", b), "modes": DIRECT, **options},
    )


def make_reduction_case(name, axes, components=A, **options):
    return op(
        name, **make_sparse_inputs("input", components, [5, 4]), reduction_axes=axes, **options
    )


def get_components(x):
    return x.indices, x.values, x.dense_shape


def compute_sparse_sum_and_gradient(a, b):
    total = tf.sparse.add(
        *(tf.SparseTensor(x["indices"], v, SHAPE) for x, v in [(A, a), (B, b)]), 1
    )
    return tf.gradients(total.values**2, [a, b])


def apply_set_operations(a, b):
    sparse_a, sparse_b = map(tf.sparse.from_dense, (a, b))
    results = [
        tf.sets.intersection(a, b),
        tf.sets.union(a, sparse_b),
        tf.sets.difference(sparse_a, sparse_b),
        tf.sets.difference(a, b, aminusb=False),
    ]
    return list(map(get_components, results)), tf.sets.size(sparse_a)


CASES = {
    "add": make_binary_case("SparseAdd", thresh=np.float32(0)),
    "add-drops-small-sums-only": make_binary_case("SparseAdd", thresh=np.float32(1.5)),
    "add-repeated-and-unordered": make_binary_case("SparseAdd", UNORDERED, thresh=np.float32(0)),
    "add-drops-nan-sums": make_binary_case(
        "SparseAdd", {**A, "values": A["values"] * np.nan}, thresh=np.float32(0)
    ),
    "add-gradient-of-unordered": op(
        "SparseAddGrad",
        backprop_val_grad=normal(5),
        a_indices=UNORDERED["indices"],
        b_indices=B["indices"],
        sum_indices=np.int64([[0, 3], [1, 1], [0, 3], [0, 3], [3, 2]]),
        modes=DIRECT,
    ),
    "maximum-index-out-of-range": make_binary_case(
        "SparseSparseMaximum", {**A, "indices": A["indices"] + 1}, raises="a_indices"
    ),
    "division-by-zero": op(
        "SparseDenseCwiseDiv",
        **make_sparse_inputs("sp", A),
        dense=np.float32([0, 1, 2, 3]),
        raises="zero",
    ),
    "add-empty": make_binary_case("SparseAdd", EMPTY, EMPTY, thresh=np.float32(0)),
    "add-unequal-shapes": make_binary_case(
        "SparseAdd", b_shape=SHAPE + 1, thresh=np.float32(0), raises=True
    ),
    "add-gradient": Case(compute_sparse_sum_and_gradient, A["values"], B["values"], modes=DIRECT),
    "maximum-counts-absent-values-as-zero": make_binary_case("SparseSparseMaximum"),
    "minimum": make_binary_case("SparseSparseMinimum"),
    "multiply-by-dense": op(
        "SparseDenseCwiseMul", **make_sparse_inputs("sp", A), dense=normal(5, 4)
    ),
    "add-dense-row": op("SparseDenseCwiseAdd", **make_sparse_inputs("sp", A), dense=normal(4)),
    "divide-by-dense-column": op(
        "SparseDenseCwiseDiv", **make_sparse_inputs("sp", A), dense=normal(5, 1)
    ),
    "dense-shape-mismatch": op(
        "SparseDenseCwiseMul", **make_sparse_inputs("sp", A), dense=normal(3), raises=True
    ),
    "sum": make_reduction_case("SparseReduceSum", [-1]),
    "sum-all-axes": make_reduction_case("SparseReduceSum", [0, 1], modes=DIRECT),
    "sum-empty": make_reduction_case("SparseReduceSum", [0], EMPTY, modes=DIRECT),
    "max-ignores-absent-values": make_reduction_case("SparseReduceMax", [0], keep_dims=True),
    "sparse-sum": make_reduction_case("SparseReduceSumSparse", [1], modes=DIRECT),
    "sparse-max": make_reduction_case("SparseReduceMaxSparse", [1], keep_dims=True, modes=DIRECT),
    "softmax": op(
        "SparseSoftmax", **make_sparse_inputs("sp", A), modes=["direct", "vmap", "export"]
    ),
    "sets": Calls(apply_set_operations, [SETS, (SETS[0], SETS[0][:, :2] + 9)]),
}
test_matches_tensorflow = table(CASES)
