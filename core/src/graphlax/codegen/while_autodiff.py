"""A `while` loop that has exact derivatives of every order, in both modes.

Its derivatives are loops of the same kind. `checkpoint_schedule` bounds the memory of reverse mode.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from graphlax.codegen import checkpoint_schedule, vmap_masks
from graphlax.linear_maps import (
    get_abstract_types,
    instantiate_zeros,
    is_inexact,
    is_zero,
    linear_map,
    replace_items,
    select_items,
)

Arrays = list[Any]
Step = Callable[[Arrays, Arrays], Arrays]

_ZERO, _ONE = np.uint32(0), np.uint32(1)


@attrs.frozen(eq=False)
class WhileLoop:
    """`while condition(constants, state): state = step(constants, state)`.

    The functions must not close over a tracer.
    """

    condition: Callable[[Arrays, Arrays], Any]
    step: Step
    # `step` without its checks and effects, for recomputation.
    replay: Step
    # The indices of the arrays of the state that `step` leaves unchanged if `condition` is false.
    masked_indices: Sequence[int] = ()


def emit_while_loop(loop: WhileLoop, constants: Arrays, state: Arrays) -> Arrays:
    """Emit `loop` with its derivative rule, and return the final `state`."""
    return _emit_loop_with_trip_count(loop, constants, state)[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def _emit_loop_with_trip_count(
    loop: WhileLoop, constants: Arrays, state: Arrays
) -> tuple[Any, Arrays]:
    def test_condition(carry: Any) -> Any:
        return loop.condition(constants, carry[1])

    def run_step(carry: Any) -> Any:
        return carry[0] + _ONE, loop.step(constants, carry[1])

    if not loop.masked_indices:
        return lax.while_loop(test_condition, run_step, (_ZERO, state))

    # For a batched condition, JAX would select every array of the state in each iteration.
    def run_masked_step(carry: Any) -> Any:
        is_active, updated = vmap_masks.get_active_mask(test_condition(carry)), run_step(carry)
        count, selected = _select_leaves(is_active, updated, carry)
        masked = select_items(updated[1], loop.masked_indices)
        return count, replace_items(selected, loop.masked_indices, masked)

    return lax.while_loop(
        lambda carry: vmap_masks.get_batch_maximum(test_condition(carry)),
        run_masked_step,
        (_ZERO, state),
    )


def _emit_pytree_loop(
    condition: Callable[[Any], Any], step: Callable[[Any, Any], Any], constants: Any, state: Any
) -> Any:
    """Emit `while condition(state): state = step(constants, state)`, for pytrees."""
    unflatten_constants = functools.partial(jax.tree.unflatten, jax.tree.structure(constants))
    unflatten_state = functools.partial(jax.tree.unflatten, jax.tree.structure(state))

    def run_flat_step(constants: Arrays, state: Arrays) -> Arrays:
        return jax.tree.leaves(step(unflatten_constants(constants), unflatten_state(state)))

    loop = WhileLoop(
        lambda _, state: condition(unflatten_state(state)), run_flat_step, run_flat_step
    )
    return unflatten_state(
        emit_while_loop(loop, jax.tree.leaves(constants), jax.tree.leaves(state))
    )


def _emit_for_loop(
    count: Any, step: Callable[[Any, Any, Any], Any], constants: Any, state: Any
) -> Any:
    """Emit `for i in range(count): state = step(i, constants, state)`."""

    def run_indexed_step(constants: Any, carry: Any) -> Any:
        index, count, state = carry
        return index + _ONE, count, step(index, constants, state)

    initial = _ZERO, count, state
    return _emit_pytree_loop(
        lambda carry: carry[0] < carry[1], run_indexed_step, constants, initial
    )[2]


def _select_leaves(is_active: Any, on_true: Any, on_false: Any) -> Any:
    return jax.tree.map(functools.partial(lax.select, is_active), on_true, on_false)


def _mask_gradients(is_active: Any, arrays: Arrays) -> Arrays:
    """Stop the gradient of `arrays` in inactive batch elements, for higher-order derivatives."""
    return _select_leaves(is_active, arrays, lax.stop_gradient(arrays))


def _allocate_stacks(length: int, types: Sequence[Any]) -> Arrays:
    return [jnp.zeros((length, *x.shape), x.dtype) for x in types]


def _read_stacks(stacks: Arrays, index: Any) -> Arrays:
    return [lax.dynamic_index_in_dim(stack, index, keepdims=False) for stack in stacks]


def _write_stacks(stacks: Arrays, index: Any, elements: Arrays) -> Arrays:
    pairs = zip(stacks, elements, strict=True)
    return [lax.dynamic_update_index_in_dim(stack, element, index, 0) for stack, element in pairs]


def _find_jaxpr_dependencies(jaxpr: Any) -> list[set[int]]:
    """Return, for each result of `jaxpr`, the indices of the arguments that may perturb it."""
    sources = {var: {index} for index, var in enumerate(jaxpr.invars) if is_inexact(var.aval)}

    def get_sources(atom: Any) -> set[int]:
        return set() if isinstance(atom, core.Literal) else sources.get(atom, set())

    for equation in jaxpr.eqns:
        if equation.primitive.name != "stop_gradient":
            union: set[int] = set().union(*map(get_sources, equation.invars))
            sources.update((var, union) for var in equation.outvars if is_inexact(var.aval))
    return list(map(get_sources, jaxpr.outvars))


@attrs.frozen
class _Derivative:
    """The derivative of a loop's final state by its operands: the state, then the constants.

    The residuals are the trip count and the operands.
    """

    replay: Callable[..., Arrays]
    # For each array of the state, the indices of the operands that it depends on in one iteration.
    sources: list[set[int]]

    def find_dependents(self, operands: Collection[int]) -> set[int]:
        reached = {i for i, sources in enumerate(self.sources) if not sources.isdisjoint(operands)}
        return (
            set(operands)
            if reached.issubset(operands)
            else self.find_dependents({*operands, *reached})
        )

    def find_sources(self, operands: Collection[int]) -> set[int]:
        reached = {j for i, sources in enumerate(self.sources) if i in operands for j in sources}
        return (
            set(operands)
            if reached.issubset(operands)
            else self.find_sources({*operands, *reached})
        )

    def make_partial_step(self, operands: Arrays, perturbed: list[int]) -> Callable[[Arrays], Any]:
        """Return a step from the `perturbed` operands to their next values and the next state."""

        def run_partial_step(values: Arrays) -> tuple[Arrays, Arrays]:
            step_inputs = replace_items(operands, perturbed, values)
            state = self.replay(*step_inputs)
            return select_items([*state, *step_inputs[len(state) :]], perturbed), state

        return run_partial_step

    def compute_tangents(self, residuals: Sequence[Any], tangents: Sequence[Any]) -> Arrays:
        (count, *operands), state_count = residuals, len(self.sources)
        perturbed = sorted(
            self.find_dependents([i for i, x in enumerate(tangents) if x is not None])
        )
        carried = [index for index in perturbed if index < state_count]
        tangent_values = instantiate_zeros(
            select_items(tangents, perturbed), select_items(operands, perturbed)
        )

        def run_jvp_step(_: Any, constants: Any, state: Any) -> Any:
            operands, tangents = state[0] + constants[0], state[1] + constants[1]
            function = self.make_partial_step(operands, perturbed)
            _, tangents, next_state = jax.jvp(
                function, [select_items(operands, perturbed)], [tangents], True
            )
            return next_state, tangents[: len(carried)]

        constants = operands[state_count:], tangent_values[len(carried) :]
        _, tangent_values = _emit_for_loop(
            count, run_jvp_step, constants, (operands[:state_count], tangent_values[: len(carried)])
        )
        return replace_items([None] * state_count, carried, tangent_values)

    def compute_cotangents(
        self, reachable: Collection[int], residuals: Sequence[Any], cotangents: Sequence[Any]
    ) -> Arrays:
        (count, *operands), state_count = residuals, len(self.sources)
        required = self.find_sources([i for i, x in enumerate(cotangents) if x is not None])
        perturbed = sorted(required.intersection(reachable))
        zeros = [None] * len(operands)
        if not perturbed:
            return zeros
        initial_cotangents = instantiate_zeros(
            select_items([*cotangents, *zeros[state_count:]], perturbed),
            select_items(operands, perturbed),
        )
        backward_pass = _CheckpointedBackwardPass.from_derivative(self, operands, perturbed)
        return replace_items(
            zeros,
            perturbed,
            backward_pass.propagate_cotangents(
                count, operands[state_count:], operands[:state_count], initial_cotangents
            ),
        )


@attrs.frozen
class _CheckpointedBackwardPass:
    """The backward pass over all iterations. In its methods, `invariants` is `(count, constants)`.

    Under `vmap`, all batch elements follow the schedule of the largest trip count, and mask the
    iterations past their own.
    """

    replay: Callable[..., Arrays]
    # A step that also returns the leaves of its pullback, which are the residuals.
    step_with_residuals: Callable[..., Arrays]
    pullback: jax.tree_util.PyTreeDef
    # By leaf index: the index of the constant that the leaf is, or else its type on the tape.
    constant_leaves: dict[int, int]
    taped_leaves: dict[int, jax.ShapeDtypeStruct]
    chunk_length: np.uint32
    slot_count: int

    @classmethod
    def from_derivative(
        cls, derivative: _Derivative, operands: Arrays, perturbed: list[int]
    ) -> "_CheckpointedBackwardPass":
        def linearize_step(*operands: Any) -> Any:
            function = derivative.make_partial_step(list(operands), perturbed)
            _, pullback, state = jax.vjp(function, select_items(operands, perturbed), has_aux=True)
            return state, pullback

        closed, (state, pullback) = jax.make_jaxpr(linearize_step, return_shape=True)(
            *get_abstract_types(operands)
        )
        constants = {id(var): i for i, var in enumerate(closed.jaxpr.invars[len(state) :])}
        leaves = dict(enumerate(closed.jaxpr.outvars[len(state) :]))
        constant_leaves = {
            index: constants[id(x)] for index, x in leaves.items() if id(x) in constants
        }
        taped = {index: x.aval for index, x in leaves.items() if index not in constant_leaves}
        return cls(
            derivative.replay,
            core.jaxpr_as_fun(closed),
            jax.tree.structure(pullback),
            constant_leaves,
            taped,
            np.uint32(checkpoint_schedule.choose_chunk_length(state, taped.values())),
            checkpoint_schedule.choose_slot_count(state),
        )

    def propagate_cotangents(
        self, count: Any, constants: Arrays, initial: Arrays, cotangents: Arrays
    ) -> Arrays:
        chunk_count = lax.div(
            vmap_masks.get_batch_maximum(count) + (self.chunk_length - _ONE), self.chunk_length
        )
        positions = np.zeros(self.slot_count, np.uint32)
        stack = _ZERO, positions, [lax.broadcast(x, (self.slot_count,)) for x in initial]
        tape = _allocate_stacks(int(self.chunk_length), list(self.taped_leaves.values()))

        def reverse_next_chunk(completed_count: Any, invariants: Any, carry: Any) -> Any:
            (chunk_count, invariants), (stack, tape, cotangents) = invariants, carry
            chunk = chunk_count - completed_count - _ONE
            top, positions, states = self._push_checkpoints(invariants, stack, chunk)
            tape, cotangents = self._reverse_chunk(
                invariants, chunk, _read_stacks(states, top), tape, cotangents
            )
            return (top - _ONE, positions, states), tape, cotangents

        return _emit_for_loop(
            chunk_count,
            reverse_next_chunk,
            (chunk_count, (count, constants)),
            (stack, tape, cotangents),
        )[2]

    def _push_checkpoints(self, invariants: Any, stack: Any, chunk: Any) -> Any:
        """Push checkpoints until the top one is the start of `chunk`."""

        def push_checkpoint(invariants: Any, carry: Any) -> Any:
            chunk, top, positions, states = carry
            start = positions[top]
            stride = checkpoint_schedule.choose_stride(chunk + _ONE - start, top, self.slot_count)
            state = self._replay_steps(
                invariants,
                start * self.chunk_length,
                stride * self.chunk_length,
                _read_stacks(states, top),
            )
            top += _ONE
            positions, *states = _write_stacks([positions, *states], top, [start + stride, *state])
            return chunk, top, positions, states

        def is_before_chunk(carry: Any) -> Any:
            chunk, top, positions, _ = carry
            return positions[top] < chunk

        return _emit_pytree_loop(is_before_chunk, push_checkpoint, invariants, (chunk, *stack))[1:]

    def _replay_steps(self, invariants: Any, first: Any, length: Any, state: Arrays) -> Arrays:
        def replay_step(index: Any, invariants: Any, state: Arrays) -> Arrays:
            first, count, constants = invariants
            is_active = vmap_masks.get_active_mask(first + index < count)
            return _select_leaves(
                is_active, self.replay(*_mask_gradients(is_active, state), *constants), state
            )

        return _emit_for_loop(length, replay_step, (first, *invariants), state)

    def _reverse_chunk(
        self, invariants: Any, chunk: Any, state: Arrays, tape: Arrays, cotangents: Arrays
    ) -> Any:
        """Record the residuals of `chunk` on `tape`, and apply the pullbacks in reverse order."""
        first = chunk * self.chunk_length
        length = lax.min(self.chunk_length, vmap_masks.get_batch_maximum(invariants[0]) - first)

        def record_step(index: Any, invariants: Any, carry: Any) -> Any:
            (first, count, constants), (state, tape) = invariants, carry
            is_active = vmap_masks.get_active_mask(first + index < count)
            results = self.step_with_residuals(*_mask_gradients(is_active, state), *constants)
            next_state, leaves = results[: len(state)], results[len(state) :]
            return _select_leaves(is_active, next_state, state), _write_stacks(
                tape, index, select_items(leaves, self.taped_leaves)
            )

        def apply_pullback(completed_count: Any, invariants: Any, cotangents: Arrays) -> Arrays:
            length, tape, first, count, constants = invariants
            index = length - completed_count - _ONE
            is_active = vmap_masks.get_active_mask(first + index < count)
            leaves = dict(zip(self.taped_leaves, _read_stacks(tape, index), strict=True))
            leaves |= {leaf: constants[i] for leaf, i in self.constant_leaves.items()}
            pullback = self.pullback.unflatten(leaves[leaf] for leaf in sorted(leaves))
            return _select_leaves(
                is_active, pullback(_mask_gradients(is_active, cotangents))[0], cotangents
            )

        _, tape = _emit_for_loop(length, record_step, (first, *invariants), (state, tape))
        return tape, _emit_for_loop(
            length, apply_pullback, (length, tape, first, *invariants), cotangents
        )


def _compute_loop_jvp(loop: WhileLoop, primals: Any, tangents: Any) -> Any:
    (constants, state), state_count = primals, len(primals[1])
    operands, tangents = [*state, *constants], [*tangents[1], *tangents[0]]
    tangents = [x if is_inexact(y) else None for x, y in zip(tangents, operands, strict=True)]

    def replay_step(*operands: Any) -> Arrays:
        return loop.replay(list(operands[state_count:]), list(operands[:state_count]))

    with jax.enable_x64(True):
        count, final = _emit_loop_with_trip_count(loop, constants, state)
        closed = jax.make_jaxpr(replay_step)(*get_abstract_types(operands))
        derivative = _Derivative(core.jaxpr_as_fun(closed), _find_jaxpr_dependencies(closed.jaxpr))
        perturbed = derivative.find_dependents(
            [i for i, x in enumerate(tangents) if not is_zero(x)]
        )
        carried, zeros = sorted(perturbed.intersection(range(state_count))), [None] * state_count
        tangent_values = linear_map(
            lambda residuals, x: select_items(derivative.compute_tangents(residuals, x), carried),
            lambda residuals, y: derivative.compute_cotangents(
                perturbed, residuals, replace_items(zeros, carried, y)
            ),
            [count, *operands],
            tangents,
            get_abstract_types(select_items(state, carried)),
        )
        zero_tangents = jax.tree.map(_make_symbolic_zero, (count, final))
    return (count, final), (
        zero_tangents[0],
        replace_items(zero_tangents[1], carried, tangent_values),
    )


def _make_symbolic_zero(primal: Any) -> Any:
    return jax.custom_derivatives.SymbolicZero(jax.typeof(primal).to_tangent_aval())


_emit_loop_with_trip_count.defjvp(_compute_loop_jvp, symbolic_zeros=True)
