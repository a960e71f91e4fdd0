"""Traces a converted function for the arguments of one call."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
import tensorflow as tf

from graphlax.importers.arguments import NARROWED_DTYPES, make_narrowing_error
from graphlax.importers.dict_order import flatten_in_order
from graphlax.importers.pickling.traces import TraceArchive
from graphlax.importers.signatures import Signature
from graphlax.importers.tf_function.calls import CallArguments, Shapes
from graphlax.importers.tf_function.nests import convert_outputs_to_tensors, make_spec
from graphlax.importers.tf_function.signatures import PolymorphicFunction, make_tf_spec
from graphlax.model import Model, TensorSpec

# The traced code may use JAX itself, as that of `jax2tf` does.
outside_transformations = jax.core.eval_context


@attrs.frozen(eq=False)
class Trace:
    model: Model
    archive: TraceArchive
    # It references the static arguments, which keeps the ids in the trace's key in use.
    get_signature: Callable[[], Signature]


@attrs.frozen
class CallTracer:
    """Traces `function` with the structure, dtypes and static values of `call`."""

    _function: Any
    _call: CallArguments
    _import_flat_function: Callable[
        [Callable[..., Any], Sequence[TensorSpec]], tuple[Model, TraceArchive]
    ]

    def import_trace(self, shapes: Shapes) -> Trace:
        """Return the trace for inputs of `shapes`."""
        function = self._make_tf_function(is_relaxed=shapes != self._call.shapes)

        def call_function(*tensors: Any) -> Any:
            args, kwargs = self._call.rebuild_arguments(tensors)
            return function(*args, **kwargs)

        specs = [
            attrs.evolve(spec, shape=shape)
            for spec, shape in zip(self._call.make_specs(self._function), shapes, strict=True)
        ]
        with outside_transformations():
            try:
                model, archive = self._import_flat_function(call_function, specs)
            except (TypeError, ValueError) as error:
                if narrowed_spec := _find_narrowed_input(call_function, specs, self._call.arrays):
                    raise make_narrowing_error(narrowed_spec.name, narrowed_spec.dtype) from error
                raise
        return Trace(model, archive, self._call.make_signature_factory(self._function, specs))

    def _make_tf_function(self, is_relaxed: bool) -> Any:
        function = self._function
        if not isinstance(function, PolymorphicFunction):
            return tf.function(function)
        if is_relaxed and function._reduce_retracing:
            # Its own generalized trace would be reused, and the Python code would not be observed.
            return function._clone(function.python_function)
        return function


def trace_flat_function(
    call_function: Callable[..., Any], specs: Sequence[TensorSpec]
) -> tuple[Any, jax.tree_util.PyTreeDef, list[TensorSpec]]:
    """Return the ConcreteFunction for `specs`, and the structure and specs of its flat outputs."""
    output_types = []

    def compute_flat_outputs(*tensors: Any) -> list[Any]:
        nest = convert_outputs_to_tensors(call_function(*tensors))
        outputs, structure = flatten_in_order(nest)
        specs = [
            make_spec(_format_output_name(path), x) for path, x in jax.tree.leaves_with_path(nest)
        ]
        output_types.append((structure, specs))
        return outputs

    concrete = tf.function(compute_flat_outputs, autograph=False).get_concrete_function(
        *map(make_tf_spec, specs)
    )
    return concrete, *output_types[-1]


def _format_output_name(path: tuple[Any, ...]) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator="/")
    return name if name[:1].isalpha() else f"output_{name or 0}"


def _find_narrowed_input(
    call_function: Callable[..., Any], specs: Sequence[TensorSpec], arrays: Sequence[Any]
) -> TensorSpec | None:
    """Return an input that a caller's JAX transformation narrowed from 64 bits, or None.

    An input is returned only if `call_function` traces successfully with the 64-bit dtypes.
    """
    traced = [spec for spec, x in zip(specs, arrays, strict=True) if isinstance(x, jax.core.Tracer)]
    for kinds in "fc", "iu", "fciu":  # The floats, the integers, or both.
        wide_dtypes: dict[Any, Any] = {
            narrow: wide for wide, narrow in NARROWED_DTYPES.items() if wide.kind in kinds
        }
        widened_specs = {
            x: attrs.evolve(x, dtype=wide_dtypes[x.dtype]) for x in traced if x.dtype in wide_dtypes
        }
        if widened_specs and _can_trace_function(
            call_function, [widened_specs.get(spec, spec) for spec in specs]
        ):
            return next(iter(widened_specs))
    return None


def _can_trace_function(call_function: Callable[..., Any], specs: Sequence[TensorSpec]) -> bool:
    try:
        tf.function(call_function, autograph=False).get_concrete_function(*map(make_tf_spec, specs))
    except (TypeError, ValueError):
        return False
    return True
