"""The lookup op family: static, mutable and dense hash tables."""

from graphlax_lookup import (  # noqa: F401
    counts,
    initialization,
    legacy_ops,
    reads,
    writes,
)
from graphlax_lookup.registry import family

__all__ = ["family"]
