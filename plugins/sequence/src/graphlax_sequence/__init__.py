"""The sequence op family."""

from graphlax_sequence import ranges  # noqa: F401
from graphlax_sequence.registry import family

__all__ = ["family"]
