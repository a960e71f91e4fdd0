"""Rewrites `logsumexp(x[:, None] + W, 0)`, the log-space matmul of an HMM or a CRF.

`log(exp(x) @ exp(W))` takes one `exp` per state instead of one per pair of states.
"""

import functools
import string
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from graphlax.extend import (
    Apply,
    Builder,
    CompileConfig,
    Loop,
    Op,
    Var,
    count_uses,
    find_dependents,
    is_static,
    replace_ops,
    skip_views,
)
from graphlax_cpu.outlining import outlined_call

# The rewrite must reduce the number of exponentials by at least this factor.
MIN_EXP_REDUCTION_FACTOR = 4


def convert_logsumexp_to_matmul(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    varying, use_counts = find_dependents(loop.body, loop.parameters), count_uses(loop)

    def rewrite_addition(b: Builder, op: Apply) -> Var | None:
        total = _match_logsumexp(op.operands) or _match_logsumexp(op.operands[::-1])
        if total is None or use_counts[total.operands[0]] > 1:
            return None
        (reduced, others), axes = _split_exponent(total), total.params["axes"]
        exp_count = sum(x.size for x in reduced if x in varying)
        if len(reduced) != 2 or exp_count * MIN_EXP_REDUCTION_FACTOR > total.operands[0].size:
            return None
        config.add_remark(
            loop, "a logsumexp over pairs became a matmul, with a guard against underflow"
        )
        return b.emit_reshape(
            b.emit_call(_compute_logsumexp, reduced, others, axes), op.output.shape
        )

    additions = {op for op in loop.body if isinstance(op, Apply) and op.name == "add"}
    return replace_ops(loop, config, additions, rewrite_addition)


def _find_producer(var: Var, name: str) -> Apply | None:
    return skip_views(var).get_producer(name)


def _match_logsumexp(operands: Sequence[Var]) -> Apply | None:
    """Return the sum op if `operands` are the terms of `log(sum(exp(x - m))) + m`, else None.

    `m` must be the maximum of `x` if that is finite, and 0 otherwise.
    """
    logarithm, shift = operands
    log = _find_producer(logarithm, "log")
    total = log and _find_producer(log.operands[0], "reduce_sum")
    exp = total and total.operands[0].get_producer("exp")
    difference = exp and exp.operands[0].get_producer("sub")
    guard = _find_producer(shift, "select_n")
    if (
        not total
        or not difference
        or not guard
        or _find_producer(difference.operands[1], "select_n") != guard
    ):
        return None
    is_finite, zero, max_value = guard.operands
    maximum, finite_test = (
        _find_producer(max_value, "reduce_max"),
        _find_producer(is_finite, "is_finite"),
    )
    if (
        not maximum
        or not finite_test
        or not zero.is_constant_fill(0)
        or skip_views(finite_test.operands[0]) != maximum.output
    ):
        return None
    x, axes = maximum.operands[0], maximum.params["axes"]
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    is_aligned = difference.operands[1].shape == kept and logarithm.shape == shift.shape
    has_same_axes = axes == total.params["axes"] and shift.size == total.output.size
    is_supported = x.dtype in ("f4", "f8") and is_static(x.shape)
    return (
        total
        if x is difference.operands[0] and is_aligned and has_same_axes and is_supported
        else None
    )


def _split_exponent(total: Apply) -> tuple[Sequence[Var], list[Var]]:
    """Return the two terms of `x` that vary along the reduced axes, and those added to their sum.

    Any other grouping returns no pair, since regrouping the terms could add cancellation.
    """
    exp = total.operands[0].producer
    difference = exp and exp.operands[0].producer
    assert difference
    term, others = difference.operands[0], list[Var]()
    while (addition := term.get_producer("add")) and all(x.shape for x in addition.operands):
        reduced = [
            x for x in addition.operands if any(x.shape[a] > 1 for a in total.params["axes"])
        ]
        if len(reduced) != 1:
            return reduced, others
        others += [x for x in addition.operands if x is not reduced[0]]
        [term] = reduced
    return (), others


def _compute_logsumexp(pair: Sequence[Any], others: Sequence[Any], axes: tuple[int, ...]) -> Any:
    x, y = sorted(pair, key=jnp.size)
    x_shift, y_shift = x.max(axes, keepdims=True), y.max(axes, keepdims=True)
    shift = sum(reversed(others), x_shift + y_shift).squeeze(axes)
    letters = string.ascii_letters[: x.ndim]
    kept = "".join(letter for axis, letter in enumerate(letters) if axis not in axes)
    factors = jnp.exp(x - x_shift), jnp.exp(y - y_shift)
    total = jnp.einsum(f"{letters},{letters}->{kept}", *factors, precision="highest")

    def compute_exact_result(_: Any, __: Any, *terms: Any) -> Any:
        return jax.nn.logsumexp(functools.reduce(lax.add, terms), axes)

    def select_accurate_result(total: Any, matmul_result: Any, *terms: Any) -> Any:
        # Above this threshold, the terms that underflow are below the rounding error of `total`.
        is_accurate = (total > jnp.finfo(total.dtype).tiny ** 0.6).all()
        return lax.cond(
            is_accurate,
            lambda: matmul_result,
            lambda: compute_exact_result(total, matmul_result, *terms),
        )

    return outlined_call.call_with_reference_derivative(
        compute_exact_result,
        select_accurate_result,
        total,
        jnp.log(total) + shift,
        *pair,
        *others[::-1],
    )
