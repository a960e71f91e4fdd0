"""Products of dense matrices and vectors."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_math.arrays import conjugate_complex_array
from graphlax_math.contraction import LabelledArray, contract_arrays, make_batch_labels
from graphlax_math.inputs import require_same_shape
from graphlax_math.registry import family


def multiply_matrices(
    x: Array, y: Array, transpose_x: bool, transpose_y: bool, dtype: Any, names: str
) -> Array:
    x_labels = [*make_batch_labels(x.ndim - 2), *("ki" if transpose_x else "ik")]
    y_labels = [*make_batch_labels(y.ndim - 2), *("jk" if transpose_y else "kj")]
    labels = [*make_batch_labels(max(x.ndim, y.ndim) - 2), *"ij"]
    operands = LabelledArray(x.astype(dtype), x_labels), LabelledArray(y.astype(dtype), y_labels)
    return contract_arrays(*operands, labels, names).transpose_to_labels(labels).astype(dtype)


@family.kernel("MatMul", ignore=["grad_a", "grad_b"])
@family.kernel("SparseMatMul", ignore=["a_is_sparse", "b_is_sparse"])
def lower_matmul(ctx: XlaOpKernelContext) -> Array:
    a, b = ctx.input("a", rank=2), ctx.input("b", rank=2)
    transposes = ctx.attr("transpose_a"), ctx.attr("transpose_b")
    return multiply_matrices(a, b, *transposes, ctx.output_dtype(), "a and b")


@family.kernel("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", ignore=["grad_x", "grad_y"])
def lower_batch_matmul(ctx: XlaOpKernelContext) -> Array:
    x, y = ctx.inputs()
    shapes = f"{list(x.shape)} and {list(y.shape)}"
    if x.ndim < 2 or y.ndim < 2:
        raise InvalidArgumentError(f"x and y must have at least 2 dimensions, got shapes {shapes}")
    if ctx.op == "BatchMatMul" and x.shape[:-2] != y.shape[:-2]:
        raise InvalidArgumentError(
            f"x and y must have the same batch dimensions, got shapes {shapes}"
        )
    adjoint_x, adjoint_y = ctx.attr("adj_x"), ctx.attr("adj_y")
    x = conjugate_complex_array(x) if adjoint_x else x
    y = conjugate_complex_array(y) if adjoint_y else y
    return multiply_matrices(x, y, adjoint_x, adjoint_y, ctx.output_dtype(), "x and y")


@family.kernel("Cross")
def lower_cross(ctx: XlaOpKernelContext) -> Array:
    a, b = ctx.inputs()
    require_same_shape("a and b", a, b)
    if a.shape[-1:] != (3,):
        raise InvalidArgumentError(
            f"a and b must contain 3-element vectors in their last axis, got shape {list(a.shape)}"
        )
    return jnp.cross(a, b)
