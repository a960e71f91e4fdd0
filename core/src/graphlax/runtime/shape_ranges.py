"""`DimensionRange`, and the sample arguments with which `Function.precompile` covers ranges."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import attrs
import jax
import numpy as np

from graphlax.errors import InvalidArgumentError

# The number of capacities for each range, by the number of ranges. Otherwise it has one.
_CAPACITY_COUNTS = {1: 6, 2: 3, 3: 2}


@attrs.frozen(eq=False)
class DimensionRange:
    """A dimension from `min_size` to `max_size`. Axes that have the same object are equal."""

    min_size: int
    max_size: int

    def __attrs_post_init__(self) -> None:
        if not 1 <= self.min_size <= self.max_size:
            raise InvalidArgumentError(
                "DimensionRange requires 1 <= min_size <= max_size, got "
                f"min_size={self.min_size} and max_size={self.max_size}"
            )


def iterate_sample_arguments(arguments: Any) -> Iterator[Any]:
    """Yield the pytree `arguments` with zeros for each `jax.ShapeDtypeStruct`, in several sizes."""
    specs = [x for x in jax.tree.leaves(arguments) if isinstance(x, jax.ShapeDtypeStruct)]
    ranges = list({x: None for spec in specs for x in spec.shape if isinstance(x, DimensionRange)})
    for sizes in _list_sample_sizes(ranges):
        size_by_range = dict(zip(ranges, sizes, strict=True))
        yield jax.tree.map(functools.partial(_convert_spec_to_zeros, size_by_range), arguments)


def _convert_spec_to_zeros(size_by_range: dict[Any, int], leaf: Any) -> Any:
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    return np.zeros([size_by_range.get(size, size) for size in leaf.shape], leaf.dtype)


def _list_sample_sizes(ranges: list[DimensionRange]) -> list[tuple[int, ...]]:
    """Return the minimums, then twice sizes that all differ, then halvings of the maximums.

    After the first three, both `convert` and the runtime have seen each range vary on its own.
    """
    halvings = range(_CAPACITY_COUNTS.get(len(ranges), 1))
    capacities = [[max(x.max_size >> i, x.min_size) for i in halvings] for x in ranges]
    samples = [
        tuple(x.min_size for x in ranges),
        tuple(min(x.min_size + 1 + i, x.max_size) for i, x in enumerate(ranges)),
        tuple(max(x.max_size - i, min(x.min_size + 1, x.max_size)) for i, x in enumerate(ranges)),
        *itertools.product(*capacities),
    ]
    return list(dict.fromkeys(samples))
