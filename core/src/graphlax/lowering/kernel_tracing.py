"""Traces a kernel once for all nodes with the same op, attributes and operand types.

A kernel may need information from the surrounding program, such as the value of an operand. Its
trace then stops with a query, and the kernel is traced again with the result.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import errors
from graphlax.compat.jax_internals.shape_errors import is_shape_error
from graphlax.context import Message, XlaOpKernelContext
from graphlax.control_flow import Branch, ControlFlowOp, Loop, is_conditional, is_loop
from graphlax.dimensions.scope import Guard, KernelTraceLog, record_comparisons, specialize_size
from graphlax.family import Kernel
from graphlax.graph import Graph, Node
from graphlax.ir import from_jaxpr
from graphlax.ir.values import MAX_INDEX_VECTOR_SIZE, Var
from graphlax.lowering import kernel_queries
from graphlax.lowering.random_state import COUNTER_DTYPE, COUNTER_INDEX, has_seed
from graphlax.lowering.state_threading import PackedState, pack_state, unpack_state
from graphlax.op_defs import Opaque
from graphlax.passes.config import CallMode, CompileConfig
from graphlax.values import Resource, Text, Undefined, is_tensor, pytree, static


@pytree
@attrs.frozen
class SideEffect:
    """A check if `ok` is set, and otherwise a host effect."""

    function: Callable[..., Any] = static()
    values: Sequence[Any] = ()
    ok: Any = None


@pytree
@attrs.frozen
class KernelResult:
    outputs: PackedState
    side_effects: Sequence[SideEffect]


class KernelTrace(NamedTuple):
    function: from_jaxpr.TracedFunction
    # Unflattens the results to a `Query` or a `KernelResult`.
    structure: Any
    guards: Sequence[Guard]


class _QueryPending(BaseException):
    """Stops a trace at a query. It is not an `Exception`, so that kernels do not catch it."""

    def __init__(self, query: kernel_queries.Query) -> None:
        self.query = query


# Emits a function in the current JAX trace: takes the graph, its operands and `check_if`.
PureCall = Callable[[Graph, Sequence[Any], Any], list[Any]]


@attrs.define
class _KernelCompiler:
    """Implements the `Compiler` protocol from the results of earlier queries."""

    node: Node
    config: CompileConfig
    emit_pure_call: PureCall
    query_results: Iterator[Any]
    # The value of each static operand, or None if it is not constant, by the id of its tracer.
    static_operands: dict[int, np.ndarray | None]
    # Contains the `NodeCounter` of a seeded node.
    counter: Resource | None
    side_effects: list[SideEffect] = attrs.Factory(list)

    @property
    def has_runtime_checks(self) -> bool:
        return self.config.options.checks

    @property
    def backend(self) -> str:
        return self.config.backend

    @property
    def supports_host_callbacks(self) -> bool:
        return self.config.mode is not CallMode.EXPORTED

    def _get_query_result(self, query: kernel_queries.Query) -> Any:
        if (result := next(self.query_results, None)) is None:
            raise _QueryPending(query)
        return result.content if isinstance(result, kernel_queries.StaticResult) else result

    def _get_static_value(self, value: Any) -> np.ndarray | None:
        """Return `value` as an array if that needs no query, and otherwise None."""
        if isinstance(value, jax.core.Tracer):
            return self.static_operands.get(id(value))
        if not (is_tensor(value) or np.isscalar(value) or jax.export.is_symbolic_dim(value)):
            raise errors.UnsupportedOpError(
                f"the value that the {self.node.op} kernel reads as a constant must be a numeric "
                f"array or scalar, got type {type(value).__name__}"
            )
        return np.asarray(value)

    def try_get_constant(self, value: Any) -> np.ndarray | None:
        if (static_value := self._get_static_value(value)) is not None or id(
            value
        ) in self.static_operands:
            return static_value
        result = self._get_query_result(kernel_queries.TryConstantQuery(value))
        return None if result is None else result.value

    def is_shape_arithmetic(self, value: Any) -> bool:
        if self._get_static_value(value) is not None:
            return True
        return self._get_query_result(kernel_queries.ShapeArithmeticQuery(value))

    def resolve_constant(
        self, value: Any, speculated_value: Any, input_name: str | None
    ) -> np.ndarray:
        if (static_value := self._get_static_value(value)) is not None:
            return static_value
        for size in value.shape:
            specialize_size(size)
        speculated_value = (
            None if speculated_value is None else jnp.asarray(speculated_value, value.dtype)
        )
        return self._get_query_result(
            kernel_queries.ConstantQuery(value, speculated_value, input_name)
        ).value

    def insert_graph_break(self, size: Any, intermediates: Any) -> tuple[np.ndarray, Any]:
        result, intermediates = self._get_query_result(
            kernel_queries.GraphBreakQuery(size, intermediates)
        )
        return result.content.value, intermediates

    def choose_capacity(self, required_length: Any, current_capacity: int) -> int:
        if (static_value := self._get_static_value(required_length)) is not None:
            return jax.core.max_dim(current_capacity, static_value.item())
        return self._get_query_result(
            kernel_queries.CapacityQuery(required_length, current_capacity)
        )

    def resolve_length(self, length: Any) -> int:
        static_value = self._get_static_value(length)
        return (
            self._get_query_result(kernel_queries.LengthQuery(length)).value
            if static_value is None
            else static_value
        ).item()

    def add_check(self, ok: Any, message: Message, values: Sequence[Any]) -> None:
        if self.has_runtime_checks:
            function = _make_message_formatter(message, is_template=bool(values))
            self.side_effects.append(
                SideEffect(function, list(map(jnp.asarray, values)), _compute_conjunction(ok))
            )

    def add_effect(self, callback: Callable[..., None], values: Sequence[Any]) -> None:
        self.side_effects.append(SideEffect(callback, list(map(jnp.asarray, values))))

    def draw_random_key(self) -> jax.Array:
        stream, position = self._get_query_result(kernel_queries.RandomKeyQuery())
        key = jax.random.wrap_key_data(stream, impl="threefry2x32")
        return jax.random.fold_in(key, position.astype(np.uint32))

    def advance_counter(self, increment: Any) -> jax.Array:
        if self.counter is None:
            raise errors.PluginError(
                "ctx.advance_counter requires a stateful op with a non-zero seed or seed2, got "
                f"op={self.node.op!r}, seed={self.node.attrs.get('seed')!r}, "
                f"seed2={self.node.attrs.get('seed2')!r}"
            )
        if isinstance(before := self.counter.value, Undefined):
            raise errors.UnsupportedOpError(
                kernel_queries.RANDOM_IN_PURE_FUNCTION.format(op=self.node.op)
            )
        total = before.increment + jnp.asarray(increment, COUNTER_DTYPE)
        self.counter.value = before._replace(increment=total)
        return before.compute_counter_value()

    def call_pure_function(
        self, function: Graph, operands: Sequence[Any], check_if: Any
    ) -> list[Any]:
        return self.emit_pure_call(function, operands, check_if)

    def call_function(self, function: Graph, operands: Sequence[Any]) -> list[Any]:
        packed, resources = pack_state(list(operands))
        return unpack_state(
            self._get_query_result(kernel_queries.CallQuery(packed, function)), resources
        )[0]


def _compute_conjunction(ok: Any) -> jax.Array:
    """Compute `jnp.all(ok)`, which itself takes several times as long to trace."""
    ok = jnp.asarray(ok, bool)
    return lax.reduce_and(ok, range(ok.ndim)) if ok.ndim else ok


def _make_message_formatter(message: Message, is_template: bool) -> Callable[..., str]:
    if callable(message):
        return message
    return message.format if is_template else lambda: message


def _is_static_operand(var: Var) -> bool:
    """Return whether the trace key includes the value of `var`, which kernels usually query."""
    return var.size <= MAX_INDEX_VECTOR_SIZE and var.is_integer


def make_trace_key(node: Node, structure: Any, leaves: Sequence[Var]) -> Hashable:
    """Return a key that is equal for nodes that can share a trace."""
    attributes = tuple(
        (k, _make_attribute_key(v)) for k, v in node.attrs.items() if k != COUNTER_INDEX
    )
    types = tuple(
        x if x.value is not None and _is_static_operand(x) else (x.shape, x.dtype) for x in leaves
    )
    return node.op, attributes, structure, types


def _make_attribute_key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, float):
        return repr(value)  # NaN is not equal to itself, and -0.0 is equal to 0.0.
    return tuple(map(_make_attribute_key, value)) if isinstance(value, tuple | list) else value


def trace_kernel(
    kernel: Kernel,
    node: Node,
    structure: Any,
    leaves: Sequence[Var],
    config: CompileConfig,
    call_pure: PureCall,
    log: KernelTraceLog | None,
) -> KernelTrace:
    """Trace `kernel`, and record its comparisons of symbolic dimensions in `log`.

    `structure` and `leaves` are the flattened operands and query results.
    """
    structures = []

    def run_kernel(*arrays: Any) -> list[Any]:
        packed, query_results = structure.unflatten(arrays)
        operands, resources = unpack_state(packed)
        pairs = zip(arrays, leaves, strict=True)
        static_operands = {id(array): var.value for array, var in pairs if _is_static_operand(var)}
        compiler = _KernelCompiler(
            node,
            config,
            call_pure,
            iter(query_results),
            static_operands,
            resources[0] if has_seed(node) else None,
        )
        context = XlaOpKernelContext(node, operands, compiler)
        try:
            with record_comparisons(log) if log else contextlib.nullcontext():
                outputs = _validate_outputs(kernel.function(context), node)
            reject_unread_attributes(kernel, node, context.attrs_read)
            outcome: Any = KernelResult(pack_state(outputs, resources)[0], compiler.side_effects)
        except _QueryPending as pending:
            outcome = pending.query
        results, result_structure = jax.tree.flatten(outcome)
        structures.append(result_structure)
        return results

    with (
        _translate_errors(kernel, node, structure.unflatten(leaves)[0].values),
        jax.default_matmul_precision(config.options.precision),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        traced = from_jaxpr.trace_function(run_kernel, [(x.shape, x.dtype) for x in leaves])
    return KernelTrace(traced, structures[0], list(log.guards) if log else ())


@contextlib.contextmanager
def _translate_errors(kernel: Kernel, node: Node, operands: Sequence[Any]) -> Iterator[None]:
    """Translate the JAX and Python exceptions of `kernel` into graphlax errors."""
    try:
        yield
    except errors.Error:
        raise
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise errors.PluginError(
            f"the {node.op} kernel from family {kernel.family!r} used a traced array as a constant "
            f"({type(error).__name__}). Read constants with ctx.constant_input or ctx.constant."
        ) from error
    except jax.errors.InconclusiveDimensionOperation as error:
        raise errors.DynamicShapeError(f"{node.op} requires a static dimension: {error}") from error
    except NotImplementedError as error:
        raise errors.UnsupportedOpError(str(error)) from error
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        operand_types = set(map(type, operands))
        if Undefined in operand_types:
            index = list(map(type, operands)).index(Undefined)
            raise errors.InvalidArgumentError(
                f"input[{index}] of {node.op} must be defined, got UNDEFINED because its producer "
                "did not run"
            ) from error
        dtypes = node.input_dtypes
        if Text in operand_types or any(dtype is Opaque.STRING for dtype in dtypes):
            raise errors.UnsupportedOpError(
                f"{node.op} does not support strings, got input dtypes "
                f"[{', '.join(map(str, dtypes))}]; graphlax-strings has host kernels for most "
                "structural ops"
            ) from error
        if isinstance(error, AttributeError):
            raise
        if isinstance(error, TypeError) and not is_shape_error(error):
            raise errors.PluginError(
                f"the kernel from family {kernel.family!r} raised TypeError: {error}"
            ) from error
        raise errors.InvalidArgumentError(str(error)) from error


def _validate_outputs(returned: Any, node: Node) -> Any:
    # Pruning and gradient captures have already assumed the semantics of these signatures.
    expected = Loop if is_loop(node) else Branch if is_conditional(node) else None
    if expected and not isinstance(returned, expected):
        raise errors.PluginError(
            f"{node.op} has the signature of a graphlax.{expected.__name__}, so its kernel must "
            f"return one, got {type(returned).__name__}"
        )
    if isinstance(returned, ControlFlowOp):
        return returned
    if not isinstance(returned, list | tuple):
        returned = [] if returned is None else [returned]
    outputs, dtypes = list(returned), node.output_dtypes
    if len(outputs) != len(dtypes):
        raise errors.PluginError(
            f"the {node.op} kernel must return {len(dtypes)} outputs, got {len(outputs)} outputs"
        )
    for index, (output, dtype) in enumerate(zip(outputs, dtypes, strict=True)):
        is_array = isinstance(dtype, np.dtype) and (is_tensor(output) or np.isscalar(output))
        if is_array and (actual := jnp.result_type(output)) != dtype:
            raise errors.PluginError(
                f"output[{index}] of the {node.op} kernel must have dtype {dtype}, got {actual}"
            )
    return outputs


def reject_unread_attributes(kernel: Kernel, node: Node, attrs_read: set[str]) -> None:
    definition = node.definition
    assert definition is not None
    arguments = (*definition.inputs, *definition.outputs)
    implied = {name for x in arguments for name in (x.type_attr, x.number_attr, x.type_list_attr)}
    for name in sorted(node.attrs.keys() - attrs_read - implied - kernel.ignored_attrs):
        value = node.attrs[name]
        is_default = name in definition.defaults and (
            _make_attribute_key(definition.defaults[name]) == _make_attribute_key(value)
        )
        if not is_default and not name.startswith("_"):
            raise errors.UnsupportedOpError(
                f"the attribute {name}={value!r} is not implemented by the {node.op} kernel"
            )
