"""Keeps a relaxed trace from changing the caches of the user's `tf.function`s.

TensorFlow dispatches every compatible call to a cached trace with unknown dimensions, and saves
each cached trace in a SavedModel. So a remaining entry would be visible to the user.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tensorflow.core.function.polymorphism.function_cache import FunctionCache

_ADD_CODE, _LOOKUP_CODE = FunctionCache.add.__code__, FunctionCache.lookup.__code__


@contextlib.contextmanager
def isolate_traces() -> Iterator[list[Any]]:
    """On exit, remove the traces that this thread has added to the cache of any `tf.function`.

    Yields a list that collects the shadowed traces: the cached ones that are more specific than an
    earlier trace that the block reused, and that TensorFlow would select for some shapes instead.
    """
    # For each added trace: its cache, its context in that cache, and the cache's lock.
    added_traces: dict[Any, tuple[Any, Any, Any]] = {}
    shadowed_traces: list[Any] = []

    def select_cache_frame(frame: FrameType, event: str, _: Any) -> Any:
        is_cache_frame = frame.f_code is _ADD_CODE or frame.f_code is _LOOKUP_CODE
        return handle_cache_event if is_cache_frame else None

    def handle_cache_event(frame: Any, event: str, result: Any) -> Any:
        if event == "return":
            arguments = frame.f_locals
            cache = arguments["self"]
            if frame.f_code is _ADD_CODE:
                lock = frame.f_back.f_locals["tracing_options"].lock or contextlib.nullcontext()
                added_traces[arguments["fn"]] = cache, arguments["context"], lock
            elif result is not None and result not in added_traces:
                # A function type with more specific parameters is a supertype.
                shadowed_traces.extend(
                    x
                    for x in cache.values()
                    if x is not result and x.function_type.is_supertype_of(result.function_type)
                )
        return handle_cache_event

    previous_hook = sys.gettrace()
    sys.settrace(select_cache_frame)
    try:
        yield shadowed_traces
    finally:
        sys.settrace(previous_hook)
        for trace, (cache, context, lock) in added_traces.items():
            with lock:
                cache.delete(trace.function_type, context)
