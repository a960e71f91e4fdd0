"""Lowers a `Branch`, such as If or Case, to a `Cond` op."""

import itertools
from typing import TYPE_CHECKING, Any

import jax

from graphlax.control_flow import Branch
from graphlax.errors import InvalidArgumentError
from graphlax.ir.builder import Builder
from graphlax.ir.values import Var
from graphlax.lowering import bounded_joins, type_join
from graphlax.lowering.shape_environment import DataDependentShape
from graphlax.lowering.state_threading import PackedState, pack_state, unpack_state
from graphlax.values import UNDEFINED, Resource

if TYPE_CHECKING:
    from graphlax.lowering.lower_graph import Lowering


def lower_conditional(lowering: "Lowering", branch: Branch) -> list[Any]:
    shape_env = lowering.shape_env
    # A branch on input dimensions is specialized under a guard, as it is for static shapes.
    known_index = branch.index
    if shape_env.scope.input_symbols:
        known_index = shape_env.try_evaluate_sizes(lowering.builder, branch.index) or branch.index
    if isinstance(known_index, Var) and known_index.value is not None:
        index = int(known_index.value)
        with lowering.enter_scope(index):
            return lowering.lower_call(branch.branches[index], branch.operands)

    before, resources = pack_state(list(branch.operands), [lowering.random])
    builders, branch_states = [], []
    for index, graph in enumerate(branch.branches):
        builders.append(lowering.builder.create_nested_builder())
        with lowering.enter_scope(index, builders[-1]):
            try:
                results = lowering.lower_call(graph, unpack_state(before, resources)[0])
                branch_states.append(_pack_branch_results(results, resources))
            except InvalidArgumentError as error:
                lowering.defer_error(error)
                branch_states.append(PackedState([UNDEFINED] * len(graph.results), before.contents))

    for other in branch_states[1:]:
        type_join.unify_input_dimensions(branch_states[0], other)
    # Outside loops, a graph break is cheap and yields exact sizes.
    is_worthwhile = lowering.builder.is_in_loop or not shape_env.can_rerun
    if is_worthwhile and shape_env.can_pad_node(lowering.insertion_point.node):
        _pad_branch_results(lowering, builders, branch_states)
    branch_states = _join_branch_types(builders, branch_states)
    blocks = list(zip(builders, map(jax.tree.leaves, branch_states), strict=True))
    outputs = lowering.builder.build_cond(branch.index, blocks)
    joined = jax.tree.unflatten(jax.tree.structure(branch_states[0]), outputs)
    values = unpack_state(joined, resources)[0]
    return bounded_joins.unpad_arrays(shape_env, lowering.insertion_point, values)


def _pad_branch_results(
    lowering: "Lowering", builders: list[Builder], branch_states: list[PackedState]
) -> None:
    """Replace each result whose shape differs between the branches by a `BoundedArray`."""
    for index, results in enumerate(zip(*(x.values for x in branch_states), strict=True)):
        pairs = itertools.combinations(results, 2)
        axes = {axis for pair in pairs for axis in bounded_joins.find_varying_axes(*pair)}
        for number, result in enumerate(results):
            if axes and isinstance(result, Var) and len(result.shape) > max(axes):
                with lowering.enter_scope((number, index), builders[number]):
                    branch_states[number].values[index] = bounded_joins.pad_array(
                        lowering.shape_env, lowering.insertion_point, result, axes
                    )


def _join_branch_types(
    builders: list[Builder], branch_states: list[PackedState]
) -> list[PackedState]:
    branch_states = branch_states.copy()
    # The last two branches are joined with fully widened types. The others need a second pass.
    for i in [*range(len(branch_states)), *range(len(branch_states) - 2)]:
        for other in branch_states[:i] + branch_states[i + 1 :]:
            branch_states[i] = type_join.widen_state(builders[i], branch_states[i], other)
    for other in branch_states[1:]:
        if mismatch := type_join.find_first_mismatch(branch_states[0], other):
            index, *values = mismatch
            description = "a captured resource" if index is None else f"output[{index}]"
            types = " and ".join(map(type_join.describe_type, values))
            raise DataDependentShape(
                f"{description} must have the same static shape in all branches, got {types}"
            )
    return branch_states


def _pack_branch_results(results: list[Any], resources: list[Resource]) -> PackedState:
    """Pack `results` with one slot each for a new resource, so that slots match across branches."""
    slots = dict.fromkeys(resources)
    for result in results:
        created = (x for x in jax.tree.leaves(result) if isinstance(x, Resource) and x not in slots)
        slots[next(created, Resource(UNDEFINED))] = None
    return pack_state(results, list(slots))[0]
