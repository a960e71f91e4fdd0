"""The ops that initialize a static table."""

from typing import Any

import numpy as np

from graphlax import (
    HostKernelContext,
    InvalidArgumentError,
    TableSpec,
    build_table,
    read_asset,
)
from graphlax_lookup.operands import Table, check_dtypes, check_values_shape, get_table
from graphlax_lookup.registry import family
from graphlax_lookup.vocabulary_files import VocabularyFormat, parse_vocabulary

FORMAT_ATTRIBUTES = ("key_index", "value_index", "vocab_size", "delimiter", "offset")


def _get_static_table(ctx: HostKernelContext) -> Table:
    table = get_table(ctx)
    if table.spec.kind != "static":
        raise InvalidArgumentError(
            f"table_handle must refer to a static table, got a {table.spec.kind} table"
        )
    return table


@family.host_kernel("InitializeTableV2")
def initialize_from_vectors(ctx: HostKernelContext) -> None:
    ctx.input("keys", rank=1)
    initialize_from_tensors(ctx)


def initialize_from_tensors(ctx: HostKernelContext) -> None:
    """As in TensorFlow, a second initialization compares only the number of entries."""
    table, keys, values = _get_static_table(ctx), ctx.input("keys"), ctx.input("values")
    check_dtypes(table.spec, keys.dtype, values.dtype)
    check_values_shape("values", values.shape, keys.shape)
    if not keys.size:
        raise InvalidArgumentError(f"keys must be non-empty, got shape {list(keys.shape)}")
    if not table.size:
        ctx.resource("table_handle").value = _build_static_table(
            table.spec, keys.ravel(), values.ravel()
        )
    elif table.size != keys.size:
        raise InvalidArgumentError(
            f"the table is already initialized with {table.size} entries, got {keys.size} keys"
        )


@family.host_kernel("InitializeTableFromTextFileV2", attributes=FORMAT_ATTRIBUTES)
def initialize_from_text_file(ctx: HostKernelContext) -> None:
    table, filename = _get_static_table(ctx), ctx.input("filename", rank=0).item()
    if table.size:
        return
    contents, file_format = (
        read_asset(filename),
        VocabularyFormat(*map(ctx.attr, FORMAT_ATTRIBUTES)),
    )
    try:
        keys, values = parse_vocabulary(contents, file_format, table.spec)
        ctx.resource("table_handle").value = _build_static_table(table.spec, keys, values)
    except InvalidArgumentError as error:
        name = filename.decode(errors="replace")
        raise InvalidArgumentError(f"vocabulary file {name!r}: {error.message}") from None


def _build_static_table(spec: TableSpec, keys: np.ndarray, values: np.ndarray) -> Table:
    """Return the table of the vectors `keys` and `values`. A key may repeat with an equal value."""
    table = build_table(spec, keys, values)
    if table.size < len(keys):
        seen: dict[Any, int] = {}
        first_indices = np.fromiter(map(seen.setdefault, keys.tolist(), range(len(keys))), np.int64)
        is_repeated = first_indices < np.arange(len(keys))
        for index in np.flatnonzero(is_repeated & (values[first_indices] != values))[:1]:
            first = first_indices[index]
            raise InvalidArgumentError(
                f"key {keys.item(index)!r} must have one value, got {values.item(first)!r} at "
                f"index {first} and {values.item(index)!r} at index {index}"
            )
    return table
