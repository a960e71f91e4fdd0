"""Reads and rebinds the equations of a jaxpr."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive


def bind_primitive(
    primitive: Primitive, operands: Sequence[Any], params: dict[str, Any]
) -> Sequence[Any]:
    """Bind `primitive` with an equation's `params`, which may differ from those `bind` takes."""
    outputs = primitive.bind(*operands, **primitive.get_bind_params(params))
    return outputs if primitive.multiple_results else [outputs]


def is_in_named_scope(equation: Any, name: str) -> bool:
    """Return whether `equation` was traced inside `jax.named_scope(name)`."""
    return any(scope.name == name for scope in equation.source_info.name_stack.stack)


def is_inlinable_checkpoint(equation: Any) -> bool:
    """Return whether `equation` is a differentiated `jax.checkpoint` that permits CSE."""
    return bool(equation.params.get("differentiated")) and not equation.params["prevent_cse"]


def try_expand_high_level_primitive(equation: Any) -> Any:
    """Return a closed jaxpr for an equation such as `jnp.nonzero`, if it has no derivative."""
    if equation.primitive.name != "call_hi_primitive" or any(
        var.aval.dtype.kind not in "biu" for var in equation.outvars
    ):
        return None
    types = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in equation.invars]
    with jax.enable_x64(True):
        return jax.make_jaxpr(functools.partial(equation.primitive.to_lojax, **equation.params))(
            *types
        )


def restore_context(equation: Any) -> contextlib.AbstractContextManager[None]:
    """Return a context with the settings that `equation` was traced under, such as XLA metadata."""
    return equation.ctx.manager
