"""Padding rules for matrix factorizations, linear solvers and the FFT.

All of them accept padded batch axes. For elimination, a padded matrix `a` is extended to the block
diagonal matrix `diag(a, I)`, whose factors contain those of `a`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from graphlax.dimensions.dimension import has_dimensions
from graphlax.ir.ops import Apply
from graphlax.ir.values import Var
from graphlax.padding.bucket import Bucket
from graphlax.padding.function_padder import FunctionPadder
from graphlax.padding.rules.rule_table import (
    bind_padded_operands,
    register_function_rule,
    register_rule,
    require_support,
)


def _fill_padding(bucket: Bucket, x: Any, var: Var, fill_value: Any) -> Any:
    return bucket.mask_padding(x, var.shape, range(x.ndim), fill_value)


def _extend_with_identity(bucket: Bucket, a: Any, var: Var) -> Any:
    row, column = (lax.broadcasted_iota(np.int32, a.shape, a.ndim + axis) for axis in (-2, -1))
    return _fill_padding(bucket, a, var, row == column)


@register_rule("cholesky", "lu", "triangular_solve")
def lower_elimination(bucket: Bucket, op: Apply, a: Any, *right_hand_sides: Any) -> Any:
    shape = op.operands[0].shape[-2:]
    is_supported = not has_dimensions(shape) or shape[0] == shape[1]
    require_support(is_supported, op, "a square or static matrix shape", shape)
    pairs = zip(right_hand_sides, op.operands[1:], strict=True)
    return bind_padded_operands(
        bucket,
        op,
        _extend_with_identity(bucket, a, op.operands[0]),
        *(_fill_padding(bucket, b, var, 0) for b, var in pairs),
    )


@register_rule("lu_pivots_to_permutation")
def lower_lu_pivots_to_permutation(bucket: Bucket, op: Apply, pivots: Any) -> Any:
    """In the padding, each row is swapped with itself."""
    rows = lax.broadcasted_iota(pivots.dtype, pivots.shape, pivots.ndim - 1)
    return bind_padded_operands(bucket, op, _fill_padding(bucket, pivots, op.operands[0], rows))


@register_rule("tridiagonal_solve")
def lower_tridiagonal_solve(bucket: Bucket, op: Apply, *operands: Any) -> Any:
    size = op.operands[0].shape[-1]
    is_supported = not (op.params["perturb_singular"] and has_dimensions(size))
    require_support(is_supported, op, "a static matrix size with perturb_singular=True", size)
    triples = zip(operands, op.operands, (0, 1, 0, 0), strict=True)
    return bind_padded_operands(bucket, op, *(_fill_padding(bucket, *triple) for triple in triples))


@register_function_rule("qr")
def lower_qr(padder: FunctionPadder, op: Apply, a: Any) -> Any:
    """Zeros change no Householder reflection, but JAX's derivative requires full rank."""
    bucket, shape = padder.bucket, op.operands[0].shape[-2:]
    is_supported = not (
        (has_dimensions(shape) and padder.is_differentiable) or op.params["pivoting"]
    )
    require_support(
        is_supported, op, "a direct call or a static matrix shape, without pivoting", shape
    )
    return bind_padded_operands(bucket, op, _fill_padding(bucket, a, op.operands[0], 0))


@register_rule("eig", "eigh", "schur", "svd")
def lower_spectral_decomposition(bucket: Bucket, op: Apply, a: Any) -> Any:
    """The padding is replaced because LAPACK may not terminate for NaN."""
    shape = op.operands[0].shape[-2:]
    require_support(not has_dimensions(shape), op, "a static matrix shape", shape)
    return bind_padded_operands(bucket, op, _extend_with_identity(bucket, a, op.operands[0]))


@register_rule("fft")
def lower_fft(bucket: Bucket, op: Apply, x: Any) -> Any:
    lengths = op.params["fft_lengths"]
    sizes = (*lengths, *op.operands[0].shape[-len(lengths) :])
    require_support(not has_dimensions(sizes), op, "static transform axes", sizes)
    return bind_padded_operands(bucket, op, x)


@register_function_rule("custom_linear_solve")
def lower_custom_linear_solve(padder: FunctionPadder, op: Apply, *operands: Any) -> Any:
    jaxprs, remaining = op.params["jaxprs"], iter(operands)
    constants = [list(itertools.islice(remaining, count)) for count in op.params["const_lengths"]]
    b = list(remaining)
    require_support(len(op.outputs) == len(b), op, "has_aux=False", f"{len(op.outputs)} outputs")

    def call_jaxpr(name: str, vectors: Sequence[Any]) -> list[Any]:
        captures = constants[jaxprs._fields.index(name)]
        return padder.call_jaxpr(getattr(jaxprs, name), [*captures, *vectors])

    if not padder.is_differentiable:
        return call_jaxpr("solve", b)
    return lax.custom_linear_solve(
        lambda x: call_jaxpr("matvec", x),
        b,
        lambda _, x: call_jaxpr("solve", x),
        jaxprs.transpose_solve and (lambda _, x: call_jaxpr("transpose_solve", x)),
    )
