"""Dot products, convolutions and matrix decompositions."""

import jax
import jax.numpy as jnp
from jax import lax

from graphlax import XlaOpKernelContext
from graphlax_xla import hlo
from graphlax_xla.binary_attrs import parse_proto_attr
from graphlax_xla.registry import family

# These attributes trade accuracy for time, and are ignored: the caller selects the precision, and
# LAPACK iterates to convergence.
ACCURACY_ATTRS = ("precision_config", "max_iter", "epsilon")
SPECTRUM_REASON = "padding the rows or columns of a matrix would change its spectrum"


@family.kernel("XlaDot", "XlaDotV2", ignore=ACCURACY_ATTRS)
def lower_dot(ctx: XlaOpKernelContext) -> jax.Array:
    dimension_numbers = parse_proto_attr(ctx, "dimension_numbers", "Dot")
    return hlo.compute_dot(
        ctx.input("lhs"), ctx.input("rhs"), dimension_numbers, ctx.output_dtype()
    )


@family.kernel("XlaEinsum")
def lower_einsum(ctx: XlaOpKernelContext) -> jax.Array:
    return jnp.einsum(ctx.attr("equation"), ctx.input("a"), ctx.input("b"))


@family.kernel("XlaConv", "XlaConvV2", ignore=ACCURACY_ATTRS)
def lower_convolution(ctx: XlaOpKernelContext) -> jax.Array:
    return hlo.compute_convolution(
        ctx.input("lhs"),
        ctx.input("rhs"),
        parse_proto_attr(ctx, "dimension_numbers", "Convolution"),
        ctx.output_dtype(),
        window_strides=ctx.constant_ints("window_strides"),
        padding=ctx.constant_input("padding").tolist(),
        lhs_dilation=ctx.constant_ints("lhs_dilation") or None,
        rhs_dilation=ctx.constant_ints("rhs_dilation") or None,
        feature_group_count=ctx.constant_input("feature_group_count").item(),
        batch_group_count=ctx.attr("batch_group_count") if ctx.has_attr("batch_group_count") else 1,
    )


@family.kernel("XlaSelfAdjointEig", ignore=ACCURACY_ATTRS, static_shape_reason=SPECTRUM_REASON)
def lower_self_adjoint_eig(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    a = ctx.input("a")
    vectors, values = lax.linalg.eigh(a, lower=ctx.attr("lower"), symmetrize_input=False)
    return values.astype(a.dtype), vectors


@family.kernel("XlaSvd", ignore=ACCURACY_ATTRS, static_shape_reason=SPECTRUM_REASON)
def lower_svd(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array, jax.Array]:
    a = ctx.input("a")
    u, s, vh = lax.linalg.svd(a)
    return s.astype(a.dtype), u, vh.mT.conj()
