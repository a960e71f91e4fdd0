"""A read that also returns its array, so that a later in-place write can depend on it.

XLA copies an array before an in-place write unless every read of it precedes that write in the
data flow, and it fuses a read into users that may follow the write.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from graphlax import linear_maps
from graphlax.compat.workarounds import guarded_ops
from graphlax.compat.workarounds.barriers import call_function_without_inlining
from graphlax.compat.workarounds.cpu_lowerings import has_library_reduction_size
from graphlax.compat.workarounds.small_call import emit_small_call
from graphlax.ir import primitives
from graphlax.ir.indexed_access import MAX_SMALL_ARRAY_SIZE
from graphlax.ir.values import count_elements, is_static

MAX_SINGLE_THREAD_WINDOW_SIZE = 2**15

# Takes an array and indices, and returns a window that is linear in the array.
Read = Callable[[Any, Any], Any]


def read_in_order(read: Read, array: Any, indices: Any) -> tuple[Any, Any]:
    """Return `array` and `read(array, indices)`. Users of the first result follow the read."""
    guarded = functools.partial(guarded_ops.call_guarded_function, read, guarded_ops.ALL_STARTS)
    array, window = _ordered_read.bind(array, indices, read=guarded)
    return array, window


def _read_inline(array: Any, indices: Any, *, read: Read) -> list[Any]:
    return [array, read(array, indices)]


def _read_on_cpu(array: Any, indices: Any, *, read: Read) -> list[Any]:
    if count_elements(array.shape) <= MAX_SMALL_ARRAY_SIZE:
        return _read_inline(array, indices, read=read)

    def read_window(array: Any, indices: Any) -> list[Any]:
        # Without the barrier, `jit` would forward `array` around the call.
        return [lax.optimization_barrier(array), read(array, indices)]

    # XLA would divide a gather among threads by the size of its operand, except in a small call.
    if _fits_small_call(indices, _infer_output_types(array, indices, read=read)[1]):
        return emit_small_call(read_window, [array, indices], [True, False])
    return call_function_without_inlining(read_window, array, indices)


def _fits_small_call(indices: Any, window: Any) -> bool:
    """Return whether one thread suffices for a read, and it needs no library or emulated type."""
    return (
        (window.dtype.kind in "biu" or window.dtype in (np.float32, np.float64))
        and is_static(window.shape)
        and window.size <= MAX_SINGLE_THREAD_WINDOW_SIZE
        and not has_library_reduction_size([indices])
    )


def _infer_output_types(array: Any, indices: Any, *, read: Read) -> list[Any]:
    with jax.enable_x64(True):
        return [array, *jax.make_jaxpr(read)(array, indices).out_avals]


def _compute_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, read: Read) -> Any:
    array, indices = primals
    return (
        _ordered_read.bind(array, indices, read=read),
        _ordered_read.bind(tangents[0], indices, read=read),
    )


def _compute_transpose(cotangents: Sequence[Any], array: Any, indices: Any, *, read: Read) -> Any:
    total, window = cotangents
    if linear_maps.is_zero(window):
        return [total, None]
    with jax.enable_x64(True):
        types = linear_maps.get_abstract_types([array.aval])
        [term] = jax.linear_transpose(lambda x: read(x, indices), *types)(window)
        # XLA merges the sum into the scatter that computes `term`.
        return [term if linear_maps.is_zero(total) else lax.add(total, term), None]


def _bind_batched_read(operands: Sequence[Any], axes: Sequence[int | None], *, read: Read) -> Any:
    return _ordered_read.bind(*operands, read=jax.vmap(read, tuple(axes))), [axes[0], 0]


_ordered_read = Primitive(primitives.ORDERED_READ)
_ordered_read.multiple_results = True
_ordered_read.def_impl(_read_inline)
_ordered_read.def_abstract_eval(_infer_output_types)
ad.primitive_jvps[_ordered_read] = _compute_jvp
ad.primitive_transposes[_ordered_read] = _compute_transpose
batching.primitive_batchers[_ordered_read] = _bind_batched_read
mlir.register_lowering(_ordered_read, linear_maps.lower_with_x64(_read_inline))
mlir.register_lowering(_ordered_read, linear_maps.lower_with_x64(_read_on_cpu), platform="cpu")
