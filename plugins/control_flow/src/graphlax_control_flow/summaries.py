"""Formats tensors as TensorFlow prints them."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, Self

import attrs
import jax
import numpy as np
from jax import lax

import graphlax
from graphlax_control_flow.deferred import DeferredString, encode_text, is_string, render_string

ESCAPES = {
    **{code: f"\\{code:03o}" for code in (*range(32), 127)},
    **str.maketrans({"\n": r"\n", "\r": r"\r", "\t": r"\t", '"': r"\"", "'": r"\'", "\\": r"\\"}),
}


@graphlax.pytree
@attrs.frozen
class HeadSummary(DeferredString):
    """The first `limit` elements on one line, for Assert and Print: `[0 1][2...]...`"""

    # Only the elements that are printed, or None for a dtype that TensorFlow cannot print.
    elements: Any
    sizes: tuple[int, ...] = graphlax.static()
    limit: int = graphlax.static()

    @classmethod
    def from_value(cls, value: Any, summarize: int) -> Self:
        """Return a summary of `value`. A negative `summarize` includes all elements."""
        is_array = isinstance(value, jax.Array | np.ndarray) and not is_string(value)
        sizes = tuple(value.shape) if is_array or is_string(value) else ()
        limit = math.prod(sizes) if summarize < 0 else jax.core.min_dim(summarize, math.prod(sizes))
        if is_array and value.dtype.kind != "c":
            return cls(cls._slice_elements(value, limit), sizes, limit)
        return cls(value if is_string(value) else None, sizes, limit)

    @staticmethod
    def _slice_elements(array: Any, limit: int) -> Any:
        flat = array.ravel()
        return flat[:limit] if isinstance(flat, np.ndarray) else lax.slice(flat, [0], [limit])

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    def render_items(self) -> Iterable[bytes]:
        # On the host, `int` returns the run-time value of a symbolic size.
        sizes, limit = tuple(map(int, self.sizes)), int(self.limit)
        return [encode_text(attrs.evolve(self, sizes=sizes, limit=limit)._format_text())]

    def _format_text(self) -> str:
        ellipsis = "..." if self.limit < math.prod(self.sizes) else ""
        if self.elements is None:
            return " ".join("?" * self.limit) + ellipsis
        texts = list(map(_format_element, self._get_elements().flat[: self.limit]))
        return "".join(_format_rows(texts, self.sizes, is_inner=False)) + ellipsis

    def _get_elements(self) -> np.ndarray:
        return render_string(self.elements) if is_string(self.elements) else self.elements


@graphlax.pytree
@attrs.frozen
class EdgeSummary(HeadSummary):
    """The first and last `limit` elements along each axis, for `tf.print`: `[0 1 ... 8 9]`"""

    @staticmethod
    def _slice_elements(array: Any, limit: int) -> Any:
        if isinstance(array, np.ndarray):
            return array
        for axis, size in enumerate(array.shape):
            if graphlax.is_known_at_least(size, 2 * limit + 1):
                ends = (lax.slice_in_dim(array, i, i + limit, axis=axis) for i in (0, size - limit))
                array = lax.concatenate(list(ends), axis)
        return array

    def _format_text(self) -> str:
        if self.elements is None:
            return f"[{super()._format_text()}]" if self.sizes else super()._format_text()
        return self._format_axis(self._get_elements(), 0) if self.sizes or self.limit else "..."

    def _format_axis(self, values: np.ndarray, axis: int) -> str:
        if axis == len(self.sizes):
            text = _format_element(values[()])
            return f'"{text}"' if values.dtype == object else text
        size, newline_count = self.sizes[axis], len(self.sizes) - axis - 1
        is_truncated = size > 2 * self.limit
        indices = [*range(self.limit), *range(-self.limit, 0)] if is_truncated else range(size)
        items = [self._format_axis(values[index, ...], axis + 1) for index in indices]
        if is_truncated:
            items = [*(items[: self.limit] or [""]), "...", *items[self.limit :]]
        separator = "\n" * newline_count + " " * (axis + 1) if newline_count else " "
        return f"[{separator.join(items)}]"


def _format_rows(texts: list[str], sizes: tuple[int, ...], is_inner: bool) -> Iterator[str]:
    if len(sizes) <= 1:
        yield " ".join(texts) + ("..." if is_inner and len(texts) < sizes[0] else "")
    elif texts:
        row_length = math.prod(sizes[1:])
        for start in range(0, len(texts), row_length):
            row = _format_rows(texts[start : start + row_length], sizes[1:], is_inner=True)
            yield f"[{''.join(row)}]"


def _format_element(value: Any) -> str:
    """Format `value`. A float gets `min_digits` if that round-trips, or else `max_digits`."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape").translate(ESCAPES)
    if value.dtype.kind in "biu":
        return str(int(value))
    if math.isnan(number := float(value)):
        return "-nan" if math.copysign(1, number) < 0 else "nan"
    float_type, min_digits, max_digits = (
        (np.float64, 15, 17) if value.dtype == np.float64 else (np.float32, 6, 9)
    )
    short_text = f"{number:.{min_digits}g}"
    return short_text if float(float_type(short_text)) == number else f"{number:.{max_digits}g}"
