"""Reductions over axes and over windows, with an arbitrary reducer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError
from graphlax_xla.hlo.computations import Computation, match_computation
from graphlax_xla.hlo.indexing import combine_updates_at_indices, make_flat_indices


class Window(NamedTuple):
    """The window parameters, in the order that `lax.reduce_window` takes them."""

    dimensions: Sequence[int]
    strides: Sequence[int] | None
    padding: Sequence[tuple[int, int]]
    base_dilations: Sequence[int] | None = None
    window_dilations: Sequence[int] | None = None


def reduce_axes(
    operands: Sequence[Any], initial: Sequence[Any], reducer: Computation, axes: Sequence[int]
) -> Sequence[jax.Array]:
    return _apply_reduction(lax.reduce, operands, initial, reducer, tuple(axes))


def reduce_window(
    operands: Sequence[Any], initial: Sequence[Any], reducer: Computation, window: Window
) -> Sequence[jax.Array]:
    return _apply_reduction(lax.reduce_window, operands, initial, reducer, *window)


def apply_select_and_scatter(
    operand: jax.Array,
    source: jax.Array,
    initial: Any,
    select: Computation,
    combine: Computation,
    window: Window,
) -> jax.Array:
    """Combine each element of `source` into the index that `select` chooses in its window."""

    def select_candidate(best: Any, best_index: Any, value: Any, index: Any) -> list[Any]:
        is_best_kept = (index < 0) | ((best_index >= 0) & select(best, value)[0])
        return [lax.select(is_best_kept, best, value), lax.select(is_best_kept, best_index, index)]

    candidates = lax.stop_gradient(operand), make_flat_indices(operand)
    padding = np.zeros((), operand.dtype), np.int32(-1)
    _, targets = reduce_window(candidates, padding, select_candidate, window)
    if source.shape != targets.shape:
        raise InvalidArgumentError(
            f"source must have one element per window of operand, in shape {list(targets.shape)}, "
            f"got shape {list(source.shape)}"
        )
    return combine_updates_at_indices(
        jnp.broadcast_to(initial, operand.shape), targets, source, combine
    )


def _apply_reduction(
    reduction: Callable[..., Any],
    operands: Sequence[Any],
    initial: Sequence[Any],
    reducer: Computation,
    *options: Any,
) -> Sequence[jax.Array]:
    """Call the `lax` function `reduction`, with `reducer` replaced by a matching monoid if any.

    `lax` uses a specialized primitive for a monoid whose identity is passed as a NumPy value.
    """
    if len(operands) == 1 and (function := match_computation(reducer, operands[0].dtype)):
        return [reduction(operands[0], initial[0], function, *options)]
    return reduction(tuple(operands), tuple(initial), lambda a, b: tuple(reducer(*a, *b)), *options)
