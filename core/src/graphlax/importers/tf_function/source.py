"""Traces a TensorFlow function for the arguments of a call."""

import copy
import inspect
import logging
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any

import attrs
import tensorflow as tf

from graphlax.caching import Cache
from graphlax.compat.jax_internals.tracing import is_top_level
from graphlax.errors import InvalidArgumentError
from graphlax.importers.pickling.copying import replace_variables
from graphlax.importers.pickling.sources import reduce_source
from graphlax.importers.pickling.traces import TraceArchive, encode_trace
from graphlax.importers.tf_function import closures
from graphlax.importers.tf_function.calls import CallArguments, Shapes
from graphlax.importers.tf_function.graphs import read_concrete_function
from graphlax.importers.tf_function.relaxation import (
    RelaxationError,
    ShapeHistory,
    import_relaxed_trace,
)
from graphlax.importers.tf_function.signatures import (
    PolymorphicFunction,
    read_declared_signature,
)
from graphlax.importers.tf_function.string_arguments import StringArguments, StringInputSelector
from graphlax.importers.tf_function.traces import (
    CallTracer,
    Trace,
    outside_transformations,
    trace_flat_function,
)
from graphlax.importers.tf_function.variables import VariableSet
from graphlax.model import Model, TensorSpec, Variable
from graphlax.op_defs import OpDef

logger = logging.getLogger(__name__)

MAX_TRACES = 256


