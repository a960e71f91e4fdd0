"""`Bucket`: a range for each symbol, which gives each symbolic dimension a static capacity."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.dimensions import polynomial
from graphlax.dimensions.dimension import (
    Dimension,
    Size,
    find_data_dependent_symbols,
    has_dimensions,
    map_dimensions,
)
from graphlax.dimensions.polynomial import Atom, Interval, Symbol
from graphlax.dimensions.scope import DimensionScope, Guard, is_known_at_least
from graphlax.ir.sizes import resize_buffer
from graphlax.ir.values import Shape

__all__ = ["ARRAY_FUNCTIONS", "Bucket", "find_dynamic_axes", "resize_buffer"]

# Interval arithmetic overestimates a size that is not monotonic, so the values are enumerated.
MAX_ENUMERATED_ASSIGNMENTS = 2**20

ARRAY_FUNCTIONS: polynomial.Functions = {
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "max": np.maximum,
    "min": np.minimum,
}


class Bucket:
    """The capacities of one padded program. Padding rules compute sizes and masks with it."""

    def __init__(self, scope: DimensionScope, symbol_bounds: Mapping[Atom, Interval]) -> None:
        self.scope = scope
        self._bounds: dict[Atom, Interval] = {**symbol_bounds}
        self._size_bounds: dict[Size, Interval] = {}

    def add_symbol(self, symbol: Symbol, bounds: Interval) -> None:
        self._bounds[symbol] = bounds

    def compute_bounds(self, size: Size) -> Interval:
        """Return the range of `size`. Sizes that a guard equates have the same range."""
        if not isinstance(size, Dimension):
            return size, size
        if size not in self._size_bounds:
            equal_sizes: list[Size] = [size]
            for member in equal_sizes:
                for pair in itertools.chain(*self.scope.equalities.values()):
                    if any(_are_always_equal(x, member) for x in pair):
                        equal_sizes += [x for x in pair if all(x is not y for y in equal_sizes)]
            # A guard on a data-dependent size may fail, so it must not shrink an input's capacity.
            input_sizes = [x for x in equal_sizes if not find_data_dependent_symbols(x)]
            bounds = map(self._compute_own_bounds, input_sizes or equal_sizes)
            lows, highs = zip(*bounds, strict=True)
            # Arrays of an equal size may already exist, and their capacity must stay valid.
            earlier = (self._size_bounds[x] for x in equal_sizes if x in self._size_bounds)
            self._size_bounds[size] = next(earlier, (min(max(lows), min(highs)), min(highs)))
        return self._size_bounds[size]

    def _compute_own_bounds(self, size: Size) -> Interval:
        if not isinstance(size, Dimension):
            return size, size
        if not size.symbols <= self._bounds.keys():  # The program defines it later.
            return size.bounds
        ranges = {x: range(self._bounds[x][0], self._bounds[x][1] + 1) for x in size.symbols}
        assignment_count = math.prod(x.stop - x.start for x in ranges.values())
        if polynomial.is_monotonic(size.terms) or assignment_count > MAX_ENUMERATED_ASSIGNMENTS:
            return polynomial.compute_bounds(size.terms, self._bounds)
        grid: dict[Atom, Any] = dict(zip(ranges, np.ix_(*ranges.values()), strict=True))
        with np.errstate(divide="ignore"):
            values = polynomial.evaluate_polynomial(size.terms, grid, ARRAY_FUNCTIONS)
        return int(values.min()), int(values.max())

    def proves_guard(self, guard: Guard) -> bool:
        low, high = self.compute_bounds(guard.size)
        return {">=": low >= 0, "==": low == high == 0, "!=": not low <= 0 <= high}[guard.relation]

    def specialize_sizes(self, value: Any) -> Any:
        """Return `value` with each dimension that is constant in this bucket as an integer."""

        def specialize_size(size: Dimension) -> Size:
            low, high = self.compute_bounds(size)
            return low if low == high else size

        return map_dimensions(specialize_size, value)

    def compute_capacity(self, value: Any) -> Any:
        """Return `value`, a size or a tuple of sizes, with each dimension as its maximum."""
        return map_dimensions(lambda size: max(self.compute_bounds(size)[1], 0), value)

    def compute_size(self, value: Any) -> Any:
        """Return `value`, a size or a tuple of sizes, with each dimension as an int32 tracer."""
        return map_dimensions(
            lambda size: lax.convert_element_type(size.dimension_as_value(), np.int32),
            self.specialize_sizes(value),
        )

    def make_validity_mask(self, shape: Shape, axes: Sequence[int]) -> Any:
        """Return a mask that is true at the elements that are not padding along `axes`."""
        capacities = self.compute_capacity(shape)
        axis_masks = [
            lax.lt(lax.broadcasted_iota(np.int32, capacities, axis), self.compute_size(shape[axis]))
            for axis in find_dynamic_axes(shape, axes)
        ]
        return functools.reduce(lax.bitwise_and, axis_masks, lax.full(capacities, True))

    def mask_padding(self, x: Any, shape: Shape, axes: Sequence[int], fill_value: Any) -> Any:
        """Return `x` with `fill_value` in the padding of `axes`."""
        if not find_dynamic_axes(shape, axes):
            return x
        fill_values = jnp.broadcast_to(jnp.asarray(fill_value, x.dtype), x.shape)
        return lax.select(self.make_validity_mask(shape, axes), x, fill_values)


def _are_always_equal(a: Size, b: Size) -> bool:
    """Return whether the bounds prove `a == b`, as for `m + n` and `m + 3` if `n` is always 3."""
    return a is b or (is_known_at_least(a, b) and is_known_at_least(b, a))


def find_dynamic_axes(shape: Shape, candidate_axes: Sequence[int] | None = None) -> list[int]:
    axes = range(len(shape)) if candidate_axes is None else candidate_axes
    return [axis for axis in axes if has_dimensions(shape[axis])]
