"""Chooses the representation of a table's entries."""

import numpy as np

from graphlax.tables.device_table import DeviceTable
from graphlax.tables.host_table import HostTable
from graphlax.tables.spec import TableSpec

Table = HostTable | DeviceTable


def build_table(
    spec: TableSpec, keys: np.ndarray, values: np.ndarray, bucket_count: int = 0
) -> Table:
    """Return a table of `keys` and `values`, on the device if compiled programs can read it."""
    is_numeric = spec.key_dtype.kind in "iu" and not spec.value_dtype.hasobject
    if spec.kind == "static" and is_numeric and keys.size:
        return DeviceTable.from_arrays(spec, keys.ravel(), values.ravel())
    return HostTable.from_arrays(spec, keys, values, bucket_count)
