"""Detects user code that reads the value of a Python string while TensorFlow traces it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphlax.importers.tf_function.shape_reads import is_called_by_user_code

_SPECIAL_METHODS = frozenset(
    f"__{name}__"
    for names in (
        "eq ne lt le gt ge hash len contains getitem iter",
        "add mul rmul mod rmod str bytes repr format",
    )
    for name in names.split()
)


class _IdentityTraceType(tf.types.experimental.TraceType):
    """Matches no earlier trace, so that each `tf.function` runs its Python code for `value`."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityTraceType) and self._value is other._value

    def __hash__(self) -> int:
        return id(self._value)

    def is_subtype_of(self, other: Any) -> bool:
        return self == other

    def most_specific_common_supertype(self, others: Any) -> Any:
        return self if all(self == other for other in others) else None

    def placeholder_value(self, placeholder_context: Any) -> Any:
        return self._value


def observe_strings(value: Any, on_read: Callable[[], None]) -> Any:
    """Return a copy of `value`, a string or nested list, that reports reads by user code.

    Each string becomes an instance of a subclass of its type, whose methods call `on_read`.
    """
    if isinstance(value, list):
        return [observe_strings(item, on_read) for item in value]
    observed = _make_observed_class(str if isinstance(value, str) else bytes)(value)
    observed.on_read = on_read
    return observed


@functools.cache
def _make_observed_class(base: type) -> Any:
    def wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
        def call_method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_called_by_user_code(sys._getframe(1)):
                self.on_read()
            return method(self, *args, **kwargs)

        call_method.autograph_info__ = None  # type: ignore[attr-defined]  # Not to be converted.
        return call_method

    names = (x for x in vars(base) if x in _SPECIAL_METHODS or not x.startswith("_"))
    members: dict[str, Any] = {name: wrap_method(getattr(base, name)) for name in names}
    members["__tf_tracing_type__"] = lambda self, context: _IdentityTraceType(self)
    return type(f"Observed{base.__name__.title()}", (base,), members)
