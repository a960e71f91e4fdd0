"""Data movement, dequantization and random bit ops. As in XLA, out-of-range indices are clamped."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext, specialize_size
from graphlax_xla import hlo
from graphlax_xla.binary_attrs import parse_proto_attr
from graphlax_xla.registry import family

RNG_ALGORITHMS = {1: "PHILOX", 2: "THREE_FRY", 3: "DEFAULT"}  # TensorFlow's ids, not XLA's.


@family.kernel("XlaBroadcastHelper")
def lower_broadcast_helper(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    """Expand the lower-rank operand to the other's rank, with its axes at `broadcast_dims`."""
    lhs, rhs, axes = ctx.input("lhs"), ctx.input("rhs"), ctx.constant_ints("broadcast_dims")
    low, high = sorted([lhs.ndim, rhs.ndim])
    if not axes and low in (0, high):
        return lhs, rhs
    if len(axes) != low or list(axes) != sorted(set(axes).intersection(range(high))):
        raise InvalidArgumentError(
            f"broadcast_dims must be {low} increasing axes in [0, {high}), got {list(axes)}"
        )
    new_axes = [axis for axis in range(high) if axis not in axes]
    if lhs.ndim < rhs.ndim:
        return lax.expand_dims(lhs, new_axes), rhs
    return lhs, lax.expand_dims(rhs, new_axes)


def _read_starts(ctx: XlaOpKernelContext, name: str) -> jax.Array:
    """Return the input `name`, which has one index for each axis, with a static shape."""
    starts: jax.Array = ctx.input(name)
    return starts.reshape([specialize_size(size) for size in starts.shape])


@family.kernel("XlaDynamicSlice")
def lower_dynamic_slice(ctx: XlaOpKernelContext) -> jax.Array:
    sizes = ctx.constant_ints("size_indices")
    return hlo.read_dynamic_slice(ctx.input("input"), _read_starts(ctx, "start_indices"), sizes)


@family.kernel("XlaDynamicUpdateSlice")
def lower_dynamic_update_slice(ctx: XlaOpKernelContext) -> jax.Array:
    return hlo.update_dynamic_slice(
        ctx.input("input"), ctx.input("update"), _read_starts(ctx, "indices")
    )


@family.kernel("XlaGather", ignore=["indices_are_sorted"])
def lower_gather(ctx: XlaOpKernelContext) -> jax.Array:
    dimension_numbers = parse_proto_attr(ctx, "dimension_numbers", "Gather")
    sizes = ctx.constant_ints("slice_sizes")
    return hlo.gather_slices(
        ctx.input("operand"), ctx.input("start_indices"), dimension_numbers, sizes
    )


@family.kernel("XlaPad")
def lower_pad(ctx: XlaOpKernelContext) -> jax.Array:
    paddings = (ctx.constant_ints(f"padding_{side}") for side in ("low", "high", "interior"))
    return lax.pad(
        ctx.input("input"), ctx.input("padding_value"), list(zip(*paddings, strict=True))
    )


@family.kernel("XlaOptimizationBarrier")
def lower_optimization_barrier(ctx: XlaOpKernelContext) -> list[Any]:
    return lax.optimization_barrier(ctx.inputs("input"))


@family.kernel("XlaReducePrecision")
def lower_reduce_precision(ctx: XlaOpKernelContext) -> jax.Array:
    bits = ctx.attr("exponent_bits"), ctx.attr("mantissa_bits")
    return lax.reduce_precision(ctx.input("operand"), *bits)


@family.kernel("XlaDequantize")
def lower_dequantize(ctx: XlaOpKernelContext) -> jax.Array:
    """Lower XlaDequantize. Each uint32 packs four values of the last axis, highest byte first."""
    if ctx.attr("mode") != "MIN_COMBINED":
        raise InvalidArgumentError(f"mode must be 'MIN_COMBINED', got {ctx.attr('mode')!r}")
    packed = ctx.input("input")
    shifted = packed[..., None] >> np.array([24, 16, 8, 0], np.uint32)
    levels = lax.collapse(shifted & 255, packed.ndim - 1).astype(jnp.bfloat16)
    low, high = np.array([ctx.attr("min_range"), ctx.attr("max_range")], jnp.bfloat16)
    values = levels * ((high - low) / np.array(255, jnp.bfloat16)) + low
    return values.T if ctx.attr("transpose_output") else values


@family.kernel("XlaRngBitGenerator", static_shape_reason="XLA's bits depend on the output shape")
def lower_rng_bit_generator(ctx: XlaOpKernelContext) -> tuple[jax.Array, jax.Array]:
    algorithm = ctx.constant_input("algorithm").item()
    if algorithm not in RNG_ALGORITHMS:
        raise InvalidArgumentError(f"algorithm must be one of {RNG_ALGORITHMS}, got {algorithm}")
    state, shape = ctx.input("initial_state"), ctx.constant_ints("shape")
    return hlo.generate_random_bits(RNG_ALGORITHMS[algorithm], state, shape, ctx.output_dtype(1))
