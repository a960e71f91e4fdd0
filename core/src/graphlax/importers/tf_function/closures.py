"""Finds the variables that a function's Python code references, without tracing it."""

import collections
import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

MAX_VISITED_OBJECTS = 10_000
MAX_CONTAINER_ITEMS = 1000
_LIBRARY_PACKAGES = frozenset({"builtins", "jax", "keras", "numpy", "tensorflow", "tf_keras"})


def find_variable_owners(function: Any) -> Iterator[Any]:
    """Yield the variables that `function` references, and the modules and layers that own some.

    It calls no user code, and follows only the attributes that the bytecode names.
    """
    pending: collections.deque[tuple[Any, tuple[str, ...]]] = collections.deque([(function, ())])
    seen: dict[Any, Any] = {}
    while pending and len(seen) < MAX_VISITED_OBJECTS:
        value, names = pending.popleft()
        if (id(value), names) in seen:
            continue
        seen[id(value), names] = value
        if is_variable(value) or has_variable_lists(value):
            yield value
        else:
            code = getattr(value, "__code__", None) if inspect.isroutine(value) else None
            names = _list_referenced_names(code) if code else names
            pending.extend((child, names) for child in _list_children(value, names))


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or _has_attributes(value, "handle", "trainable", "assign")


def has_variable_lists(value: Any) -> bool:
    return _has_attributes(value, "variables", "trainable_variables") and not isinstance(
        value, list | tuple
    )


def _is_library_module(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARY_PACKAGES


def _has_attributes(value: Any, *names: str) -> bool:
    return not inspect.isclass(value) and all(
        _get_static_attribute(value, x) is not None for x in names
    )


def _get_static_attribute(value: Any, name: str) -> Any:
    attribute = inspect.getattr_static(value, name, None)
    is_method = inspect.isfunction(attribute) and attribute is getattr(type(value), name, None)
    return types.MethodType(attribute, value) if is_method else attribute


def _list_referenced_names(code: types.CodeType) -> tuple[str, ...]:
    nested = (_list_referenced_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return tuple(dict.fromkeys(itertools.chain(code.co_names, *nested)))


def _list_children(value: Any, names: tuple[str, ...]) -> Iterable[Any]:
    if isinstance(value, tf.types.experimental.ConcreteFunction):
        return value.variables
    if isinstance(value, tf.types.experimental.PolymorphicFunction):
        return [value.python_function]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return itertools.islice(items, MAX_CONTAINER_ITEMS)
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.isfunction(value):
        return _list_function_referents(value, names)
    if _has_attributes(value, "variables", "get_config"):  # A Keras optimizer or metric.
        return [value.variables]
    if _is_library_module(value.__name__ if inspect.ismodule(value) else type(value).__module__):
        return []
    return [_get_static_attribute(value, name) for name in (*names, "__call__")]


def _list_function_referents(function: types.FunctionType, names: tuple[str, ...]) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is still empty.
            yield cell.cell_contents
    if not _is_library_module(function.__globals__.get("__name__", "")):
        yield from (function.__globals__[name] for name in names if name in function.__globals__)
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
