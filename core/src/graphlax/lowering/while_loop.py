"""The While compiler: lowers a condition and a body to one `Loop` op.

The body is lowered repeatedly until the carry reaches a fixpoint. Each value starts as a loop
invariant with its initial value, so constants stay constants. A value that one pass finds to change
is carried in the next pass.
"""

import itertools
import logging
from typing import TYPE_CHECKING, Any

import attrs
import jax
import numpy as np

from graphlax import control_flow
from graphlax.errors import InvalidArgumentError
from graphlax.ir import sizes
from graphlax.ir.builder import Builder
from graphlax.ir.ops import MAX_TRIP_COUNT, STEP_DTYPE, Loop, Remark, Remarks
from graphlax.ir.values import Var, make_constant
from graphlax.lowering import bounded_joins, capacities, induction_variables, type_join
from graphlax.lowering.shape_environment import DataDependentShape
from graphlax.lowering.state_threading import PackedState, pack_state, unpack_state
from graphlax.values import Resource

if TYPE_CHECKING:
    from graphlax.lowering.lower_graph import Lowering

logger = logging.getLogger(__name__)

# Many carries change shape only in the first iteration, which can be peeled.
MAX_PEELED_ITERATIONS = 1
# A loop whose shapes change is unrolled if its trip count is provably at most this.
MAX_UNROLLED_ITERATIONS = 32
# Under the caller's `jit`, unrolling is the only way to run such a loop.
MAX_UNROLLED_ITERATIONS_UNDER_JIT = 4096
# The bound of a padded size can grow with its capacity in every round. After this many rounds, a
# run-time guard determines the capacity.
MAX_PADDED_ROUNDS = 4


def lower_while_loop(lowering: "Lowering", loop: control_flow.Loop) -> list[Any]:
    """Lower `loop`. If the shape of a carry changes, peel or unroll the loop, or else pad it."""
    with lowering.enter_scope("before"):
        predicate = _lower_condition(lowering, loop, list(loop.operands))
    state, resources = pack_state(list(loop.operands), [lowering.random])
    if not lowering.shape_env.can_pad_node(lowering.insertion_point.node):
        return _lower_loop_without_padding(lowering, loop, predicate, state, resources)
    try:
        with lowering.builder.roll_back_on_error():
            return _lower_loop_without_padding(lowering, loop, predicate, state, resources)
    except _CarryTypeChanged:
        logger.info("Padding the carries of the loop at %s", lowering.location)
    with lowering.enter_scope("padded"):
        compiler = _LoopCompiler(lowering, loop, resources, predicate, can_pad=True)
        values = compiler.compile_loop(state)
        return bounded_joins.unpad_arrays(lowering.shape_env, lowering.insertion_point, values)


class _CarryTypeChanged(DataDependentShape):
    """The body does not preserve the type of a loop variable."""


def _lower_loop_without_padding(
    lowering: "Lowering",
    loop: control_flow.Loop,
    predicate: Var,
    state: PackedState,
    resources: list[Resource],
) -> list[Any]:
    """Lower `loop` to one `Loop` op if its carry is stable after peeling, or else unroll it."""
    scope = lowering.shape_env.scope
    max_iterations = (
        MAX_UNROLLED_ITERATIONS
        if lowering.shape_env.can_rerun
        else MAX_UNROLLED_ITERATIONS_UNDER_JIT
    )
    shape_errors: list[DataDependentShape] = []
    for step in range(max_iterations + 1):
        if predicate.is_constant_fill(0):
            return unpack_state(state, resources)[0]
        with lowering.enter_scope(step):
            if step <= MAX_PEELED_ITERATIONS:
                try:
                    return _LoopCompiler(lowering, loop, resources, predicate).compile_loop(state)
                except DataDependentShape as error:
                    shape_errors.append(error)
                    logger.info(
                        "The loop at %s has no stable carry: %s", lowering.location, error.message
                    )
            if shape_errors[0].shape_program or predicate.value is None:
                break
            symbol_count = scope.data_dependent_count
            with lowering.enter_scope("unrolled"):
                try:
                    operands = lowering.lower_call(loop.body, unpack_state(state, resources)[0])
                    predicate = _lower_condition(lowering, loop, operands)
                except DataDependentShape:  # Each iteration would need a graph break.
                    break
            if scope.data_dependent_count > symbol_count:  # Or padding, which needs no unrolling.
                break
            state, resources = pack_state(operands, resources)
    raise shape_errors[0]


def _lower_condition(lowering: "Lowering", loop: control_flow.Loop, operands: list[Any]) -> Var:
    results = lowering.lower_call(loop.condition, operands)
    if [type_join.get_abstract_type(result) for result in results] != [((), np.dtype(bool))]:
        actual_types = ", ".join(map(type_join.describe_type, results))
        raise InvalidArgumentError(
            f"loop condition {loop.condition.name!r} must return a scalar bool, not {actual_types}"
        )
    return results[0]