class TFFunctionSource:
    """The source of a `tf.function`'s models.

    A declared signature has one model. Otherwise there is one for each combination of shapes,
    dtypes and static Python values, until a dimension varies between direct calls. A relaxed trace,
    in which that dimension is unknown, then serves the other shapes (see `relaxation`). Likewise,
    a Python string that varies may become an input (see `string_arguments`).
    """

    def __init__(
        self, function: Any, definitions: Mapping[str, OpDef], supported_ops: Container[str]
    ) -> None:
        if not callable(function):
            hint = "; use `graphlax.load` for a path" if isinstance(function, str) else ""
            raise InvalidArgumentError(
                f"`function` must be callable, got {type(function).__name__}{hint}"
            )
        self._owner = _get_owner(function)
        if isinstance(function.__call__, PolymorphicFunction):
            function = function.__call__
        self.name = _get_function_name(function)
        self._function = function
        self._definitions, self._supported_ops = definitions, supported_ops
        self._variables = VariableSet()
        self._reset_traces()
        self._has_discovered_variables = False
        self._has_modules = self._is_traced = False

        self._variables.add_owner_variables(self._owner)
        with outside_transformations():
            self._declared_signature = read_declared_signature(function)
            if self._declared_signature:
                signature = self._declared_signature.signature
                imported = self._import_flat_function(
                    self._declared_signature.make_flat_function(function), signature.specs
                )
                self._add_trace(None, Trace(*imported, lambda: signature))
        if isinstance(function, PolymorphicFunction):
            for concrete in function._list_all_concrete_functions():
                self._variables.add_variables(concrete.variables)
                self._has_discovered_variables = True

    def _reset_traces(self) -> None:
        self._lock = threading.RLock()
        # Keyed by `_make_trace_key`. The key of a declared signature is None.
        self._cache: Cache[Trace] = Cache(MAX_TRACES)
        # The entries of the cache, for iteration.
        self._traces: weakref.WeakValueDictionary[Hashable, Trace] = weakref.WeakValueDictionary()
        # Keyed by `CallArguments.structure_key`.
        self._histories: Cache[ShapeHistory] = Cache(MAX_TRACES)
        self._string_selector = StringInputSelector()

    def _add_trace(self, key: Hashable, trace: Trace) -> Trace:
        self._traces[key] = trace
        return self._cache.set_value(key, trace)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TFFunctionSource":
        """Return a source for the same TensorFlow function, with variables of its own."""
        result = object.__new__(TFFunctionSource)
        with self._lock:
            variable_set = copy.deepcopy(self._discover_variables(), memo)
            vars(result).update(vars(self), _variables=variable_set)
            traces = dict(self._traces)
        result._reset_traces()
        variables = {variable.name: variable for variable in result.variables}
        for key, trace in traces.items():
            model = replace_variables(trace.model, variables)
            result._add_trace(key, attrs.evolve(trace, model=model))
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            traces = list(self._traces.values())
        if not traces:
            raise InvalidArgumentError(
                f"pickling function {self.name!r} requires at least 1 trace, got 0; call `trace` "
                "with example arguments first, or set `input_signature` on the `tf.function`"
            )
        # The first match runs, so a trace for static sizes must precede one for symbolic sizes.
        traces.sort(key=lambda x: sum((spec.shape or ()).count(None) for spec in x.model.inputs))
        state = {
            "kind": "traces",
            "name": self.name,
            "is_declared": self._declared_signature is not None,
            "traces": [encode_trace(x.archive, x.model, x.get_signature()) for x in traces],
        }
        return reduce_source(state, self.variables)

    @property
    def variables(self) -> Sequence[Variable]:
        return self._discover_variables().variables

    def _discover_variables(self) -> VariableSet:
        if not self._has_discovered_variables:  # No trace has recorded the variables yet.
            with self._lock:
                self._has_discovered_variables = True
                owners = list(closures.find_variable_owners(self._function))
                self._variables.add_discovered_variables(owners)
                self._has_modules = any(map(closures.has_variable_lists, owners))
        return self._variables

    @property
    def may_create_variables(self) -> bool:
        return self._has_modules and not self._is_traced

    def copy_from_tensorflow(self) -> None:
        self._discover_variables().copy_from_tensorflow()

    def copy_to_tensorflow(self) -> None:
        self._discover_variables().copy_to_tensorflow()

    def bind_arguments(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Model, list[Any]]:
        if self._declared_signature:
            return self._traces[None].model, self._declared_signature.signature.bind_arguments(
                args, kwargs
            )
        with self._lock:
            call, trace = self._select_trace(args, kwargs)
        return trace.model, call.arrays

    def specialize_trace(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if self._declared_signature:
            return
        with self._lock:
            call, _ = self._select_trace(args, kwargs)
            if self._cache.get_value(_make_trace_key(call, call.shapes)):
                return
            logger.info(
                "Tracing %s for shapes %s, since a relaxed trace failed", self.name, call.shapes
            )
            self._get_exact_trace(call)

    def _select_trace(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[CallArguments, Trace]:
        strings = StringArguments(args, kwargs)
        if strings.arrays:
            return self._string_selector.select_trace(strings, self)
        call = CallArguments(args, kwargs)
        return call, self.get_trace(call)

    def get_trace(self, call: CallArguments) -> Trace:
        if is_top_level() and call.is_relaxable:
            return self._get_direct_call_trace(call)
        return self._get_exact_trace(call)

    def find_trace(self, call: CallArguments) -> Trace | None:
        trace = self._cache.get_value(_make_trace_key(call, call.shapes))
        history = self._histories.get_value(call.structure_key)
        if trace or not (history and is_top_level() and call.is_relaxable):
            return trace
        return self._cache.get_value(_make_trace_key(call, history.relax_shapes(call.shapes)))

    def import_exact_trace(self, call: CallArguments) -> Trace:
        return self._make_tracer(call).import_trace(call.shapes)

    def _get_exact_trace(self, call: CallArguments) -> Trace:
        key = _make_trace_key(call, call.shapes)
        return self._cache.get_value(key) or self._add_trace(key, self.import_exact_trace(call))

    def _get_direct_call_trace(self, call: CallArguments) -> Trace:
        """Return the cached exact trace, or else a relaxed trace if possible."""
        stored_history = self._histories.get_value(call.structure_key)
        history = stored_history or ShapeHistory(call.shapes)
        shapes = history.relax_shapes(call.shapes)
        if stored_history and (trace := self.find_trace(call)):
            return trace
        if shapes == call.shapes or history.is_rejected:
            trace = self._get_exact_trace(call)
        else:
            # The exact trace comes first, so that TensorFlow raises its static shape errors.
            tracer = self._make_tracer(call)
            exact_trace = tracer.import_trace(call.shapes)
            try:
                trace = import_relaxed_trace(tracer, shapes, exact_trace, self._supported_ops)
            except RelaxationError as error:
                logger.info("Tracing %s for each input shape, since %s", self.name, error)
                history = attrs.evolve(history, is_rejected=True)
                trace, shapes = exact_trace, call.shapes
            self._add_trace(_make_trace_key(call, shapes), trace)
        self._histories.set_value(call.structure_key, history.add_shapes(call.shapes))
        return trace

    def _make_tracer(self, call: CallArguments) -> CallTracer:
        return CallTracer(self._function, call, self._import_flat_function)

    def _import_flat_function(
        self, call_function: Callable[..., Any], specs: Sequence[TensorSpec]
    ) -> tuple[Model, TraceArchive]:
        """Trace and import `call_function`, which takes one tensor for each of `specs`."""
        concrete, structure, outputs = trace_flat_function(call_function, specs)
        self._variables.add_owner_variables(
            self._owner
        )  # Layers build their weights when first called.
        graph, variables, archive = read_concrete_function(
            concrete, self.name, self._variables, self._definitions
        )
        self._has_discovered_variables = self._is_traced = True
        return Model(graph, tuple(specs), variables, tuple(outputs), structure), archive


def _make_trace_key(call: CallArguments, shapes: Shapes) -> Hashable:
    """The last item separates a relaxed trace from the exact trace for symbolic dimensions."""
    return call.structure_key, shapes, shapes == call.shapes


def _get_owner(function: Any) -> Any:
    """Return the instance that `function` is bound to, or else the function itself."""
    inner = getattr(function, "python_function", function)
    method = inner if inspect.ismethod(inner) else getattr(inner, "__wrapped__", None)
    owner: Any = method.__self__ if inspect.ismethod(method) else inner
    # A `tf.function` references its instance through a weak proxy.
    return owner.target if hasattr(owner, "weakrefself_target__") else owner


def _get_function_name(function: Any) -> str:
    if isinstance(function, tf.types.experimental.ConcreteFunction):
        return str(function.graph.name)
    name = getattr(function, "__name__", None) or getattr(function, "name", type(function).__name__)
    return str(name)
