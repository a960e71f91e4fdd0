"""The empty op family."""

from graphlax_empty import inplace_ops  # noqa: F401
from graphlax_empty.registry import family

__all__ = ["family"]
