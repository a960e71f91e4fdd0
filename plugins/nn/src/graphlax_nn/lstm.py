"""The fused LSTM ops: one step (LSTMBlockCell) and whole sequences (BlockLSTM)."""

from typing import Any, NamedTuple, Self

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import XlaOpKernelContext
from graphlax_nn.arrays import compute_channel_sums
from graphlax_nn.registry import family
from graphlax_nn.validation import check_argument, require_shape


class StepOutputs(NamedTuple):
    """The values of one time step, with the names and order of the ops' outputs."""

    i: jax.Array
    cs: jax.Array
    f: jax.Array
    o: jax.Array
    ci: jax.Array
    co: jax.Array
    h: jax.Array

    @classmethod
    def from_gradient_node(cls, ctx: XlaOpKernelContext) -> Self:
        """Read the saved values from a gradient op. LSTMBlockCellGrad has no `h` and needs none."""
        shape = (*ctx.input_shape("x")[:-1], ctx.input_shape("h_prev")[-1])
        names = (name if ctx.has_input(name) else "co" for name in cls._fields)
        return cls(*(require_shape(ctx.input(name), shape, name) for name in names))

    def stop_gate_gradients(self) -> "StepOutputs":
        """Stop the gradient of every field except `cs` and `h`, as TensorFlow does."""
        return lax.stop_gradient(self)._replace(cs=self.cs, h=self.h)


