"""Feature crosses: the Cartesian product of the columns' values within each row."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError, Opaque, make_string_array
from graphlax_strings import hashing
from graphlax_strings.arrays import (
    compute_row_splits,
    concatenate_ranges,
    get_scalar_input,
    make_sparse_outputs,
    map_elements,
    validate_output_shape,
    validate_row_splits,
)
from graphlax_strings.registry import family
from graphlax_strings.structural.sparse import SparseTensor, get_sparse_inputs

DEFAULT_SEPARATOR = b"_X_"


class Column(NamedTuple):
    values: np.ndarray
    row_lengths: np.ndarray


def _convert_sparse_column(tensor: SparseTensor) -> Column:
    if len(tensor.shape) != 2:
        raise InvalidArgumentError(f"a sparse input must have rank 2, got shape {tensor.shape}")
    rows, row_count = tensor.indices[:, 0], tensor.shape[0]
    validate_output_shape([row_count])
    is_invalid = (rows < 0) | (rows >= row_count)
    is_invalid[1:] |= rows[1:] < rows[:-1]
    if is_invalid.any():  # TensorFlow stops reading at this entry.
        rows = rows[: is_invalid.argmax()]
    return Column(tensor.values, np.bincount(rows, minlength=row_count))


def _convert_dense_column(tensor: np.ndarray) -> Column:
    if tensor.ndim != 2:
        raise InvalidArgumentError(f"dense_inputs must have rank 2, got shape {list(tensor.shape)}")
    return Column(tensor.ravel(), np.full(len(tensor), tensor.shape[1]))


def _convert_ragged_column(values: np.ndarray, splits: np.ndarray) -> Column:
    if values.ndim != 1:
        raise InvalidArgumentError(f"ragged_values must have rank 1, got shape {[*values.shape]}")
    return Column(values, validate_row_splits(splits, len(values), "ragged_row_splits"))


def _read_columns(ctx: HostKernelContext) -> list[Column]:
    return [
        *map(_convert_sparse_column, get_sparse_inputs(ctx)),
        *map(_convert_dense_column, ctx.inputs("dense_inputs")),
    ]


def _expand_columns(columns: Sequence[Column]) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each column's value in each cross, and the number of crosses in each row.

    The last column varies fastest.
    """
    row_counts = [len(column.row_lengths) for column in columns]
    if len(set(row_counts)) != 1:
        raise InvalidArgumentError(f"all inputs must have one batch size, got {row_counts}")
    lengths = np.array([column.row_lengths for column in columns], np.int64)
    if (lengths == 1).all():
        return [column.values[: row_counts[0]] for column in columns], lengths[0]
    validate_output_shape([min(lengths.prod(0, float).sum(), np.iinfo(np.int64).max)])
    cross_counts = lengths.prod(0)
    features, remaining = [], concatenate_ranges(0, cross_counts)
    for values, row_lengths in reversed(columns):
        remaining, offsets = np.divmod(remaining, row_lengths.repeat(cross_counts))
        features.append(values[compute_row_splits(row_lengths)[:-1].repeat(cross_counts) + offsets])
    return features[::-1], cross_counts


def _cross_strings(columns: Sequence[Column], separator: bytes) -> Column:
    def convert_to_strings(values: np.ndarray) -> np.ndarray:
        return values if values.dtype == object else map_elements(b"%d".__mod__, values)

    features, counts = _expand_columns([Column(convert_to_strings(x), n) for x, n in columns])
    crosses = zip(*(feature.tolist() for feature in features), strict=True)
    return Column(make_string_array(map(separator.join, crosses)), counts)


def _cross_hashes(columns: Sequence[Column], bucket_count: int, key: int | None = None) -> Column:
    """Combine the columns' uint64 values, starting from `key` if there is one."""
    features, counts = _expand_columns(columns)
    keys = [] if key is None else [np.array([key], np.int64).view(np.uint64)]
    hashes = functools.reduce(hashing.combine_fingerprints, [*keys, *features])
    modulus = np.uint64(bucket_count if bucket_count > 0 else np.iinfo(np.int64).max)
    return Column((hashes % modulus).view(np.int64), counts)


def _fingerprint_strings(values: np.ndarray) -> np.ndarray:
    """Return the fingerprints of strings. An integer is its own fingerprint."""
    is_string = values.dtype == object
    return hashing.compute_fingerprints(values) if is_string else values.astype(np.uint64)


def _cross_by_attributes(ctx: HostKernelContext, columns: list[Column], is_hashed: bool) -> Column:
    if not is_hashed:
        return _cross_strings(columns, DEFAULT_SEPARATOR)
    columns = [Column(_fingerprint_strings(values), lengths) for values, lengths in columns]
    return _cross_hashes(columns, ctx.attr("num_buckets"), ctx.attr("hash_key"))


@family.host_kernel(
    "SparseCross", attributes=["hashed_output", "num_buckets", "hash_key", "internal_type"]
)
def cross_sparse_columns(ctx: HostKernelContext) -> list[Any]:
    is_hashed = ctx.attr("out_type") is not Opaque.STRING
    return make_sparse_outputs(ctx, *_cross_by_attributes(ctx, _read_columns(ctx), is_hashed))


@family.host_kernel("SparseCrossV2")
def cross_sparse_strings(ctx: HostKernelContext) -> list[Any]:
    crosses = _cross_strings(_read_columns(ctx), get_scalar_input(ctx, "sep"))
    return make_sparse_outputs(ctx, *crosses)


@family.host_kernel("SparseCrossHashed")
def cross_sparse_hashes(ctx: HostKernelContext) -> list[Any]:
    is_strong, salt = get_scalar_input(ctx, "strong_hash"), ctx.input("salt").ravel().tolist()
    columns, sparse_count = [], len(ctx.inputs("values"))
    for position, (values, lengths) in enumerate(_read_columns(ctx)):
        if values.dtype != object and (is_strong or position < sparse_count):
            # TensorFlow hashes only the low 4 bytes of an integer.
            values = make_string_array(values.astype("<u4").view("V4").tolist())
        hashes = (
            hashing.compute_siphashes(values, salt) if is_strong else _fingerprint_strings(values)
        )
        columns.append(Column(hashes, lengths))
    return make_sparse_outputs(ctx, *_cross_hashes(columns, get_scalar_input(ctx, "num_buckets")))


@family.host_kernel(
    "RaggedCross", attributes=["input_order", "hashed_output", "num_buckets", "hash_key"]
)
def cross_ragged_columns(ctx: HostKernelContext) -> list[np.ndarray]:
    """`input_order` has a letter for each column: R for ragged, S for sparse, D for dense."""
    ragged = ctx.inputs("ragged_values"), ctx.inputs("ragged_row_splits")
    sparse = get_sparse_inputs(ctx, ("sparse_indices", "sparse_values", "sparse_shape"))
    columns_by_kind = {
        "D": list(map(_convert_dense_column, ctx.inputs("dense_inputs"))),
        "R": list(map(_convert_ragged_column, *ragged)),
        "S": list(map(_convert_sparse_column, sparse)),
    }
    kinds = "".join(kind * len(columns) for kind, columns in columns_by_kind.items())
    if sorted(order := ctx.attr("input_order")) != list(kinds):
        raise InvalidArgumentError(f"input_order must be a permutation of {kinds!r}, got {order!r}")
    columns = [columns_by_kind[kind].pop(0) for kind in order]
    is_hashed = ctx.attr("out_values_type") is not Opaque.STRING
    values, lengths = _cross_by_attributes(ctx, columns, is_hashed)
    return [values, compute_row_splits(lengths, ctx.attr("out_row_splits_type"))]
