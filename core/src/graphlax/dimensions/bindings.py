"""`SizeBindings`: the values of the symbols during one run of a symbolic program."""

from collections.abc import Sequence
from typing import Any

from graphlax.dimensions.dimension import evaluate_size, map_dimensions
from graphlax.dimensions.polynomial import Atom, Symbol
from graphlax.dimensions.scope import DimensionScope


class SizeBindings:
    """Evaluates symbolic dimensions. `input_sizes` are the values of the input symbols."""

    def __init__(self, scope: DimensionScope, input_sizes: Sequence[int] = ()) -> None:
        self._scope, self.input_sizes = scope, tuple(input_sizes)
        self._symbols: dict[Atom, int] = dict(zip(scope.input_symbols, input_sizes, strict=True))
        # Also contains the values of the operations that have been evaluated.
        self._values = self._symbols.copy()

    def bind_symbol(self, symbol: Symbol, size: int) -> bool:
        """Execute the op `define_symbol`, and return whether the guards on `symbol` hold."""
        self._symbols[symbol] = size
        self._values = self._symbols.copy()
        return symbol.bounds[0] <= size <= symbol.bounds[1] and all(
            guard.size.symbols <= self._symbols.keys() and guard.is_satisfied(self._values)
            for guard in self._scope.find_definition_guards(symbol)
        )

    def evaluate_sizes(self, value: Any) -> Any:
        """Return `value`, which may be a nested tuple or list, with each dimension as an `int`."""
        return map_dimensions(lambda size: evaluate_size(size, self._values), value)
