"""The fused GRU step."""

import jax
import jax.numpy as jnp
from jax import lax

from graphlax import XlaOpKernelContext
from graphlax_nn.registry import family
from graphlax_nn.validation import require_shape


def read_cell_inputs(ctx: XlaOpKernelContext) -> list[jax.Array]:
    batch_size, input_size = ctx.input("x", rank=2).shape
    cell_size = ctx.input("h_prev", rank=2).shape[1]
    shapes = {
        "x": (batch_size, input_size),
        "h_prev": (batch_size, cell_size),
        "w_ru": (input_size + cell_size, 2 * cell_size),
        "w_c": (input_size + cell_size, cell_size),
        "b_ru": (2 * cell_size,),
        "b_c": (cell_size,),
    }
    return [require_shape(ctx.input(name), shape, name) for name, shape in shapes.items()]


@family.kernel("GRUBlockCell")
def lower_gru_block_cell(ctx: XlaOpKernelContext) -> list[jax.Array]:
    x, h, w_ru, w_c, b_ru, b_c = read_cell_inputs(ctx)
    input_size = x.shape[1]

    # Two separate matmuls, so that the one on `x` can be hoisted out of a loop.
    def apply_affine_map(state: jax.Array, w: jax.Array, b: jax.Array) -> jax.Array:
        return x @ w[:input_size] + b + state @ w[input_size:]

    r, u = jnp.split(lax.logistic(apply_affine_map(h, w_ru, b_ru)), 2, axis=1)
    c = lax.tanh(apply_affine_map(h * r, w_c, b_c))
    # TensorFlow propagates the gradient only through the new state.
    return [*lax.stop_gradient([r, u, c]), u * (h - c) + c]


@family.kernel("GRUBlockCellGrad")
def lower_gru_block_cell_grad(ctx: XlaOpKernelContext) -> list[jax.Array]:
    x, h, w_ru, w_c, _, _ = read_cell_inputs(ctx)
    names = "r", "u", "c", "d_h"
    r, u, c, d_h = (require_shape(ctx.input(name), h.shape, name) for name in names)
    d_c = d_h * (1 - u) * (1 - c * c)
    d_x_by_c, d_reset = jnp.split(d_c @ w_c.T, x.shape[1:], axis=1)
    d_ru = jnp.concatenate([d_reset * h * r * (1 - r), d_h * (h - c) * u * (1 - u)], 1)
    d_x_by_ru, d_h_by_ru = jnp.split(d_ru @ w_ru.T, x.shape[1:], axis=1)
    return [d_x_by_ru + d_x_by_c, d_h_by_ru + d_reset * r + d_h * u, d_c, d_ru]