@attrs.frozen
class Cell:
    """The weights of an LSTM. `gate_order` lists the gates along their last axis."""

    input_weights: jax.Array
    state_weights: jax.Array
    bias: jax.Array
    peepholes: dict[str, jax.Array]
    gate_order: str

    @classmethod
    def from_node(cls, ctx: XlaOpKernelContext, rank: int) -> Self:
        *_, batch_size, input_size = ctx.input("x", rank=rank).shape
        cell_size = ctx.input("cs_prev", rank=2).shape[1]
        for name in "cs_prev", "h_prev":
            require_shape(ctx.input(name), (batch_size, cell_size), name)
        w = require_shape(ctx.input("w"), (input_size + cell_size, 4 * cell_size), "w")
        bias = require_shape(ctx.input("b"), (4 * cell_size,), "b")
        peepholes = {
            gate: require_shape(ctx.input(f"wc{gate}"), (cell_size,), f"wc{gate}")
            for gate in ("ifo" if ctx.attr("use_peephole") else "")
        }
        return cls(
            w[:input_size], w[input_size:], bias, peepholes, "ifco" if "V2" in ctx.op else "icfo"
        )

    def project_input(self, x: jax.Array) -> jax.Array:
        return x @ self.input_weights + self.bias

    def add_peephole(self, gate: str, value: jax.Array, cs: jax.Array) -> jax.Array:
        return value + cs * self.peepholes[gate] if self.peepholes else value

    def compute_step(
        self, ctx: XlaOpKernelContext, projected: jax.Array, cs: Any, h: Any
    ) -> StepOutputs:
        parts = jnp.split(projected + h @ self.state_weights, 4, axis=1)
        gates = dict(zip(self.gate_order, parts, strict=True))
        if ctx.has_attr("forget_bias"):
            gates["f"] += ctx.attr("forget_bias")
        i, f = (lax.logistic(self.add_peephole(gate, gates[gate], cs)) for gate in "if")
        ci = lax.tanh(gates["c"])
        cs = ci * i + cs * f
        if (limit := ctx.attr("cell_clip")) > 0:  # TensorFlow's gradient ignores the clip.
            cs = lax.stop_gradient(jnp.clip(cs, -limit, limit)) + (cs - lax.stop_gradient(cs))
        o = lax.logistic(self.add_peephole("o", gates["o"], cs))
        co = lax.tanh(cs)
        return StepOutputs(i, cs, f, o, ci, co, o * co)

    def backpropagate_step(
        self, step: StepOutputs, cs_prev: jax.Array, d_cs: jax.Array, d_h: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return the gradients of `cs_prev` and of the gates' pre-activations."""
        i, _, f, o, ci, co, _ = step
        gate_gradients = {"o": o * (1 - o) * d_h * co}
        d_cs = self.add_peephole("o", (1 - co * co) * d_h * o + d_cs, gate_gradients["o"])
        gate_gradients["c"] = (1 - ci * ci) * d_cs * i
        gate_gradients["f"] = f * (1 - f) * d_cs * cs_prev
        gate_gradients["i"] = i * (1 - i) * d_cs * ci
        d_cs_prev = self.add_peephole(
            "i", self.add_peephole("f", d_cs * f, gate_gradients["f"]), gate_gradients["i"]
        )
        return d_cs_prev, jnp.concatenate([gate_gradients[gate] for gate in self.gate_order], -1)

    def compute_peephole_gradients(
        self, d_gates: jax.Array, cs_prev: Any, cs: Any
    ) -> list[jax.Array]:
        if not self.peepholes:
            return [jnp.zeros(cs.shape[-1], cs.dtype)] * 3
        gate_gradients = dict(zip(self.gate_order, jnp.split(d_gates, 4, axis=-1), strict=True))
        return [
            compute_channel_sums(gate_gradients[gate] * (cs if gate == "o" else cs_prev))
            for gate in "ifo"
        ]


@family.kernel("LSTMBlockCell")
def lower_lstm_block_cell(ctx: XlaOpKernelContext) -> StepOutputs:
    cell = Cell.from_node(ctx, 2)
    shape = ctx.input_shape("cs_prev")
    check_argument(0 not in shape, f"cs_prev must not be empty, got shape {list(shape)}")
    state = map(ctx.input, ("cs_prev", "h_prev"))
    return cell.compute_step(ctx, cell.project_input(ctx.input("x")), *state).stop_gate_gradients()


def read_output_gradients(ctx: XlaOpKernelContext) -> list[jax.Array]:
    shape = ctx.input_shape("cs")
    return [require_shape(ctx.input(name), shape, name) for name in ("cs_grad", "h_grad")]


@family.kernel("LSTMBlockCellGrad")
def lower_lstm_block_cell_grad(ctx: XlaOpKernelContext) -> list[jax.Array]:
    cell = Cell.from_node(ctx, 2)
    step = StepOutputs.from_gradient_node(ctx)
    cs_prev = ctx.input("cs_prev")
    d_cs_prev, d_gates = cell.backpropagate_step(step, cs_prev, *read_output_gradients(ctx))
    return [d_cs_prev, d_gates, *cell.compute_peephole_gradients(d_gates, cs_prev, step.cs)]


def mask_inactive_steps(ctx: XlaOpKernelContext, sequences: Any) -> Any:
    """Zero the time steps of `sequences` at indices >= `seq_len_max`."""
    length = ctx.input("seq_len_max", rank=0)
    step_count = ctx.input("x").shape[0]
    is_active = (lax.iota(np.int64, step_count) < length)[:, None, None]
    return jax.tree.map(lambda sequence: jnp.where(is_active, sequence, 0), sequences)


@family.kernel("BlockLSTM", "BlockLSTMV2")
def lower_block_lstm(ctx: XlaOpKernelContext) -> StepOutputs:
    cell, x = Cell.from_node(ctx, 3), ctx.input("x")
    ctx.check_indices(ctx.input("seq_len_max"), x.shape[0] + 1, "seq_len_max")

    def run_forward_step(state: Any, projected: jax.Array) -> tuple[Any, StepOutputs]:
        step = cell.compute_step(ctx, projected, *state)
        return (step.cs, step.h), step.stop_gate_gradients()

    initial_state = ctx.input("cs_prev"), ctx.input("h_prev")
    return mask_inactive_steps(
        ctx,
        lax.scan(run_forward_step, initial_state, cell.project_input(mask_inactive_steps(ctx, x)))[
            1
        ],
    )


@family.kernel("BlockLSTMGrad", "BlockLSTMGradV2")
def lower_block_lstm_grad(ctx: XlaOpKernelContext) -> list[jax.Array]:
    cell = Cell.from_node(ctx, 3)
    inputs = ctx.input("x"), StepOutputs.from_gradient_node(ctx), read_output_gradients(ctx)
    x, step_outputs, output_gradients = mask_inactive_steps(ctx, inputs)
    cs_prev = jnp.concatenate([ctx.input("cs_prev")[None], step_outputs.cs])[:-1]
    h_prev = jnp.concatenate([ctx.input("h_prev")[None], step_outputs.h])[:-1]

    def run_backward_step(d_state: Any, saved: Any) -> tuple[Any, jax.Array]:
        step, cs_prev, d_outputs = saved
        d_cs, d_gates = cell.backpropagate_step(step, cs_prev, *map(lax.add, d_state, d_outputs))
        return (d_cs, d_gates @ cell.state_weights.T), d_gates

    zeros = jnp.zeros_like(ctx.input("h_prev"))
    d_initial_state, d_gates = lax.scan(
        run_backward_step, (zeros, zeros), (step_outputs, cs_prev, output_gradients), reverse=True
    )
    d_w = jnp.tensordot(jnp.concatenate([x, h_prev], -1), d_gates, ((0, 1), (0, 1)))
    d_peepholes = cell.compute_peephole_gradients(d_gates, cs_prev, step_outputs.cs)
    return [
        d_gates @ cell.input_weights.T,
        *d_initial_state,
        d_w,
        *d_peepholes,
        compute_channel_sums(d_gates),
    ]
