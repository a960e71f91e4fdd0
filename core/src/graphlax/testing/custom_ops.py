"""Adds nodes of a plugin's custom ops to TensorFlow graphs, without loading a C++ op library."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_library, op_def_registry

from graphlax.errors import PluginError
from graphlax.family import OpFamily
from graphlax.op_defs import ArgDef, Opaque, OpDef
from graphlax.registry import get_registry

ATTRIBUTE_TYPES = {bool: "bool", int: "int", float: "float", str: "string", tf.DType: "type"}


@tf.autograph.experimental.do_not_convert
def raw_op(name: str, families: Sequence[OpFamily] = ()) -> Callable[..., Any]:
    """Return `tf.raw_ops.<name>`, or an equivalent for an op that a family added with `define_op`.

    TensorFlow can then trace and save such a node, but not run it. Its outputs have unknown shapes.
    """
    if hasattr(tf.raw_ops, name):
        return getattr(tf.raw_ops, name)
    if not (definition := get_registry(families).definitions.get(name)):
        raise PluginError(f"name must be an op that TensorFlow or a family defines, got {name!r}")

    @tf.autograph.experimental.do_not_convert
    def add_node(**arguments: Any) -> Any:
        if tf.executing_eagerly():
            raise PluginError(
                f"custom op {name!r} must be called inside a tf.function, not in eager mode"
            )
        arguments = {**definition.defaults, **arguments}
        if op_def_registry.get(name) is None:
            _register_op(definition, arguments)
        return op_def_library.apply_op(name, **arguments)

    return add_node


def _register_op(definition: OpDef, arguments: Mapping[str, Any]) -> None:
    """Register `definition` through TensorFlow's C API, as `REGISTER_OP` does."""
    c_api = _load_c_api()
    builder = ctypes.c_void_p(c_api.TF_NewOpDefinitionBuilder(definition.name.encode()))
    for argument in definition.inputs:
        c_api.TF_OpDefinitionBuilderAddInput(builder, _format_argument_spec(argument).encode())
    for argument in definition.outputs:
        c_api.TF_OpDefinitionBuilderAddOutput(builder, _format_argument_spec(argument).encode())
    for name, attribute_type in dict(_infer_attribute_types(definition, arguments)).items():
        c_api.TF_OpDefinitionBuilderAddAttr(builder, f"{name}: {attribute_type}".encode())
    c_api.TF_OpDefinitionBuilderSetIsStateful(builder, definition.is_stateful)
    c_api.TF_OpDefinitionBuilderSetShapeInferenceFunction(builder, _set_unknown_shapes)
    status = ctypes.c_void_p(c_api.TF_NewStatus())
    c_api.TF_RegisterOpDefinition(builder, status)
    c_api.TF_DeleteStatus(status)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
def _set_unknown_shapes(context: int, status: int) -> None:
    pointers = ctypes.c_void_p(context), ctypes.c_void_p(status)
    _load_c_api().TF_ShapeInferenceContextSetUnknownShape(*pointers)


@functools.cache
def _load_c_api() -> ctypes.CDLL:
    path = min(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*"))
    library = ctypes.CDLL(str(path))
    library.TF_NewOpDefinitionBuilder.restype = library.TF_NewStatus.restype = ctypes.c_void_p
    return library


def _format_argument_spec(argument: ArgDef) -> str:
    dtype = argument.dtype.value if isinstance(argument.dtype, Opaque) else argument.dtype
    count_prefix = f"{argument.number_attr} * " if argument.number_attr else ""
    return (
        f"{argument.name}: {count_prefix}{argument.type_list_attr or argument.type_attr or dtype}"
    )


def _infer_attribute_types(
    definition: OpDef, arguments: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """Yield each attribute's name and type, inferred from `arguments`: `define_op` has no types."""
    inputs = {argument.name for argument in definition.inputs}
    yield from (
        (name, _infer_attribute_type(x)) for name, x in arguments.items() if name not in inputs
    )
    for argument in (*definition.inputs, *definition.outputs):
        names = argument.type_attr, argument.number_attr, argument.type_list_attr
        names_and_types = zip(names, ("type", "int", "list(type)"), strict=True)
        yield from ((name, attribute_type) for name, attribute_type in names_and_types if name)


def _infer_attribute_type(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"list({_infer_attribute_type(value[0]) if value else 'int'})"
    if isinstance(value, np.dtype):
        return "type"
    return ATTRIBUTE_TYPES.get(type(value), "func" if callable(value) else "tensor")