@attrs.define
class _LoopCompiler:
    lowering: "Lowering"
    loop: control_flow.Loop
    resources: list[Resource]
    predicate: Var
    # Whether a carry whose shape changes becomes a `BoundedArray`.
    can_pad: bool = False

    def compile_loop(self, state: PackedState) -> list[Any]:
        lowering, shape_env = self.lowering, self.lowering.shape_env
        is_outermost = not lowering.builder.is_in_loop
        if is_outermost:
            shape_env.padded_queries.clear()
        for _ in range(MAX_PADDED_ROUNDS) if self.can_pad else itertools.count():
            scratch = lowering.builder.create_nested_builder()
            stable, paths, op = self._find_carry_fixpoint(state)
            finals = induction_variables.emit_loop_with_inferred_limit(scratch, op)
            if not capacities.update_capacities(shape_env, scratch.ops, is_outermost):
                break
        # If each size is the same in all iterations, graph breaks are cheaper than padding.
        breaks = list(shape_env.padded_queries.values())
        if is_outermost and shape_env.can_rerun and breaks and all(x.shape_program for x in breaks):
            raise breaks[0]
        lowering.builder.ops += scratch.ops
        if shape_env.scope.data_dependent_count and sizes.find_symbol_dependents(op.body):
            op.remarks.add_entry(Remark("padding", "pads the arrays whose sizes depend on values"))
        carried = dict(zip(paths, finals[1:], strict=True))
        return unpack_state(_replace_leaves(stable, carried), self.resources)[0]

    def _find_carry_fixpoint(self, state: PackedState) -> tuple[PackedState, list[Any], Loop]:
        """Return `state` at its fixpoint type, the paths of the carried leaves, and the loop.

        An enclosing loop lowers this one several times, and each time resumes from the last result.
        """
        lowering, builder = self.lowering, self.lowering.builder
        key = lowering.node_path, type_join.get_abstract_type(state)
        hint, varying = lowering.carry_hints.get(key, (state, set()))
        state, is_first = type_join.widen_state(builder, state, hint), True
        while True:
            initials = {
                path: var for path, var in _get_leaves_by_path(state).items() if path in varying
            }
            op, after = self._lower_body(state, initials, is_first)
            wider = type_join.widen_state(builder, state, after)
            is_stable = type_join.get_abstract_type(wider) == type_join.get_abstract_type(state)
            if is_stable and (mismatch := type_join.find_first_mismatch(state, after)):
                raise _CarryTypeChanged(self._describe_type_change(*mismatch))
            before = _get_leaves_by_path(wider)
            changed = {
                path
                for path, var in _get_leaves_by_path(after).items()
                if before.get(path) is not var
            }
            if is_stable and changed <= varying:
                lowering.carry_hints[key] = state, varying
                return state, list(initials), op
            state, varying, is_first = wider, varying | changed, False

    def _lower_body(
        self, state: PackedState, initials: dict[Any, Var], is_first: bool
    ) -> tuple[Loop, PackedState]:
        """Return the loop that carries `initials`, and the state after one iteration.

        The predicate is the first carry, since the condition runs at the end of each iteration.
        """
        lowering, next_states = self.lowering, []

        def build_body(builder: Builder, step: Var, currents: list[Var], _: Any) -> Any:
            before = _replace_leaves(state, dict(zip(initials, currents[1:], strict=True)))
            builder.is_in_loop = True
            with lowering.enter_scope("body", builder):
                try:
                    operands = bounded_joins.unpad_arrays(
                        lowering.shape_env,
                        lowering.insertion_point,
                        unpack_state(before, self.resources)[0],
                    )
                    operands = lowering.lower_call(self.loop.body, operands)
                    self._require_same_dtypes(before.values, operands)
                    predicate = _lower_condition(lowering, self.loop, operands)
                    after = pack_state(operands, self.resources)[0]
                    after = type_join.widen_state(builder, self._pad_carries(after, before), before)
                except InvalidArgumentError as error:
                    if not is_first:
                        raise _CarryTypeChanged(
                            f"loop body {self.loop.body.name!r} is invalid for the carry types "
                            f"after the first iteration: {error}"
                        ) from error
                    lowering.defer_error(error)
                    predicate, after = make_constant(False), before
            next_states.append(after)
            leaves = _get_leaves_by_path(after)
            # If a leaf changed type, this pass is discarded, but the op must be well formed.
            next_values = [
                leaves[path]
                if type_join.get_abstract_type(leaves.get(path)) == type_join.get_abstract_type(var)
                else var
                for path, var in zip(initials, currents[1:], strict=True)
            ]
            return [predicate, *next_values], []

        limit, remarks = make_constant(MAX_TRIP_COUNT, STEP_DTYPE), Remarks(lowering.location)
        scratch = lowering.builder.create_nested_builder()
        op = scratch.build_loop(
            limit, [self.predicate, *initials.values()], build_body, remarks, predicate_index=0
        )
        return op, next_states[0]

    def _pad_carries(self, after: PackedState, before: PackedState) -> PackedState:
        """Return `after` with each array whose shape differs from that in `before` padded."""
        lowering, values = self.lowering, list(after.values)
        for index, (value, carry) in enumerate(zip(values, before.values, strict=True)):
            if isinstance(value, Var) and isinstance(carry, Var):
                type_join.unify_input_dimensions(value, carry)
            if self.can_pad and (axes := bounded_joins.find_varying_axes(value, carry)):
                insertion_point = lowering.insertion_point.append_label(index)
                values[index] = bounded_joins.pad_array(
                    lowering.shape_env, insertion_point, value, axes, carry
                )
        return after._replace(values=values)

    def _require_same_dtypes(self, before: list[Any], after: list[Any]) -> None:
        for index, (x, y) in enumerate(zip(before, after, strict=False)):
            if isinstance(x, Var) and isinstance(y, Var) and x.dtype != y.dtype:
                raise InvalidArgumentError(self._describe_type_change(index, x, y))

    def _describe_type_change(self, index: int | None, before: Any, after: Any) -> str:
        arguments = self.loop.body.arguments
        name = "a captured resource" if index is None else f"loop variable {arguments[index]!r}"
        before, after = map(type_join.describe_type, (before, after))
        return f"{name} must keep its type {before} across iterations, got {after}"


def _get_leaves_by_path(state: PackedState) -> dict[Any, Var]:
    return dict(jax.tree.leaves_with_path(state))


def _replace_leaves(state: PackedState, replacements: dict[Any, Var]) -> PackedState:
    return jax.tree.map_with_path(lambda path, var: replacements.get(path, var), state)
