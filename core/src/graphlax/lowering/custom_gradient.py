"""`tf.custom_gradient`: an identity whose derivative is a graph."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphlax.codegen.vmap_masks import query_active_mask
from graphlax.context import XlaOpKernelContext
from graphlax.errors import Error, TransformationError
from graphlax.family import Kernel
from graphlax.ir.values import is_static
from graphlax.linear_maps import (
    get_abstract_types,
    instantiate_zeros,
    is_inexact,
    is_zero,
    linear_map,
    replace_items,
    select_items,
)
from graphlax.lowering.state_threading import pack_state, unpack_state
from graphlax.values import is_tensor


def _make_zero_cotangent(type_: Any) -> Any:
    """Return zeros of `type_`, as a constant for the gradient's kernels if its shape is static."""
    if not isinstance(type_, jax.ShapeDtypeStruct):
        return type_
    return (np.zeros if is_static(type_.shape) else jnp.zeros)(type_.shape, type_.dtype)


def _lower_custom_gradient(ctx: XlaOpKernelContext) -> list[Any]:
    inputs, graph = ctx.inputs("input"), ctx.attr("gradient")
    indices = [index for index, x in enumerate(inputs) if is_tensor(x) and is_inexact(x)]
    types = get_abstract_types(select_items(inputs, indices))
    input_types = [jax.ShapeDtypeStruct(x.shape, x.dtype) if is_tensor(x) else x for x in inputs]
    # The indices of the inputs whose gradients the rule returns, in the order of its results.
    differentiated = ctx.attr("differentiated")

    captures, structure = jax.tree.flatten(pack_state(ctx.inputs("captures"))[0])
    # Captured shapes and axes must stay constants for the gradient's kernels.
    constants = [
        ctx.try_constant(x) if jnp.issubdtype(x.dtype, jnp.integer) else None for x in captures
    ]
    rule = graph and ctx.pure_function(graph)

    def apply_rule(residuals: Sequence[Any], cotangents: Sequence[Any], check_if: Any) -> list[Any]:
        leaves = (
            x if value is None else value
            for x, value in zip(residuals[:-1], constants, strict=True)
        )
        zeros = map(_make_zero_cotangent, input_types)
        arguments = replace_items(list(zeros), indices, instantiate_zeros(cotangents, types))
        arguments += unpack_state(jax.tree.unflatten(structure, leaves))[0]
        try:
            results = rule(*arguments, check_if=check_if)
        except Error as error:
            raise TransformationError(
                f"cannot lower the custom gradient {graph.name!r}: {error}"
            ) from error
        gradients = select_items(
            replace_items([None] * len(inputs), differentiated, results), indices
        )
        pairs = zip(gradients, types, strict=True)
        return [None if dx is None else jnp.broadcast_to(dx, x.shape) for dx, x in pairs]

    def compute_vjp(residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        # Code that a rewrite runs speculatively has zero cotangents.
        is_nonzero = jnp.stack(
            [jnp.any(x != 0) for x in instantiate_zeros(cotangents, types)]
        ).any()
        return apply_rule(residuals, cotangents, check_if=is_nonzero & residuals[-1])

    def compute_jvp(residuals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        origin = instantiate_zeros([None] * len(types), types)
        _, transpose = jax.vjp(
            lambda dy: instantiate_zeros(apply_rule(residuals, dy, None), types), origin
        )
        return transpose(instantiate_zeros(tangents, types))[0]

    @jax.custom_jvp
    def apply_identity(values: list[Any], residuals: list[Any]) -> list[Any]:
        return values

    def differentiate_identity(primals: Any, tangents: Any) -> Any:
        residuals, tangents = primals[1], tangents[0]
        if graph is None and not all(map(is_zero, tangents)):
            raise TransformationError(
                "the model has a custom gradient whose rule was not saved or cannot be traced: "
                f"got gradient=None, but input indices {indices} are differentiated. "
                "Save it with tf.saved_model.SaveOptions(experimental_custom_gradients=True)."
            )
        pairs = zip(indices, tangents, strict=True)
        active_tangents = [tangent if index in differentiated else None for index, tangent in pairs]
        with jax.enable_x64(True):
            tangents = linear_map(
                compute_jvp, compute_vjp, residuals, active_tangents, types, (False, ctx.checks)
            )
            return apply_identity(*primals), tangents

    apply_identity.defjvp(differentiate_identity, symbolic_zeros=True)
    values = select_items(inputs, indices)
    is_active = query_active_mask(values[0]) if values and ctx.checks else np.True_
    return replace_items(inputs, indices, apply_identity(values, [*captures, is_active]))


KERNEL = Kernel("_CustomGradient", "core", _lower_custom_gradient)
