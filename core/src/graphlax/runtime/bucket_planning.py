"""Chooses the buckets to compile: a generous one on demand, and tighter ones for recent calls."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphlax.dimensions import polynomial
from graphlax.dimensions.dimension import Dimension, Size
from graphlax.dimensions.polynomial import Atom, Interval, Symbol
from graphlax.ir import primitives
from graphlax.ir.contractions import get_contracted_sizes
from graphlax.ir.ops import Apply, Loop, Op, Program
from graphlax.ir.traversal import walk_ops
from graphlax.padding.bucket import ARRAY_FUNCTIONS

# The inclusive range of each input symbol.
Ranges = tuple[Interval, ...]

# A bucket that is compiled on demand has headroom, so that it also serves later calls. The first
# factor is chosen for which all limits hold.
HEADROOM_FACTORS = 4, 2, 1
MIN_GENEROUS_CAPACITY = 8
MAX_GENEROUS_BYTES = 2**27
# Headroom beyond a power of two may cost each call this fraction of a compilation.
MAX_HEADROOM_COST_RATIO = 0.002
CAPACITIES_PER_OCTAVE = 8
# A shape is hot if it has this share of the recent calls, and at least this many of them.
MIN_HOT_SHARE, MIN_HOT_CALL_COUNT = 0.2, 16

# Costs are in elementwise operations, of which about 2,000 take a microsecond.
CALL_COST, PADDED_CALL_COST = 100_000, 100_000
MULTIPLICATIONS_PER_OPERATION = 16
NOMINAL_TRIP_COUNT = 32
COMPILE_COST_PER_OP = 10**7
# What masks and a dynamic trip count add to the cost at the same capacity.
PADDED_COST_FACTOR = 1.15


class BucketPlanner:
    """Estimates the cost of a symbolic program as a function of its capacities."""

    def __init__(self, program: Program, symbols: Sequence[Symbol]) -> None:
        self._symbols = symbols
        self._cost = _estimate_cost(program.ops)
        self._compile_cost = COMPILE_COST_PER_OP * sum(1 for _ in walk_ops(program.ops))
        outputs = (var for op in walk_ops(program.ops) for var in op.outputs)
        byte_counts = (
            math.prod(x.shape) * x.dtype.itemsize for x in (*program.parameters, *outputs)
        )
        self._byte_counts = {x for x in byte_counts if isinstance(x, Dimension)}

    def _evaluate_size(self, size: Size, capacities: Any) -> np.ndarray:
        """Return `size` for each row of `capacities`."""
        columns = np.asarray(capacities, float).T
        if not isinstance(size, Dimension):
            return np.full(columns.shape[1:], float(size))
        values: dict[Atom, Any] = {symbol: float(symbol.example) for symbol in size.symbols}
        values |= zip(self._symbols, columns, strict=True)
        with np.errstate(all="ignore"):
            result = polynomial.evaluate_polynomial(size.terms, values, ARRAY_FUNCTIONS)
        return np.broadcast_to(np.nan_to_num(result), columns.shape[1:])

    def estimate_costs(self, buckets: Sequence[Ranges]) -> np.ndarray:
        ranges = np.array(buckets).reshape(len(buckets), len(self._symbols), 2)
        work = self._evaluate_size(self._cost, ranges[..., 1]) / MULTIPLICATIONS_PER_OPERATION
        is_exact = (ranges[..., 0] == ranges[..., 1]).all(axis=1)
        return CALL_COST + np.where(is_exact, work, work * PADDED_COST_FACTOR + PADDED_CALL_COST)

    def make_ranges(self, capacities: Iterable[int]) -> Ranges:
        pairs = zip(self._symbols, capacities, strict=True)
        return tuple((x.bounds[0], min(capacity, x.bounds[1])) for x, capacity in pairs)

    def choose_generous_bucket(self, sizes: Sequence[int], max_sizes: Sequence[int]) -> Ranges:
        """Return a bucket for `sizes`. It also contains `max_sizes`, if memory allows that."""
        candidates = [
            self.make_ranges(
                max(_round_up_to_power_of_two(x * factor), MIN_GENEROUS_CAPACITY) for x in max_sizes
            )
            for factor in HEADROOM_FACTORS
        ]
        costs = self.estimate_costs(candidates)
        max_cost = costs[-1] + MAX_HEADROOM_COST_RATIO * self._compile_cost
        candidates = [x for x, cost in zip(candidates, costs, strict=True) if cost <= max_cost]
        candidates.append(self.make_ranges(map(_round_up_to_power_of_two, sizes)))
        for ranges in candidates:
            capacities = [[high for _, high in ranges]]
            if all(
                self._evaluate_size(x, capacities) <= MAX_GENEROUS_BYTES for x in self._byte_counts
            ):
                return ranges
        return self.make_ranges(map(round_up_capacity, sizes))

    def choose_tighter_bucket(
        self, calls: Sequence[tuple[int, ...]], buckets: Sequence[Ranges]
    ) -> tuple[Ranges, float]:
        """Return the new bucket that saves most on `calls`, and the fraction of cost it saves."""
        counts = Counter(calls)
        min_hot_count = max(MIN_HOT_CALL_COUNT, MIN_HOT_SHARE * len(calls))
        candidates = [
            *{self.make_ranges(map(round_up_capacity, sizes)) for sizes in counts},
            *(
                tuple(zip(x, x, strict=True))
                for x, count in counts.items()
                if count >= min_hot_count
            ),
        ]
        sizes, weights = np.array(list(counts)), np.array(list(counts.values()))
        current_costs = self._compute_cost_matrix(buckets, sizes).min(axis=0)
        is_served = np.isfinite(current_costs)
        current_costs, weights = np.where(is_served, current_costs, 0), weights * is_served
        savings = (
            np.maximum(current_costs - self._compute_cost_matrix(candidates, sizes), 0) @ weights
        )
        return candidates[savings.argmax()], savings.max() / max(current_costs @ weights, 1)

    def _compute_cost_matrix(self, buckets: Sequence[Ranges], sizes: np.ndarray) -> np.ndarray:
        """Return the cost of each row of `sizes` in each bucket, or infinity if it does not fit."""
        ranges = np.array(buckets)[:, None]
        is_contained = ((ranges[..., 0] <= sizes) & (sizes <= ranges[..., 1])).all(axis=2)
        return np.where(is_contained, self.estimate_costs(buckets)[:, None], np.inf)


def _round_up_to_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def round_up_capacity(size: int) -> int:
    """Round `size` up to one of 1, 2, ..., 16, 18, ..., 32, 36, ..."""
    step = max((1 << (size.bit_length() - 1)) // CAPACITIES_PER_OCTAVE, 1)
    return -(-size // step) * step


def _estimate_cost(ops: Sequence[Op]) -> Size:
    """Return the cost of `ops`, in multiplications."""
    total: Size = 0
    for op in ops:
        if not isinstance(op, Apply):
            trip_count = (op.trip_count or NOMINAL_TRIP_COUNT) if isinstance(op, Loop) else 1
            total += trip_count * sum(map(_estimate_cost, op.blocks))
        elif op.name in primitives.CONTRACTIONS:
            total += math.prod([*op.output.shape, *get_contracted_sizes(op)])
        elif op.outputs and op.name not in primitives.VIEWS:
            is_update = op.name == "dynamic_update_slice"
            accessed = op.operands[0] if op.name in primitives.REDUCTIONS else op.output
            accessed = op.operands[1] if is_update else accessed
            total += math.prod(accessed.shape) * MULTIPLICATIONS_PER_OPERATION
    return total
