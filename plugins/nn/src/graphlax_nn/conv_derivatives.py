"""The derivatives of a convolution and its two gradients, each in terms of the other two.

All three are bilinear maps from two of the input, the filter and the output to the third. JAX's
automatic derivatives of the CPU lowerings are many times slower than these rules.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from graphlax import linear_map
from graphlax_nn.arrays import sum_arrays
from graphlax_nn.conv_xla import Convolution, Role

Operands = dict[Role, jax.Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def compute_missing_operand(conv: Convolution, operands: Operands) -> jax.Array:
    """Return `conv.compute_missing_operand(operands)`, with custom derivative rules."""
    return conv.compute_missing_operand(operands)


@functools.partial(compute_missing_operand.defjvp, symbolic_zeros=True)
def _compute_missing_operand_jvp(
    conv: Convolution, primals: tuple[Operands], tangents: tuple[Operands]
) -> tuple[jax.Array, jax.Array]:
    (operands,) = primals
    (operand_tangents,) = tangents
    return compute_missing_operand(conv, operands), sum_arrays(
        _compute_partial_tangent(conv, operands, role, tangent)
        for role, tangent in operand_tangents.items()
        if not isinstance(tangent, SymbolicZero)
    )


def _compute_partial_tangent(
    conv: Convolution, operands: Operands, perturbed_role: Role, tangent: jax.Array
) -> jax.Array:
    """Return the result's tangent due to `tangent`, that of the operand in `perturbed_role`."""
    (fixed_role,) = operands.keys() - {perturbed_role}

    def apply_linear_map(
        role: Role, residuals: Sequence[Any], tangents: Sequence[Any]
    ) -> list[jax.Array]:
        return [compute_missing_operand(conv, {fixed_role: residuals[0], role: tangents[0]})]

    result_role = Role.find_missing_role(operands)
    forward = functools.partial(apply_linear_map, perturbed_role)
    backward = functools.partial(apply_linear_map, result_role)
    output = jax.ShapeDtypeStruct(conv.get_shape(result_role), tangent.dtype)
    return linear_map(forward, backward, [operands[fixed_role]], [tangent], (output,))[0]
