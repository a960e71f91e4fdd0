"""The signature that a ConcreteFunction, or a `tf.function` with `input_signature`, declares."""

from collections.abc import Callable, Iterator
from typing import Any

import attrs
import jax
import numpy as np
import tensorflow as tf

from graphlax.errors import UnsupportedOpError
from graphlax.importers.nests import RaggedTensor, SparseTensor
from graphlax.importers.signatures import Signature, get_parameter_defaults, get_positional_names
from graphlax.importers.tf_function.nests import convert_nest_to_pytree, make_spec
from graphlax.model import TensorSpec
from graphlax.op_defs import Opaque

PolymorphicFunction = tf.types.experimental.PolymorphicFunction


@attrs.frozen
class DeclaredSignature:
    signature: Signature
    # The nest of `tf.TypeSpec`s of each parameter, by name.
    tf_specs: dict[str, Any]

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return self.signature.specs

    def make_flat_function(self, function: Any) -> Callable[..., Any]:
        """Return a wrapper of `function` that takes one tensor for each of `specs`."""

        def call_function(*tensors: Any) -> Any:
            remaining = iter(tensors)
            values = {
                name: _substitute_tensors(nest, remaining) for name, nest in self.tf_specs.items()
            }
            args = [values.pop(name) for name in self.signature.positional]
            return function(*args, **values)

        return call_function


def read_declared_signature(function: Any) -> DeclaredSignature | None:
    defaults = {}
    if isinstance(function, PolymorphicFunction) and function.input_signature is not None:
        arg_spec = function.function_spec.fullargspec  # A restored function has no other record.
        defaults = get_parameter_defaults(arg_spec.args, arg_spec.defaults, arg_spec.kwonlydefaults)
        function = function.get_concrete_function()
    if not isinstance(function, tf.types.experimental.ConcreteFunction):
        return None
    function_type = function.function_type
    if function.structured_input_signature is None:
        placeholders = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
        args, kwargs = [tf.TensorSpec(x.shape, x.dtype) for x in placeholders], {}
    else:
        args, kwargs = function.structured_input_signature
    parameters = list(function_type.parameters.values()) if function_type else []
    declared_names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names = get_positional_names(declared_names, len(args))
    tf_specs = dict(zip(names, args, strict=True)) | dict(sorted(kwargs.items()))
    # A parameter beyond the `input_signature` is bound to its default.
    for name in defaults.keys() & tf_specs.keys():
        if not any(isinstance(x, tf.TypeSpec) for x in tf.nest.flatten(tf_specs[name])):
            tf_specs[name] = defaults[name]
    nests = {name: _convert_parameter(name, nest) for name, nest in tf_specs.items()}
    return DeclaredSignature(Signature(nests, tuple(names), defaults), tf_specs)


def make_tf_spec(spec: TensorSpec) -> tf.TensorSpec:
    if spec.dtype is Opaque.STRING:
        return tf.TensorSpec(spec.shape, tf.string)
    if not isinstance(spec.dtype, np.dtype):
        raise UnsupportedOpError(
            f"input {spec.name!r} must be numeric or a string, got {spec.type}"
        )
    return tf.TensorSpec(spec.shape, tf.as_dtype(spec.dtype))


def _convert_parameter(name: str, nest: Any) -> Any:
    def convert_leaf(path: tuple[Any, ...], leaf: Any) -> Any:
        if not isinstance(leaf, tf.TypeSpec):
            return leaf
        components = tf.nest.flatten(leaf, expand_composites=True)
        specs = [make_spec(name + jax.tree_util.keystr(path), spec) for spec in components]
        match leaf:
            case tf.TensorSpec():
                return specs[0]
            case tf.SparseTensorSpec():
                return SparseTensor(*specs)
            case tf.RaggedTensorSpec():
                return RaggedTensor(specs[0], tuple(specs[1:]))
        raise UnsupportedOpError(
            f"spec of input {name!r} must be a TensorSpec, SparseTensorSpec or RaggedTensorSpec, "
            f"got {type(leaf).__name__}"
        )

    return jax.tree.map_with_path(convert_leaf, convert_nest_to_pytree(nest))


def _substitute_tensors(nest: Any, tensors: Iterator[Any]) -> Any:
    def substitute_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, tf.TypeSpec):
            return leaf
        leaf_tensors = [next(tensors) for _ in tf.nest.flatten(leaf, expand_composites=True)]
        return tf.nest.pack_sequence_as(leaf, leaf_tensors, expand_composites=True)

    return tf.nest.map_structure(substitute_leaf, nest)
