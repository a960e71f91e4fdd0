"""Stable sorting with an arbitrary comparator, which takes two elements of each operand."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

from graphlax import is_known_at_least, is_known_equal
from graphlax_xla.hlo.computations import Computation, trace_computation


def make_total_order_keys(x: jax.Array) -> jax.Array:
    """Map floats to integer keys in XLA's total order: -NaN < -inf < -0 < 0 < inf < NaN."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    signed = np.dtype(f"i{x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, signed)
    return lax.select(bits < 0, bits ^ np.iinfo(signed).max, bits)


def sort_operands(
    operands: Sequence[jax.Array], less: Computation, axis: int
) -> Sequence[jax.Array]:
    if is_known_at_least(1, operands[0].shape[axis]) or is_known_equal(operands[0].size, 0):
        return operands
    comparator = trace_computation(less, _repeat_each_item([x.dtype for x in operands]))
    if key := _extract_sort_key(comparator):
        keys = jnp.vectorize(lambda *row: key(*_repeat_each_item(row))[0])(*operands)
        if comparator.eqns[-1].primitive is lax.lt_p:
            return lax.sort([keys, *operands], axis % keys.ndim)[1:]
        # Reversing both before and after the sort keeps it stable.
        ascending = lax.sort([jnp.flip(x, axis) for x in (keys, *operands)], axis % keys.ndim)
        return [jnp.flip(x, axis) for x in ascending[1:]]

    signature = ",".join(["(n)"] * len(operands)) + "->(n)"
    order_rows = jnp.vectorize(
        lambda *rows: _compute_bitonic_sort_permutation(rows, less), signature=signature
    )
    order = order_rows(*(jnp.moveaxis(x, axis, -1) for x in operands))
    return [jnp.take_along_axis(x, jnp.moveaxis(order, -1, axis), axis) for x in operands]


def _repeat_each_item(items: Sequence[Any]) -> list[Any]:
    return [item for item in items for _ in range(2)]


def _extract_sort_key(comparator: ClosedJaxpr) -> Callable[..., Any] | None:
    """Return `key` if `comparator` is `key(a) < key(b)` or `key(a) > key(b)`, and else None."""
    jaxpr = comparator.jaxpr
    if not jaxpr.eqns or jaxpr.eqns[-1].outvars != jaxpr.outvars:
        return None
    sides = {argument: {index % 2} for index, argument in enumerate(jaxpr.invars)}

    def get_comparison_sides(atoms: Sequence[Any]) -> set[int]:
        return {side for atom in atoms if isinstance(atom, Var) for side in sides.get(atom, ())}

    for equation in jaxpr.eqns:
        sides.update(dict.fromkeys(equation.outvars, get_comparison_sides(equation.invars)))
    last = jaxpr.eqns[-1]
    is_separable = [get_comparison_sides([atom]) for atom in last.invars] == [{0}, {1}]
    if last.primitive not in (lax.lt_p, lax.gt_p) or not is_separable:
        return None
    return jaxpr_as_fun(ClosedJaxpr(jaxpr.replace(outvars=last.invars[:1]), comparator.consts))


def _compute_bitonic_sort_permutation(rows: Sequence[jax.Array], less: Computation) -> jax.Array:
    """Return the permutation that sorts `rows`, by a bitonic network of O(log² n) stages."""
    size = rows[0].shape[0]
    depth = (size - 1).bit_length()
    indices = lax.iota(np.int32, 2**depth)

    def is_element_less(i: jax.Array, j: jax.Array) -> jax.Array:
        pairs = (jnp.take(row, index, mode="clip") for row in rows for index in (i, j))
        return jax.vmap(less)(*pairs)[0]

    def is_ordered_before(i: jax.Array, j: jax.Array) -> jax.Array:
        """Compare elements `i` and `j`. Ties and padding compare by index: padding stays last."""
        forward, backward = is_element_less(i, j), is_element_less(j, i)
        return jnp.where((forward == backward) | (lax.max(i, j) >= size), i < j, forward)

    def compare_and_exchange_pairs(order: jax.Array, stage: jax.Array) -> tuple[jax.Array, None]:
        block, stride = stage
        partners = order[indices ^ stride]
        takes_first = ((indices & stride) == 0) == ((indices & block) == 0)
        return lax.select(is_ordered_before(order, partners) == takes_first, order, partners), None

    stages = [(2 << level, 1 << step) for level in range(depth) for step in range(level, -1, -1)]
    return lax.scan(compare_and_exchange_pairs, indices, jnp.array(stages, np.int32))[0][:size]
