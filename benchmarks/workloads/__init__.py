"""Idiomatic TensorFlow programs.

A builder takes `select_size(small, large)` and returns `(function, arguments)`.
"""

from benchmarks.workloads import networks, numerics, pass_probes, sequences  # noqa: F401
from benchmarks.workloads.tables import LOOPS, PASS_PROBES, STRAIGHT_LINE

__all__ = ["LOOPS", "PASS_PROBES", "STRAIGHT_LINE"]
