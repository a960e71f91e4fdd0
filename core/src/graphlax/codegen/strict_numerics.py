"""Finds the barriers that make XLA round each op's result as TensorFlow does.

XLA and LLVM rewrite by the laws of real numbers, which floats and wrapping integers do not obey.
The barriers do not depend on which rewrites they have: no product reaches a sum unrounded, and no
nonlinear op is merged with its operand's producer. Ops within `relaxed_numerics` get no
barriers on their operands.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.compat.workarounds.barriers import force_rounding, hide_producer
from graphlax.ir import from_jaxpr, primitives
from graphlax.ir.ops import Apply, Cond, Loop, Op, Region
from graphlax.ir.traversal import walk_ops
from graphlax.ir.values import Var, collapse_broadcast

# XLA may compute these with a final multiplication.
_PRODUCTS = primitives.parse_names("mul div square integer_pow pow")
_SUMS = primitives.parse_names("add sub log1p")
# Once fused, these pass a product on to a sum unrounded.
_FORWARDING = primitives.DATA_MOVEMENT | primitives.DYNAMIC_SLICES
_FORWARDING |= primitives.parse_names("gather neg select_n stop_gradient optimization_barrier")
_FORWARDING |= {primitives.ORDERED_READ}
# XLA merges one of the users below with one of the producers: `log(exp(x))` loses an overflow,
# and `x * convert(mask)` and `abs(x) >= 0` lose a NaN.
_NONLINEAR = _PRODUCTS | primitives.parse_names("abs exp sqrt rsqrt")
_MERGED_USERS = _NONLINEAR | primitives.parse_names("log ge le gt lt")
_MERGED_PRODUCERS = _NONLINEAR | primitives.parse_names("max select_n convert_element_type")


class StrictNumerics:
    """The barriers for a block and the blocks in it.

    `traced_inputs` are values that the caller's JAX code computes in the same XLA program.
    """

    def __init__(self, ops: Sequence[Op], traced_inputs: Iterable[Var] = ()) -> None:
        self._traced_inputs = set(traced_inputs)
        # The operands that must be rounded, with the sums that use them.
        self._rounded_uses: set[tuple[Op, Var]] = set()
        self._find_rounded_uses(ops, set(self._traced_inputs))
        has_quotients = any(map(_needs_exact_quotient, walk_ops(ops)))
        self.needs_opaque_zero = bool(self._rounded_uses) or has_quotients

    def guard_operands(self, op: Apply, operands: Sequence[Any], opaque_zero: Any) -> Sequence[Any]:
        """Return the arrays to bind in place of `operands`."""
        if op.instruction.is_relaxed or not op.operands:
            return operands
        if op.name in ("mul", "div", "rem") and op.operands[0].is_integer:
            return _guard_integer_operands(op, *operands)
        guarded = []
        for var, array in zip(op.operands, operands, strict=True):
            if (op, var) in self._rounded_uses:
                array = force_rounding(array, opaque_zero)
            elif _contains_any_primitive(op, _MERGED_USERS) and self._can_merge_producer(var):
                array = hide_producer(array)
            guarded.append(array)
        if _needs_exact_quotient(op):
            guarded[1] = _hide_broadcast_divisor(guarded[0], guarded[1], opaque_zero)
        return guarded

    def guard_outputs(self, op: Apply, outputs: Sequence[Any]) -> list[Any]:
        """Return `outputs` rounded, where XLA would keep a narrow float in a wider dtype."""
        pairs = zip(op.outputs, outputs, strict=True)
        return [hide_producer(x) if _has_excess_precision(op, var) else x for var, x in pairs]

    def _can_merge_producer(self, var: Var) -> bool:
        if var.value is not None or not _is_real_float(var):
            return False
        source = _find_data_movement_source(var)
        if source.producer is None:
            return source in self._traced_inputs
        return _contains_any_primitive(source.producer, _MERGED_PRODUCERS)

    def _find_rounded_uses(self, ops: Sequence[Op], unrounded: set[Var]) -> None:
        """Record the sums that use a value in `unrounded`: a product, or a rearrangement of one."""
        for op in ops:
            if isinstance(op, Loop):
                self._visit_loop(op, unrounded)
            elif isinstance(op, Region):
                self._find_rounded_uses(op.body, unrounded)
            elif isinstance(op, Cond):
                for branch in op.branches:
                    self._find_rounded_uses(branch.ops, unrounded)
                    pairs = zip(branch.results, op.outputs, strict=True)
                    unrounded.update([output for result, output in pairs if result in unrounded])
            elif isinstance(op, Apply):
                products = [x for x in op.operands if x in unrounded and _is_real_float(x)]
                if (
                    products
                    and _contains_any_primitive(op, _SUMS)
                    and not op.instruction.is_relaxed
                ):
                    self._rounded_uses.update((op, product) for product in products)
                if _is_inexact_product(op) or (
                    products and _contains_any_primitive(op, _FORWARDING)
                ):
                    unrounded.update(op.outputs)

    def _visit_loop(self, loop: Loop, outer_unrounded: set[Var]) -> None:
        """Find the rounded uses in `loop`, by a fixpoint over its carries.

        Values enter and leave a loop through memory, but unrolling fuses its iterations.
        """
        unrounded: set[Var] = set()
        if loop.trip_count == 1:  # XLA replaces such a loop by its body.
            unrounded = {*outer_unrounded, *loop.parameters}
            outer_unrounded.update(loop.outputs)
        while True:
            self._find_rounded_uses(loop.body, unrounded)
            carried = {carry.current for carry in loop.carries if carry.next in unrounded}
            if carried <= unrounded:
                return
            unrounded |= carried


@functools.lru_cache(maxsize=256)
def _find_primitive_names(jaxpr: Any) -> frozenset[str]:
    """Return the primitives in the body of an op with a derivative rule."""
    names: set[str] = set()
    for instruction, _, _ in from_jaxpr.convert_jaxpr(jaxpr).equations:
        body = dict(instruction.parameters).get("call_jaxpr")
        names |= {instruction.primitive.name} if body is None else _find_primitive_names(body)
    return frozenset(names)


def _contains_any_primitive(op: Apply, names: frozenset[str]) -> bool:
    body = op.params.get("call_jaxpr")
    return op.name in names if body is None else not names.isdisjoint(_find_primitive_names(body))


def _is_inexact_product(op: Apply) -> bool:
    """Return whether `op` is a product that rounds. One by 1, 1/2, 1/4 and so on is exact."""
    if op.name == "mul" and any(_is_power_of_two(x, -math.inf, 0) for x in op.operands):
        return False
    return _contains_any_primitive(op, _PRODUCTS)


def _is_power_of_two(var: Var, min_exponent: float, max_exponent: float) -> bool:
    """Return whether `var` is a constant of magnitudes `2**n`, with `n` in the inclusive range."""
    if var.value is None or not var.size or var.dtype.kind != "f":
        return False
    mantissas, exponents = np.frexp(np.abs(collapse_broadcast(var.value)))
    is_in_range = (min_exponent <= exponents - 1) & (exponents - 1 <= max_exponent)
    return bool(((mantissas == 0.5) & is_in_range).all())


def _is_real_float(var: Var) -> bool:
    return bool(jnp.issubdtype(var.dtype, jnp.floating))


def _find_data_movement_source(var: Var) -> Var:
    while op := var.get_producer(*primitives.VIEWS, "transpose", "rev", "slice", "stop_gradient"):
        var = op.operands[0]
    return var


def _has_excess_precision(op: Apply, output: Var) -> bool:
    if op.name in _FORWARDING or not _is_real_float(output):
        return False
    is_narrowing = op.name == "convert_element_type" and op.operands[0].nbytes > output.nbytes
    return is_narrowing or output.dtype.itemsize < 4


def _needs_exact_quotient(op: Op) -> bool:
    """Return whether `op` is a division that must not become a product with a reciprocal."""
    if not isinstance(op, Apply) or op.name != "div" or op.instruction.is_relaxed:
        return False
    if not _is_real_float(op.output):
        return False
    min_exponent = jnp.finfo(op.output.dtype).minexp
    return not _is_power_of_two(op.operands[1], min_exponent, -min_exponent)


def _hide_broadcast_divisor(x: Any, y: Any, opaque_zero: Any) -> Any:
    """Return `y` as a select between two copies of it, by a predicate that depends on `x`.

    XLA multiplies by the reciprocal of a broadcast divisor, and 41 * (1 / 41) is below 1.
    """
    total = lax.stop_gradient(lax.add(x, y))
    copies = (jnp.broadcast_to(z, total.shape) for z in (force_rounding(y, opaque_zero), y))
    return lax.select(lax.ne(total, total), *copies)


def _guard_integer_operands(op: Apply, x: Any, y: Any) -> list[Any]:
    if op.name == "mul":  # XLA assumes that a square is non-negative, but it may wrap around.
        is_square = op.operands[0] is op.operands[1]
        return [lax.optimization_barrier(z) if is_square else z for z in (x, y)]
    low, high = op.operands[1].bounds
    # A check reports a zero divisor. XLA's compiler would crash on a constant one.
    return [x, jnp.where(y == 0, jnp.ones_like(y), y) if low <= 0 <= high else y]
