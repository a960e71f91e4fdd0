"""Gathers, scatters, selections and copies. A builder returns a `tf.function` and its arguments."""

import numpy as np
import tensorflow as tf

from benchmarks.workloads.tables import Workload
from graphlax.testing import integers, normal

ELEMENT_COUNTS = {"small": 1_000, "large": 1_000_000}
ROW_COUNTS = {"small": 100, "large": 20_000}

trace_function = tf.function(autograph=False)


def build_gather_rows(size: str) -> Workload:
    row_count = ROW_COUNTS[size]
    return trace_function(tf.gather), (normal(row_count, 128), integers(0, row_count, row_count))


def build_gather_elements(size: str) -> Workload:
    element_count = ELEMENT_COUNTS[size]
    return trace_function(tf.gather), (
        normal(element_count),
        integers(0, element_count, element_count),
    )


def build_gather_batches(size: str) -> Workload:
    row_count = ROW_COUNTS[size]
    function = trace_function(lambda x, indices: tf.gather(x, indices, batch_dims=1))
    return function, (normal(row_count, 128), integers(0, 128, row_count, 32))


def build_gather_nd(size: str) -> Workload:
    return trace_function(tf.gather_nd), (
        normal(100, 100),
        integers(0, 100, ELEMENT_COUNTS[size], 2),
    )


def build_scatter_add_rows(size: str) -> Workload:
    row_count = ROW_COUNTS[size]
    args = (
        normal(row_count, 128),
        integers(0, row_count, row_count, 1),
        normal(row_count, 128, seed=1),
    )
    return trace_function(tf.tensor_scatter_nd_add), args


def build_scatter_update_elements(size: str) -> Workload:
    element_count = ELEMENT_COUNTS[size]
    args = (
        normal(element_count),
        integers(0, element_count, element_count, 1),
        normal(element_count, seed=1),
    )
    return trace_function(tf.tensor_scatter_nd_update), args


def build_where(size: str) -> Workload:
    return trace_function(lambda x: tf.where(x > 0)), (normal(ELEMENT_COUNTS[size] // 100, 100),)


def build_where_rare(size: str) -> Workload:
    return trace_function(lambda x: tf.where(x > 2.5)), (normal(ELEMENT_COUNTS[size]),)


def build_unique(size: str) -> Workload:
    element_count = ELEMENT_COUNTS[size]
    return trace_function(tf.unique), (integers(0, element_count // 2, element_count),)


def build_dynamic_partition(size: str) -> Workload:
    element_count = ELEMENT_COUNTS[size]
    function = trace_function(lambda x, labels: tf.dynamic_partition(x, labels, 4))
    return function, (normal(element_count), integers(0, 4, element_count))


def build_search_sorted(size: str) -> Workload:
    element_count = ELEMENT_COUNTS[size]
    return trace_function(tf.searchsorted), (
        np.sort(normal(element_count)),
        normal(element_count // 10),
    )


def build_transpose_matrix(size: str) -> Workload:
    return trace_function(lambda x: tf.transpose(x)), (
        normal(ROW_COUNTS[size] // 10, ROW_COUNTS[size] // 10),
    )


def build_transpose_to_channels_first(size: str) -> Workload:
    side = {"small": 8, "large": 112}[size]
    return trace_function(lambda x: tf.transpose(x, [0, 3, 1, 2])), (normal(8, side, side, 32),)


def build_concat_columns(size: str) -> Workload:
    parts = tuple(normal(ROW_COUNTS[size], 64, seed=seed) for seed in range(4))
    return trace_function(lambda *parts: tf.concat(parts, 1)), parts


CASES = {
    builder.__name__.removeprefix("build_"): builder
    for builder in (
        build_gather_rows,
        build_gather_elements,
        build_gather_batches,
        build_gather_nd,
        build_scatter_add_rows,
        build_scatter_update_elements,
        build_where,
        build_where_rare,
        build_unique,
        build_dynamic_partition,
        build_search_sorted,
        build_transpose_matrix,
        build_transpose_to_channels_first,
        build_concat_columns,
    )
}
