"""Converts the eager tensors that a traced function captures to nodes."""

from typing import Any

import numpy as np

from graphlax.errors import UnsupportedOpError
from graphlax.graph import Node
from graphlax.importers.graph_def.nodes import make_constant_node
from graphlax.importers.tf_function.nests import get_dtype
from graphlax.op_defs import Opaque
from graphlax.values import Text


def read_captured_constant(name: str, tensor: Any) -> Node:
    dtype = get_dtype(tensor)
    if dtype is Opaque.STRING:
        items = np.array(tensor.numpy(), object).ravel()
        return make_constant_node(name, Text(tuple(items), tuple(tensor.shape)), dtype)
    if dtype is Opaque.RESOURCE and "Mutex" in str(tensor):  # From a `tf.CriticalSection`.
        return Node(name, "MutexV2", attrs={"container": "", "shared_name": ""})
    if isinstance(dtype, Opaque) or not hasattr(tensor, "numpy"):
        raise UnsupportedOpError(
            f"captured tensor {name!r} must be a variable, a lookup table or a constant, got "
            f"{type(tensor).__name__} of dtype {tensor.dtype.name}; datasets, iterators, queues "
            "and summary writers are not supported, since they need TensorFlow's runtime: pass "
            "each batch as an argument, and write summaries in the caller"
        )
    return make_constant_node(name, np.asarray(tensor.numpy()).view(dtype), dtype)
