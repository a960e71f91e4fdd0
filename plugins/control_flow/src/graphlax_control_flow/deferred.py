"""Strings that depend on tensors. The program computes the tensors, and the host formats them."""

import abc
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import jax
import numpy as np

import graphlax
from graphlax_control_flow.registry import family


class DeferredString(abc.ABC):
    """A string tensor, as a pytree of the arrays that it formats."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def render_items(self) -> Iterable[bytes]:
        """Return the elements in row-major order. Runs on the host, where leaves are in NumPy."""


# In a host kernel, a string tensor is an array.
String = graphlax.Text | DeferredString | np.ndarray


def is_string(value: Any) -> bool:
    return value.dtype.hasobject if isinstance(value, np.ndarray) else isinstance(value, String)


def encode_text(text: str) -> bytes:
    """Return the bytes of an attribute, which need not be valid UTF-8."""
    return text.encode(errors="surrogateescape")


def make_literal(text: str) -> graphlax.Text:
    return graphlax.Text((encode_text(text),))


def render_string(string: String) -> np.ndarray:
    """Return `string` as an object array of `bytes`."""
    if isinstance(string, np.ndarray):
        return string
    items = string.render_items() if isinstance(string, DeferredString) else string.items
    return graphlax.make_string_array(items, string.shape)


def render_message(string: String) -> str:
    """Return the scalar `string` as text to display."""
    return render_string(string).item().decode(errors="replace")


def make_host_formatter(string: String) -> tuple[Callable[..., str], list[jax.Array]]:
    """Return a host function that formats the scalar `string`, and the arrays to pass to it."""
    arrays, structure = jax.tree.flatten(string)

    def format_string(*values: Any) -> str:
        return render_message(jax.tree.unflatten(structure, map(np.asarray, values)))

    return format_string, arrays


def register_string_kernels(op: str, *attributes: str) -> Callable[[Any], Any]:
    """Register a function that returns a `String` as both kernels of `op`."""

    def register_function(build_string: Callable[[Any], String]) -> Callable[[Any], String]:
        family.kernel(op, ignore=attributes, handles_text=True)(build_string)
        family.host_kernel(op, attributes=attributes)(lambda ctx: render_string(build_string(ctx)))
        return build_string

    return register_function


@graphlax.pytree
@attrs.frozen
class JoinedString(DeferredString):
    """The elementwise concatenation of `parts`, of which scalars are broadcast."""

    parts: tuple[String, ...]
    separator: str = graphlax.static(default="")

    @property
    def shape(self) -> tuple[int, ...]:
        return max((part.shape for part in self.parts), key=len, default=())

    def render_items(self) -> Iterable[bytes]:
        parts, separator = list(map(render_string, self.parts)), encode_text(self.separator)
        if not self.shape:
            return [separator.join(part.item() for part in parts)]
        columns = (x.ravel().tolist() if x.ndim else itertools.repeat(x.item()) for x in parts)
        return map(separator.join, zip(*columns, strict=False))
