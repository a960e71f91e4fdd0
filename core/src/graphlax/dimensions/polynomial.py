"""Integer polynomials over symbols, quotients, remainders, maxima and minima.

A polynomial is a dict from monomials to non-zero coefficients. A monomial is a tuple of atoms in
order of creation, and `()` is the monomial of the constant term.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

Interval = tuple[int, int]
Monomial = tuple["Atom", ...]
Polynomial = Mapping[Monomial, int]

_serial_counter = itertools.count()
_get_serial = operator.attrgetter("serial")


@attrs.define(eq=False)
class Symbol:
    """An integer within `bounds`.

    Attributes:
        name: Its text in printed shapes.
        bounds: Its inclusive range.
        example: The value that decides a comparison which `bounds` does not.
        origin: The node that computes a data-dependent symbol. It is None for a symbol of the
            inputs' shapes, which the host knows before the program runs.
    """

    name: str
    bounds: Interval
    example: int
    origin: Any = None
    serial: int = attrs.Factory(lambda: next(_serial_counter))

    def __repr__(self) -> str:
        return self.name

    @property
    def symbols(self) -> frozenset["Symbol"]:
        return frozenset([self])


@attrs.define(eq=False)
class Operation:
    """`name(left, right)`, where `name` is "floordiv", "mod", "max" or "min"."""

    name: str
    left: Polynomial
    right: Polynomial
    serial: int = attrs.Factory(lambda: next(_serial_counter))
    symbols: frozenset[Symbol] = attrs.Factory(
        lambda self: find_symbols(self.left) | find_symbols(self.right), takes_self=True
    )

    def __repr__(self) -> str:
        return f"{self.name}({format_polynomial(self.left)},{format_polynomial(self.right)})"


Atom = Symbol | Operation
# The implementation of each kind of `Operation`.
Functions = Mapping[str, Callable[[Any, Any], Any]]

INTEGER_FUNCTIONS: Functions = {
    "floordiv": lambda a, b: 0 if isinstance(b, int) and not b else a // b,
    "mod": lambda a, b: 0 if isinstance(b, int) and not b else a % b,
    "max": max,
    "min": min,
}


def make_constant(value: int) -> Polynomial:
    return {(): value} if value else {}


def get_constant(polynomial: Polynomial) -> int | None:
    """Return the value of `polynomial` if it has only a constant term."""
    return None if any(polynomial) else polynomial.get((), 0)


def get_atom(polynomial: Polynomial) -> Atom | None:
    """Return the atom that `polynomial` equals, if there is one."""
    match list(polynomial.items()):
        case [((atom,), 1)]:
            return atom
    return None


def find_symbols(polynomial: Polynomial) -> frozenset[Symbol]:
    return frozenset().union(*(atom.symbols for monomial in polynomial for atom in monomial))


def add_polynomials(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """Return `a + factor * b`."""
    return _sum_terms([*a.items(), *((monomial, factor * c) for monomial, c in b.items())])


def multiply_polynomials(a: Polynomial, b: Polynomial) -> Polynomial:
    pairs = itertools.product(a.items(), b.items())
    return _sum_terms((tuple(sorted(m + n, key=_get_serial)), c * d) for (m, c), (n, d) in pairs)


def divide_exactly(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """Return the quotient by long division, or None if there is a remainder."""
    quotient: dict[Monomial, int] = {}
    leading = max(divisor, key=_get_monomial_rank)
    while dividend:
        monomial = max(dividend, key=_get_monomial_rank)
        coefficient, remainder = divmod(dividend[monomial], divisor[leading])
        if remainder or any(monomial.count(atom) < leading.count(atom) for atom in leading):
            return None
        factors = list(monomial)
        for atom in leading:
            factors.remove(atom)
        term = {tuple(factors): coefficient}
        quotient |= term
        dividend = add_polynomials(dividend, multiply_polynomials(term, divisor), -1)
    return quotient


def _get_monomial_rank(monomial: Monomial) -> tuple[int, ...]:
    return len(monomial), *map(_get_serial, reversed(monomial))


def _sum_terms(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    return {monomial: total for monomial, total in totals.items() if total}


def evaluate_polynomial(
    polynomial: Polynomial, values: dict[Atom, Any], functions: Functions = INTEGER_FUNCTIONS
) -> Any:
    """Return the value for the symbols in `values`, to which this adds each operation's value.

    The values may be of any type that `functions`, `+` and `*` accept.
    """
    total: Any = 0
    for monomial, term in polynomial.items():
        for atom in monomial:
            if isinstance(atom, Operation) and atom not in values:
                values[atom] = functions[atom.name](
                    evaluate_polynomial(atom.left, values, functions),
                    evaluate_polynomial(atom.right, values, functions),
                )
            term = values[atom] * term
        total = total + term
    return total


def compute_bounds(polynomial: Polynomial, bounds: dict[Atom, Interval]) -> Interval:
    """Return a range that contains the value, by interval arithmetic.

    A symbol has its range in `bounds`, or else its own. Each operation's range is added to it.
    """
    low = high = 0
    for monomial, coefficient in polynomial.items():
        term = coefficient, coefficient
        for atom in monomial:
            if atom not in bounds:
                bounds[atom] = _compute_atom_bounds(atom, bounds)
            term = _apply_to_endpoints(operator.mul, term, bounds[atom])
        low, high = low + term[0], high + term[1]
    return low, high


def _compute_atom_bounds(atom: Atom, bounds: dict[Atom, Interval]) -> Interval:
    if isinstance(atom, Symbol):
        return atom.bounds
    left, right = compute_bounds(atom.left, bounds), compute_bounds(atom.right, bounds)
    if atom.name in ("max", "min") or (atom.name == "floordiv" and right[0] > 0):
        return _apply_to_endpoints(INTEGER_FUNCTIONS[atom.name], left, right)
    magnitude = max(map(abs, left if atom.name == "floordiv" else right))
    is_nonnegative = right[0] >= 0 and (atom.name == "mod" or left[0] >= 0)
    return 0 if is_nonnegative else -magnitude, magnitude - (atom.name == "mod" and magnitude > 0)


def _apply_to_endpoints(function: Callable[..., int], a: Interval, b: Interval) -> Interval:
    values = [function(x, y) for x in a for y in b]
    return min(values), max(values)


def is_monotonic(polynomial: Polynomial) -> bool:
    """Return whether the value never decreases with a symbol, given that no atom is negative."""
    return all(
        coefficient > 0 and all(map(_is_atom_monotonic, monomial))
        for monomial, coefficient in polynomial.items()
        if monomial
    )


def _is_atom_monotonic(atom: Atom) -> bool:
    if isinstance(atom, Symbol):
        return True
    is_right_monotonic = (
        (get_constant(atom.right) or 0) > 0 if atom.name == "floordiv" else is_monotonic(atom.right)
    )
    return atom.name != "mod" and is_monotonic(atom.left) and is_right_monotonic


def get_common_factor(polynomial: Polynomial) -> int:
    """Return the greatest common divisor of the coefficients other than the constant term."""
    return math.gcd(*(coefficient for monomial, coefficient in polynomial.items() if monomial))


def format_polynomial(polynomial: Polynomial) -> str:
    text = ""
    for monomial in sorted(polynomial, key=_get_monomial_rank, reverse=True):
        magnitude = abs(polynomial[monomial])
        factors = [magnitude] * (magnitude != 1 or not monomial) + list(monomial)
        text += "-+"[polynomial[monomial] > 0] + "*".join(map(str, factors))
    return text.removeprefix("+") or "0"
