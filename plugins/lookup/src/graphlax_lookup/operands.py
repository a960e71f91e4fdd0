"""Reads and validates the operands that table ops share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphlax import DeviceTable, HostTable, InvalidArgumentError, NodeContext, TableSpec

Table = HostTable | DeviceTable


def get_table(ctx: NodeContext) -> Table:
    table = ctx.resource("table_handle").value
    if not isinstance(table, Table):
        raise InvalidArgumentError(
            "table_handle must refer to a lookup table, got a destroyed table or another resource"
        )
    return table


def get_initialized_table(ctx: NodeContext) -> Table:
    table = get_table(ctx)
    if table.spec.kind == "static" and not table.size:
        raise InvalidArgumentError("table_handle refers to a static table that is not initialized")
    return table


def check_dtypes(spec: TableSpec, key_dtype: Any, value_dtype: Any) -> None:
    if key_dtype != spec.key_dtype or value_dtype != spec.value_dtype:
        expected, actual = (
            " and ".join("string" if dtype == np.object_ else str(dtype) for dtype in dtypes)
            for dtypes in ((spec.key_dtype, spec.value_dtype), (key_dtype, value_dtype))
        )
        raise InvalidArgumentError(
            f"keys and values must have the table's dtypes {expected}, got {actual}"
        )


def get_values_shape(spec: TableSpec, keys_shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of the values for keys of `keys_shape`."""
    batch_rank = len(keys_shape) - len(spec.key_shape)
    if batch_rank < 0 or tuple(keys_shape[batch_rank:]) != spec.key_shape:
        raise InvalidArgumentError(
            f"keys.shape must end with the table's key shape {list(spec.key_shape)}, got "
            f"{list(keys_shape)}"
        )
    return *keys_shape[:batch_rank], *spec.value_shape


def check_values_shape(name: str, shape: Sequence[int], *allowed: Sequence[int]) -> None:
    if not any(tuple(shape) == tuple(expected) for expected in allowed):
        expected = " or ".join(str(list(x)) for x in allowed)
        raise InvalidArgumentError(f"{name} must have shape {expected}, got shape {list(shape)}")


def convert_keys(spec: TableSpec, keys: np.ndarray) -> list[Any]:
    """Return `spec.convert_keys(keys)`, after the additional checks of a dense table."""
    if spec.kind != "dense":
        return spec.convert_keys(keys)
    row_count = len(keys) if keys.ndim else 1
    if keys.size != row_count * math.prod(spec.key_shape):
        raise InvalidArgumentError(
            f"keys of a dense table must have shape {[row_count, *spec.key_shape]}, got shape "
            f"{list(keys.shape)}"
        )
    items = spec.convert_keys(keys)
    for name, key in ("empty_key", spec.empty_key), ("deleted_key", spec.deleted_key):
        if key in items:
            raise InvalidArgumentError(f"keys must not contain the table's {name}={key!r}")
    return items
