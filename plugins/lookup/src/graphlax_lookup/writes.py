"""The ops that create a table, and those that modify a mutable one."""

import numpy as np

from graphlax import HostKernelContext, HostTable, InvalidArgumentError, Resource
from graphlax_lookup.initialization import initialize_from_tensors
from graphlax_lookup.operands import (
    check_dtypes,
    check_values_shape,
    convert_keys,
    get_table,
    get_values_shape,
)
from graphlax_lookup.registry import family

TYPE_ATTRIBUTES = (
    *("key_dtype", "value_dtype", "value_shape"),
    *("initial_num_buckets", "max_load_factor"),
)


@family.host_kernel(
    *("AnonymousHashTable", "AnonymousMutableHashTable"),
    *("AnonymousMutableHashTableOfTensors", "AnonymousMutableDenseHashTable"),
    *("HashTableV2", "MutableHashTableV2"),
    *("MutableHashTableOfTensorsV2", "MutableDenseHashTableV2"),
    attributes=TYPE_ATTRIBUTES,
)
def create_table(ctx: HostKernelContext) -> Resource:
    """Create a table for one call. Importers replace the nodes of tables that persist."""
    attributes = {name: ctx.attr(name) for name in TYPE_ATTRIBUTES if ctx.has_attr(name)}
    return Resource(HostTable.from_op(ctx.op, attributes, ctx.inputs()))


def _get_mutable_table(ctx: HostKernelContext) -> HostTable:
    table = get_table(ctx)
    if not isinstance(table, HostTable) or table.spec.kind == "static":
        raise InvalidArgumentError("table_handle must refer to a mutable table, got a static table")
    return table


def _read_entries(ctx: HostKernelContext, table: HostTable) -> tuple[np.ndarray, np.ndarray]:
    keys, values = ctx.input("keys"), ctx.input("values")
    check_dtypes(table.spec, keys.dtype, values.dtype)
    return keys, values


@family.host_kernel("LookupTableInsertV2")
def insert_entries(ctx: HostKernelContext) -> None:
    table = _get_mutable_table(ctx)
    keys, values = _read_entries(ctx, table)
    check_values_shape("values", values.shape, get_values_shape(table.spec, keys.shape))
    items = convert_keys(table.spec, keys)
    ctx.resource("table_handle").value = table.insert_entries(items, values)


@family.host_kernel("LookupTableRemoveV2")
def remove_entries(ctx: HostKernelContext) -> None:
    table, keys = _get_mutable_table(ctx), ctx.input("keys")
    check_dtypes(table.spec, keys.dtype, table.spec.value_dtype)
    get_values_shape(table.spec, keys.shape)
    ctx.resource("table_handle").value = table.remove_entries(convert_keys(table.spec, keys))


@family.host_kernel("LookupTableImportV2")
def import_entries(ctx: HostKernelContext) -> None:
    """Replace all entries. A dense table takes the matrices of buckets that it exports."""
    if get_table(ctx).spec.kind == "static":
        return initialize_from_tensors(ctx)
    table = _get_mutable_table(ctx)
    spec, (keys, values) = table.spec, _read_entries(ctx, table)
    shape, bucket_count = get_values_shape(spec, keys.shape), 0
    if spec.kind == "dense":
        bucket_count = len(ctx.input("keys", rank=2))
        check_values_shape("keys", keys.shape, (bucket_count, *(spec.key_shape or [1])))
        shape = bucket_count, *(spec.value_shape or [1])
    check_values_shape("values", values.shape, shape)
    ctx.resource("table_handle").value = HostTable.from_arrays(spec, keys, values, bucket_count)
