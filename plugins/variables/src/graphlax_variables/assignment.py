"""Reading and assigning a whole variable."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, NodeContext, Resource, XlaOpKernelContext
from graphlax_variables.registry import family
from graphlax_variables.state import (
    get_ref_output,
    get_variable,
    get_variable_input_name,
    is_initialized,
    read_input_variable,
    read_variable_value,
)


@family.kernel("ReadVariableOp")
def lower_read_variable(ctx: NodeContext) -> jax.Array:
    return read_input_variable(ctx)


@family.kernel("_ReadVariablesOp")
def lower_read_variables(ctx: NodeContext) -> list[jax.Array]:
    return [
        read_variable_value(variable, f"resources[{index}]")
        for index, variable in enumerate(ctx.inputs("resources"))
    ]


@family.kernel("VariableShape")
def lower_variable_shape(ctx: XlaOpKernelContext) -> jax.Array:
    return jnp.array(
        read_variable_value(ctx.resource("input"), "input").shape, ctx.attr("out_type")
    )


@family.kernel("AssignVariableOp", "Assign", ignore=["use_locking"])
def lower_assign(ctx: NodeContext) -> Resource | None:
    variable, value = get_variable(ctx), ctx.input("value")
    if ctx.attr("validate_shape") and is_initialized(variable):
        _require_same_shape(ctx, variable.value, value)
    variable.value = value
    return get_ref_output(ctx, variable)


@family.kernel("AssignAddVariableOp", "AssignAdd", ignore=["use_locking"])
@family.kernel("AssignSubVariableOp", "AssignSub", ignore=["use_locking"])
def lower_assign_add_or_sub(ctx: XlaOpKernelContext) -> Resource | None:
    variable, value = get_variable(ctx), ctx.input("value")
    _require_same_shape(ctx, read_input_variable(ctx), value)
    combine = lax.add if ctx.op.startswith("AssignAdd") else lax.sub
    variable.value = combine(variable.value, value)
    return get_ref_output(ctx, variable)


@family.kernel("ResourceCountUpTo", "CountUpTo")
def lower_count_up_to(ctx: XlaOpKernelContext) -> jax.Array:
    variable, limit = get_variable(ctx), ctx.attr("limit")
    count = read_input_variable(ctx)
    name = get_variable_input_name(ctx)
    if count.ndim:
        raise InvalidArgumentError(
            f"{name} must be a scalar variable, got shape {list(count.shape)}"
        )
    ctx.check(
        count < min(limit, np.iinfo(count.dtype).max),
        f"{name} must be less than limit={limit} and the maximum of {count.dtype}, got {{}}",
        count,
    )
    variable.value = count + 1
    return count


def _require_same_shape(ctx: NodeContext, old: jax.Array, new: jax.Array) -> None:
    if old.shape != new.shape:
        name = get_variable_input_name(ctx)
        raise InvalidArgumentError(
            f"the {name} and value shapes must be equal, "
            f"got {name}.shape={list(old.shape)} and value.shape={list(new.shape)}"
        )
