"""A primitive for a call that XLA compiles into one function, with its transformation rules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from graphlax.extend import emit_small_call, linear_maps
from graphlax_cpu.outlining.eligibility import can_outline_jaxpr


def call_outlined_function(
    function: Callable[..., Any], operands: Sequence[Any], overwrites: Sequence[bool]
) -> Any:
    """Return `function(*operands)`, computed in an outlined region.

    `overwrites` specifies, for each operand, whether `function` updates it in place.
    """
    jaxpr = jax.make_jaxpr(function)(*operands)
    return _outlined_call_p.bind(*operands, jaxpr=jaxpr, overwrites=tuple(overwrites))


@jax.custom_jvp
def materialize_array(x: Any) -> Any:
    """Return `x`, written to memory. On a CPU, XLA fuses across an optimization barrier."""
    return call_unfused_function(lambda x: x, x)


materialize_array.defjvp(lambda primals, tangents: (materialize_array(*primals), *tangents))


def call_unfused_function(function: Callable[..., Any], *operands: Any) -> Any:
    """Return `function(*operands)`, which XLA cannot fuse with its producers or consumers."""
    return call_outlined_function(
        lambda *args: [function(*args)], operands, [False] * len(operands)
    )[0]


def call_with_reference_derivative(
    reference: Callable[..., Any], implementation: Callable[..., Any], *operands: Any
) -> Any:
    """Return `implementation(*operands)`, with the derivatives of `reference`."""
    call = jax.custom_jvp(lambda *args: implementation(*args))
    call.defjvp(functools.partial(linear_maps.compute_sparse_jvp, reference), symbolic_zeros=True)
    return call(*operands)


def _call_jaxpr_inline(*operands: Any, jaxpr: Any, overwrites: Sequence[bool]) -> Any:
    with jax.enable_x64(True):
        return jaxpr_as_fun(jaxpr)(*operands)


def _emit_marked_call(*operands: Any, jaxpr: Any, overwrites: Sequence[bool]) -> Any:
    return emit_small_call(jaxpr_as_fun(jaxpr), operands, overwrites)


def _compute_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    """Differentiate the inlined call, since the JVP may contain ops that cannot be outlined."""
    return linear_maps.compute_sparse_jvp(
        lambda *operands: _call_jaxpr_inline(*operands, **params), primals, tangents
    )


def _compute_transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> Any:
    inline_call = functools.partial(_call_jaxpr_inline, **params)
    return linear_maps.transpose_function(inline_call, operands, cotangents)


def _batch_call(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    with jax.enable_x64(True):
        batched = jax.vmap(lambda *operands: _call_jaxpr_inline(*operands, **params), tuple(axes))
        jaxpr = jax.make_jaxpr(batched)(*operands)
        call = _outlined_call_p.bind if can_outline_jaxpr(jaxpr) else _call_jaxpr_inline
        results = call(*operands, jaxpr=jaxpr, overwrites=params["overwrites"])
    return results, [0] * len(results)


_outlined_call_p = Primitive("outlined_call")
_outlined_call_p.multiple_results = True
_outlined_call_p.def_impl(_call_jaxpr_inline)
_outlined_call_p.def_abstract_eval(lambda *operands, jaxpr, overwrites: jaxpr.out_avals)
ad.primitive_jvps[_outlined_call_p] = _compute_jvp
ad.primitive_transposes[_outlined_call_p] = _compute_transpose
batching.primitive_batchers[_outlined_call_p] = _batch_call
mlir.register_lowering(_outlined_call_p, linear_maps.lower_with_x64(_call_jaxpr_inline))
mlir.register_lowering(
    _outlined_call_p, linear_maps.lower_with_x64(_emit_marked_call), platform="cpu"
)
