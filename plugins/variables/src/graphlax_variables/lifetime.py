"""Creating, querying, locking and destroying resources."""

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from graphlax import (
    UNDEFINED,
    Composite,
    InvalidArgumentError,
    NodeContext,
    Resource,
    XlaOpKernelContext,
    pytree,
)
from graphlax_variables.registry import family
from graphlax_variables.state import (
    get_variable,
    is_initialized,
    read_input_variable,
)


@family.kernel("VarIsInitializedOp", "IsVariableInitialized")
def lower_is_variable_initialized(ctx: XlaOpKernelContext) -> jax.Array:
    return jnp.asarray(is_initialized(get_variable(ctx)), np.bool_)


@family.kernel("DestroyResourceOp")
def lower_destroy_resource(ctx: NodeContext) -> None:
    resource = get_variable(ctx)
    if not ctx.attr("ignore_lookup_error") and not is_initialized(resource):
        raise InvalidArgumentError(
            "input 'resource' is an uninitialized or destroyed variable, "
            "but ignore_lookup_error=False requires it to exist"
        )
    resource.value = UNDEFINED


@family.kernel("TemporaryVariable", ignore=["var_name"])
def lower_temporary_variable(ctx: XlaOpKernelContext) -> Resource:
    """Create a zero-filled variable. TensorFlow leaves its memory uninitialized."""
    shape = ctx.attr("shape")
    if shape is None or None in shape:
        raise InvalidArgumentError(f"shape must be fully defined, got {shape}")
    return Resource(jnp.zeros(shape, ctx.attr("dtype")))


@family.kernel("DestroyTemporaryVariable", ignore=["var_name"])
def lower_destroy_temporary_variable(ctx: XlaOpKernelContext) -> jax.Array:
    return read_input_variable(ctx)


@pytree
@attrs.frozen
class Lock(Composite):
    """A stateless lock: a compiled program already runs its side effects sequentially."""


@family.kernel("MutexV2", ignore=["container", "shared_name"])
def lower_mutex(ctx: XlaOpKernelContext) -> Resource:
    return Resource(Lock())


@family.kernel("MutexLock")
def lower_mutex_lock(ctx: XlaOpKernelContext) -> Lock:
    return Lock()


@family.kernel("ConsumeMutexLock", "DisableCopyOnRead")
def lower_no_op(ctx: NodeContext) -> None:
    """Emit nothing: these ops control TensorFlow's threads and buffers, and change no value."""
