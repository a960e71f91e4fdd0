"""TensorFlow's protobuf messages, in a private descriptor pool to avoid conflicts with its own."""

import functools
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# The classes exist only at run time.
Proto = Any


@functools.cache
def get_descriptor_pool() -> descriptor_pool.DescriptorPool:
    schemas = (resources.files("graphlax") / "data" / "schemas.binpb").read_bytes()
    private_pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(schemas).file:
        private_pool.Add(file)
    return private_pool


@functools.cache
def get_message_class(name: str) -> Proto:
    """Return the class of the message type `tensorflow.<name>`."""
    descriptor = get_descriptor_pool().FindMessageTypeByName(f"tensorflow.{name}")
    return message_factory.GetMessageClass(descriptor)


def create_message(name: str) -> Proto:
    """Return an empty message of the type `tensorflow.<name>`."""
    return get_message_class(name)()
