"""Arithmetic between a dense tensor and a sparse one, given as indices, values and shape."""

import jax.numpy as jnp
from jax import Array

from graphlax import InvalidArgumentError, XlaOpKernelContext, indexing
from graphlax_math.arrays import conjugate_complex_array, widen_low_precision_float
from graphlax_math.inputs import require_sparse_tensor
from graphlax_math.registry import family
from graphlax_math.scatter import sum_segment_rows


@family.kernel("SparseTensorDenseMatMul")
def lower_sparse_dense_matmul(ctx: XlaOpKernelContext) -> Array:
    indices, values, shape, b = ctx.inputs()
    require_sparse_tensor("a_indices, a_values and a_shape", indices, values, shape)
    if shape.size != 2 or b.ndim != 2:
        raise InvalidArgumentError(
            "a_shape must have 2 elements and b must have rank 2, "
            f"got {shape.size} elements and b.shape={list(b.shape)}"
        )
    outer, inner = (1, 0) if ctx.attr("adjoint_a") else (0, 1)
    values = conjugate_complex_array(values) if ctx.attr("adjoint_a") else values
    b = conjugate_complex_array(b.T) if ctx.attr("adjoint_b") else b
    row_count = ctx.constant(shape[outer]).item()
    message = f"a_shape[{inner}] must equal the inner dimension of b, {b.shape[0]}, got {{}}"
    ctx.check(shape[inner] == b.shape[0], message, shape[inner])
    ctx.check_indices(indices[:, outer], row_count, "a_indices")
    terms = widen_low_precision_float(values)[:, None] * widen_low_precision_float(
        indexing.gather(ctx, b, indices[:, inner])
    )
    return sum_segment_rows(terms, indices[:, outer], row_count).astype(b.dtype)


@family.kernel("SparseTensorDenseAdd")
def lower_sparse_dense_add(ctx: XlaOpKernelContext) -> Array:
    indices, values, shape, b = ctx.inputs()
    require_sparse_tensor("a_indices, a_values and a_shape", indices, values, shape)
    if shape.size != b.ndim:
        raise InvalidArgumentError(
            "a_shape must have one element per dimension of b, "
            f"got {shape.size} elements and b.shape={list(b.shape)}"
        )
    sizes = jnp.array(b.shape, shape.dtype)
    ctx.check(
        shape == sizes,
        "a_shape must not differ from b.shape, got a_shape={} and b.shape={}",
        shape,
        sizes,
    )
    return indexing.scatter_nd(ctx, b, indices, values, "add")
