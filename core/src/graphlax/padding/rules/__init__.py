"""Padding rules, by primitive name. The padding of an operand may contain any value, even NaN.

A rule takes a `Bucket`, an op whose shapes are symbolic, and its operands at their capacities. Its
results may have any amount of padding. It raises `NotImplementedError` for an unsupported op.
"""

from graphlax.padding.rules import (
    control_flow,
    derivatives,
    elementwise,
    indexing,
    linear_algebra,
    reductions,
    reshape,
    slices,
    windows,
)
from graphlax.padding.rules.rule_table import FUNCTION_RULES, RULES

__all__ = [
    "FUNCTION_RULES",
    "RULES",
    "control_flow",
    "derivatives",
    "elementwise",
    "indexing",
    "linear_algebra",
    "reductions",
    "reshape",
    "slices",
    "windows",
]
