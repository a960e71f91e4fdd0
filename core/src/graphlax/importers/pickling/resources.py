"""Converts the contents of a variable or a lookup table to built-in types and arrays, and back."""

from typing import Any

import attrs
import numpy as np

from graphlax.host_values import convert_text_to_array
from graphlax.importers.arguments import put_on_device
from graphlax.importers.pickling.encoding import decode_value, encode_value
from graphlax.tables.construction import Table, build_table
from graphlax.tables.host_table import HostTable
from graphlax.tables.spec import TableSpec
from graphlax.values import UNDEFINED, Text, is_tensor


def encode_contents(contents: Any) -> Any:
    if not isinstance(contents, Table):
        return _encode_array(np.asarray(contents)) if is_tensor(contents) else None
    return {
        "spec": encode_value(attrs.asdict(contents.spec, recurse=False)),
        "entries": list(map(_encode_array, contents.export_entries())),
        "bucket_count": contents.bucket_count if isinstance(contents, HostTable) else 0,
    }


def decode_contents(encoded: Any) -> Any:
    if isinstance(encoded, dict):
        keys, values = map(_decode_array, encoded["entries"])
        spec = TableSpec(**decode_value(encoded["spec"]))
        return build_table(spec, keys, values, encoded["bucket_count"])
    if isinstance(encoded, np.ndarray):
        return put_on_device(encoded)
    return UNDEFINED if encoded is None else _decode_array(encoded)


def _encode_array(array: np.ndarray) -> Any:
    return encode_value(Text(tuple(array.flat), array.shape)) if array.dtype.hasobject else array


def _decode_array(encoded: Any) -> np.ndarray:
    value = decode_value(encoded)
    return convert_text_to_array(value) if isinstance(value, Text) else np.asarray(value)
