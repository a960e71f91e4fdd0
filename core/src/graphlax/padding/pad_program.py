"""Copies a program with symbolic dimensions, with each array at its capacity in a `Bucket`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.dimensions.dimension import Dimension, find_data_dependent_symbols, has_dimensions
from graphlax.dimensions.polynomial import Symbol
from graphlax.dimensions.scope import Guard
from graphlax.ir import from_jaxpr, sizes
from graphlax.ir.builder import Builder, ValueMap
from graphlax.ir.ops import Apply, Loop, Op, PaddingGuardFailure, Program, relaxed_numerics
from graphlax.ir.values import Var, make_constant
from graphlax.padding.bucket import Bucket, resize_buffer
from graphlax.padding.errors import PaddingUnsupported
from graphlax.padding.function_padder import FunctionPadder
from graphlax.padding.rules import FUNCTION_RULES, RULES
from graphlax.padding.rules.elementwise import ELEMENTWISE
from graphlax.padding.rules.rule_table import Rule, bind_padded_operands

_COMPARISONS = {">=": lax.ge, "==": lax.eq, "!=": lax.ne}

# Takes a builder, a data-dependent symbol, its value and its proved maximum. Returns the capacity,
# which it guards if that is smaller.
CapacityPolicy = Callable[[Builder, Symbol, Var, int], int]


@attrs.define
class PaddingState:
    """What the builders of all blocks of one padded program share."""

    bucket: Bucket
    choose_capacity: CapacityPolicy
    # The ops that were emitted for arrays whose shapes contain each data-dependent symbol.
    padded_ops: dict[Symbol, list[Op]] = attrs.Factory(dict)
    rule_traces: dict[Any, from_jaxpr.TracedFunction] = attrs.Factory(dict)


class PaddingBuilder(Builder):
    """A builder whose `copy_ops` replaces each op on symbolic shapes by its padding rule."""

    def __init__(
        self, state: PaddingState, is_differentiable: bool, parent: Builder | None = None
    ) -> None:
        super().__init__(is_differentiable, parent)
        self._state, self._bucket = state, state.bucket

    def create_nested_builder(self) -> "PaddingBuilder":
        return PaddingBuilder(self._state, self.is_differentiable, self)

    def copy_ops(self, ops: Iterable[Op], value_map: ValueMap) -> ValueMap:
        outer_source = self.source
        for op in ops:
            self.source = op.source or outer_source
            if isinstance(op, Apply) and op.instruction.primitive is sizes.DEFINE_SYMBOL:
                self._define_symbol(op.params["symbol"], value_map[op.operands[0]])
            elif isinstance(op, Apply) and (dimensions := sizes.list_dimensions(op)):
                outputs = self._pad_op(op, dimensions, value_map.map_values(op.operands))
                value_map.update(zip(op.outputs, outputs, strict=True))
            else:
                start = len(self.ops)
                super().copy_ops([op], value_map)
                if isinstance(op, Loop):
                    self._record_padded_ops([var.shape for var in op.operands], start)
        self.source = outer_source
        return value_map

    def _define_symbol(self, symbol: Symbol, size: Var) -> None:
        self.set_symbol_value(symbol, size)
        max_size = min(size.bounds[1], symbol.bounds[1])
        if (join_capacity := symbol.origin.join_capacity) is not None:
            max_size = min(max_size, self._bucket.compute_capacity(join_capacity))
        capacity = self._state.choose_capacity(self, symbol, size, max_size)
        self._bucket.add_symbol(
            symbol, (min(max(size.bounds[0], symbol.bounds[0]), capacity), capacity)
        )
        for guard in self._bucket.scope.find_definition_guards(symbol):
            emit_guard(self, guard, symbol.origin.location)

    def _pad_op(self, op: Apply, dimensions: list[Dimension], operands: list[Var]) -> Sequence[Var]:
        symbols, start = find_data_dependent_symbols(dimensions), len(self.ops)
        try:
            for symbol in symbols:
                if self.get_symbol_value(symbol) is None:
                    raise NotImplementedError(
                        f"the size {symbol} is used outside of the branch or loop that computes it"
                    )
            self._check_nonnegative_sizes(op)
            outputs = self._apply_rule(op, operands)
        except NotImplementedError as error:
            raise PaddingUnsupported(str(error), symbols, op) from error
        self._record_padded_ops(dimensions, start)
        return outputs

    def _record_padded_ops(self, dimensions: Any, start: int) -> None:
        for symbol in find_data_dependent_symbols(dimensions):
            self._state.padded_ops.setdefault(symbol, []).extend(self.ops[start:])

    def _check_nonnegative_sizes(self, op: Apply) -> None:
        for size in (size for shape in sizes.list_output_shapes(op) for size in shape):
            symbols = find_data_dependent_symbols(size)
            if isinstance(size, Dimension) and symbols and self._bucket.compute_bounds(size)[0] < 0:
                emit_guard(self, Guard(">=", size), symbols.pop().origin.location)

    def _specialize_op(self, op: Apply) -> Apply:
        """Return `op` with each dimension that has only one value in the bucket as an integer."""
        specialize = self._bucket.specialize_sizes
        operands, outputs = (
            [Var(specialize(var.shape), var.dtype) for var in variables]
            for variables in (op.operands, op.outputs)
        )
        instruction = attrs.evolve(op.instruction, parameters=specialize(op.instruction.parameters))
        return Apply(instruction, operands, outputs)

    def _apply_rule(self, op: Apply, operands: list[Var]) -> Sequence[Var]:
        capacity, has_function_rule = self._bucket.compute_capacity, op.name in FUNCTION_RULES
        op = op if has_function_rule else self._specialize_op(op)
        types = [(capacity(var.shape), var.dtype) for var in op.outputs]
        rule = self._run_function_rule if has_function_rule else RULES.get(op.name)
        is_dynamic = bool(sizes.list_dimensions(op))
        is_masked = is_dynamic and self.is_differentiable and any(map(_is_inexact, op.outputs))
        is_static = not is_dynamic and op.name != sizes.RESIZE.name
        if is_static or (rule is bind_padded_operands and not is_masked):
            parameters = capacity(op.instruction.parameters)
            instruction = attrs.evolve(op.instruction, parameters=parameters)
            return self.apply_instruction(instruction, operands, types)
        if rule is None:
            raise NotImplementedError(
                f"primitive {op.name!r} has no padding rule, so it requires static dimensions, got "
                f"operands {[var.type for var in op.operands]}"
            )
        key = op.instruction, *((var.shape, var.dtype) for var in (*op.operands, *op.outputs))
        if key not in self._state.rule_traces:
            self._state.rule_traces[key] = from_jaxpr.trace_function(
                functools.partial(_run_rule, rule, self._bucket, op, is_masked),
                [(x.shape, x.dtype) for x in operands],
            )
        return self.splice_trace(self._state.rule_traces[key], operands)

    def _run_function_rule(self, bucket: Bucket, op: Apply, *operands: Any) -> Any:
        symbols = sorted(
            {symbol for size in sizes.list_dimensions(op) for symbol in size.symbols},
            key=lambda symbol: symbol.serial,
        )
        values = [jnp.asarray(bucket.scope.make_size({(x,): 1}), sizes.SIZE_DTYPE) for x in symbols]
        # The cost of `op` includes that of its functions, so their ops are not recorded.
        state = attrs.evolve(self._state, padded_ops={})
        create_builder = functools.partial(PaddingBuilder, state, self.is_differentiable)
        padder = FunctionPadder(bucket, self.is_differentiable, create_builder, symbols, values)
        with relaxed_numerics() if op.instruction.is_relaxed else contextlib.nullcontext():
            return FUNCTION_RULES[op.name](padder, op, *operands)


def pad_program(
    program: Program, state: PaddingState, output_symbols: Sequence[Symbol], is_differentiable: bool
) -> Program:
    """Return `program` with static shapes.

    Its last parameters, one for each input symbol, become one int32 vector. The values of
    `output_symbols`, if there are any, become one more result.
    """
    bucket, builder = state.bucket, PaddingBuilder(state, is_differentiable)
    symbols = bucket.scope.input_symbols
    arrays = program.parameters[: len(program.parameters) - len(symbols)]
    value_map = ValueMap(
        {
            x: Var(bucket.compute_capacity(x.shape), x.dtype)
            for x in arrays
            if has_dimensions(x.shape)
        }
    )
    size_vector = Var([len(symbols)], np.dtype(np.int32))
    for index, symbol in enumerate(symbols):
        element = builder.emit_reshape(builder.emit_slice(size_vector, 0, index, index + 1), ())
        bounds = bucket.compute_bounds(bucket.scope.make_size({(symbol,): 1}))
        low, high = (make_constant(bound, element.dtype) for bound in bounds)
        # The clamp changes no value. It gives range analysis the bounds.
        size = builder.emit_convert(
            builder.emit_call(lax.clamp, low, element, high), sizes.SIZE_DTYPE
        )
        builder.set_symbol_value(symbol, size)
        value_map[program.parameters[len(arrays) + index]] = size
    results = builder.copy_ops(program.ops, value_map).map_values(program.results)
    if output_symbols:
        values = [builder.get_symbol_value(symbol) for symbol in output_symbols]
        if None in values:
            message = "an output has a size that is computed inside a branch or loop"
            raise PaddingUnsupported(message, output_symbols)
        results.append(builder.emit_call(jnp.stack, values))
    return Program([*value_map.map_values(arrays), size_vector], builder.ops, results)


def _run_rule(rule: Rule, bucket: Bucket, op: Apply, is_masked: bool, *operands: Any) -> list[Any]:
    if is_masked:
        pairs = zip(operands, op.operands, strict=True)
        operands = tuple(_mask_cotangent(bucket, op, *pair) for pair in pairs)
    outputs = jax.tree.leaves(rule(bucket, op, *operands))
    return [
        resize_buffer(x, bucket.compute_capacity(var.shape))
        for x, var in zip(outputs, op.outputs, strict=True)
    ]


def _mask_cotangent(bucket: Bucket, op: Apply, x: Any, var: Var) -> Any:
    """Zero the padding of an operand, so that its derivative discards the cotangent's padding.

    That may be NaN, as in `0 * inf`, and the transpose of a broadcast would add it to valid values.
    """
    if not _is_inexact(var):
        return x
    shape = var.shape
    if op.name in ELEMENTWISE and op.name != "bitcast_convert_type":
        shape = op.output.shape
        x = jnp.broadcast_to(x, bucket.compute_capacity(shape))
    return bucket.mask_padding(x, shape, range(len(shape)), 0)


def _is_inexact(var: Var) -> bool:
    return bool(jnp.issubdtype(var.dtype, np.inexact))


def emit_guard(builder: Builder, guard: Guard, location: str) -> None:
    """Append the check of `guard`, whose symbols must be defined in `builder`."""
    if any(builder.get_symbol_value(symbol) is None for symbol in guard.size.symbols):
        message = f"the guard {guard} relates sizes that are computed in different blocks"
        raise PaddingUnsupported(message, find_data_dependent_symbols(guard.size))
    size, zero = builder.emit_size(guard.size), make_constant(0, sizes.SIZE_DTYPE)
    predicate = builder.emit_call(_COMPARISONS[guard.relation], size, zero)
    message = f"a size that depends on values must satisfy {guard}, which the program assumes"
    builder.add_check(predicate, PaddingGuardFailure(lambda: message, location, set()))
