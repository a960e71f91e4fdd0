"""Dot products and convolutions with any layout and result type, and the Cholesky factor."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from graphlax import specialize_size


def compute_dot(lhs: jax.Array, rhs: jax.Array, dimension_numbers: Any, dtype: Any) -> jax.Array:
    contracting = (
        tuple(dimension_numbers.lhs_contracting_dimensions),
        tuple(dimension_numbers.rhs_contracting_dimensions),
    )
    batching = (
        tuple(dimension_numbers.lhs_batching_dimensions),
        tuple(dimension_numbers.rhs_batching_dimensions),
    )
    return _contract_operands(
        lax.dot_general, lhs, rhs, dtype, dimension_numbers=(contracting, batching)
    )


def compute_convolution(
    lhs: jax.Array, rhs: jax.Array, dimension_numbers: Any, dtype: Any, **window: Any
) -> jax.Array:
    """Convolve `lhs` with `rhs` in the layout of `dimension_numbers`.

    `window` contains the strides, padding, dilations and group counts, under `lax`'s names.
    """
    layout = lax.ConvDimensionNumbers(
        lhs_spec=(
            dimension_numbers.input_batch_dimension,
            dimension_numbers.input_feature_dimension,
            *dimension_numbers.input_spatial_dimensions,
        ),
        rhs_spec=(
            dimension_numbers.kernel_output_feature_dimension,
            dimension_numbers.kernel_input_feature_dimension,
            *dimension_numbers.kernel_spatial_dimensions,
        ),
        out_spec=(
            dimension_numbers.output_batch_dimension,
            dimension_numbers.output_feature_dimension,
            *dimension_numbers.output_spatial_dimensions,
        ),
    )
    # Groups partition these axes, so they cannot be padded.
    lhs_axis_by_count = {"batch_group_count": 0, "feature_group_count": 1}
    for name, index in lhs_axis_by_count.items():
        if window.get(name, 1) > 1:
            for size in lhs.shape[layout.lhs_spec[index]], rhs.shape[layout.rhs_spec[0]]:
                specialize_size(size)
    return _contract_operands(
        lax.conv_general_dilated, lhs, rhs, dtype, dimension_numbers=layout, **window
    )


def compute_cholesky(a: jax.Array, lower: bool) -> jax.Array:
    """Return the Cholesky factor in the triangle selected by `lower`, reading only that of `a`."""
    if lower:
        return lax.linalg.cholesky(a, symmetrize_input=False)
    return compute_cholesky(a.mT, lower=True).mT


def _contract_operands(
    contraction: Callable[..., jax.Array],
    lhs: jax.Array,
    rhs: jax.Array,
    dtype: Any,
    **options: Any,
) -> jax.Array:
    """Apply `contraction` in a common dtype, and convert the result to `dtype`.

    XLA accepts mixed operand dtypes and a narrower result dtype. `lax` accepts neither.
    """
    common_dtype = jnp.promote_types(lhs.dtype, rhs.dtype)
    operands = (lax.convert_element_type(x, common_dtype) for x in (lhs, rhs))
    result = contraction(
        *operands, preferred_element_type=jnp.promote_types(common_dtype, dtype), **options
    )
    return lax.convert_element_type(result, dtype)
