"""Regenerate the protobuf schemas and op definitions in graphlax/data from TensorFlow.

Run it with no arguments after upgrading TensorFlow, and commit the result.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import tensorflow as tf
from google.protobuf import descriptor_pb2
from tensorflow.core.example import example_pb2
from tensorflow.core.framework import op_def_pb2
from tensorflow.core.protobuf import saved_model_pb2, tensor_bundle_pb2, trackable_object_graph_pb2
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.training import checkpoint_state_pb2

from graphlax.importers.graph_def.attributes import read_op_definition
from graphlax.op_defs import Opaque

DATA_DIRECTORY = Path(__file__).parents[1] / "core" / "src" / "graphlax" / "data"
ROOT_MODULES = [
    saved_model_pb2,
    tensor_bundle_pb2,
    trackable_object_graph_pb2,
    checkpoint_state_pb2,
    example_pb2,
]


def serialize_schemas() -> bytes:
    """Serialize the descriptors that `ROOT_MODULES` require, each after its dependencies."""
    files: dict[str, descriptor_pb2.FileDescriptorProto] = {}

    def add_file(file: Any) -> None:
        for dependency in file.dependencies:
            add_file(dependency)
        files.setdefault(
            file.name, descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
        )

    for module in ROOT_MODULES:
        add_file(module.DESCRIPTOR)
    return descriptor_pb2.FileDescriptorSet(file=files.values()).SerializeToString()


def list_registered_ops() -> Iterator[Any]:
    buffer = pywrap_tf_session.TF_GetAllOpList()
    return iter(op_def_pb2.OpList.FromString(pywrap_tf_session.TF_GetBuffer(buffer)).op)


def encode_value(value: Any) -> Any:
    match value:
        case Opaque():
            return {"$opaque": value.value}
        case np.dtype():
            return {"$dtype": value.name}
        case np.ndarray():
            return {"$array": value.tolist(), "of": value.dtype}
    fields = attrs.asdict(value, recurse=False)
    return {key: item for key, item in fields.items() if isinstance(item, np.dtype) or item}


def format_row(proto: Any) -> str:
    fields = encode_value(read_op_definition(proto))
    name = fields.pop("name")
    if "defaults" in fields:
        fields["defaults"] = dict(sorted(fields["defaults"].items()))
    return f"{name}\t{json.dumps(fields, default=encode_value, separators=(',', ':'))}\n"


def main() -> None:
    (DATA_DIRECTORY / "schemas.binpb").write_bytes(serialize_schemas())
    rows = sorted(format_row(op) for op in list_registered_ops() if not re.match("_?Mkl", op.name))
    (DATA_DIRECTORY / "ops.tsv").write_text("".join(rows), "utf-8")
    print(f"{len(rows)} ops from TensorFlow {tf.__version__}")


if __name__ == "__main__":
    main()
