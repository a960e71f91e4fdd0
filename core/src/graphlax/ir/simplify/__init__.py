"""Local rewrites, tried on each primitive as it is appended. A rule returns None to decline."""

from graphlax.ir.simplify import (
    algebraic,  # noqa: F401
    canonicalize,  # noqa: F401
    data_movement,  # noqa: F401
    dot,  # noqa: F401
    dynamic_slice,  # noqa: F401
    merged_axes,  # noqa: F401
)
from graphlax.ir.simplify.rule_table import find_rules

__all__ = ["find_rules"]
