"""Variable access for the kernels of both resource variables and TF1 ref variables."""

import jax

from graphlax import InvalidArgumentError, NodeContext, Resource, Undefined


def is_initialized(variable: Resource) -> bool:
    return not isinstance(variable.value, Undefined)


def read_variable_value(variable: Resource, name: str) -> jax.Array:
    if not is_initialized(variable):
        raise InvalidArgumentError(
            f"input {name!r} is an uninitialized variable: it must be assigned before it is read"
        )
    value: jax.Array = variable.value
    return value


def get_variable_input_name(ctx: NodeContext) -> str:
    return "ref" if ctx.has_input("ref") else "resource"


def get_variable(ctx: NodeContext) -> Resource:
    """Return the op's variable, from the input `ref` or `resource`."""
    return ctx.resource(get_variable_input_name(ctx))


def read_input_variable(ctx: NodeContext) -> jax.Array:
    """Return the value of the op's variable, which must be initialized."""
    return read_variable_value(get_variable(ctx), get_variable_input_name(ctx))


def get_ref_output(ctx: NodeContext, variable: Resource) -> Resource | None:
    """Return the output of an update: `variable` for a TF1 ref op, and None for a resource op."""
    is_resource_op = ctx.op.startswith("Resource") or ctx.op.endswith("VariableOp")
    return None if is_resource_op else variable
