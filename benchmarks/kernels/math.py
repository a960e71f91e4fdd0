"""The expensive kernels of the math family."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.kernels import Builder
from benchmarks.workloads.tables import Workload, sample_normal_array


def sample_ids(count: int, limit: int) -> np.ndarray:
    return np.random.default_rng(count).integers(0, limit, count, np.int32)


def make_dense_builder(function: Callable[..., Any], small: Any, large: Any) -> Builder:
    """Return a builder of normal samples. `small` and `large` list the argument shapes."""

    def build_workload(size: str) -> Workload:
        shapes = small if size == "small" else large
        return tf.function(function, autograph=False), tuple(
            sample_normal_array(*shape) for shape in shapes
        )

    return build_workload


def make_matrix_builder(function: Callable[..., Any]) -> Builder:
    return make_dense_builder(function, [(32, 64)], [(2048, 2048)])


def make_segment_builder(
    function: Callable[..., Any],
    row_shape: tuple[int, ...] = (64,),
    order_ids: Callable[..., Any] = np.asarray,
) -> Builder:
    """Return a builder for `function(data, ids, segment_count)`, with 20 rows per segment."""

    def build_workload(size: str) -> Workload:
        row_count = 200 if size == "small" else 50_000 if row_shape else 1_000_000
        segment_count = row_count // 20
        arguments = (
            sample_normal_array(row_count, *row_shape),
            order_ids(sample_ids(row_count, segment_count)),
        )
        return tf.function(
            lambda x, indices: function(x, indices, segment_count), autograph=False
        ), arguments

    return build_workload


def build_embedding_bag(size: str) -> Workload:
    row_count, bag_count = (200, 10) if size == "small" else (50_000, 2_500)

    def average_embeddings(table, indices, segment_ids):
        return tf.sparse.segment_mean(table, indices, segment_ids, num_segments=bag_count)

    return tf.function(average_embeddings, autograph=False), (
        sample_normal_array(row_count, 64),
        sample_ids(row_count, row_count),
        np.sort(sample_ids(row_count, bag_count)),
    )


def build_sparse_matmul(size: str) -> Workload:
    side, entry_count = (50, 200) if size == "small" else (5_000, 50_000)
    indices = np.stack(
        [np.sort(sample_ids(entry_count, side)), sample_ids(entry_count, side)], 1
    ).astype(np.int64)

    def multiply_sparse_matrix(indices, values, b):
        return tf.sparse.sparse_dense_matmul(tf.SparseTensor(indices, values, [side, side]), b)

    return tf.function(multiply_sparse_matrix, autograph=False), (
        indices,
        sample_normal_array(entry_count),
        sample_normal_array(side, 64),
    )


CASES = {
    "sum_rows": make_matrix_builder(lambda x: tf.reduce_sum(x, 1)),
    "sum_columns": make_matrix_builder(lambda x: tf.reduce_sum(x, 0)),
    "sum_all": make_matrix_builder(tf.reduce_sum),
    "max_rows": make_matrix_builder(lambda x: tf.reduce_max(x, 1)),
    "max_columns": make_matrix_builder(lambda x: tf.reduce_max(x, 0)),
    "mean_of_images": make_dense_builder(
        lambda x: tf.reduce_mean(x, [1, 2]), [(1, 7, 7, 32)], [(16, 56, 56, 64)]
    ),
    "argmax_rows": make_matrix_builder(lambda x: tf.argmax(x, 1)),
    "argmax_columns": make_matrix_builder(lambda x: tf.argmax(x, 0)),
    "argmax_of_logits": make_dense_builder(lambda x: tf.argmax(x, 1), [(1, 1000)], [(8, 50_257)]),
    "cumsum_rows": make_matrix_builder(lambda x: tf.cumsum(x, 1)),
    "cumsum_columns": make_matrix_builder(lambda x: tf.cumsum(x, 0)),
    "cumsum_vector": make_dense_builder(tf.cumsum, [(1000,)], [(1_000_000,)]),
    "matmul": make_dense_builder(tf.matmul, [(8, 64), (64, 64)], [(512, 1024), (1024, 512)]),
    "matmul_transposed": make_dense_builder(
        lambda a, b: tf.matmul(a, b, transpose_a=True), [(64, 8), (64, 64)], [(1024, 512)] * 2
    ),
    "matmul_one_row": make_dense_builder(tf.matmul, [(1, 64), (64, 64)], [(1, 768), (768, 3072)]),
    "batch_matmul": make_dense_builder(
        lambda a, b: tf.matmul(a, b, transpose_b=True), [(4, 8, 16)] * 2, [(8, 12, 128, 64)] * 2
    ),
    "einsum_attention": make_dense_builder(
        lambda a, b: tf.einsum("aecd,abcd->acbe", a, b), [(1, 8, 4, 16)] * 2, [(8, 128, 12, 64)] * 2
    ),
    "unsorted_segment_sum": make_segment_builder(tf.math.unsorted_segment_sum),
    "unsorted_segment_sum_scalars": make_segment_builder(
        tf.math.unsorted_segment_sum, row_shape=()
    ),
    "unsorted_segment_max": make_segment_builder(tf.math.unsorted_segment_max),
    "segment_mean": make_segment_builder(
        lambda data, segment_ids, _: tf.math.segment_mean(data, segment_ids), order_ids=np.sort
    ),
    "bincount": make_segment_builder(
        lambda data, bins, count: tf.raw_ops.Bincount(arr=bins, size=count, weights=data),
        row_shape=(),
    ),
    "embedding_bag": build_embedding_bag,
    "sparse_matmul": build_sparse_matmul,
}
