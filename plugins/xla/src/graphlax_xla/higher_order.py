"""Reductions, scatters and sorts that take a function attribute."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_xla import hlo
from graphlax_xla.binary_attrs import parse_proto_attr
from graphlax_xla.registry import family


@family.kernel("XlaReduce", "XlaVariadicReduce", "XlaVariadicReduceV2")
def lower_reduce(ctx: XlaOpKernelContext) -> Sequence[jax.Array]:
    inputs, axes = ctx.inputs(), ctx.attr("dimensions_to_reduce")
    operands, initial = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    if len(set(axes).intersection(range(operands[0].ndim))) != len(axes):
        raise InvalidArgumentError(
            f"dimensions_to_reduce must be distinct axes of shape {list(operands[0].shape)}, "
            f"got {list(axes)}"
        )
    reducer = ctx.pure_function(ctx.attr("reducer"))
    return hlo.reduce_axes(operands, _fold_initial_values(ctx, initial), reducer, axes)


@family.kernel("XlaReduceWindow")
def lower_reduce_window(ctx: XlaOpKernelContext) -> Sequence[jax.Array]:
    window = _read_window(ctx)._replace(
        base_dilations=ctx.constant_ints("base_dilations"),
        window_dilations=ctx.constant_ints("window_dilations"),
    )
    initial = _fold_initial_values(ctx, ctx.inputs("init_value"))
    reducer = ctx.pure_function(ctx.attr("computation"))
    return hlo.reduce_window(ctx.inputs("input"), initial, reducer, window)


@family.kernel("XlaSelectAndScatter")
def lower_select_and_scatter(ctx: XlaOpKernelContext) -> jax.Array:
    return hlo.apply_select_and_scatter(
        ctx.input("operand"),
        ctx.input("source"),
        ctx.input("init_value"),
        ctx.pure_function(ctx.attr("select")),
        ctx.pure_function(ctx.attr("scatter")),
        _read_window(ctx),
    )


@family.kernel("XlaScatter", ignore=["indices_are_sorted"])
def lower_scatter(ctx: XlaOpKernelContext) -> jax.Array:
    return hlo.scatter_updates(
        ctx.input("operand"),
        ctx.input("scatter_indices"),
        ctx.input("updates"),
        parse_proto_attr(ctx, "dimension_numbers", "Scatter"),
        ctx.pure_function(ctx.attr("update_computation")),
    )


@family.kernel("XlaSort", "XlaKeyValueSort")
def lower_sort(ctx: XlaOpKernelContext) -> Sequence[jax.Array]:
    """Sort all inputs along the last axis, with the first input as the key."""
    operands = ctx.inputs()
    return lax.sort([hlo.make_total_order_keys(operands[0]), *operands])[1:]


@family.kernel(
    "XlaVariadicSort",
    ignore=["is_stable"],
    static_shape_reason="a comparator without a sort key needs a sorting network of a static size",
)
def lower_variadic_sort(ctx: XlaOpKernelContext) -> Sequence[jax.Array]:
    operands, axis = ctx.inputs("inputs"), ctx.constant_input("dimension").item()
    if not -1 <= axis < operands[0].ndim or operands[0].ndim == 0:
        raise InvalidArgumentError(
            f"dimension must be in the range [-1, {operands[0].ndim}) and inputs must have rank "
            f"at least 1, got dimension={axis} and shape {list(operands[0].shape)}"
        )
    return hlo.sort_operands(operands, ctx.pure_function(ctx.attr("comparator")), axis)


def _read_window(ctx: XlaOpKernelContext) -> hlo.Window:
    padding = [(low, high) for low, high in ctx.constant_input("padding").tolist()]
    sizes, strides = ctx.constant_ints("window_dimensions"), ctx.constant_ints("window_strides")
    return hlo.Window(sizes, strides, padding)


def _fold_initial_values(ctx: XlaOpKernelContext, values: Sequence[Any]) -> list[Any]:
    """Return constant `values` as NumPy values, so that `lax` can detect a monoid's identity."""
    return [
        value if (constant := ctx.try_constant(value)) is None else constant for value in values
    ]
