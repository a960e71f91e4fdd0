"""The kernels of the Stack ops, with which TF1 loops save values for their gradients.

A stack is a resource that contains a `TensorList`.
"""

from typing import Any

import attrs
import jax

import graphlax
from graphlax import Resource, TensorList, XlaOpKernelContext
from graphlax_tensor_array.registry import RAGGED_LIST_REASON, family


@graphlax.pytree
@attrs.frozen
class _ResourceSnapshot:
    """A handle, saved by value: the gradient that pops it needs only the array's size and shape."""

    content: Any


def _snapshot_resource(x: Any) -> Any:
    return _ResourceSnapshot(x.value) if isinstance(x, Resource) else x


def _is_snapshot(x: Any) -> bool:
    return isinstance(x, _ResourceSnapshot)


def _restore_resource(x: Any) -> Any:
    return Resource(x.content) if _is_snapshot(x) else x


@family.kernel("Stack", "StackV2", ignore=["stack_name"])
def lower_stack(ctx: XlaOpKernelContext) -> Resource:
    max_length = ctx.input("max_size", rank=0) if ctx.has_input("max_size") else -1
    return Resource(TensorList.from_length(ctx, 0, ctx.attr("elem_type"), max_length=max_length))


@family.kernel(
    "StackPush", "StackPushV2", ignore=["swap_memory"], static_shape_reason=RAGGED_LIST_REASON
)
def lower_stack_push(ctx: XlaOpKernelContext) -> list[Any]:
    stack = ctx.resource("handle")
    (element,) = ctx.inputs("elem")  # It is UNDEFINED if it comes from a branch that did not run.
    stack.value = stack.value.push_element(ctx, jax.tree.map(_snapshot_resource, element))
    return [element]


@family.kernel("StackPop", "StackPopV2")
def lower_stack_pop(ctx: XlaOpKernelContext) -> list[Any]:
    stack = ctx.resource("handle")
    stack.value.store.require_dtype(ctx.attr("elem_type"))
    stack.value, element = stack.value.pop_element(ctx)
    return [jax.tree.map(_restore_resource, element, is_leaf=_is_snapshot)]


@family.kernel("StackClose", "StackCloseV2")
def lower_stack_close(ctx: XlaOpKernelContext) -> None:
    """Do nothing, since XLA frees a buffer after its last use."""
