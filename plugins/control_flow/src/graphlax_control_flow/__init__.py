"""Loops, branches, optionals, assertions and printing, and the structuring of TF1 graphs."""

from graphlax_control_flow import (  # noqa: F401
    for_loop,
    functional,
    host_optionals,
    messages,
    optionals,
    strings,
    tf1,
)
from graphlax_control_flow.registry import family

__all__ = ["family"]
