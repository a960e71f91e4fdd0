"""Multi-device ops, lowered for a single device. To shard the converted function, use JAX."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, UnsupportedOpError, XlaOpKernelContext
from graphlax_xla.binary_attrs import parse_proto_attr
from graphlax_xla.registry import family


@family.kernel("XlaSharding", ignore=["sharding", "unspecified_dims"])
def lower_sharding(ctx: XlaOpKernelContext) -> jax.Array:
    return ctx.input("input")


@family.kernel("XlaReplicaId")
def lower_replica_id(ctx: XlaOpKernelContext) -> jax.Array:
    return jnp.zeros((), np.int32)


@family.kernel(
    "XlaSpmdFullToShardShape",
    "XlaSpmdShardToFullShape",
    ignore=["dim", "full_shape", "unspecified_dims"],
)
def lower_manual_sharding(ctx: XlaOpKernelContext) -> jax.Array:
    tiles = list(parse_proto_attr(ctx, "manual_sharding", "Sharding").tile_assignment_dimensions)
    if math.prod(tiles) > 1:
        raise UnsupportedOpError(
            f"manual_sharding must assign a single device, got tile_assignment_dimensions={tiles}"
        )
    return ctx.input("input")


@family.kernel("XlaSplitND")
def lower_split_nd(ctx: XlaOpKernelContext) -> list[jax.Array]:
    return _split_array_into_tiles(ctx, ctx.input("input"))


@family.kernel("ReadVariableXlaSplitND")
def lower_read_variable_split_nd(ctx: XlaOpKernelContext) -> list[jax.Array]:
    value = ctx.resource("resource").value
    if getattr(value, "dtype", None) != ctx.attr("T"):
        raise InvalidArgumentError(
            f"resource must be an initialized variable of dtype T={ctx.attr('T')}, "
            f"got {getattr(value, 'dtype', type(value).__name__)}"
        )
    return _split_array_into_tiles(ctx, value)


@family.kernel("XlaConcatND")
def lower_concat_nd(ctx: XlaOpKernelContext) -> jax.Array:
    """Concatenate a row-major grid of tiles, and remove `paddings` from the end of each axis."""
    tiles = ctx.inputs("inputs")
    counts, paddings = _read_tile_grid(ctx, "num_concats", tiles[0].ndim)
    if any(tile.shape != tiles[0].shape for tile in tiles):
        raise InvalidArgumentError(
            "inputs must all have the same shape, "
            f"got shapes {[list(tile.shape) for tile in tiles]}"
        )
    for axis, count in reversed(list(enumerate(counts))):
        tiles = [lax.concatenate(tiles[i : i + count], axis) for i in range(0, len(tiles), count)]
    (array,) = tiles
    sizes = [size - padding for size, padding in zip(array.shape, paddings, strict=True)]
    return lax.slice(array, [0] * array.ndim, sizes)


@family.kernel("AssignVariableXlaConcatND")
def lower_assign_variable_concat_nd(ctx: XlaOpKernelContext) -> None:
    ctx.resource("resource").value = lower_concat_nd(ctx)


def _split_array_into_tiles(ctx: XlaOpKernelContext, array: jax.Array) -> list[jax.Array]:
    counts, paddings = _read_tile_grid(ctx, "num_splits", array.ndim)
    tiles = [jnp.pad(array, [(0, padding) for padding in paddings])]
    for axis, count in enumerate(counts):
        if tiles[0].shape[axis] % count:
            raise InvalidArgumentError(
                f"input dimension {axis} plus paddings[{axis}]={paddings[axis]} must be "
                f"divisible by num_splits[{axis}]={count}, got shape {list(array.shape)}"
            )
        tiles = [part for tile in tiles for part in jnp.split(tile, count, axis)]
    return tiles


def _read_tile_grid(
    ctx: XlaOpKernelContext, name: str, rank: int
) -> tuple[Sequence[int], Sequence[int]]:
    """Return the tile count of each axis, from the attribute `name`, and its trailing padding."""
    counts, paddings = ctx.attr(name), ctx.attr("paddings") or (0,) * rank
    if not len(counts) == len(paddings) == rank > 0:
        raise InvalidArgumentError(
            f"{name} and paddings must have one entry per input dimension ({rank}), "
            f"got {list(counts)} and {list(paddings)}"
        )
    if min(counts) < 1 or math.prod(counts) != ctx.attr("N"):
        raise InvalidArgumentError(
            f"{name} must be positive with product N={ctx.attr('N')}, got {list(counts)}"
        )
    if min(paddings) < 0:
        raise InvalidArgumentError(f"paddings must be non-negative, got {list(paddings)}")
    return counts, paddings
