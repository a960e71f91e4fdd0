"""Copies lookup tables from and to TensorFlow.

An eager handle records nothing about its table, so the type is found with ops that change nothing.
"""

import re
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from graphlax import variable_store
from graphlax.errors import UnsupportedOpError
from graphlax.graph import Node
from graphlax.importers.graph_def.tables import get_shared_name
from graphlax.tables.construction import Table, build_table
from graphlax.tables.host_table import HostTable
from graphlax.tables.spec import TableSpec
from graphlax.values import UNDEFINED, Resource

_SIGNATURE_PATTERN = re.compile(r"expected: resource, ?(\w+), ?(\w+)")


@attrs.define(eq=False)
class TableLink:
    """The TensorFlow table that a resource mirrors. Callers hold `variable_store.lock`."""

    handle: Any
    # The table that both sides had after the last copy in either direction.
    synchronized_value: Any = UNDEFINED

    def copy_from_tensorflow(self, resource: Resource) -> None:
        table = resource.value
        if not (isinstance(table, Table) and table.spec.kind == "static" and table.size):
            with tf.init_scope():
                table = _export_table(self.handle)
            variable_store.compare_and_set([resource], [resource.value], [table])
        self.synchronized_value = table

    def copy_to_tensorflow(self, resource: Resource) -> None:
        if not self.has_update(resource):
            return
        table, handle = resource.value, self.handle
        keys, values = map(_convert_to_tensor, table.export_entries())
        if table.spec.kind == "dense":  # Its import op requires TensorFlow's bucket layout.
            stale_keys = _convert_to_tensor(_export_table(handle).export_entries()[0])
            tf.raw_ops.LookupTableRemoveV2(table_handle=handle, keys=stale_keys)
            tf.raw_ops.LookupTableInsertV2(table_handle=handle, keys=keys, values=values)
        else:
            tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)
        self.synchronized_value = table

    def has_update(self, resource: Resource) -> bool:
        """Return whether graphlax has changed the table since the last copy."""
        return isinstance(resource.value, Table) and resource.value is not self.synchronized_value


def is_table_handle(handle: Any) -> bool:
    return not tf.is_symbolic_tensor(handle) and "LookupInterface" in str(handle)


def find_shared_handle(node: Node, spec: TableSpec) -> Any:
    """Return the eager handle of the table that `node` shares by name, or None if it is private."""
    if not (shared_name := get_shared_name(node)):
        return None
    dtypes = {
        "key_dtype": _get_tf_dtype(spec.key_dtype),
        "value_dtype": _get_tf_dtype(spec.value_dtype),
    }
    keywords = {**node.attrs, **dtypes, "shared_name": shared_name}
    with tf.init_scope():
        if spec.kind == "dense":
            del keywords["key_dtype"]
            for name in "empty_key", "deleted_key":
                keywords[name] = tf.constant(getattr(spec, name), dtypes["key_dtype"])
        return getattr(tf.raw_ops, node.op.removesuffix("V2") + "V2")(**keywords)


def _export_table(handle: Any) -> Table:
    key_dtype, value_dtype = _probe_dtypes(handle)
    spec = TableSpec(
        "static", np.dtype(key_dtype.as_numpy_dtype), np.dtype(value_dtype.as_numpy_dtype)
    )
    try:
        exported = tf.raw_ops.LookupTableExportV2(
            table_handle=handle, Tkeys=key_dtype, Tvalues=value_dtype
        )
    except tf.errors.AbortedError:  # A static table that is not initialized.
        return HostTable(spec)
    keys, values = (tensor.numpy() for tensor in exported)
    if keys.ndim == 2:
        return build_table(_probe_dense_spec(handle, spec, keys, values), keys, values, len(keys))
    try:
        tf.raw_ops.LookupTableRemoveV2(table_handle=handle, keys=tf.zeros([0], key_dtype))
    except tf.errors.UnimplementedError:
        return build_table(spec, keys, values)
    return build_table(
        attrs.evolve(spec, kind="mutable", value_shape=values.shape[1:]), keys, values
    )


def _probe_dtypes(handle: Any) -> tuple[tf.DType, tf.DType]:
    """Read the dtypes from a lookup's error, since an export with others aborts the process."""
    message = _try_lookup(handle, np.zeros(0, np.complex64), np.zeros((), np.complex64))
    if not (match := _SIGNATURE_PATTERN.search(message)):
        raise UnsupportedOpError(f"cannot determine the dtypes of the table {handle}: {message}")
    return tf.as_dtype(match[1]), tf.as_dtype(match[2])


def _probe_dense_spec(
    handle: Any, spec: TableSpec, keys: np.ndarray, values: np.ndarray
) -> TableSpec:
    """Complete `spec` from the exported buckets, in which a scalar is a vector of length 1."""
    key_shape, value_shape = next(
        (key_shape, value_shape)
        for key_shape in ((), keys.shape[1:])
        for value_shape in ((), values.shape[1:])
        if not _try_lookup(
            handle, keys[:0].reshape(0, *key_shape), np.resize(values[0], value_shape)
        )
    )
    spec = attrs.evolve(spec, kind="dense", key_shape=key_shape, value_shape=value_shape)

    def iterate_reserved_keys(candidates: list[Any]) -> Iterator[tuple[str, Any]]:
        """Bisect `candidates` for those that a lookup rejects."""
        array = np.array(candidates, spec.key_dtype)
        if not (message := _try_lookup(handle, array, values[0].reshape(value_shape))):
            return
        if middle := len(candidates) // 2:
            yield from iterate_reserved_keys(candidates[:middle])
            yield from iterate_reserved_keys(candidates[middle:])
        else:
            yield "empty_key" if "empty_key" in message else "deleted_key", candidates[0]

    reserved_keys = dict(iterate_reserved_keys(list(set(spec.convert_keys(keys)))))
    return attrs.evolve(spec, **reserved_keys)


def _try_lookup(handle: Any, keys: np.ndarray, default: np.ndarray) -> str:
    """Return the error message of a lookup, or "" if it succeeds."""
    try:
        tf.raw_ops.LookupTableFindV2(
            table_handle=handle,
            keys=_convert_to_tensor(keys),
            default_value=_convert_to_tensor(default),
        )
    except tf.errors.OpError as error:
        return str(error.message)
    return ""


def _get_tf_dtype(dtype: np.dtype[Any]) -> tf.DType:
    return tf.string if dtype.hasobject else tf.as_dtype(dtype)


def _convert_to_tensor(array: np.ndarray) -> Any:
    return tf.constant(array, _get_tf_dtype(array.dtype))
