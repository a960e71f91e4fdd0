"""Masks and reductions over the batch of the caller's `vmap`, which cost nothing without one.

Under `vmap`, every batch element runs all branches, and as many iterations as the longest loop.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from graphlax.ir.primitives import IS_ACTIVE


@custom_vmap
def get_active_mask(predicate: Any) -> jax.Array:
    """Return `predicate` under `vmap`, and otherwise True, since the code runs only if it holds."""
    return lax.full((), True)


@get_active_mask.def_vmap
def _get_batched_active_mask(
    batch_size: int, is_batched: Any, predicate: jax.Array
) -> tuple[jax.Array, bool]:
    return predicate, True


@custom_vmap
def get_batch_maximum(count: Any) -> jax.Array:
    """Return the maximum of `count` over the batch."""
    return count


@get_batch_maximum.def_vmap
def _compute_batched_maximum(
    batch_size: int, is_batched: Any, counts: jax.Array
) -> tuple[jax.Array, bool]:
    return get_batch_maximum(jnp.max(counts, initial=0)), False


@custom_vmap
def select_first_failure(error_state: Any) -> jax.Array:
    """Return the first `error_state` of the batch with a nonzero error code, if any."""
    return error_state


@select_first_failure.def_vmap
def _select_first_batched_failure(
    batch_size: int, is_batched: Any, error_states: jax.Array
) -> tuple[jax.Array, bool]:
    if not batch_size:
        return jnp.zeros(error_states.shape[1:], error_states.dtype), False
    index = lax.argmax(error_states[:, 0] != 0, 0, jnp.int32)
    return select_first_failure(error_states[index]), False


def query_active_mask(dependency: Any) -> jax.Array:
    """Return False in a batch element that would not run the calling kernel if unbatched.

    The emitter replaces the op by its mask. Its use of `dependency` keeps it in its block.
    """
    return _is_active.bind(jnp.any(dependency != 0))


_is_active = Primitive(IS_ACTIVE)
_is_active.def_impl(jnp.ones_like)
_is_active.def_abstract_eval(lambda dependency: dependency)
batching.defvectorized(_is_active)
mlir.register_lowering(_is_active, mlir.lower_fun(jnp.ones_like, False))
