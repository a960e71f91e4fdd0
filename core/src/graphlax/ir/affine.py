"""Integer expressions of the form `constant + sum(coefficient * symbol)`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from graphlax.ir.values import Var

Interval = tuple[int, int]


@attrs.frozen(eq=False)
class Symbol:
    """An integer unknown within `var`, of which only the bounds are known."""

    var: "Var"
    bounds: Interval
    # Expressions of older symbols that it never exceeds, such as a loop's limit minus 1.
    maximums: tuple["Affine", ...] = ()


@attrs.frozen(eq=False)
class Affine:
    """An affine expression, equal to the value that it describes modulo the dtype's range.

    It is exact if its `bounds` are within that range.
    """

    constant: int = 0
    terms: Mapping[Symbol, int] = {}

    def __add__(self, other: "Affine") -> "Affine":
        terms = dict(self.terms)
        for symbol, coefficient in other.terms.items():
            terms[symbol] = terms.get(symbol, 0) + coefficient
        return Affine(self.constant + other.constant, {s: c for s, c in terms.items() if c})

    def __sub__(self, other: "Affine") -> "Affine":
        return self + other.scale_expression(-1)

    def scale_expression(self, factor: int) -> "Affine":
        terms = {symbol: c * factor for symbol, c in self.terms.items() if factor}
        return Affine(self.constant * factor, terms)

    @property
    def bounds(self) -> Interval:
        low = high = self.constant
        for symbol, coefficient in self.terms.items():
            a, b = (coefficient * end for end in symbol.bounds)
            low, high = low + min(a, b), high + max(a, b)
        if len(self.terms) > 1 and (step := next((x for x in self.terms if x.maximums), None)):
            coefficient = self.terms[step]
            for maximum in step.maximums:
                excess = (maximum - Affine(0, {step: 1})).scale_expression(coefficient)
                a, b = (self + excess).bounds
                low, high = (low, min(high, b)) if coefficient > 0 else (max(low, a), high)
        return low, high

    @property
    def is_too_complex(self) -> bool:
        numbers = (self.constant, *self.terms.values())
        return len(numbers) > 8 or any(number.bit_length() > 66 for number in numbers)


def join_intervals(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def is_subinterval(inner: Interval, outer: Interval) -> bool:
    """Return whether the inclusive `(low, high)` range `inner` lies within `outer`."""
    return outer[0] <= inner[0] and inner[1] <= outer[1]
