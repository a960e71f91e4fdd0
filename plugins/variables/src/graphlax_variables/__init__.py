"""The variables op family: reads, writes and optimizer updates."""

from graphlax_variables import (  # noqa: F401
    assignment,
    indexed_access,
    lifetime,
    optimizers,
    string_variables,
)
from graphlax_variables.registry import family

__all__ = ["family"]
