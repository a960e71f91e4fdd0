"""Identity functions that keep XLA and LLVM from combining a value's producer with its users."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir

from graphlax.ir.primitives import OPAQUE_ZERO


def hide_producer(x: Any) -> Any:
    """Stop XLA's algebraic simplifier and its CPU library fusion, at no run-time cost.

    Neither looks through `reduce_precision`, which is a no-op at the dtype's own precision. It
    stays in effect where XLA computes bfloat16 in float32. It would flush float16's subnormals.
    """
    if x.dtype not in (jnp.bfloat16, np.float32, np.float64):
        return lax.select(lax.ne(x, x), x + lax.full_like(x, np.nan), x)  # Its derivative is 1.
    info = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, info.nexp, info.nmant)


def make_opaque_zero() -> Any:
    """Return a float32 -0.0 whose value neither XLA nor LLVM knows."""
    return _opaque_zero.bind()


def force_rounding(product: Any, opaque_zero: Any) -> Any:
    """Keep `product` out of a fused multiply-add with its user, by adding `opaque_zero`.

    `a * b + -0.0` is exactly the rounded product, and takes as long as the multiplication alone.
    """
    return lax.add(product, lax.convert_element_type(opaque_zero, product.dtype))


def call_function_without_inlining(function: Callable[..., Any], *operands: Any) -> Any:
    """Call `function` as an XLA computation that is not inlined, so that nothing fuses into it."""
    return set_xla_metadata(jax.jit(function)(*operands), inlineable="false")


def _make_negative_zero() -> Any:
    return lax.optimization_barrier(np.float32(-0.0))


def _make_negative_zero_on_cpu() -> Any:
    """On a CPU, XLA removes an optimization barrier before it fuses constants into their users."""
    return call_function_without_inlining(lax.neg, lax.optimization_barrier(np.float32(0)))


_opaque_zero = Primitive(OPAQUE_ZERO)
_opaque_zero.def_impl(_make_negative_zero)
_opaque_zero.def_abstract_eval(lambda: jax.typeof(np.float32(0)))
mlir.register_lowering(_opaque_zero, mlir.lower_fun(_make_negative_zero, False))
mlir.register_lowering(
    _opaque_zero, mlir.lower_fun(_make_negative_zero_on_cpu, False), platform="cpu"
)
