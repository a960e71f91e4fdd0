"""Converts nests, specs and attribute values to built-in types and NumPy arrays, and back.

A scalar or an array encodes as itself, and anything else as a tuple that starts with a tag.
"""

import collections
from collections.abc import Mapping
from typing import Any

import attrs
import jax
import numpy as np

from graphlax.errors import InvalidArgumentError, ModelFormatError
from graphlax.graph import Node
from graphlax.host_values import Asset
from graphlax.importers.arguments import convert_to_numpy
from graphlax.importers.nests import IndexedSlices, RaggedTensor, SparseTensor, make_named_tuple
from graphlax.importers.signatures import DenseShapeSpec, Signature
from graphlax.model import TensorSpec
from graphlax.op_defs import ArgDef, Opaque, OpDef
from graphlax.values import Text

SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes)
COMPOSITE_TYPES = {"sparse": SparseTensor, "ragged": RaggedTensor, "slices": IndexedSlices}
# The tag and the stored fields of each class. Both are part of the format.
RECORD_TYPES: dict[str, tuple[type, str]] = {
    "spec": (TensorSpec, "name dtype shape"),
    "dense_shape_spec": (DenseShapeSpec, "name dtype shape traced_shape"),
    "signature": (Signature, "parameters positional defaults is_concrete"),
    "strings": (Text, "items shape"),
    "source_node": (Node, "name op attrs"),
    "op_def": (OpDef, "name inputs outputs defaults is_stateful"),
    "arg_def": (ArgDef, "name dtype type_attr number_attr type_list_attr is_ref"),
}


def encode_value(value: Any) -> Any:
    if type(value) in SCALAR_TYPES or isinstance(value, np.ndarray | np.generic):
        return value
    for tag, (record_type, fields) in RECORD_TYPES.items():
        if type(value) is record_type:
            return tag, {field: encode_value(getattr(value, field)) for field in fields.split()}
    if isinstance(value, Asset):
        return "asset", bytes(value), value.contents
    if isinstance(value, Opaque):
        return "opaque_dtype", value.value
    if isinstance(value, np.dtype):
        return "dtype", value.name
    if hasattr(value, "as_numpy_dtype"):  # A `tf.DType`.
        return encode_value(np.dtype(value.as_numpy_dtype))
    if isinstance(value, jax.Array) or type(value).__name__ == "EagerTensor":
        return convert_to_numpy(value)
    return _encode_nest(value)


def _encode_nest(nest: Any) -> Any:
    if isinstance(nest, Mapping):
        tag = "ordered_dict" if isinstance(nest, collections.OrderedDict) else "dict"
        return tag, [(encode_value(key), encode_value(item)) for key, item in nest.items()]
    if attrs.has(type(nest)):
        fields = attrs.asdict(nest, recurse=False)
        nest = make_named_tuple(type(nest).__name__, tuple(fields))(*fields.values())
    if not isinstance(nest, list | tuple):
        raise InvalidArgumentError(
            "traced arguments, defaults and results of a pickled function must be arrays, "
            f"numbers, strings, None or nests of these, got {type(nest).__name__}"
        )
    items = list(map(encode_value, nest))
    for tag, composite_type in COMPOSITE_TYPES.items():
        if type(nest) is composite_type:
            return tag, items
    if hasattr(nest, "_fields"):
        return "named_tuple", type(nest).__name__, list(nest._fields), items
    return "list" if isinstance(nest, list) else "tuple", items


def decode_value(encoded: Any) -> Any:
    match encoded:
        case _ if not isinstance(encoded, tuple):
            return encoded
        case "opaque_dtype", name:
            return Opaque(name)
        case "asset", path, contents:
            return Asset(path, contents)
        case "dtype", name:
            return np.dtype(name)
        case "dict" | "ordered_dict" as tag, pairs:
            mapping_type = dict if tag == "dict" else collections.OrderedDict
            return mapping_type((decode_value(key), decode_value(item)) for key, item in pairs)
        case "list" | "tuple" as tag, items:
            return (list if tag == "list" else tuple)(map(decode_value, items))
        case "named_tuple", name, fields, items:
            return make_named_tuple(name, tuple(fields))(*map(decode_value, items))
        case tag, items if tag in COMPOSITE_TYPES:
            return COMPOSITE_TYPES[tag](*map(decode_value, items))
        case tag, fields if tag in RECORD_TYPES:
            return RECORD_TYPES[tag][0](**{key: decode_value(x) for key, x in fields.items()})
    raise ModelFormatError(f"pickled value must have a known type tag, got {encoded[:1]!r}")
