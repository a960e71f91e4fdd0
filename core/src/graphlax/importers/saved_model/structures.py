"""The nests of specs and Python values that a SavedModel records for its functions."""

import math
from typing import Any

import jax
import numpy as np

from graphlax.errors import UnsupportedOpError
from graphlax.graph import PartialShape
from graphlax.importers.graph_def.attributes import AttributeReader
from graphlax.importers.graph_def.schemas import Proto
from graphlax.importers.graph_def.tensors import MAX_RANK, read_dtype, read_shape
from graphlax.importers.nests import IndexedSlices, RaggedTensor, SparseTensor, make_named_tuple
from graphlax.importers.signatures import VariableSpec, make_dense_shape_spec
from graphlax.model import TensorSpec

INT64 = np.dtype(np.int64)


def read_structured_value(
    proto: Proto, name: str, reader: AttributeReader, is_output: bool = False
) -> Any:
    """Specs are named by their path from `name`.

    If `is_output`, the fields of an extension type that contain no tensor are omitted.
    """

    def read_child(child: Proto, suffix: str) -> Any:
        return read_structured_value(child, name + suffix, reader, is_output)

    kind = proto.WhichOneof("kind")
    value = getattr(proto, kind or "none_value")
    match kind:
        case "none_value" | None:
            return None
        case "tensor_spec_value" | "bounded_tensor_spec_value":
            return TensorSpec(name, read_dtype(value.dtype), read_shape(value.shape))
        case "list_value" | "tuple_value":
            items = [read_child(x, f"[{i}]") for i, x in enumerate(value.values)]
            return items if kind == "list_value" else tuple(items)
        case "dict_value":
            return {k: read_child(value.fields[k], f"[{k!r}]") for k in sorted(value.fields)}
        case "named_tuple_value":
            items = [read_child(x.value, f".{x.key}") for x in value.values]
            return make_named_tuple(value.name, tuple(pair.key for pair in value.values))(*items)
        case "type_spec_value" if value.type_spec_class == value.EXTENSION_TYPE_SPEC:
            pairs = (pair.tuple_value.values for pair in value.type_state.tuple_value.values)
            protos = {pair[0].string_value: pair[1] for pair in pairs if len(pair) == 2}
            fields = {key: read_child(x, f".{key}") for key, x in protos.items()}
            return _make_extension_type_tuple(value, name, fields, is_output)
        case "type_spec_value":
            return _make_composite_spec(value, name, read_child(value.type_state, ""))
        case "tensor_shape_value":
            return read_shape(value)
        case "tensor_dtype_value":
            return read_dtype(value)
        case "tensor_value" | "numpy_value":
            return reader.read_tensor(value)
    return value


def _make_extension_type_tuple(
    proto: Proto, name: str, fields: dict[str, Any], is_output: bool
) -> Any:
    """Return a named tuple of the `fields` of a `tf.experimental.ExtensionType`."""
    if "_tf_extension_type_is_packed" in fields:
        raise UnsupportedOpError(
            f"extension type {name!r} must be unpacked, but its spec has the field "
            "'_tf_extension_type_is_packed'"
        )
    if is_output:
        fields = {key: nest for key, nest in fields.items() if _contains_spec(nest)}
    class_name = proto.type_spec_class_name.removesuffix(".Spec").rpartition(".")[2]
    class_name = class_name if class_name.isidentifier() else "ExtensionType"
    return make_named_tuple(class_name, tuple(fields))(*fields.values())


def _contains_spec(nest: Any) -> bool:
    return any(isinstance(leaf, TensorSpec) for leaf in jax.tree.leaves(nest))


def _get_ragged_shapes(shape: PartialShape, ragged_rank: int) -> list[PartialShape]:
    """Return the shapes of the flat values and of each row splits of a ragged tensor."""
    if shape is None:
        return [None] * (ragged_rank + 1)
    prefixes: list[Any] = [shape[: axis + 1] for axis in range(ragged_rank + 1)]
    *row_counts, value_count = (None if None in x else math.prod(x) for x in prefixes)
    splits = [(None if count is None else count + 1,) for count in row_counts]
    return [(value_count, *shape[ragged_rank + 1 :]), *splits]


def _make_composite_spec(proto: Proto, name: str, state: Any) -> Any:
    def make_spec(field: str, dtype: Any, shape: PartialShape = None) -> TensorSpec:
        return TensorSpec(f"{name}.{field}", dtype, shape)

    match proto.type_spec_class, state:
        case proto.VARIABLE_SPEC, (tuple() | None as shape, dtype, *_):
            return VariableSpec(name, dtype, shape)
        case proto.SPARSE_TENSOR_SPEC, (tuple() | None as shape, dtype):
            dense_shape = make_dense_shape_spec(f"{name}.dense_shape", shape)
            return SparseTensor(
                make_spec("indices", INT64), make_spec("values", dtype), dense_shape
            )
        case proto.RAGGED_TENSOR_SPEC, (tuple() | None as shape, dtype, int(rank), splits) if (
            0 <= rank < MAX_RANK
        ):
            values_shape, *shapes = _get_ragged_shapes(shape, rank)
            row_splits = (
                make_spec(f"nested_row_splits[{i}]", splits, x) for i, x in enumerate(shapes)
            )
            return RaggedTensor(make_spec("flat_values", dtype, values_shape), tuple(row_splits))
        case proto.INDEXED_SLICES_SPEC, (_, dtype, indices, shape, _):
            shape_spec = None if shape is None else make_spec("dense_shape", shape)
            return IndexedSlices(
                make_spec("values", dtype), make_spec("indices", indices), shape_spec
            )
    raise UnsupportedOpError(
        f"type spec of {name!r} must describe a supported composite tensor, got "
        f"type_spec_class_name={proto.type_spec_class_name!r}"
    )
