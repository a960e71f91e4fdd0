"""Detects user code that reads an unknown static dimension while TensorFlow traces it.

TensorFlow and Keras handle unknown dimensions. User code such as `x.shape[0] or 1` may silently
compute something else. A profile function follows each call from user code into a library. The
call is a read if an unknown dimension was accessed during it, and it returns a Python value.
"""

import contextlib
import enum
import functools
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import attrs
import numpy as np
import tensorflow as tf
from google.protobuf.message import Message

_LIBRARY_PACKAGES = frozenset({"graphlax", "keras", "tensorflow", "tf_keras"})
_NEUTRAL_PACKAGES = sys.stdlib_module_names | {"numpy", "optree", "wrapt"}
_AUTOGRAPH_PACKAGE = "tensorflow.python.autograph."
_AUTOGRAPH_STATEMENTS_MODULE = "tensorflow.python.autograph.operators.control_flow"
_PYTHON_LOOP_FUNCTIONS = frozenset({"for_stmt", "_py_for_stmt"})
# It selects among a restored function's traces by shape, as user code would.
_RESTORED_FUNCTION_MODULE = "tensorflow.python.saved_model.function_deserialization"
_SHAPE_MODULE = tf.TensorShape.__module__
# These return Python integers for known dimensions, and tensors for unknown ones.
_SIZE_FUNCTIONS = frozenset({"shape", "size"})
_RANK_METHODS = frozenset({"rank", "ndims", "__len__", "__bool__"})
_PYTHON_VALUE_TYPES = (int, float, str, bytes, np.ndarray, np.generic, Iterator, Message)


class UnknownDimensionRead(BaseException):
    """Aborts a trace before user code receives the value. `except Exception` does not catch it."""


class _CodeKind(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    # It acts for its caller, as `copy.copy`, `np.prod` and AutoGraph's `converted_call` do.
    NEUTRAL = enum.auto()


@attrs.define(eq=False)
class _LibraryCall:
    """A call from user code into a library. `frame` is None for the code that starts the trace."""

    frame: FrameType | None
    has_unknown_access: bool = False


@contextlib.contextmanager
def forbid_unknown_dimension_reads() -> Iterator[None]:
    """Raise `UnknownDimensionRead` if user code in this thread reads an unknown dimension."""
    # For each active frame, the library call that it belongs to, or None in user code.
    stack: list[_LibraryCall | None] = []
    root_call, reads = _LibraryCall(None), []

    def abort_trace(frame: FrameType) -> None:
        reads.append(_format_user_location(frame))
        raise UnknownDimensionRead(reads[0])

    def handle_event(frame: FrameType, event: str, result: Any) -> None:
        if event == "call":
            caller, kind = stack[-1] if stack else root_call, _classify_frame(frame)
            if kind is _CodeKind.USER:
                if caller and _is_build_with_unknown_dimension(frame):
                    abort_trace(frame)
                stack.append(None)
            else:
                is_entry = caller is None and kind is _CodeKind.LIBRARY
                stack.append(_LibraryCall(frame) if is_entry else caller)
        elif event == "return" and stack and (call := stack.pop()):
            if not call.has_unknown_access and frame.f_globals.get("__name__") == _SHAPE_MODULE:
                call.has_unknown_access = _has_accessed_unknown_dimension(frame, result)
            if call.frame is frame and _is_dimension_exposed(frame, call, result):
                abort_trace(frame)

    previous_hook: Any = sys.getprofile()
    sys.setprofile(handle_event)
    try:
        yield
    finally:
        sys.setprofile(previous_hook if callable(previous_hook) else None)
        if hasattr(previous_hook, "enable"):  # In Python 3.11, a `cProfile.Profile` is the hook.
            previous_hook.enable()
        if reads:  # A bare `except` may have caught the first exception.
            raise UnknownDimensionRead(reads[0])


def is_called_by_user_code(frame: FrameType) -> bool:
    """Return whether `frame` is user code, or acts for user code as AutoGraph's operators do."""
    while frame.f_back and (
        _classify_frame(frame) is _CodeKind.NEUTRAL
        or frame.f_globals.get("__name__") == _AUTOGRAPH_STATEMENTS_MODULE
    ):
        frame = frame.f_back
    return _classify_frame(frame) is _CodeKind.USER


def _classify_frame(frame: FrameType) -> _CodeKind:
    return _classify_function(frame.f_globals.get("__name__") or "", frame.f_code.co_name)


@functools.lru_cache(maxsize=8192)
def _classify_function(module: str, name: str) -> _CodeKind:
    package = module.partition(".")[0]
    if module == _AUTOGRAPH_STATEMENTS_MODULE and name not in _PYTHON_LOOP_FUNCTIONS:
        return _CodeKind.LIBRARY
    if package in _NEUTRAL_PACKAGES or module.startswith(_AUTOGRAPH_PACKAGE):
        return _CodeKind.NEUTRAL
    is_library = package in _LIBRARY_PACKAGES and module != _RESTORED_FUNCTION_MODULE
    return _CodeKind.LIBRARY if is_library else _CodeKind.USER


def _has_accessed_unknown_dimension(frame: FrameType, result: Any) -> bool:
    """Return whether the `result` of `frame`, in `_SHAPE_MODULE`, depends on an unknown size."""
    name = frame.f_code.co_name
    if name == "__init__":
        return False
    owner = frame.f_locals.get("self")
    if isinstance(owner, tf.compat.v1.Dimension):
        return owner.value is None
    if not isinstance(owner, tf.TensorShape) or name == "_v2_behavior":
        return False
    if name in _RANK_METHODS:
        return owner.rank is None
    if name == "__getitem__":
        return result is None
    shapes = owner, frame.f_locals.get("other")
    return any(isinstance(x, tf.TensorShape) and not x.is_fully_defined() for x in shapes)


def _is_dimension_exposed(frame: FrameType, call: _LibraryCall, result: Any) -> bool:
    """Return whether the `result` of `call` may reveal that a dimension is unknown."""
    name, module = frame.f_code.co_name, frame.f_globals["__name__"]
    if name == "constant_value":  # `tf.get_static_value` reads shapes in C++.
        return result is None
    if not call.has_unknown_access or name == "__init__" or module == _AUTOGRAPH_STATEMENTS_MODULE:
        return False
    if name in _SIZE_FUNCTIONS and not isinstance(result, tf.TensorShape):
        return True
    # The result is also None if the call raises, or is a static assertion such as `set_shape`.
    leaves = _list_leaves(result)
    return all(x is None for x in leaves) or any(isinstance(x, _PYTHON_VALUE_TYPES) for x in leaves)


def _is_build_with_unknown_dimension(frame: FrameType) -> bool:
    """Return whether `frame` is a layer's `build`, to which Keras passes shapes as tuples."""
    return frame.f_code.co_name == "build" and any(
        isinstance(value, tuple | list | Mapping) and any(x is None for x in _list_leaves(value))
        for value in frame.f_locals.values()
    )


def _list_leaves(nest: Any) -> list[Any]:
    if not isinstance(nest, tuple | list | Mapping):
        return [nest]
    children = nest.values() if isinstance(nest, Mapping) else nest
    return [leaf for child in children for leaf in _list_leaves(child)]


def _format_user_location(frame: FrameType) -> str:
    while frame.f_back and _classify_frame(frame) is not _CodeKind.USER:
        frame = frame.f_back
    # AutoGraph renames a converted function, and moves it to a temporary file.
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name.removeprefix('tf__')}"
