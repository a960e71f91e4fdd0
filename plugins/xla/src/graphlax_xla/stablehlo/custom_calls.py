"""Rules for custom calls, composites and top-k, which StableHLO delegates to a library.

A custom call references native code, which is never run. The targets in `TARGETS` are translated
like any other operation, and all others raise `UnsupportedOpError`.
"""

import re
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import UnsupportedOpError
from graphlax_xla import hlo
from graphlax_xla.stablehlo.interpreter import Op, Rule


def translate_composite_op(op: Op, *operands: Any) -> Any:
    return op.interpreter.get_function(op.get_attr("decomposition"))(*operands)


def translate_custom_call(op: Op, *operands: Any) -> Any:
    target = op.get_attr("call_target_name")
    rule = TARGETS.get(re.sub(r"^lapack_[sdcz](\w+)_ffi$", r"lapack_?\1_ffi", target))
    if rule is None:
        raise UnsupportedOpError(
            f"call_target_name must be one of {list(TARGETS)}, "
            f"got a custom call to {target!r}: native code from a model is never run"
        )
    return rule(op, *operands)


def translate_top_k(op: Op, x: Any) -> Any:
    return lax.top_k(x, op.shape[-1])


def translate_approx_top_k(op: Op, keys: Any, indices: Any, *initial: Any) -> Any:
    """Translate ApproxTopK to an exact top-k, which is what the CPU backend computes."""
    axis = op.get_attr("mhlo.backend_config")["reduction_dim"]
    comparator = op.interpreter.get_function(op.get_attr("called_computations")[0])
    ordered = hlo.sort_operands([keys, indices], comparator, axis)
    return [lax.slice_in_dim(x, 0, op.shape[axis], axis=axis) for x in ordered]


def translate_cholesky(op: Op, a: Any) -> Any:
    return hlo.compute_cholesky(a, _get_lapack_option(op, "uplo") == "L"), _make_success_status(op)


def translate_lu(op: Op, a: Any) -> Any:
    factors, pivots, _ = lax.linalg.lu(a)
    return factors, pivots + 1, _make_success_status(op)


def translate_householder_qr(op: Op, a: Any) -> Any:
    reflectors, scales = jnp.linalg.qr(a, mode="raw")
    return reflectors.mT, scales


def translate_householder_product(op: Op, reflectors: Any, scales: Any) -> Any:
    return lax.linalg.householder_product(reflectors, scales)


def translate_eigh(op: Op, a: Any) -> Any:
    return *lax.linalg.eigh(
        a, lower=_get_lapack_option(op, "uplo") == "L", symmetrize_input=False
    ), _make_success_status(op)


def translate_svd(op: Op, a: Any) -> Any:
    if _get_lapack_option(op, "mode") == "N":
        u, vh = (jnp.zeros(shape, dtype) for shape, dtype in op.result_types[2:4])
        return (
            a,
            lax.linalg.svd(a, full_matrices=False, compute_uv=False),
            u,
            vh,
            _make_success_status(op),
        )
    u, s, vh = lax.linalg.svd(a, full_matrices=_get_lapack_option(op, "mode") == "A")
    return a, s, u, vh, _make_success_status(op)


def translate_triangular_solve(op: Op, a: Any, b: Any, scale: Any = 1) -> Any:
    return lax.linalg.triangular_solve(
        a,
        b * scale,
        left_side=_get_lapack_option(op, "side") == "L",
        lower=_get_lapack_option(op, "uplo") == "L",
        transpose_a=_get_lapack_option(op, "trans_x") != "N",
        conjugate_a=_get_lapack_option(op, "trans_x") == "C",
        unit_diagonal=_get_lapack_option(op, "diag") == "U",
    )


def _get_lapack_option(op: Op, name: str) -> str:
    """Return the single-letter LAPACK option `name`."""
    return chr(op.get_attr("mhlo.backend_config")[name])


def _make_success_status(op: Op) -> Any:
    """Return a zero LAPACK status. `lax.linalg` reports a failure as NaN in its results."""
    return np.zeros(op.shape, op.dtype)


TARGETS: dict[str, Rule] = {
    "AllocateBuffer": lambda op: jnp.zeros(op.shape, op.dtype),
    "ApproxTopK": translate_approx_top_k,
    "Sharding": lambda op, x: x,
    "annotate_device_placement": lambda op, x: x,
    "mhlo.erf": lambda op, x: lax.erf(x),
    "mhlo.tan": lambda op, x: lax.tan(x),
    "mhlo.topk": translate_top_k,
    "lapack_?geqrf_ffi": translate_householder_qr,
    "lapack_?gesdd_ffi": translate_svd,
    "lapack_?getrf_ffi": translate_lu,
    "lapack_?heevd_ffi": translate_eigh,
    "lapack_?orgqr_ffi": translate_householder_product,
    "lapack_?potrf_ffi": translate_cholesky,
    "lapack_?syevd_ffi": translate_eigh,
    "lapack_?trsm_ffi": translate_triangular_solve,
    "lapack_?ungqr_ffi": translate_householder_product,
}

RULES: dict[str, Rule] = {
    "chlo.top_k": translate_top_k,
    "composite": translate_composite_op,
    "custom_call": translate_custom_call,
}
