"""Emits a program's ops, control flow and checks in the current JAX trace."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.codegen import masked_carries, vmap_masks, while_autodiff
from graphlax.codegen.error_state import (
    CODE_INDEX,
    EFFECT_COUNT_INDEX,
    ErrorStateLayout,
    decode_values_from_words,
    encode_values_as_words,
)
from graphlax.codegen.primitive_binding import bind_op
from graphlax.codegen.strict_numerics import StrictNumerics
from graphlax.compat.workarounds.barriers import make_opaque_zero
from graphlax.ir import from_jaxpr, primitives
from graphlax.ir.builder import Builder
from graphlax.ir.ops import (
    MAX_TRIP_COUNT,
    STEP_DTYPE,
    Apply,
    Block,
    Check,
    Cond,
    Effect,
    Loop,
    Op,
    Region,
)
from graphlax.ir.traversal import has_checks, has_effects, is_pure, may_not_terminate, walk_ops
from graphlax.ir.values import Var, collapse_broadcast

# A scan cannot exit early, so a loop with checks and a larger trip count is emitted as a `while`.
MAX_CHECKED_SCAN_LENGTH = 2**20

# False in a batch element of the caller's `vmap` that would not enter this block if unbatched.
# Such an element must not run an effect, nor enter a loop that may not terminate.
_ACTIVE_MASK = Var((), np.dtype(bool))
# The placeholder for the error state among the inputs and outputs of a nested block.
_ERROR_STATE = Var((), np.dtype(np.int32))
# The outermost block creates this for `force_rounding`, and nested blocks capture it.
_OPAQUE_ZERO = Var((), np.dtype(np.float32))


@attrs.define
class Emitter:
    """Emits one block. It tracks the JAX value of each `Var`, and the error state."""

    values: dict[Var, Any]
    is_differentiable: bool
    layout: ErrorStateLayout | None = None
    error_state: Any = None
    # Whether this recomputes an iteration for a derivative, without its checks and effects.
    is_replay: bool = False
    # JAX cannot order effects across devices.
    has_ordered_effects: bool = True
    is_in_loop: bool = False
    # Whether the caller's JAX code computes `values` in the same XLA program.
    has_traced_inputs: bool = False
    # Omits barriers and workarounds, for code that will be converted to the IR again.
    is_plain: bool = False
    # Computed for the outermost block, and shared with the nested ones.
    strict_numerics: StrictNumerics | None = None
    # The writes that must change nothing where `_ACTIVE_MASK` is false.
    masked_writes: frozenset[Op] = frozenset()

    def get_value(self, var: Var) -> Any:
        if var is _ERROR_STATE:
            return self.error_state
        if var in self.values or var.value is None:
            return self.values[var]
        collapsed = collapse_broadcast(var.value)
        return collapsed if collapsed.shape == var.shape else jnp.broadcast_to(collapsed, var.shape)

    def emit_ops(self, ops: Sequence[Op], results: Sequence[Var]) -> list[Any]:
        """Emit `ops`, and return the JAX values of `results`."""
        if self.strict_numerics is None:
            self.strict_numerics = StrictNumerics(
                ops, self.values if self.has_traced_inputs else ()
            )
            if self.strict_numerics.needs_opaque_zero and not self.is_plain:
                self.values[_OPAQUE_ZERO] = make_opaque_zero()
        for op in ops:
            with jax.named_scope(op.source) if op.source else contextlib.nullcontext():
                self._emit_op(op)
        return list(map(self.get_value, results))

    def _emit_region(self, op: Region) -> None:
        threaded, template = self._get_threaded_vars(op.body), self._make_child_emitter({})
        inputs = [*self._get_captured_values(op.operands), *threaded]
        outputs = [*op.outputs, *threaded]

        def emit_body(*arrays: Any) -> Any:
            with jax.enable_x64(True):
                child = template._make_child_emitter(dict(zip(inputs, arrays, strict=True)))
                return child.emit_ops(op.body, outputs)

        self._set_values(outputs, op.lower(emit_body, inputs, list(map(self.get_value, inputs))))

    def _set_values(self, variables: Sequence[Var], values: Sequence[Any]) -> None:
        self.values.update(zip(variables, values, strict=True))
        self.error_state = self.values.pop(_ERROR_STATE, self.error_state)

    def _make_child_emitter(self, values: dict[Var, Any], **changes: Any) -> "Emitter":
        child = attrs.evolve(self, values={}, error_state=None, **changes)
        child._set_values(list(values), list(values.values()))
        return child

    def _get_threaded_vars(self, ops: Sequence[Op]) -> list[Var]:
        """Return the error state's placeholder in a list, or an empty list if `ops` do not need it.

        A loop without checks may need it too, since it may not terminate on invalid values.
        """
        is_needed = self.error_state is not None and (not is_pure(*ops) or may_not_terminate(*ops))
        return [_ERROR_STATE] if is_needed else []

    def _get_captured_values(self, variables: Sequence[Var]) -> dict[Var, Any]:
        return {
            var: self.values[var]
            for var in (*variables, _OPAQUE_ZERO, _ACTIVE_MASK)
            if var in self.values
        }

    def _make_mask_entry(
        self, compute_predicate: Callable[[], Any], ops: Sequence[Op], is_required: bool = False
    ) -> dict[Var, Any]:
        """Return the `_ACTIVE_MASK` entry of a conditionally executed block, if `ops` need it."""
        is_queried = (
            isinstance(op, Apply) and op.name == primitives.IS_ACTIVE for op in walk_ops(ops)
        )
        if not self.is_differentiable or not (
            is_required or has_effects(*ops) or may_not_terminate(*ops) or any(is_queried)
        ):
            return {}
        is_active = vmap_masks.get_active_mask(compute_predicate())
        return {_ACTIVE_MASK: is_active & self.values.get(_ACTIVE_MASK, np.True_)}

    def _emit_op(self, op: Op) -> None:
        reports_errors = self.error_state is not None and not self.is_replay
        match op:
            case Apply():
                self._set_values(op.outputs, self._emit_apply_op(op))
            case Cond():
                self._emit_cond_op(op)
            case Region():
                self._emit_region(op)
            case Loop() if _should_emit_scan(op):
                self._emit_scan(op)
            case Loop():
                self._emit_while_op(op)
            case Check() if self.layout and reports_errors:
                values = list(map(self.get_value, op.values))
                self.error_state = self.layout.record_check(
                    self.error_state, op, self.get_value(op.predicate), values
                )
            case Effect() if reports_errors:
                self._emit_effect(op)

    def _emit_apply_op(self, op: Apply) -> Sequence[Any]:
        assert self.strict_numerics is not None
        operands: Sequence[Any] = list(map(self.get_value, op.operands))
        if op.name == primitives.IS_ACTIVE:
            return [jnp.broadcast_to(self.values.get(_ACTIVE_MASK, np.True_), op.output.shape)]
        if op in self.masked_writes:
            operands = masked_carries.mask_write(op, self.values[_ACTIVE_MASK], operands)
        if self.is_plain:
            return self._bind_op(op, operands)
        zero = self.values.get(_OPAQUE_ZERO)
        operands = self.strict_numerics.guard_operands(op, operands, zero)
        return self.strict_numerics.guard_outputs(op, self._bind_op(op, operands))

    def _bind_op(self, op: Apply, operands: Sequence[Any]) -> Sequence[Any]:
        return bind_op(
            op,
            operands,
            _insert_rounding_barriers,
            is_differentiable=self.is_differentiable,
            is_in_loop=self.is_in_loop,
            is_plain=self.is_plain,
        )

    def _emit_effect(self, op: Effect) -> None:
        variables, function = [var.clone_var() for var in op.operands], op.callback

        def run_callback(is_pending: Any, *words: Any) -> None:
            if is_pending:
                function(
                    *decode_values_from_words(
                        np.concatenate([np.zeros(0, np.int32), *words]), variables
                    )
                )

        is_running = (self.error_state[CODE_INDEX] == 0) & self.values.get(_ACTIVE_MASK, np.True_)
        words = encode_values_as_words(list(map(self.get_value, op.operands)))
        is_pending = is_running & (self.error_state[EFFECT_COUNT_INDEX] >= 0)
        jax.debug.callback(run_callback, is_pending, *words, ordered=self.has_ordered_effects)
        self.error_state = (
            jnp.asarray(self.error_state).at[EFFECT_COUNT_INDEX].add(is_running.astype(np.int32))
        )

    def _emit_cond_op(self, op: Cond) -> None:
        index, outer = self.get_value(op.index), self._get_captured_values(op.operands)
        threaded = self._get_threaded_vars([op])
        outer |= dict.fromkeys(threaded, self.error_state)

        def emit_branch(branch_index: int, block: Block) -> list[Any]:
            child = self._make_child_emitter(
                outer | self._make_mask_entry(lambda: index == branch_index, block.ops)
            )
            return child.emit_ops(block.ops, [*block.results, *threaded])

        branches = [functools.partial(emit_branch, *pair) for pair in enumerate(op.branches)]
        self._set_values([*op.outputs, *threaded], lax.switch(index, branches))

    def _emit_iteration(
        self, op: Loop, values: dict[Var, Any], state: Sequence[Any], **changes: Any
    ) -> tuple[list[Any], list[Any]]:
        """Emit one iteration of `op`, and return the next `state` and the scan output slices.

        `state` is the iteration index, the carries, and the error state if it is threaded.
        """
        carry_count = len(op.carries)
        threaded = [_ERROR_STATE] if len(state) > 1 + carry_count else []
        values = values | dict(
            zip([*op.parameters[: 1 + carry_count], *threaded], state, strict=True)
        )
        child = self._make_child_emitter(values, is_in_loop=True, **changes)
        results = child.emit_ops(op.body, op.results)
        index = state[0] + STEP_DTYPE.type(-1 if op.reverse else 1)
        return [index, *results[:carry_count], *map(child.get_value, threaded)], results[
            carry_count:
        ]

    def _make_initial_state(self, op: Loop, threaded: list[Var]) -> list[Any]:
        first = STEP_DTYPE.type((op.trip_count or 0) - 1 if op.reverse else 0)
        return [first, *map(self.get_value, [*(carry.initial for carry in op.carries), *threaded])]

    def _emit_scan(self, op: Loop) -> None:
        outer, template = self._get_captured_values(op.captures), self._make_child_emitter({})
        inputs, constants = [*outer, *(x.row for x in op.scan_inputs)], list(outer.values())

        def emit_step(constants: list[Any], state: list[Any], slices: list[Any]) -> Any:
            return template._emit_iteration(
                op, dict(zip(inputs, constants + slices, strict=True)), state
            )

        arrays = [self.get_value(x.array) for x in op.scan_inputs]
        threaded = self._get_threaded_vars([op])
        initial_state = self._make_initial_state(op, threaded)
        state, stacked = (op.lower_scan or lower_scan)(
            op, emit_step, constants, initial_state, arrays
        )
        self._set_values([*(carry.final for carry in op.carries), *threaded], state[1:])
        self._set_values([x.array for x in op.scan_outputs], stacked)
        self._set_values([op.iteration_count], [self.get_value(op.limit)])

    def _emit_while_op(self, op: Loop) -> None:
        outer, threaded = self._get_captured_values(op.captures), self._get_threaded_vars([op])
        captures, template = list(outer), self._make_child_emitter({})

        def emit_condition(constants: Sequence[Any], state: Sequence[Any]) -> Any:
            terms = [] if op.limit.is_constant_fill(MAX_TRIP_COUNT) else [state[0] < constants[0]]
            terms += [] if op.predicate_index is None else [state[1 + op.predicate_index]]
            terms += [state[-1][CODE_INDEX] == 0] if threaded else []
            terms += [constants[-1]] if _ACTIVE_MASK in captures else []
            return functools.reduce(lax.bitwise_and, terms) if terms else np.True_

        def emit_step(
            constants: Sequence[Any],
            state: Sequence[Any],
            writes: frozenset[Op] = frozenset(),
            **changes: Any,
        ) -> list[Any]:
            values = dict(zip(captures, constants[1:], strict=True))
            values |= template._make_mask_entry(
                lambda: emit_condition(constants, state), op.body, is_required=bool(writes)
            )
            changes["masked_writes"] = template.masked_writes | writes
            return template._emit_iteration(op, values, state, **changes)[0]

        constants, state = (
            [self.get_value(op.limit), *outer.values()],
            self._make_initial_state(op, threaded),
        )
        if self.is_differentiable:
            replay = functools.partial(emit_step, is_replay=True)
            carry_indices, writes = masked_carries.find_maskable_carries(op)
            step = functools.partial(emit_step, writes=writes)
            masked_indices = [1 + index for index in carry_indices]
            loop = while_autodiff.WhileLoop(emit_condition, step, replay, masked_indices)
            state = while_autodiff.emit_while_loop(loop, constants, state)
        else:
            state = lax.while_loop(
                lambda x: emit_condition(constants, x), lambda x: emit_step(constants, x), state
            )
        self._set_values(
            [op.iteration_count, *(carry.final for carry in op.carries), *threaded], state
        )


@functools.lru_cache(maxsize=256)
def _insert_rounding_barriers(jaxpr: Any) -> Any:
    """Emit a jaxpr again, with the barriers of `StrictNumerics`, if a product in it needs one."""
    builder, parameters = Builder(True), [Var(x.shape, x.dtype) for x in jaxpr.in_avals]
    results = builder.splice_trace(from_jaxpr.convert_jaxpr(jaxpr), parameters)
    if not StrictNumerics(builder.ops).needs_opaque_zero:
        return jaxpr

    def emit_body(*arrays: Any) -> list[Any]:
        emitter = Emitter(dict(zip(parameters, arrays, strict=True)), is_differentiable=True)
        return emitter.emit_ops(builder.ops, results)

    return jax.make_jaxpr(emit_body)(*jaxpr.in_avals)


def lower_scan(
    loop: Loop,
    step: Callable[..., Any],
    constants: list[Any],
    carry: list[Any],
    arrays: list[Any],
    unroll: int = 1,
) -> Any:
    """Emit `loop` as a `lax.scan` of `step`. This is the default `ScanLowering`."""
    body = functools.partial(step, constants)
    return lax.scan(body, carry, arrays, loop.trip_count, loop.reverse, unroll)


def _should_emit_scan(op: Loop) -> bool:
    if op.trip_count is None:
        return False
    needs_scan = op.scan_inputs or op.scan_outputs or op.reverse
    return bool(needs_scan or op.trip_count <= MAX_CHECKED_SCAN_LENGTH or not has_checks(op))
