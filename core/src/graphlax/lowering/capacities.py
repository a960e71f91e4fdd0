"""Chooses the capacities of lists and padded arrays.

A capacity is a proved bound, else the user's bound, else a speculation that a guard checks.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from graphlax.dimensions.dimension import find_data_dependent_symbols
from graphlax.dimensions.polynomial import Symbol
from graphlax.dimensions.scope import MAX_DIMENSION, is_known_at_least
from graphlax.ir.builder import Builder
from graphlax.ir.ops import Check, GuardFailure, Loop, Op
from graphlax.ir.values import Var
from graphlax.lowering.shape_environment import (
    MAX_PREALLOCATED_ELEMENTS,
    DataDependentShape,
    InsertionPoint,
    ShapeEnvironment,
)
from graphlax.padding.errors import PaddingUnsupported

INITIAL_CAPACITY = 128
# The largest proved bound that is used as a capacity in a loop, whose cost would be quadratic.
MAX_SPECULATIVE_ELEMENTS = 1024
# Outside loops, a size without a bound gets a graph break, unless the subgraph reads this many
# sizes, as one with several sparse features does. Each break would lower most of it again.
MIN_QUERIES_FOR_SPECULATION = 8


def choose_capacity(
    shape_env: ShapeEnvironment,
    insertion_point: InsertionPoint,
    required_length: Var,
    current_capacity: int,
    is_join: bool = False,
) -> int:
    """Return a capacity of at least `current_capacity` for `required_length` elements.

    With `is_join`, the capacity must also be valid outside the current block.
    """
    if required_length.value is not None:
        return jax.core.max_dim(current_capacity, int(required_length.value))
    is_computed_in_loop = False
    if shape_env.has_symbolic_sizes and (
        value := shape_env.try_evaluate_sizes(insertion_point.builder, required_length)
    ):
        size = np.asarray(value.value).item()
        symbols = find_data_dependent_symbols(size)
        # Such a size cannot be the capacity of a value that leaves the loop.
        is_computed_in_loop = not is_join and any(x.origin.is_in_loop for x in symbols)
        if not (is_computed_in_loop or (is_join and symbols)):
            return jax.core.max_dim(current_capacity, size)
        if is_known_at_least(current_capacity, size):
            return current_capacity
    max_length, capacities = required_length.bounds[1], shape_env.speculation.capacities
    if isinstance(current_capacity, int) and max_length <= current_capacity:
        return current_capacity
    # In a loop, `update_capacities` chooses the capacity later, once the trip count is known.
    if not insertion_point.builder.is_in_loop and insertion_point.node_path not in capacities:
        capacities[insertion_point.node_path] = _choose_initial_capacity(
            shape_env, max_length, insertion_point.location, is_exact=False
        )
    capacity = jax.core.max_dim(current_capacity, capacities.get(insertion_point.node_path, 1))
    emit_capacity_guard(insertion_point, required_length, capacity, is_computed_in_loop)
    return capacity


def choose_symbol_capacity(
    shape_env: ShapeEnvironment,
    input_row_count: int,
    builder: Builder,
    symbol: Symbol,
    size: Var,
    max_size: int,
) -> int:
    """Return the capacity of `symbol`, whose value `size` is at most `max_size`.

    `input_row_count` is the largest leading dimension among the padded inputs.
    """
    origin = symbol.origin
    is_join = origin.join_capacity is not None
    if is_join or _can_preallocate_list(shape_env, max_size, is_exact=not origin.is_in_loop):
        return max(max_size, 1)
    if not shape_env.can_rerun and shape_env.max_list_size is None:
        reason = f"the size has the bound {max_size:,} and requires max_list_size, got None"
        raise PaddingUnsupported(reason, [symbol]).set_location(origin.location)
    recorded = shape_env.speculation.capacities.get(origin.node_path, 0)
    if origin.is_in_loop or not shape_env.can_rerun:
        capacity = recorded or _choose_initial_capacity(
            shape_env, max_size, origin.location, is_exact=False
        )
    elif len(shape_env.padded_queries) >= MIN_QUERIES_FOR_SPECULATION:
        capacity = max(recorded, input_row_count)
    else:
        reason = f"the bound {max_size:,} of the size exceeds {MAX_PREALLOCATED_ELEMENTS:,}"
        raise PaddingUnsupported(reason, [symbol]).set_location(origin.location)
    capacity = min(capacity, max_size)
    emit_capacity_guard(InsertionPoint(builder, origin.node_path, origin.location), size, capacity)
    return capacity


def emit_capacity_guard(
    insertion_point: InsertionPoint,
    required_length: Var,
    capacity: int,
    has_loose_bound: bool = False,
) -> None:
    message = f"list length {{}} exceeds max_list_size={capacity}".format
    builder, node_path, location = insertion_point
    limit = builder.emit_size(jax.core.min_dim(capacity, MAX_DIMENSION))
    is_within_capacity = builder.emit_call(
        lax.le, required_length, builder.emit_convert(limit, required_length.dtype)
    )
    failure = GuardFailure(message, location, {node_path}, max(limit.bounds[0], 1), has_loose_bound)
    builder.add_check(is_within_capacity, failure, [required_length])


def update_capacities(
    shape_env: ShapeEnvironment, ops: Sequence[Op], is_outermost: bool, is_exact: bool = True
) -> bool:
    """Raise the capacities of the lists that grow in `ops`, and return whether any changed.

    If one did, the loop must be lowered again.
    """
    capacities, has_changed = shape_env.speculation.capacities, False
    for op in ops:
        has_static_trip_count = not isinstance(op, Loop) or op.trip_count is not None
        for block in op.blocks:
            has_changed |= update_capacities(
                shape_env, block, is_outermost, is_exact and has_static_trip_count
            )
        if isinstance(op, Check) and isinstance(op.failure, GuardFailure) and op.failure.capacity:
            max_length = op.values[0].bounds[1]
            is_tight = is_exact and not op.failure.has_loose_bound
            # An inner loop bounds the length for one execution. Enclosing loops may append more.
            if is_outermost or _can_preallocate_list(shape_env, max_length, is_tight):
                capacity = _choose_initial_capacity(
                    shape_env, max_length, op.failure.location, is_tight
                )
                undersized_paths = {
                    node_path
                    for node_path in op.failure.node_paths
                    if capacities.get(node_path, 0) < capacity
                }
                capacities |= dict.fromkeys(undersized_paths, capacity)
                has_changed |= bool(undersized_paths)
    return has_changed


def _can_preallocate_list(shape_env: ShapeEnvironment, max_length: int, is_exact: bool) -> bool:
    is_only_option = not shape_env.can_rerun and shape_env.max_list_size is None
    return max_length <= (
        MAX_PREALLOCATED_ELEMENTS if is_exact or is_only_option else MAX_SPECULATIVE_ELEMENTS
    )


def _choose_initial_capacity(
    shape_env: ShapeEnvironment, max_length: int, location: str, is_exact: bool
) -> int:
    if _can_preallocate_list(shape_env, max_length, is_exact):
        return max(max_length, 1)
    if shape_env.can_rerun:
        return INITIAL_CAPACITY
    if shape_env.max_list_size is None:
        raise DataDependentShape(
            "list capacity depends on run-time values and requires max_list_size, got "
            f"max_list_size=None and an inferred length bound of {max_length:,}"
        ).set_location(location)
    return shape_env.max_list_size
