"""Attributes that contain binary data: XLA's protocol buffers, and serialized modules."""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from graphlax import InvalidArgumentError, XlaOpKernelContext

# The field numbers of xla_data.proto, under StableHLO's names for the same fields, so that one
# function accepts both. Fields are integer lists, except those that name a single dimension.
FIELDS = {
    "Convolution": {
        3: "kernel_input_feature_dimension",
        4: "kernel_output_feature_dimension",
        6: "kernel_spatial_dimensions",
        7: "input_batch_dimension",
        8: "input_feature_dimension",
        9: "output_batch_dimension",
        10: "output_feature_dimension",
        11: "input_spatial_dimensions",
        12: "output_spatial_dimensions",
    },
    "Dot": {
        1: "lhs_contracting_dimensions",
        2: "rhs_contracting_dimensions",
        3: "lhs_batching_dimensions",
        4: "rhs_batching_dimensions",
    },
    "Gather": {
        1: "offset_dims",
        2: "collapsed_slice_dims",
        3: "start_index_map",
        4: "index_vector_dim",
        5: "operand_batching_dims",
        6: "start_indices_batching_dims",
    },
    "Scatter": {
        1: "update_window_dims",
        2: "inserted_window_dims",
        3: "scattered_dims_to_operand_dims",
        4: "index_vector_dim",
        5: "input_batching_dims",
        6: "scatter_indices_batching_dims",
    },
    "Sharding": {3: "tile_assignment_dimensions"},
}


def read_binary_attr(ctx: XlaOpKernelContext, name: str) -> bytes:
    return ctx.attr(name).encode(errors="surrogateescape")


def parse_proto_attr(ctx: XlaOpKernelContext, name: str, proto_name: str) -> Any:
    try:
        return _build_proto_class(proto_name).FromString(read_binary_attr(ctx, name))
    except message.DecodeError as error:
        raise InvalidArgumentError(
            f"attribute {name!r} cannot be decoded as a {proto_name} protocol buffer: {error}"
        ) from None


@functools.cache
def _build_proto_class(proto_name: str) -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name=proto_name, syntax="proto3")
    schema = file.message_type.add(name=proto_name)
    for number, name in FIELDS[proto_name].items():
        is_single = name.endswith(("_dim", "_dimension"))
        label = field.LABEL_OPTIONAL if is_single else field.LABEL_REPEATED
        schema.field.add(name=name, number=number, type=field.TYPE_INT64, label=label)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(proto_name))
